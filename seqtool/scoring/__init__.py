"""The path from records to their scores, shared by the commands and the Python API."""
