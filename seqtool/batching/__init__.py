"""Which examples run together, on which rank, and how they are laid out in a Batch."""
