"""One check for any GPU: `python -m scripts.gpu_check`."""
