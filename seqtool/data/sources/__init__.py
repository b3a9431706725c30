"""Readers: each file format, streamed as Rows."""
