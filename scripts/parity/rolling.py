"""`protocol=lm_eval` against the real lm-eval's rolling log-likelihoods."""

from __future__ import annotations

from pathlib import Path

from tokenizers import Tokenizer

from scripts.bench.inputs import MODELS, fetch_model, public_file, read_jsonl, write_jsonl
from scripts.bench.processes import Worker, run_seqtool
from scripts.parity.checks import Check

# A model, its window (None: each tool finds the model's own), and the documents' lengths in tokens.
CASES = [
    ("distilgpt2", None, [40, 1100]),
    ("SmolLM2-135M", 64, [1, 20, 63, 64, 65, 128, 150]),
]


def rolling(data: Path, scratch: Path) -> list[Check]:
    text = public_file(data, "wiki.test.raw").read_text(encoding="utf-8")
    checks = []
    for name, window, lengths in CASES:
        model, output = MODELS[name], scratch / name
        tokenizer = Tokenizer.from_file(str(fetch_model(model) / "tokenizer.json"))
        ids = iter(tokenizer.encode(text[:20_000]).ids)
        texts = [tokenizer.decode([next(ids) for _ in range(length)]) for length in lengths]
        with Worker("lm-eval", model=model, window=window) as peer:
            expected, _ = peer.call("rolling", texts=texts)
        file = write_jsonl(scratch / f"{name}.jsonl", ({"text": text} for text in texts))
        settings = [f"model={model}", "precision=fp32", "protocol=lm_eval"]
        run_seqtool("eval-ppl", file, output, *settings, f"protocol.window={window or 'null'}")
        for line, value in zip(read_jsonl(output / "documents.jsonl"), expected, strict=True):
            label = f"{name}, window {window or 'default'}, length {line['tokens']:,}"
            checks.append(Check(label, -line["nll"], value, 1e-5, relative=True))
    return checks
