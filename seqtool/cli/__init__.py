"""From argv to a typed config, and from errors to exit codes."""
