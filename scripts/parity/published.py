"""GPT-2 on LAMBADA and WikiText-2, against values from plain transformers forward passes.

The values for all rows are also those that lm-eval and the transformers guide publish. Counts must
be equal, and losses within 1e-5 relative. The references' last digits are not exact: on a CPU,
torch's fp32 log_softmax makes a loss about 1.5e-5 too low. With an fp64 log_softmax of the same
logits, the first 100 rows give -381.15483 (LAMBADA) and 3.4527592 (WikiText-2).
"""

from __future__ import annotations

import json
import math
from pathlib import Path

from scripts.bench.inputs import GPT2, fetch_model, public_file, read_jsonl, write_jsonl
from scripts.bench.processes import run_seqtool
from scripts.parity.checks import Check

QUICK_ROWS = 100
TOLERANCE = 1e-5


def lambada(data: Path, scratch: Path, *, quick: bool) -> list[Check]:
    """The last word, with its space, is the completion."""
    rows = read_jsonl(public_file(data, "lambada_test.jsonl"), QUICK_ROWS if quick else None)
    cuts = [row["text"].rpartition(" ") for row in rows]
    records = ({"prompt": prompt, "completion": space + word} for prompt, space, word in cuts)
    _run("score-logprobs", write_jsonl(scratch / "lambada.jsonl", records), scratch / "run")
    scores = read_jsonl(scratch / "run" / "scores.jsonl")
    total, right = math.fsum(s["logprob"] for s in scores), sum(s["greedy"] for s in scores)
    if quick:
        return [
            Check("summed log-prob", total, -381.153, TOLERANCE, relative=True),
            Check("rows right", right, 36),
        ]
    return [
        Check("rows", len(scores), 5153),
        _perplexity(math.exp(-total / len(scores)), 40.0554),
        Check("rows right", right, 1678),
    ]


def wikitext(data: Path, scratch: Path, *, quick: bool) -> list[Check]:
    limit = [f"data.limit={QUICK_ROWS}"] if quick else []
    rows = public_file(data, "wikitext2-rows.jsonl")
    _run("eval-ppl", rows, scratch / "run", "protocol=hf_guide", *limit)
    overall = json.loads((scratch / "run" / "results.json").read_text())["overall"]
    tokens, loss = (5423, 3.45274) if quick else (287_363, 3.39920)
    checks = [
        Check("tokens scored", overall["tokens"], tokens),
        Check("loss", overall["loss"], loss, TOLERANCE, relative=True),
    ]
    return checks if quick else [*checks, _perplexity(overall["perplexity"], 29.940)]


def _perplexity(measured: float, expected: float) -> Check:
    """The loss's tolerance, carried through the exponential."""
    return Check("perplexity", measured, expected, TOLERANCE * math.log(expected), relative=True)


def _run(command: str, data: Path, output: Path, *overrides: str) -> None:
    fetch_model(GPT2)
    run_seqtool(command, data, output, f"model={GPT2}", "precision=fp32", *overrides)
