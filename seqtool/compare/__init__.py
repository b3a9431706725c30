"""Finished runs side by side: paired differences, and curves over training steps."""
