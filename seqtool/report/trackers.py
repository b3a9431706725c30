"""wandb and TensorBoard. A tracker that fails costs one warning, and is then left out."""

from __future__ import annotations

import hashlib
import json
import os
import re
import shlex
import textwrap
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self

from seqtool.config import Config, LoggerConfig
from seqtool.errors import SeqtoolError
from seqtool.messages import say, warn
from seqtool.metrics.validation import PREFIX, Validation, entry_key
from seqtool.models.training_place import TrainingPlace

Values = Mapping[str, float | str]

_LONGEST_NAME = 200  # in bytes, as it names a folder
# The seconds that wandb gets to start a run and to upload its rest, unless WANDB_<KEY> is set.
_WANDB_LIMITS = {"init_timeout": 30.0, "finish_timeout": 60.0}
_WANDB_LINKS = ("latest-run", "debug.log", "debug-internal.log")  # wandb replaces these


@dataclass(frozen=True)
class Curve:
    """A curve is where a sweep's job logs, unless `logger.dir` or `logger.name` is set."""

    folder: Path  # the sweep's
    name: str
    later: bool = False  # the sweep logs the point once all its jobs have ended


class Trackers:
    """Trackers is a context manager over one run's chosen trackers. Open it on rank 0 only.

    Runs of one name and one `scope` are one run in wandb.
    """

    def __init__(
        self, logger: LoggerConfig, folder: Path, config: dict[str, Any], scope: str = ""
    ) -> None:
        self._open: dict[str, _Wandb | _TensorBoard] = {}
        root = Path(logger.dir).expanduser() if logger.dir else folder
        if logger.wandb:
            with self._surviving_failure("wandb"):
                self._open["wandb"] = _Wandb(logger, root, config, scope)
        if logger.tensorboard:
            with self._surviving_failure("tensorboard"):
                self._open["tensorboard"] = _TensorBoard(logger, root, config)

    def log(self, values: Mapping[str, float | str | None], step: int) -> None:
        """Send a step's values, except those that are None. Steps may come in any order."""
        known = {key: value for key, value in values.items() if value is not None}
        for name, tracker in list(self._open.items()):
            with self._surviving_failure(name):
                tracker.log(known, step)

    def close(self, exit_code: int = 0) -> None:
        while self._open:
            name, tracker = self._open.popitem()
            with self._surviving_failure(name):
                tracker.close(exit_code)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error is None:
            self.close()
        elif isinstance(error, SeqtoolError):
            self.close(error.exit_code)
        else:
            self.close(1)

    @contextmanager
    def _surviving_failure(self, name: str) -> Iterator[None]:
        """Turn a failure of the tracker `name` into a warning, and close it if it is still open."""
        try:
            yield
        except Exception as error:  # Whatever a tracker raises, the results matter more.
            cause = f"{type(error).__name__}: {error}"
            warn(f"Warning: {name} failed, and the run goes on without it. {cause}")
            if name in self._open:
                with self._surviving_failure(name):
                    self._open.pop(name).close(1)


def is_tracked(logger: LoggerConfig) -> bool:
    return logger.wandb or logger.tensorboard


def curve_step(logger: LoggerConfig, place: TrainingPlace | None) -> int:
    """Return the x value of a model's point. What the user says comes before what its files say."""
    for step in (logger.step, logger.epoch, logger.train_tokens):
        if step is not None:
            return round(step)
    if place and place.step is not None:
        return place.step
    return 0


def trained_tokens(logger: LoggerConfig, place: TrainingPlace | None) -> int | None:
    if place and logger.train_tokens is None:
        return place.tokens
    return logger.train_tokens


def track_evaluation(
    config: Config,
    folder: Path,
    results: Mapping[str, Any],
    place: TrainingPlace | None = None,
    curve: Curve | None = None,
) -> None:
    """Log the content of one model's results.json, at its place on the curve."""
    step = curve_step(config.logger, place)
    logger = replace(config.logger, step=step)
    scope = ""
    if curve is not None:
        folder = curve.folder
        if not logger.name:
            logger = replace(logger, name=curve.name)
            scope = str(folder)  # Another sweep over these checkpoints may measure something else.
    epoch = logger.epoch
    if place and epoch is None:
        epoch = place.epoch
    progress = {"epoch": epoch, "train_tokens": trained_tokens(logger, place)}
    with Trackers(logger, folder, asdict(config), scope) as trackers:
        trackers.log({**evaluation_entries(results), **progress}, step)


def evaluation_entries(results: Mapping[str, Any]) -> dict[str, float | str]:
    """Flatten results.json under the keys that train's validation has, so the curves line up."""
    tasks = results.get("tasks", {})
    datasets = {} if tasks else results["datasets"]
    entries: dict[str, float | str] = {**Validation.from_results(datasets, tasks).entries()}
    for name, result in (tasks | datasets).items():
        for key, value in result.items():
            if isinstance(value, str):  # A validation holds only numbers.
                entries[entry_key(name, key)] = value
    if len(tasks) > 1:
        entries[f"{PREFIX}mean_acc"] = results["mean"]["acc"]
    if len(datasets) > 1:
        entries[f"{PREFIX}micro_loss"] = results["overall"]["loss"]
        entries[f"{PREFIX}macro_loss"] = results["macro"]["loss"]
    return entries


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
        arguments: dict[str, Any] = {
            "project": project,
            "name": logger.name,
            "dir": root,
            "config": config,
            "allow_val_change": True,
            "reinit": "create_new",
            "settings": _wandb_settings(root),
        }
        if logger.name:
            self._run = _named_run(scope + logger.name, arguments)
        else:
            self._run = wandb.init(**arguments)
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


def _named_run(name: str, arguments: dict[str, Any]) -> Any:
    """Start or resume the wandb run of this name, with these arguments to `wandb.init`.

    wandb never takes a deleted run's id again. So a name stands for a series of ids, and every
    command that has the name arrives at the first one that is not deleted.
    """
    import wandb
    from wandb.env import get_cache_dir
    from wandb.errors import Error

    place = os.environ.get("WANDB_BASE_URL"), os.environ.get("WANDB_ENTITY"), arguments["project"]
    deleted = get_cache_dir() / "seqtool-deleted-runs" / _digest(repr(place))
    generation = 0
    while True:
        run_id = _digest(f"{name}#{generation}" if generation else name)
        generation += 1
        # wandb retries a deleted id until its time limit. A note spares later runs that wait.
        if (deleted / run_id).exists():
            continue
        try:
            return wandb.init(**arguments, id=run_id, resume="allow")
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
            if isinstance(value, str):  # TensorBoard reads text as Markdown, unless it is indented.
                self._writer.add_text(key, textwrap.indent(value, "    "), step)
            else:
                self._writer.add_scalar(key, value, step)

    def close(self, exit_code: int) -> None:
        self._writer.close()
