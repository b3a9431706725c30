"""A run on disk: its identity, its outputs, its record, its journal and its lock."""
