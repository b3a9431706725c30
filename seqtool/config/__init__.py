"""The dataclass schemas of conf/. Below the command line, code sees only these."""

from __future__ import annotations

from dataclasses import dataclass, field

from seqtool.config.collate import CheckConfig, CollatorConfig
from seqtool.config.data import DataConfig
from seqtool.config.evaluation import IntervalConfig, LoggerConfig
from seqtool.config.model import (
    ChunkConfig,
    ModelConfig,
    ParallelConfig,
    PrecisionConfig,
    ReferenceConfig,
)
from seqtool.config.protocol import ProtocolConfig
from seqtool.config.results import OutputConfig, ScoreConfig
from seqtool.config.train import ObjectiveConfig, TrainConfig

__all__ = [
    "CheckConfig",
    "ChunkConfig",
    "CollatorConfig",
    "Config",
    "DataConfig",
    "IntervalConfig",
    "LoggerConfig",
    "ModelConfig",
    "ObjectiveConfig",
    "OutputConfig",
    "ParallelConfig",
    "PrecisionConfig",
    "ProtocolConfig",
    "ReferenceConfig",
    "ScoreConfig",
    "TrainConfig",
]


@dataclass
class Config:
    model: ModelConfig = field(default_factory=ModelConfig)
    reference: ReferenceConfig = field(default_factory=ReferenceConfig)
    data: DataConfig = field(default_factory=DataConfig)
    protocol: ProtocolConfig = field(default_factory=ProtocolConfig)
    collator: CollatorConfig = field(default_factory=CollatorConfig)
    chunk: ChunkConfig = field(default_factory=ChunkConfig)
    precision: PrecisionConfig = field(default_factory=PrecisionConfig)
    parallel: ParallelConfig = field(default_factory=ParallelConfig)
    score: ScoreConfig = field(default_factory=ScoreConfig)
    interval: IntervalConfig = field(default_factory=IntervalConfig)
    check: CheckConfig = field(default_factory=CheckConfig)
    objective: ObjectiveConfig = field(default_factory=ObjectiveConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    logger: LoggerConfig = field(default_factory=LoggerConfig)
    output: OutputConfig = field(default_factory=OutputConfig)
    seed: int = 0
    device: str = "auto"
