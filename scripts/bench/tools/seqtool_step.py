"""One step of `seqtool train`, through its command line, with torch imported only once."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any

from scripts.bench.inputs import read_jsonl, write_jsonl
from seqtool.cli.main import run


class Tool:
    def step(self, rows: list[dict[str, Any]], settings: dict[str, Any]) -> dict[str, Any]:
        """The line of metrics.jsonl for a step on all of the rows."""
        with tempfile.TemporaryDirectory() as folder:
            settings = {
                "data": write_jsonl(Path(folder, "rows.jsonl"), rows),
                "output.dir": Path(folder, "run"),
                "device": "cpu",
                "precision": "fp32",
                "train.batch_size": len(rows),
                "train.steps": 1,
                "train.optimizer": "sgd",  # it has no state to save
                **settings,
            }
            code = run(["train", *(f"{key}={value}" for key, value in settings.items())])
            if code:
                raise SystemExit(code)
            (line,) = read_jsonl(Path(folder, "run", "metrics.jsonl"))
        return line
