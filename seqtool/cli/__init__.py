"""The command line turns argv into a typed config, and errors into exit codes."""
