"""Whole commands: a fresh process that imports, loads the model, scores once and exits."""

from __future__ import annotations

import tempfile
from pathlib import Path

from scripts.bench.inputs import read_jsonl, write_jsonl
from scripts.bench.peers import Peers
from scripts.bench.processes import Usage, run_seqtool
from scripts.bench.records import Record, logprobs_of, requests_of


def seqtool_command(model: str, records: list[Record], *more: str) -> tuple[list[float], Usage]:
    """`seqtool score-logprobs`, with its self-check and its files."""
    with tempfile.TemporaryDirectory() as name:
        data, output = write_jsonl(Path(name, "data.jsonl"), map(dict, records)), Path(name, "run")
        settings = (f"model={model}", "device=cpu", "precision=fp32", *more)
        usage = run_seqtool("score-logprobs", data, output, *settings)
        return logprobs_of(read_jsonl(output / "scores.jsonl")), usage


def peer_command(
    peers: Peers, tool: str, model: str, records: list[Record], batch_size: int
) -> tuple[list[float], Usage]:
    """The least script that gets the scores from a peer. It writes no file."""
    with peers.start(tool, model, one_row=len(requests_of(records)) == 1) as worker:
        scores, _ = worker.call("score", records=records, batch_size=batch_size)
        return scores, worker.finish()
