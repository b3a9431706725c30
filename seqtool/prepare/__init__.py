"""What the commands share before they compute: checks, tokenizers, devices and the folder."""
