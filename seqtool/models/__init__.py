"""Which model a setting names: folders, the Hub, checkpoints, adapters and GGUF files."""
