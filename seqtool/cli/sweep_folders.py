"""The numbered folders of a sweep over a glob, whose matches change from one run to the next.

A job keeps the number that it had, and a new one takes the next. So a checkpoint that is pruned
keeps its result, and does not shift the later ones into folders that are not theirs.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence
from pathlib import Path

import yaml
from omegaconf import OmegaConf

from seqtool.cli.globs import MODEL_KEYS, real_path
from seqtool.cli.overrides import unquoted

# Hydra numbers jobs by their places, and lets only an interpolation name their folders.
OmegaConf.register_new_resolver("seqtool.nth", lambda at, *numbers: numbers[at], replace=True)


def by_key(overrides: Sequence[str]) -> dict[str, str]:
    """A job's typed overrides as a mapping."""
    parts = (override.partition("=") for override in overrides)
    return {key.lstrip("+"): unquoted(value) for key, _, value in parts}


def job_numbers(
    folder: Path, record: str, jobs: Sequence[dict[str, str]], varied: Collection[str]
) -> list[int]:
    """A job is an earlier one if its models and `varied` settings are the same.

    If other settings have changed, it is refused in that folder as any rerun is.
    """
    earlier = _recorded_jobs(folder, record)
    fresh = itertools.count(max(earlier, default=-1) + 1)
    telling = [*MODEL_KEYS[:3], *varied, *(key for key in MODEL_KEYS if key in jobs[0])]
    numbers = []
    for job in map(_comparable, jobs):
        alike = {
            number: len(job.items() & other.items())
            for number, other in earlier.items()
            if all(other.get(key) == job.get(key) for key in telling)
        }
        numbers.append(max(alike, key=alike.__getitem__) if alike else next(fresh))
        earlier.pop(numbers[-1], None)
    return numbers


def subdir_override(numbers: Sequence[int]) -> str:
    return f"hydra.sweep.subdir='${{seqtool.nth:${{hydra.job.num}},{','.join(map(str, numbers))}}}'"


def job_folders(folder: Path) -> list[Path]:
    """The numbered folders that are not empty, in order."""
    numbered = (path for path in folder.glob("*/") if path.name.isdecimal() and any(path.iterdir()))
    return sorted(numbered, key=lambda path: int(path.name))


def _recorded_jobs(folder: Path, record: str) -> dict[int, dict[str, str]]:
    """A folder whose record cannot be read matches no job, and is left as it is."""
    jobs = {}
    for path in job_folders(folder):
        try:
            overrides = yaml.safe_load((path / record / "overrides.yaml").read_bytes())
            jobs[int(path.name)] = _comparable(by_key(list(map(str, overrides))))
        except (OSError, yaml.YAMLError, TypeError):
            jobs[int(path.name)] = {}
    return jobs


def _comparable(job: dict[str, str]) -> dict[str, str]:
    """`./run/step-1`, `run/step-1/` and a link to it are one model."""
    return job | {key: real_path(job[key]) for key in MODEL_KEYS if key in job}
