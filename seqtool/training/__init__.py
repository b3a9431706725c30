"""Objectives, steps and checkpoints, on the same records, batches and engine as scoring."""
