"""All that score-logprobs makes of its scored records: lines, table rows, summaries, passages."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import IO, TYPE_CHECKING, Any

from seqtool.config import Config
from seqtool.data.loader import Loader
from seqtool.data.tokenize.spelling import Speller
from seqtool.metrics.documents import measure
from seqtool.metrics.evaluation import capped
from seqtool.metrics.scores import ScoreSummary
from seqtool.runtime.files import compact_line
from seqtool.scoring.lines import LineWriter
from seqtool.scoring.passages import Passages
from seqtool.scoring.tables import RowWriter
from seqtool.scoring.words import Words, WordSplitter
from seqtool.types import ScoredRecord, TokenizerInfo

if TYPE_CHECKING:
    from seqtool.runtime.table_file import Table


@dataclass
class _DataSet:
    speller: Speller | None
    lines: LineWriter
    rows: RowWriter | None
    summary: ScoreSummary = field(default_factory=lambda: ScoreSummary(percentiles=True))
    groups: dict[str, ScoreSummary] = field(default_factory=lambda: defaultdict(ScoreSummary))

    def result(self) -> dict[str, Any]:
        groups = {name: self.groups[name].result() for name in sorted(self.groups)}
        return self.summary.result() | ({"groups": groups} if groups else {})


class ScoreOutputs:
    """Only rank 0 has a `file` and a `table`, and only it is given records."""

    def __init__(
        self,
        config: Config,
        vocabulary: TokenizerInfo,
        loaders: Sequence[Loader],
        file: IO[str] | None,
        table: Table | None,
        splitter: WordSplitter | None,
    ) -> None:
        output, tokenizer = config.output, vocabulary.tokenizer
        self._file, self._splitter = file, splitter
        self._has_reference = bool(config.reference.path)
        self.passages = Passages()
        self._sets: dict[str, _DataSet] = {}
        for loader in loaders:
            speller = None if tokenizer is None else Speller(tokenizer, loader.tokenizer_lock)
            name = loader.name if len(loaders) > 1 else None
            spelled = speller if config.score.offsets else None
            lines = LineWriter(spelled, loader.data, output.keep, output.omit_tokens, name)
            rows = RowWriter(table, output, loader.data, speller) if table else None
            self._sets[loader.name] = _DataSet(speller, lines, rows)
        self._overall = self._sets[loaders[0].name].summary
        if len(loaders) > 1:
            self._overall = ScoreSummary(percentiles=True)

    def write(self, name: str, block: list[ScoredRecord]) -> None:
        assert self._file is not None
        own = self._sets[name]
        for scored in block:
            words: list[Words | None] = [None] * len(scored.scores)
            if self._splitter is not None and own.speller is not None:
                scored, words = self._splitter.split(scored, own.speller)
            line = own.lines.scores(scored)
            document = measure([scored])[0] if self._has_reference else None
            own.summary.add(scored, document)
            if "group" in line:
                own.groups[capped(line["group"], own.groups)].add(scored, document)
            if self._overall is not own.summary:
                self._overall.add(scored, document)
            self.passages.add(scored, line, own.speller, words)
            if own.rows is not None:
                own.rows.add(scored, line, words)
            self._file.write(compact_line(own.lines.with_kept(scored, line)))

    def result(self) -> dict[str, Any]:
        datasets = {name: own.result() for name, own in self._sets.items()}
        return {"summary": self._overall.result(), "datasets": datasets}
