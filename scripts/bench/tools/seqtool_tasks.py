"""What eval-tasks does once its model is loaded, with the default settings."""

from __future__ import annotations

import io
import json
from pathlib import Path

import torch

from seqtool.config import Config, DataConfig, ModelConfig, TaskConfig
from seqtool.data.tokenize.vocabulary import load_vocabulary
from seqtool.engine.engine import Engine
from seqtool.engine.precision import choose_precision
from seqtool.models.resolve import resolve_model
from seqtool.prepare.inputs import open_tasks
from seqtool.prepare.job import Job
from seqtool.runtime.world import World
from seqtool.scoring.pipeline import Pipeline
from seqtool.scoring.runner import Runner
from seqtool.tasks.definitions import tasks_of
from seqtool.tasks.evaluate import evaluate_tasks


class Tool:
    def __init__(self, model: str) -> None:
        cpu = torch.device("cpu")
        self._config = Config(ModelConfig(model))
        source = resolve_model(self._config.model)
        self._vocabulary = load_vocabulary(source)
        precision = choose_precision("fp32", cpu)
        self._engine = Engine.load(source, precision, cpu, self._config, World())

    def arc_easy(self, file: str, shot_file: str, items: int, shots: int) -> list[float]:
        rules = TaskConfig(["arc_easy"], shots=shots, shot_data=shot_file)
        tasks = tasks_of(rules, DataConfig(file, limit=items))
        (task,) = open_tasks(tasks, Job(World(), Path()))
        loader, lines = task.loader(self._vocabulary, self._config), io.StringIO()
        evaluate_tasks(Pipeline(Runner(self._engine)), [loader], lines)
        return [n for line in lines.getvalue().splitlines() for n in json.loads(line)["logprobs"]]
