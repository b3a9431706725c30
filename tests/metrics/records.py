"""Scored records with given losses, for the tests of what sums them."""

import numpy as np

from seqtool.types import EncodedRecord, Example, Part, Row, ScoredRecord, TokenScores


def part(windows, context=1, num_bytes=None, num_words=None, channels=None):
    """One example for each list of losses, its targets after `context` unscored tokens."""
    examples = []
    for losses in windows:
        positions = np.arange(context + len(losses))
        examples.append(Example(positions + 10, positions >= context))
    losses = np.array([loss for window in windows for loss in window], np.float32)
    scores = TokenScores(-losses, np.zeros(len(losses), bool))
    return Part(examples, num_bytes, num_words, channels=channels), scores


def record(*parts, index=0, flags=None, **fields):
    row = Row(index, f"data.jsonl, line {index + 1}", fields)
    encoded = EncodedRecord(row, "text", [own for own, _ in parts], flags=flags or {})
    return ScoredRecord(encoded, [scores for _, scores in parts])


def document(losses, index=0, **fields):
    """One window, of four bytes a token and one word."""
    return record(part([losses], num_bytes=4 * len(losses), num_words=1), index=index, **fields)


def bad_record(index):
    return ScoredRecord(EncodedRecord(Row(index, "data.jsonl", {}), error="not JSON"), [])


def jackknife_margin(amounts, sizes, quantile):
    """Leave each unit out in turn."""
    n, whole = len(sizes), sum(amounts) / sum(sizes)
    moves = [
        (sum(amounts) - amount) / (sum(sizes) - size) - whole
        for amount, size in zip(amounts, sizes, strict=True)
    ]
    return quantile * ((n - 1) / n * sum(move**2 for move in moves)) ** 0.5
