"""Write docs/reference.md from the config's fields: `make reference`."""

from __future__ import annotations

from pathlib import Path
from statistics import mode

import yaml

from seqtool.config.descriptions import Description, descriptions
from seqtool.config.fields import ANY_COMMAND, Command

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs/reference.md"
INTRODUCTION = """\
# Reference of the keys

<!-- `make reference` writes this page from seqtool/config/. -->

Set a key as in `seqtool train +data=sample train.lr=1e-4`, or [in a file](config.md).
A key with no default is unset. `compare` and `select` take no keys.
A note in italics says where a key's commands differ from its section's."""
# Each heading has the sections that its table holds.
HEADINGS = {
    "Models and seed": ["model", "reference", "seed"],
    "Data": ["data"],
    "Protocols": ["protocol"],
    "Tasks": ["task"],
    "Scores": ["score"],
    "Intervals": ["interval"],
    "Checks": ["check"],
    "Batches": ["collator"],
    "Training": ["train"],
    "Objectives": ["objective"],
    "Export": ["export"],
    "Hardware": ["device", "precision", "chunk", "parallel"],
    "Output": ["output"],
    "Trackers": ["logger"],
}
# The launcher's keys are Hydra's and have no fields here, so its option's file gives the defaults.
LAUNCHER = """\
## SLURM

`hydra/launcher=slurm` takes the keys of Hydra's submitit launcher, and has these defaults.

Key | Default | Meaning
---|---|---
`hydra.launcher.timeout_min` | `{timeout_min}` | A job's time limit, in minutes.
`hydra.launcher.signal_delay_s` | `{signal_delay_s}` | A job saves and requeues itself this many \
seconds before its limit.
`hydra.launcher.max_num_timeout` | `{max_num_timeout}` | How often a job may requeue itself."""


def page() -> str:
    parts = [INTRODUCTION]
    described = descriptions()
    for heading, sections in HEADINGS.items():
        keys = [entry for entry in described if entry.key.partition(".")[0] in sections]
        usual = mode(entry.used_by for entry in keys)
        used_by = f"Used by {_commands(usual)}."
        if any(entry.used_by != usual for entry in keys):
            used_by = f"Unless noted, used by {_commands(usual)}."
        parts += [f"## {heading}", used_by, _table(keys, usual)]
    launcher = yaml.safe_load((ROOT / "conf/hydra/launcher/slurm.yaml").read_text())
    parts.append(LAUNCHER.format(**launcher))
    return "\n\n".join(parts) + "\n"


def _table(keys: list[Description], usual: Command) -> str:
    rows = ["Key | Default | Meaning", "---|---|---"]
    for entry in keys:
        meaning = entry.meaning
        if entry.used_by != usual:
            meaning += f" *{_difference(entry.used_by, usual)}.*"
        rows.append(f"`{entry.key}` | {entry.default} | {meaning}")
    return "\n".join(rows)


def _difference(used_by: Command, usual: Command) -> str:
    """Say which commands use a key, to a reader who knows those of its section."""
    if used_by == ANY_COMMAND:
        return "Every command"
    if usual in used_by:
        return f"Also {_names(used_by & ~usual)}"
    if used_by in usual and len(usual & ~used_by) < len(used_by):
        return f"Not {_names(usual & ~used_by, 'or')}"
    return f"Only {_names(used_by)}"


def _commands(used_by: Command) -> str:
    if used_by == ANY_COMMAND:
        return "every command"
    if len(~used_by) < len(used_by):
        return f"every command except {_names(~used_by)}"
    return _names(used_by)


def _names(commands: Command, conjunction: str = "and") -> str:
    *others, last = sorted(map(str, commands))
    if not others:
        return last
    return f"{', '.join(others)} {conjunction} {last}"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
