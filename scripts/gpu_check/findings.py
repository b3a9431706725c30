"""What a part finds goes to its file at once, so that a crash or a time limit loses nothing."""

from __future__ import annotations

import json
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

MACHINE, PROCESS = "machine", "process"  # the two findings that every part has


class Failure(Exception):
    """A wrong result, which needs no traceback."""


def require(holds: object, otherwise: str) -> None:
    if not holds:
        raise Failure(otherwise)


@dataclass
class Finding:
    name: str
    status: Literal["passed", "failed", "skipped", "unfinished"] = "unfinished"
    why: str = ""
    figures: dict[str, str] = field(default_factory=dict)


class Findings:
    def __init__(self, output: Path, part: str) -> None:
        self.path = output / f"{part}.jsonl"

    def add(self, finding: Finding) -> None:
        with self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(asdict(finding)) + "\n")

    def read(self) -> dict[str, Finding]:
        """The last word on each name. A line that is still being written is left out."""
        text = self.path.read_text("utf-8") if self.path.exists() else ""
        findings = [Finding(**json.loads(line)) for line in text.split("\n")[:-1]]
        return {finding.name: finding for finding in findings}

    @contextmanager
    def checking(self, name: str) -> Iterator[dict[str, str]]:
        """Gives the figures to fill in. An error is recorded with them, and the part goes on."""
        finding = Finding(name)
        self.add(finding)
        try:
            yield finding.figures
            finding.status = "passed"
        except Failure as failure:
            finding.status, finding.why = "failed", str(failure)
        except Exception as error:
            traceback.print_exc()
            finding.status = "failed"
            finding.why = f"{repr(error)[:200]}\n{traceback.format_exc(limit=-3)[-4000:]}"
        self.add(finding)
