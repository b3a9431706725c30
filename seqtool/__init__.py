"""seqtool."""
