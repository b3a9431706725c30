"""Pick records by their stored scores, and copy them from their source. Nothing imports torch."""
