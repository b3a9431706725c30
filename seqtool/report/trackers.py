"""wandb and TensorBoard. A tracker that fails costs one warning, and is then left out."""

from __future__ import annotations

import hashlib
import json
import os
import re
import shlex
import textwrap
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, Self

from seqtool.config import Config, LoggerConfig
from seqtool.errors import SeqtoolError
from seqtool.messages import say, warn
from seqtool.models.training_place import TrainingPlace
from seqtool.report.console.eval_table import SHOWN_GROUPS

Values = Mapping[str, float | str]

_LONGEST_NAME = 200  # in bytes, as it names a folder
# The seconds that wandb gets to start a run and to upload its rest, unless WANDB_<KEY> is set.
_WANDB_LIMITS = {"init_timeout": 30.0, "finish_timeout": 60.0}
_WANDB_LINKS = ("latest-run", "debug.log", "debug-internal.log")  # wandb replaces these


@dataclass(frozen=True)
class Curve:
    """Where a job of a sweep over checkpoints logs, unless `logger.dir` or `logger.name` is set."""

    folder: Path  # the sweep's
    name: str
    later: bool = False  # the sweep logs the point once all its jobs have ended


class Trackers:
    """The chosen trackers of one run, as a context manager. Open it on rank 0 only.

    Runs of one name and one `scope` are one run in wandb.
    """

    def __init__(
        self, logger: LoggerConfig, folder: Path, config: dict[str, Any], scope: str = ""
    ) -> None:
        self._open: dict[str, _Wandb | _TensorBoard] = {}
        root = Path(logger.dir).expanduser() if logger.dir else folder

        def start(name: str, make: Callable[[], _Wandb | _TensorBoard]) -> None:
            self._attempt(name, lambda: self._open.update({name: make()}))

        if logger.wandb:
            start("wandb", lambda: _Wandb(logger, root, config, scope))
        if logger.tensorboard:
            start("tensorboard", lambda: _TensorBoard(logger, root, config))

    def log(self, values: Mapping[str, float | str | None], step: int) -> None:
        """Steps may come in any order. A value of None is left out."""
        known = {key: value for key, value in values.items() if value is not None}
        for name, tracker in list(self._open.items()):
            if not self._attempt(name, tracker.log, known, step):
                self._attempt(name, self._open.pop(name).close, 1)

    def close(self, exit_code: int = 0) -> None:
        while self._open:
            name, tracker = self._open.popitem()
            self._attempt(name, tracker.close, exit_code)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error is None:
            self.close()
        else:
            self.close(error.exit_code if isinstance(error, SeqtoolError) else 1)

    @staticmethod
    def _attempt(name: str, action: Callable[..., None], *arguments: object) -> bool:
        try:
            action(*arguments)
        except Exception as error:  # whatever a tracker raises, the results matter more
            cause = f"{type(error).__name__}: {error}"
            warn(f"Warning: {name} failed, and the run goes on without it. {cause}")
            return False
        return True


def is_tracked(logger: LoggerConfig) -> bool:
    return logger.wandb or logger.tensorboard


def curve_step(logger: LoggerConfig, place: TrainingPlace | None) -> int:
    """The x value of a model's point. What the user says comes before what its files say."""
    steps = (logger.step, logger.epoch, logger.train_tokens, place.step if place else None, 0)
    return round(next(step for step in steps if step is not None))


def trained_tokens(logger: LoggerConfig, place: TrainingPlace | None) -> int | None:
    return place.tokens if place and logger.train_tokens is None else logger.train_tokens


def track_evaluation(
    config: Config,
    folder: Path,
    results: Mapping[str, Any],
    place: TrainingPlace | None = None,
    curve: Curve | None = None,
) -> None:
    """Log the content of one model's results.json, at its place on the curve."""
    logger, scope = replace(config.logger, step=curve_step(config.logger, place)), ""
    if curve is not None:
        folder = curve.folder
        if not logger.name:  # another sweep over these checkpoints may measure something else
            logger, scope = replace(logger, name=curve.name), str(folder)
    epoch = place.epoch if place and logger.epoch is None else logger.epoch
    progress = {"epoch": epoch, "train_tokens": trained_tokens(logger, place)}
    with Trackers(logger, folder, asdict(config), scope) as trackers:
        trackers.log({**_evaluation_values(results), **progress}, logger.step or 0)


def _evaluation_values(results: Mapping[str, Any]) -> dict[str, float | str]:
    if "tasks" in results:
        values = task_values(results["tasks"])
        if len(results["tasks"]) > 1:
            values["valid/mean_acc"] = results["mean"]["acc"]
        return values
    values = validation_values(results["datasets"])
    if len(results["datasets"]) > 1:
        values["valid/micro_loss"] = results["overall"]["loss"]
        values["valid/macro_loss"] = results["macro"]["loss"]
    return values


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
    """A result's figures as `<prefix>/<key>`, with an interval as its two ends."""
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
    values: dict[str, float | str] = {}
    for part in largest:
        values |= _flat(f"{prefix}/{part}", {k: parts[part].get(k) for k in (key, f"{key}_ci")})
    return values


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:16]


def _wandb_settings(root: Path) -> dict[str, Any]:
    settings: dict[str, Any] = {"console": "off", "quiet": True, "finish_timeout_raises": True}
    for key, seconds in _WANDB_LIMITS.items():
        settings[key] = float(os.environ.get(f"WANDB_{key.upper()}", seconds))
    links = [root / "wandb" / name for name in _WANDB_LINKS]
    if any(link.exists() and not link.is_symlink() for link in links):
        settings["symlink"] = False
    return settings


class _Wandb:
    def __init__(
        self, logger: LoggerConfig, root: Path, config: dict[str, Any], scope: str
    ) -> None:
        import wandb

        root.mkdir(parents=True, exist_ok=True)
        project = logger.project or os.environ.get("WANDB_PROJECT") or "seqtool"
        start = partial(
            wandb.init,
            project=project,
            name=logger.name,
            dir=root,
            config=config,
            allow_val_change=True,
            reinit="create_new",
            settings=_wandb_settings(root),
        )
        if logger.name:
            self._run = _named_run(start, scope + logger.name, project)
        else:
            self._run = start()
        # wandb drops a row whose own step is lower than the last, so ours is a metric.
        self._run.define_metric("*", step_metric="step")

    def log(self, values: Values, step: int) -> None:
        self._run.log({**values, "step": step})

    def close(self, exit_code: int) -> None:
        try:
            self._run.finish(exit_code=exit_code)
        except TimeoutError:
            folder = shlex.quote(self._run.settings.sync_dir)
            warn(f"Warning: wandb's upload timed out. To finish it: wandb sync {folder}")


def _named_run(start: Callable[..., Any], name: str, project: str) -> Any:
    """Start or resume the wandb run of this name.

    wandb never takes a deleted run's id again. So a name stands for a series of ids, and every
    command that has the name arrives at the first one that is not deleted.
    """
    from wandb.env import get_cache_dir
    from wandb.errors import Error

    place = os.environ.get("WANDB_BASE_URL"), os.environ.get("WANDB_ENTITY"), project
    deleted = get_cache_dir() / "seqtool-deleted-runs" / _digest(repr(place))
    generations = count()
    while True:
        generation = next(generations)
        run_id = _digest(f"{name}#{generation}" if generation else name)
        # wandb retries a deleted id until its time limit. A note spares later runs that wait.
        if (deleted / run_id).exists():
            continue
        try:
            return start(id=run_id, resume="allow")
        except Error as error:
            if "previously created and deleted" not in str(error):
                raise
        with suppress(OSError):
            deleted.mkdir(parents=True, exist_ok=True)
            (deleted / run_id).touch()
        say("The wandb run of this name was deleted, so a new one is started.")


class _TensorBoard:
    def __init__(self, logger: LoggerConfig, root: Path, config: dict[str, Any]) -> None:
        from torch.utils.tensorboard import SummaryWriter

        run = re.sub(r"[^\w.-]|^\.", "_", logger.name or "")
        if len(run.encode()) > _LONGEST_NAME:
            run = f"{run[: _LONGEST_NAME // 4]}-{_digest(run)}"
        self._writer = SummaryWriter(str(root / "tensorboard" / run), flush_secs=10)
        self.log({"config": json.dumps(config, indent=2)}, logger.step or 0)

    def log(self, values: Values, step: int) -> None:
        for key, value in values.items():
            if isinstance(value, str):  # indented, as TensorBoard reads text as Markdown
                self._writer.add_text(key, textwrap.indent(value, "    "), step)
            else:
                self._writer.add_scalar(key, value, step)

    def close(self, exit_code: int) -> None:
        self._writer.close()
