"""One module for each subcommand. They only wire the layers below together."""
