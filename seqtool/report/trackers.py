"""wandb and TensorBoard. A tracker that fails costs one warning, and is then left out."""

from __future__ import annotations

import hashlib
import json
import os
import re
import textwrap
from collections.abc import Callable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

from seqtool.config import Config, LoggerConfig
from seqtool.report.console import say
from seqtool.report.console.eval_table import SHOWN_GROUPS

Values = Mapping[str, float | str]


class Trackers:
    """The chosen trackers of one run, as a context manager. Open it on rank 0 only."""

    def __init__(self, logger: LoggerConfig, folder: Path, config: dict[str, Any]) -> None:
        self._open: dict[str, _Wandb | _TensorBoard] = {}
        root = Path(logger.dir).expanduser() if logger.dir else folder

        def start(name: str, kind: type[_Wandb | _TensorBoard]) -> None:
            self._attempt(name, lambda: self._open.update({name: kind(logger, root, config)}))

        if logger.wandb:
            start("wandb", _Wandb)
        if logger.tensorboard:
            start("tensorboard", _TensorBoard)

    def log(self, values: Mapping[str, float | str | None], step: int) -> None:
        """Steps may come in any order. A value of None is left out."""
        known = {key: value for key, value in values.items() if value is not None}
        for name, tracker in list(self._open.items()):
            if not self._attempt(name, tracker.log, known, step):
                self._attempt(name, self._open.pop(name).close)

    def close(self) -> None:
        while self._open:
            name, tracker = self._open.popitem()
            self._attempt(name, tracker.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @staticmethod
    def _attempt(name: str, action: Callable[..., None], *arguments: object) -> bool:
        try:
            action(*arguments)
        except Exception as error:  # whatever a tracker raises, the results matter more
            cause = f"{type(error).__name__}: {error}"
            say(f"Warning: {name} failed, and the run goes on without it. {cause}", "yellow")
            return False
        return True


def track_evaluation(config: Config, folder: Path, values: Values) -> None:
    """Log one checkpoint's figures, at its place on the curve."""
    logger = config.logger
    places = (logger.step, logger.epoch, logger.train_tokens, 0)
    with Trackers(logger, folder, asdict(config)) as trackers:
        step = round(next(place for place in places if place is not None))
        trackers.log({**values, "epoch": logger.epoch, "train_tokens": logger.train_tokens}, step)


def validation_values(datasets: Mapping[str, Mapping[str, Any]]) -> dict[str, float | str]:
    """Data sets' results as `valid/<data set>/<key>`."""
    values: dict[str, float | str] = {}
    for name, result in datasets.items():
        values |= _flat(f"valid/{name}", result)
        values |= _flat(f"valid/{name}/reference", result.get("reference", {}))
        for kind in ("groups", "channels"):
            values |= _largest(f"valid/{name}/{kind}", result.get(kind, {}), "tokens", "loss")
    return values


def task_values(
    tasks: Mapping[str, Mapping[str, Any]], groups: bool = True
) -> dict[str, float | str]:
    """Benchmarks' results as `valid/<task>/<key>`."""
    values: dict[str, float | str] = {}
    for name, result in tasks.items():
        values |= _flat(f"valid/{name}", result)
        if groups:
            values |= _largest(f"valid/{name}/groups", result["groups"], "items", "acc")
    return values


def _flat(prefix: str, result: Mapping[str, Any]) -> dict[str, float | str]:
    """An interval becomes its two ends."""
    values: dict[str, float | str] = {}
    for key, value in result.items():
        if isinstance(value, int | float | str):
            values[f"{prefix}/{key}"] = value
        elif key.endswith("_ci") and value:
            stem = f"{prefix}/{key.removesuffix('_ci')}"
            values[f"{stem}_lower_95"], values[f"{stem}_upper_95"] = value
    return values


def _largest(prefix: str, parts: Mapping[str, Any], size: str, key: str) -> dict[str, float | str]:
    largest = sorted(parts, key=lambda part: -parts[part][size])[:SHOWN_GROUPS]
    return {f"{prefix}/{part}/{key}": parts[part][key] for part in largest}


class _Wandb:
    def __init__(self, logger: LoggerConfig, root: Path, config: dict[str, Any]) -> None:
        import wandb

        root.mkdir(parents=True, exist_ok=True)
        self._run = wandb.init(
            project=logger.project or os.environ.get("WANDB_PROJECT") or "seqtool",
            name=logger.name,
            id=hashlib.sha256(logger.name.encode()).hexdigest()[:16] if logger.name else None,
            resume="allow" if logger.name else None,
            dir=root,
            config=config,
            allow_val_change=True,
            reinit="create_new",
            settings=wandb.Settings(console="off", quiet=True),
        )
        # wandb drops a row whose own step is lower than the last, so ours is a metric.
        self._run.define_metric("*", step_metric="step")

    def log(self, values: Values, step: int) -> None:
        self._run.log({**values, "step": step})

    def close(self) -> None:
        self._run.finish()


class _TensorBoard:
    def __init__(self, logger: LoggerConfig, root: Path, config: dict[str, Any]) -> None:
        from torch.utils.tensorboard import SummaryWriter

        run = re.sub(r"[^\w.-]|^\.", "_", logger.name or "")
        self._writer = SummaryWriter(str(root / "tensorboard" / run), flush_secs=10)
        self.log({"config": json.dumps(config, indent=2)}, logger.step or 0)

    def log(self, values: Values, step: int) -> None:
        for key, value in values.items():
            if isinstance(value, str):  # indented, as TensorBoard reads text as Markdown
                self._writer.add_text(key, textwrap.indent(value, "    "), step)
            else:
                self._writer.add_scalar(key, value, step)

    def close(self) -> None:
        self._writer.close()
