"""The host in scoring: its ceiling with a free model, and how well it hides behind a slow one.

eval-ppl and score-logprobs run whole in this process, on rows of 61 token ids. Only `Engine.score`
is replaced: by one that returns at once, and then by one that also sleeps, in all for as long as
the free run took.

    python -m scripts.bench.host
"""

from __future__ import annotations

import argparse
import io
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np

from scripts.bench.inputs import count, write_jsonl
from scripts.bench.markdown import paragraph, processor, progress, table

COMMANDS = ("eval-ppl", "score-logprobs")
BUDGETS = (1024, 16384)  # a CPU's batches and a large GPU's
ROWS, REPEATS = 60_000, 1
_LENGTH, _VOCABULARY = 61, 50_257


@dataclass
class Seconds:
    fingerprint: float = 0.0
    scoring: float = 0.0


def _write_inputs(folder: Path, rows: int) -> list[str]:
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=_VOCABULARY, n_embd=8, n_layer=1, n_head=1)
    GPT2LMHeadModel(config).save_pretrained(folder / "model")
    ids = np.random.default_rng(0).integers(0, _VOCABULARY, (rows, _LENGTH))
    data = write_jsonl(folder / "rows.jsonl", ({"input_ids": row.tolist()} for row in ids))
    return [f"model={folder / 'model'}", f"data={data}", f"output.dir={folder / 'run'}"]


def _stand_in(seconds_a_target: float) -> Callable[..., dict[str, Any]]:
    """An `Engine.score`. Its log-probs have all their digits, so they are no quicker to write."""
    import torch

    logprobs = torch.from_numpy(-np.random.default_rng(0).exponential(3, 2**16).astype(np.float32))
    greedy, by_count = logprobs > -0.5, {}

    def score(engine: Any, batch: Any, *request: Any, **options: Any) -> dict[str, Any]:
        targets = sum(batch.target_counts)
        if seconds_a_target:
            time.sleep(targets * seconds_a_target)
        if targets not in by_count:
            by_count[targets] = {"logprobs": logprobs[:targets], "greedy": greedy[:targets]}
        return by_count[targets]

    return score


def _run(arguments: list[str], seconds_a_target: float = 0.0) -> Seconds:
    from seqtool.cli.main import run
    from seqtool.engine.engine import Engine
    from seqtool.prepare import inputs
    from seqtool.scoring.pipeline import Pipeline

    seconds = Seconds()
    scan_rows = inputs.scan_rows
    write = Pipeline.write

    def timed_scan(*call_arguments: Any) -> Any:
        started = time.perf_counter()
        scan = scan_rows(*call_arguments)
        seconds.fingerprint += time.perf_counter() - started
        return scan

    def timed_write(*call_arguments: Any) -> None:
        with patch.object(Engine, "score", _stand_in(seconds_a_target)):
            started = time.perf_counter()
            write(*call_arguments)
            seconds.scoring += time.perf_counter() - started

    with ExitStack() as stack:
        stack.enter_context(patch.object(inputs, "scan_rows", timed_scan))
        stack.enter_context(patch.object(Pipeline, "write", timed_write))
        stack.enter_context(redirect_stdout(io.StringIO()))
        messages = stack.enter_context(redirect_stderr(io.StringIO()))
        code = run([*arguments, "device=cpu", "output.overwrite=true"])
    if code:
        raise SystemExit(messages.getvalue())
    return seconds


def _measure(arguments: list[str], targets: int, repeats: int) -> list[str]:
    """Free and sleeping runs take turns, so that each pair meets the machine in the same state."""
    free, ratios = [], []
    for _ in range(repeats):
        free.append(_run(arguments))
        ratios.append(_run(arguments, free[-1].scoring / targets).scoring / free[-1].scoring)
    scoring = statistics.median(run.scoring for run in free)
    fingerprint = statistics.median(run.fingerprint for run in free)
    rates = (targets / scoring, targets / (scoring + fingerprint))
    return [*(f"{rate / 1e6:.2f}M" for rate in rates), f"{statistics.median(ratios):.2f}x"]


def host(rows: int = ROWS, repeats: int = REPEATS) -> None:
    """Print the table. This gives the process the command line's allocator and collector."""
    from seqtool.cli.process import prepare_process

    prepare_process()
    lines = []
    with tempfile.TemporaryDirectory() as folder:
        inputs = _write_inputs(Path(folder), rows)
        for command in COMMANDS:
            for budget in BUDGETS:
                progress(f"host, {command}, batches of {budget:,}")
                arguments = [command, *inputs, f"collator.max_tokens={budget}"]
                figures = _measure(arguments, rows * (_LENGTH - 1), repeats)
                lines.append([command, f"{budget:,}", *figures])
    paragraph(f"### The host alone: {rows:,} rows of {_LENGTH} token ids")
    header = ["Command", "Batch, positions", "Free model, scored tokens/s", "With the fingerprint"]
    table([*header, "Sleeping model: whole time over its sleep"], lines)
    paragraph(
        f"{processor()}; by the wall clock; timed runs: {repeats}. The time runs from the first "
        "row read to the last line written, with the journal. It leaves out start-up, loading the "
        "model, and the closing work: syncing and checksumming the files, the summary and the "
        "report. The fingerprint is a pass over the data before the model loads. The sleeping "
        "model sleeps once a batch, in all for as long as the free run took."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rows", type=count, default=ROWS)
    parser.add_argument("--repeats", type=count, default=REPEATS)
    host(**vars(parser.parse_args()))


if __name__ == "__main__":
    main()
