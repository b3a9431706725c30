"""Batch planning and the collators."""
