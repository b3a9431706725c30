"""Totals, intervals and comparisons, from scored records."""
