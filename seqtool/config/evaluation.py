"""Intervals, and the `logger` group."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass
class IntervalConfig:
    pass


@dataclass
class LoggerConfig:
    wandb: bool = False
    tensorboard: bool = False
