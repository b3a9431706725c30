"""seqtool's command line against published values and against other tools."""
