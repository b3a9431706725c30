"""One figure for a model's gradients, by which two tools' backward passes are compared."""

from __future__ import annotations

import math

import torch


def gradient_norm(model: torch.nn.Module) -> float:
    """In fp64, since torch's fp32 norm of a large embedding loses digits on a CPU."""
    gradients = (weight.grad for weight in model.parameters() if weight.grad is not None)
    pieces = (piece for gradient in gradients for piece in gradient.flatten().split(2**20))
    return math.sqrt(sum(piece.double().square().sum().item() for piece in pieces))
