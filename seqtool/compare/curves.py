"""Which of the scoring runs that `compare` was given belong together, and which form a curve."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from seqtool.compare.runs import Finished


def families(runs: Sequence[Finished]) -> list[list[Finished]]:
    """Group the runs by command, and also by data if that makes a curve of each group."""
    found: list[list[Finished]] = []
    for kind in _grouped(runs, lambda run: run.command).values():
        parts: list[list[Finished]] = []
        for run in kind:
            if home := next((part for part in parts if _same_data(part[0], run)), None):
                home.append(run)
            else:
                parts.append([run])
        # Anything else is one comparison, which is then refused with its cause.
        are_curves = all(len({run.step for run in part} - {None}) > 1 for part in parts)
        found += parts if are_curves else [kind]
    return found


def curves(runs: Sequence[Finished], sweeps: Mapping[Path, Path]) -> dict[str, list[Finished]]:
    """Each curve's runs by step, or nothing if no curve has two steps.

    `sweeps` maps a run's folder to the sweep that it was found in.
    """
    placed = [run for run in runs if run.step is not None]
    by_run = _grouped(placed, lambda run: run.curve or str(sweeps.get(run.folder, "")))
    found: dict[str, list[Finished]] = {}
    # A training run's label ends in a hash, which people need only where the rest is the same.
    short = {name: re.sub(r"-[0-9a-f]{4}$", "", name) for name in by_run}
    for name, members in by_run.items():
        is_enough = members[0].is_checkpoint and list(short.values()).count(short[name]) == 1
        for variant, some in _by_variant(members).items():
            title = (
                ", ".join(filter(None, (short[name] if is_enough else name, variant)))
                or "checkpoints"
            )
            # Without a training run's label, two results at one step may be of other models.
            if not some[0].curve and _has_repeats(some):
                for model, own in _grouped(some, lambda run: run.model).items():
                    found[f"{title}: {model}"] = own
            else:
                found[title] = some
    found = {name: sorted(own, key=lambda run: run.step or 0) for name, own in found.items()}
    return found if any(own[0].step != own[-1].step for own in found.values()) else {}


def _by_variant(runs: list[Finished]) -> dict[str, list[Finished]]:
    """Group runs by the settings they differ in, such as shots. Each group is its own curve."""
    settings = {run.folder: _settings(run) for run in runs}
    keys = dict.fromkeys(key for own in settings.values() for key in own)
    differing = [k for k in keys if len({str(own.get(k) or None) for own in settings.values()}) > 1]
    return _grouped(
        runs, lambda run: ", ".join(f"{key}={settings[run.folder].get(key)}" for key in differing)
    )


def _settings(run: Finished) -> dict[str, Any]:
    settings = {"precision": run.precision}
    for name in run.sources:
        own = run.settings(name).items()
        settings |= {f"{k} of {name}" if len(run.sources) > 1 else k: v for k, v in own}
    return settings


def _has_repeats(runs: list[Finished]) -> bool:
    return len({run.step for run in runs}) < len({(run.step, run.model) for run in runs})


def _same_data(first: Finished, other: Finished) -> bool:
    if len(first.sources) == len(other.sources) == 1:
        return bool(first.fingerprints(*first.sources) & other.fingerprints(*other.sources))
    return first.sources.keys() == other.sources.keys() and all(
        first.fingerprints(name) & other.fingerprints(name) for name in first.sources
    )


def _grouped(runs: Iterable[Finished], key: Callable[[Finished], str]) -> dict[str, list[Finished]]:
    groups = defaultdict(list)
    for run in runs:
        groups[key(run)].append(run)
    return groups
