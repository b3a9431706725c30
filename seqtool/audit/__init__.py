"""This package holds collate-check's rules, and the audit that applies them."""
