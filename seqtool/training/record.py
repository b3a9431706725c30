"""train.json. It is written once a model has loaded, and gets its "result" at the end."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any
from uuid import uuid4

from seqtool.prepare.provenance import describe_engine
from seqtool.runs.record import RunRecord
from seqtool.runtime.files import checksums
from seqtool.training.objectives import BuiltIn
from seqtool.training.run import TrainingRun

if TYPE_CHECKING:
    from seqtool.engine.engine import Engine


class RecordWriter:
    """The writer holds what train.json says of the run so far. Every rank has one."""

    def __init__(self, run: TrainingRun) -> None:
        self._run = run
        self._content: dict[str, Any] = {"datasets": run.datasets}
        # A built-in objective's figures are known by its name, and a user's must be stored.
        if run.objective.figures and not isinstance(run.objective, BuiltIn):
            self._content["figures"] = run.figures.declarations()
        # The id is new whenever training starts over, so that curves never mix two runs.
        record = run.attempt.record
        self._run_id = record.provenance.get("run_id") if record else uuid4().hex
        # The metrics grow from here on. Until the end, each checkpoint holds their checksum.
        self._checksums = run.attempt.checksums
        self._checksums.pop(run.folder.lines.name, None)

    def note_checksums(self, files: Iterable[Path]) -> None:
        """On rank 0: list these files in the next record, as they are now."""
        self._checksums |= checksums(self._run.folder.path, files)

    def write(self, engine: Engine) -> None:
        """Store the record of a run that is under way. Every rank calls this."""
        self._store(self._describe(engine))

    def finish(self, engine: Engine, result: dict[str, Any]) -> RunRecord:
        """Store the record with its result, which marks the run as finished."""
        run = self._run
        run.world.on_main(lambda: self.note_checksums(run.folder.list_results()))
        return self._store({"result": result} | self._describe(engine))

    def _describe(self, engine: Engine) -> dict[str, Any]:
        run = self._run
        provenance = {
            "reference_scores": run.reference_scores.fingerprint if run.reference_scores else None,
            **run.attempt.provenance(run.setup.placement),
            "checksums": self._checksums,
            "tokens_fingerprint": run.tokens_fingerprint,
            "run_id": self._run_id,
            **describe_engine(engine),
        }
        content = self._content | run.validator.history.record()
        return content | {"provenance": provenance, "config": asdict(run.config)}

    def _store(self, content: dict[str, Any]) -> RunRecord:
        return self._run.world.on_main(partial(RunRecord.write, self._run.folder.record, content))
