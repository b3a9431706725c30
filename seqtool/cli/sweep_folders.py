"""The numbered folders of a sweep, whose jobs may change from one run to the next.

A job keeps the number that it had, and a new one takes a free number. So a checkpoint that is
pruned keeps its result, and does not shift the later ones into folders that are not theirs.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from seqtool.cli.globs import MODEL_KEYS, real_path
from seqtool.cli.hydra_record import recorded_overrides
from seqtool.cli.overrides import unquoted, within
from seqtool.config import Config
from seqtool.errors import DataError
from seqtool.runtime.files import read_json

Settings = dict[str, str]  # those of one job, by their keys


def _number(place: int, *numbers: int) -> int:
    """A sweeper plugin may run more jobs than were planned."""
    return numbers[place] if place < len(numbers) else place


# Hydra numbers jobs by their places, and lets only an interpolation name their folders.
OmegaConf.register_new_resolver("seqtool.nth", _number, replace=True)


def subdir_override(numbers: Sequence[int]) -> str:
    return f"hydra.sweep.subdir='${{seqtool.nth:${{hydra.job.num}},{','.join(map(str, numbers))}}}'"


def by_key(overrides: Sequence[str]) -> Settings:
    """A job's typed overrides as a mapping."""
    parts = (override.partition("=") for override in overrides)
    return {key.lstrip("+"): unquoted(value) for key, _, value in parts}


def job_folders(folder: Path) -> list[Path]:
    """The numbered folders that are not empty, in order."""
    numbered = (path for path in folder.glob("*/") if path.name.isdecimal() and any(path.iterdir()))
    return sorted(numbered, key=lambda path: int(path.name))


def earlier_jobs(
    folders: Iterable[Path], read: Callable[[Path], Settings | None]
) -> dict[int, Settings | None]:
    """The settings in each numbered folder of the sweep. None where they cannot be read."""
    jobs = {}
    for folder in sorted(folders):
        for path in job_folders(folder):
            jobs[int(path.name)] = read(path)
    return jobs


def stored_overrides(record: str, folder: Path) -> Settings | None:
    overrides = recorded_overrides(folder / record)
    return None if overrides is None else by_key(overrides)


def export_settings(config: Config) -> Settings:
    """An export's folder holds no overrides, so its job is known by what export.json has."""
    return _export_settings(asdict(config.model), asdict(config.export))


def stored_export_settings(folder: Path) -> Settings | None:
    try:
        stored = read_json(folder / "export.json")
        return _export_settings(stored["provenance"]["model"], stored["export"])
    except (DataError, KeyError):
        return None


def _export_settings(model: dict[str, Any], export: dict[str, Any]) -> Settings:
    settings = {}
    for key in ("path", "adapter", "tokenizer", "chat_template"):
        settings[f"model.{key}"] = str(model.get(key))
    for key, value in export.items():
        settings[f"export.{key}"] = str(value)
    return settings


def job_numbers(
    jobs: Sequence[Settings], earlier: dict[int, Settings | None], has_glob: bool
) -> list[int]:
    """A job is an earlier one if the settings that tell the sweep's jobs apart are the same.

    If other settings have changed, it is refused in that folder as any rerun is.
    """
    jobs = [_comparable(job) for job in jobs]
    unmatched = {}
    for number, settings in earlier.items():
        if settings is not None:
            unmatched[number] = _comparable(settings)
    telling = _telling_keys(jobs, list(unmatched.values()), has_glob)
    # The place of a glob's match says nothing about a folder of unknown content.
    taken = set(earlier if has_glob else unmatched)

    numbers = []
    for place, job in enumerate(jobs):
        likeness = {}
        for number, other in unmatched.items():
            if _values(other, telling) == _values(job, telling):
                likeness[number] = len(job.items() & other.items())
        if likeness:
            number = max(likeness, key=likeness.__getitem__)
            del unmatched[number]
        elif place in taken or has_glob:
            number = max([-1, *taken, *earlier]) + 1
        else:
            number = place
        taken.add(number)
        numbers.append(number)
    return numbers


def _telling_keys(jobs: Sequence[Settings], earlier: list[Settings], has_glob: bool) -> list[str]:
    """The keys in which the jobs differ, and as many more as tell the earlier jobs apart."""
    telling = list(MODEL_KEYS[:3]) if has_glob else []
    for key in _keys(jobs):
        if _distinct(jobs, [key]) > 1 or (has_glob and key in MODEL_KEYS):
            telling.append(key)
    for key in _keys([*jobs, *earlier]):
        tells_more = _distinct(earlier, [*telling, key]) > _distinct(earlier, telling)
        if tells_more and not within(key, "output"):
            telling.append(key)
    return telling


def _keys(jobs: Sequence[Settings]) -> list[str]:
    return list(dict.fromkeys(key for job in jobs for key in job))


def _distinct(jobs: Sequence[Settings], keys: Collection[str]) -> int:
    return len({_values(job, keys) for job in jobs})


def _values(job: Settings, keys: Collection[str]) -> tuple[str | None, ...]:
    return tuple(job.get(key) for key in keys)


def _comparable(job: Settings) -> Settings:
    """`./run/step-1`, `run/step-1/` and a link to it are one model."""
    return job | {key: real_path(job[key]) for key in MODEL_KEYS if key in job}
