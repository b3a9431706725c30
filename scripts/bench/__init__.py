"""Benchmarks of seqtool beside other tools. Run them from the project's root: see the Makefile."""
