"""Make score-logprobs' lines, table rows, summaries and passages of its scored records."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import IO, TYPE_CHECKING, Any

from seqtool.config import Config
from seqtool.data.loader import Loader
from seqtool.data.tokenize.spelling import Speller
from seqtool.metrics.documents import measure
from seqtool.metrics.evaluation import capped
from seqtool.metrics.sampler_cause import Diagnosis, common_diagnosis
from seqtool.metrics.scores import ScoreSummary
from seqtool.runs.record_lines import score_parts
from seqtool.runtime.files import compact_line
from seqtool.scoring.gaps import SamplerGaps, largest_gaps
from seqtool.scoring.lines import LineWriter
from seqtool.scoring.passages import Passages
from seqtool.scoring.stored_scores import add_words
from seqtool.scoring.tables import RowWriter
from seqtool.scoring.words import Words, WordSplitter
from seqtool.types import ScoredRecord, TokenizerInfo

if TYPE_CHECKING:
    from seqtool.scoring.table_file import Table


@dataclass
class _DataSet:
    """DataSet holds the writers and the summaries of one data set."""

    speller: Speller | None
    lines: LineWriter
    rows: RowWriter | None
    summary: ScoreSummary = field(default_factory=lambda: ScoreSummary(percentiles=True))
    groups: dict[str, ScoreSummary] = field(default_factory=lambda: defaultdict(ScoreSummary))
    gaps: SamplerGaps = field(default_factory=SamplerGaps)

    def result(self, diagnosis: Diagnosis | None) -> dict[str, Any]:
        result = self.summary.result()
        if diagnosis is not None:
            result |= diagnosis.result()
        if self.groups:
            result["groups"] = {name: self.groups[name].result() for name in sorted(self.groups)}
        return result


class ScoreOutputs:
    """ScoreOutputs passes each scored record to every output of score-logprobs.

    Only rank 0 has a `file` and a `table`, and only it is given records.
    """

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
        self._file = file
        self._splitter = splitter
        self._stores_words = splitter is not None and not output.omit_tokens
        self._shows_words = output.unit == "word"
        self._has_reference = bool(config.reference.path)
        self.passages = Passages()
        self._sets: dict[str, _DataSet] = {}
        for loader in loaders:
            speller = None
            if tokenizer is not None:
                speller = Speller(tokenizer, loader.tokenizer_lock)
            lines = LineWriter(
                speller=speller if config.score.offsets else None,
                data=loader.data,
                keep=output.keep,
                omit_tokens=output.omit_tokens,
                dataset=loader.name if len(loaders) > 1 else None,
            )
            rows = None
            if table is not None:
                rows = RowWriter(table, output, loader.data, speller)
            self._sets[loader.name] = _DataSet(speller, lines, rows)
        if len(loaders) > 1:
            self._overall = ScoreSummary(percentiles=True)
        else:
            self._overall = self._sets[loaders[0].name].summary

    def write(self, name: str, block: list[ScoredRecord]) -> None:
        """Write and count a block of the data set `name`."""
        assert self._file is not None
        data_set = self._sets[name]
        for scored in block:
            words: list[Words | None] = [None] * len(scored.scores)
            if self._splitter is not None and data_set.speller is not None:
                scored, words = self._splitter.split(scored, data_set.speller)
            line = data_set.lines.scores(scored)
            if self._stores_words:
                add_words(line, words)
            if not self._shows_words:
                words = [None] * len(words)
            document = measure([scored])[0] if self._has_reference else None
            logprobs = _part_logprobs(scored, line)
            data_set.summary.add(scored, logprobs, document)
            if "group" in line:
                group = capped(line["group"], data_set.groups)
                data_set.groups[group].add(scored, logprobs, document)
            if self._overall is not data_set.summary:
                self._overall.add(scored, logprobs, document)
            self.passages.add(scored, logprobs, line, data_set.speller, words)
            data_set.gaps.add(scored, line, data_set.speller)
            if data_set.rows is not None:
                data_set.rows.add(scored, line, words)
            self._file.write(compact_line(data_set.lines.with_kept(scored, line)))

    def sampler_gaps(self) -> dict[str, SamplerGaps]:
        """Return the gaps of the data sets that have a sampler's log-probs, by name."""
        gaps = {}
        for name, data_set in self._sets.items():
            if data_set.gaps.tokens:
                gaps[name] = data_set.gaps
        return gaps

    def result(self, diagnoses: Mapping[str, Diagnosis]) -> dict[str, Any]:
        """`diagnoses` has one for each of `sampler_gaps`."""
        datasets = {}
        for name, data_set in self._sets.items():
            datasets[name] = data_set.result(diagnoses.get(name))
        result: dict[str, Any] = {"summary": self._overall.result(), "datasets": datasets}
        if diagnoses:
            result["summary"] |= common_diagnosis(list(diagnoses.values())).result()
            largest = largest_gaps(self.sampler_gaps().values())
            result["largest_gaps"] = [asdict(gap) for gap in largest]
        return result


def _part_logprobs(scored: ScoredRecord, line: dict[str, Any]) -> list[float]:
    """Return the summed log-prob of each of the record's scores, which its line has already."""
    if "error" in line:
        return [0.0] * len(scored.scores)
    return [score["logprob"] for score in score_parts(line)]
