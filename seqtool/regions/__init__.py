"""Region captions: reading them from disk, their public collator, and their audit."""
