"""The workloads, cut from the public files or drawn at random in the same shapes."""

from __future__ import annotations

import json
import random
from pathlib import Path
from typing import Protocol

from scripts.bench.inputs import fetch_model, hh_pairs, public_file, shared_length
from scripts.bench.records import Ids, Record

# The records in each, and what they are.
WORKLOADS = {
    "corpus": (4, "window of 1,024 WikiText tokens"),
    "docs": (32, "hh chosen text"),
    "pairs": (24, "hh pair"),
    "groups": (2, "prompt of 384 tokens with 8 completions of 32 to 88"),
    "few-shot": (32, "separate row with the same 400-token header and 30 tokens of its own"),
    "long-header": (16, "separate row with the same 2,000-token header and 30 tokens of its own"),
}


class Source(Protocol):
    def take(self, tokens: int) -> Ids:
        """The next tokens of a running text."""

    def documents(self, count: int) -> list[Record]: ...

    def pairs(self, count: int) -> list[Record]: ...


def describe(name: str, scale: float) -> str:
    return f"{_count(name, scale):,} × {WORKLOADS[name][1]}"


def _count(name: str, scale: float) -> int:
    return max(1, round(WORKLOADS[name][0] * scale))


def build(name: str, source: Source, scale: float) -> list[Record]:
    count = _count(name, scale)
    if name == "docs":
        return source.documents(count)
    if name == "pairs":
        return source.pairs(count)
    if name == "corpus":
        return [window(source, 1024) for _ in range(count)]
    if name == "groups":
        return [
            _record(source.take(384), *map(source.take, range(32, 89, 8))) for _ in range(count)
        ]
    header = source.take(400 if name == "few-shot" else 2000)
    return [_record(header, source.take(30)) for _ in range(count)]


def window(source: Source, tokens: int) -> Record:
    return _record(source.take(1), source.take(tokens - 1))


def _record(prompt: Ids, *completions: Ids) -> Record:
    return {"prompt_ids": prompt, "completion_ids": list(completions)}


class PublicText:
    """WikiText and hh, in a model's tokens."""

    def __init__(self, folder: Path, model: str) -> None:
        from tokenizers import Tokenizer

        files = fetch_model(model)
        self._folder = folder
        self._tokenizer = Tokenizer.from_file(str(files / "tokenizer.json"))
        config = json.loads((files / "config.json").read_text())
        self._start = config["bos_token_id"]
        self.end = config["eos_token_id"]
        self.context = config.get("n_positions") or config["max_position_embeddings"]
        text = public_file(folder, "wiki.test.raw").read_text(encoding="utf-8")
        self._stream = self._ids(text[:200_000])
        self.rewind()

    def rewind(self) -> None:
        """A workload's tokens must not depend on which others were chosen."""
        self._taken = 0

    def take(self, tokens: int) -> Ids:
        self._taken += tokens
        if self._taken > len(self._stream):
            raise SystemExit(f"A workload can have at most {len(self._stream):,} WikiText tokens.")
        return self._stream[self._taken - tokens : self._taken]

    def documents(self, count: int) -> list[Record]:
        texts = [pair["prompt"] + pair["chosen"] for pair in hh_pairs(self._folder, count)]
        return [_record([self._start], self._ids(text)) for text in texts]

    def pairs(self, count: int) -> list[Record]:
        records = []
        for pair in hh_pairs(self._folder, count):
            prompt = self._ids(pair["prompt"])
            sides = [self._ids(pair["prompt"] + pair[side]) for side in ("chosen", "rejected")]
            cut = shared_length(prompt, *sides)  # a token may span the join
            records.append(_record(prompt[:cut], *(side[cut:] for side in sides)))
        return records

    def _ids(self, text: str) -> Ids:
        return list(self._tokenizer.encode(text, add_special_tokens=False).ids)


class RandomText:
    """Random ids. Documents and pairs have log-normal lengths near those of hh."""

    def __init__(self, vocabulary: int) -> None:
        self._vocabulary, self._random = vocabulary, random.Random(0)

    def take(self, tokens: int) -> Ids:
        return self._random.choices(range(self._vocabulary), k=tokens)

    def documents(self, count: int) -> list[Record]:
        return [_record(self.take(1), self._about(120)) for _ in range(count)]

    def pairs(self, count: int) -> list[Record]:
        return [_record(self._about(80), self._about(30), self._about(35)) for _ in range(count)]

    def _about(self, median: int) -> Ids:
        return self.take(min(512, 4 + int(median * self._random.lognormvariate(0, 0.8))))
