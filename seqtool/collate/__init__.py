"""The public collators and tensor helpers, for users' own DataLoaders."""
