"""Hydra configs, installed as `seqtool.conf`."""
