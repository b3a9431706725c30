"""Read a line of scores.jsonl back into what a table is made of, so that no model is needed."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from seqtool.runs.record_lines import Line, score_parts
from seqtool.scoring.lines import strict_json
from seqtool.scoring.words import Words
from seqtool.types import SCORE_COLUMNS, EncodedRecord, ScoredRecord, TokenScores


def add_words(line: Line, words: Sequence[Words | None]) -> None:
    """Store each part's words in its score. The tokens' log-probs alone do not give them."""
    if "error" in line:
        return
    for score, part_words in zip(score_parts(line), words, strict=True):
        if part_words is not None:
            score["word_scores"] = strict_json(part_words._asdict())


def why_no_table(score: Line, unit: str) -> str | None:
    """Say what a stored score that has targets lacks for a table of this unit, if anything."""
    has_lists = "token_logprobs" in score
    if unit == "record" and (has_lists or "token_means" in score):
        return None
    if not has_lists:
        return "output.omit_tokens=true left the tokens' scores out"
    if unit == "token" and "token_greedy" not in score:
        return "the earlier release that stored them did not note which tokens were greedy"
    if unit == "word" and "word_scores" not in score:
        return "they lack the probability that each word ends, which only the model can give"
    return None


def restore(record: EncodedRecord, line: Line) -> tuple[ScoredRecord, list[Words | None]]:
    """Return the scores and the words that `line` holds for `record`, which has its tokens.

    A line of an earlier release gains the size of each part's text.
    """
    scores = []
    words = []
    if "error" not in line:
        for part, score in zip(record.parts, score_parts(line), strict=True):
            if part.num_bytes is not None:
                score["num_bytes"] = part.num_bytes
            scores.append(_token_scores(score))
            words.append(_words(score))
    return ScoredRecord(record, scores), words


def _token_scores(score: Line) -> TokenScores:
    """Return the columns that the score lists. `why_no_table` says whether they are enough."""
    token_scores = TokenScores.join([])
    for name, column in SCORE_COLUMNS.items():
        if column.list_key is not None and column.list_key in score:
            setattr(token_scores, name, np.array(score[column.list_key], column.dtype))
    return token_scores


def _words(score: Line) -> Words | None:
    if "word_scores" not in score:
        return None
    words = Words(**score["word_scores"])
    return words._replace(
        surprisal=np.array(words.surprisal, np.float64),  # This turns null into NaN again.
        uncorrected=np.array(words.uncorrected, np.float64),
        partial=np.array(words.partial, np.bool_),
        last_targets=np.array(words.last_targets, np.int64),
    )
