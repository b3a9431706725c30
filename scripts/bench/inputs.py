"""The public files and models that the benchmarks and the parity checks read."""

from __future__ import annotations

import argparse
import gzip
import json
import os
from collections.abc import Iterable, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

MODELS = {"distilgpt2": "distilbert/distilgpt2", "SmolLM2-135M": "HuggingFaceTB/SmolLM2-135M"}
GPT2 = "openai-community/gpt2"
_REPLY = "\n\nAssistant:"


def count(text: str) -> int:
    """An argparse type."""
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def make_parser(description: str | None, *, data: bool = True) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    if data:
        parser.add_argument("--data", type=Path, required=True, help="the folder of public files")
    parser.add_argument("--threads", type=count, default=os.cpu_count(), help="of every tool")
    return parser


def public_file(folder: Path, name: str) -> Path:
    if not (folder / name).is_file():
        raise SystemExit(f"{folder} has no {name}. DATA names the folder of public files.")
    return (folder / name).resolve()


def fetch_model(name: str) -> Path:
    """Put a model in the Hub's cache, since the measured processes run offline."""
    if Path(name).is_dir():
        return Path(name)
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    disable_progress_bars()
    wanted = ["config.json", "generation_config.json", "model.safetensors", "tokenizer*.json"]
    wanted += ["special_tokens_map.json", "vocab.json", "merges.txt"]
    return Path(snapshot_download(name, allow_patterns=wanted))


def shared_length(*sequences: Sequence[object]) -> int:
    """Of their common prefix."""
    differing = (
        index for index, items in enumerate(zip(*sequences, strict=False)) if len(set(items)) > 1
    )
    return next(differing, min(map(len, sequences)))


def hh_pairs(folder: Path, limit: int) -> list[dict[str, str]]:
    """The first pairs, with the prompt made explicit so that every tool cuts them alike."""
    with gzip.open(public_file(folder, "hh-harmless-test.jsonl.gz"), "rt") as file:
        rows = [json.loads(line) for line in islice(file, limit)]
    pairs = []
    for row in rows:
        shared = row["chosen"][: shared_length(row["chosen"], row["rejected"])]
        cut = shared.rindex(_REPLY) + len(_REPLY)
        pairs.append({"prompt": shared[:cut]} | {s: row[s][cut:] for s in ("chosen", "rejected")})
    return pairs


def read_jsonl(path: Path, limit: int | None = None) -> list[dict[str, Any]]:
    with path.open(encoding="utf-8") as file:
        return [json.loads(line) for line in islice(file, limit)]


def write_jsonl(path: Path, rows: Iterable[dict[str, Any]]) -> Path:
    with path.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
    return path
