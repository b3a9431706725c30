"""The rules of collate-check."""
