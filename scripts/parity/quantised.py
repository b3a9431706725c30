"""SmolLM2-135M, quantised by llama.cpp, as eval-ppl and llama-perplexity each judge it.

Two things part the tools, and each is taken out in turn. llama.cpp rounds as it computes, so it
also scores the same weights in F32, with an F32 cache. And it reads the original's log-probs from
a file that holds them roughly, so the effect of that file is computed from full logits.

That file has 16 bits for each log-prob, down to 16 nats below the likeliest token's, and the KL
skips those below -16. So a very surprising token costs the original too little, which for Q8_0 is
most of the perplexity ratio that llama.cpp reports.

Quantised kernels play no part here, because conda-forge's build multiplies large batches in F32
through BLAS. Builds without BLAS, and small batches, also quantise the activations.
"""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import numpy as np

from scripts.bench.inputs import MODELS, fetch_model, public_file
from scripts.bench.markdown import paragraph, progress, table
from scripts.bench.processes import run_seqtool
from scripts.parity import llama_cpp
from scripts.parity.checks import Check

MODEL = MODELS["SmolLM2-135M"]
KINDS = ("Q8_0", "Q4_K_M")
WINDOW, CHUNKS = 512, 4
STORED_RANGE = 16.0  # nats below the likeliest token, in 16 bits; KL skips log-probs below -16
# llama.cpp prints a correlation to 1e-4 and a share to 1e-5. One stored step is 2.4e-4 nats.
ALLOWED = {"loss_correlation": 1e-4, "kl": 5e-6, "percentiles": 2.5e-4, "other": 2e-5}
PERPLEXITIES = ("model_perplexity", "perplexity", "perplexity_difference")

Figures = dict[str, float]


def quantised_copies(data: Path, scratch: Path) -> list[Check]:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from scripts.parity.gguf_writer import write_dequantised, write_gguf

    folder = fetch_model(MODEL)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    original = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    whole = public_file(data, "wiki.test.raw").read_text(encoding="utf-8")
    ids = tokenizer.encode(whole[:20_000])[: WINDOW * CHUNKS + 20]  # both tools drop the tail
    text = scratch / "wiki.txt"
    text.write_text(tokenizer.decode(ids), encoding="utf-8")
    chunks = np.reshape(ids[: WINDOW * CHUNKS], (CHUNKS, WINDOW))
    split = {"tokenizer.ggml.pre": "smollm"}
    source = write_gguf(scratch / "F32.gguf", original, tokenizer, metadata=split)
    base, base_logprobs = scratch / "base.kld", _log_probs(original, chunks)
    saving = (*llama_cpp.F32_CACHE, "--kl-divergence-base", base)
    own_perplexity = llama_cpp.perplexity(source, text, WINDOW, *saving)

    checks = []
    for kind in KINDS:
        progress(kind)
        file = llama_cpp.quantise(source, scratch / f"{kind}.gguf", kind)
        wide = write_dequantised(file, scratch / "wide.gguf")
        measured = _eval_ppl(file, text, scratch / kind)
        in_f32 = llama_cpp.kl_report(wide, base, WINDOW, *llama_cpp.F32_CACHE)
        copy = AutoModelForCausalLM.from_pretrained(scratch, gguf_file=wide.name)
        copy_logprobs, targets = _log_probs(copy, chunks), chunks[:, WINDOW // 2 + 1 :].ravel()
        exact, rough = (
            _figures(copy_logprobs, base_logprobs, targets, stored) for stored in (False, True)
        )
        expected = {key: value - (rough[key] - exact[key]) for key, value in in_f32.items()}
        columns = {
            "seqtool": measured,
            "llama.cpp": llama_cpp.kl_report(file, base, WINDOW),
            "with an F32 cache": llama_cpp.kl_report(file, base, WINDOW, *llama_cpp.F32_CACHE),
            "and F32 weights": in_f32,
            "less its file's effect": expected,
        }
        paragraph(f"{kind}, on {len(targets):,} tokens:")
        table(["", *columns], ([k, *(f"{c[k]:.6f}" for c in columns.values())] for k in in_f32))
        # The correction must stay small, or it could hide a fault.
        checks.append(Check(f"{kind}: kl, uncorrected", measured["kl"], in_f32["kl"], 0.01, True))
        checks += _checks(kind, measured, expected)
    name = "the original's perplexity, before it is stored"
    return [*checks, Check(name, measured["perplexity"], own_perplexity, 2e-5, relative=True)]


def _checks(kind: str, measured: Figures, expected: Figures) -> list[Check]:
    """Of each list of percentiles, the one that differs most."""
    checks: dict[str, Check] = {}
    for key, value in expected.items():
        group, _, level = key.partition("/")
        allowed = ALLOWED.get("percentiles" if level else key, ALLOWED["other"])
        allowed *= expected["perplexity"] if key in PERPLEXITIES else 1
        check = Check(f"{kind}: {key}", measured[key], value, allowed)
        checks[group] = max(checks.get(group, check), check, key=lambda candidate: candidate.gap)
    return list(checks.values())


def _eval_ppl(file: Path, text: Path, output: Path) -> Figures:
    settings = (f"model={file}", f"reference={MODEL}", "protocol=llama_cpp", "precision=fp32")
    run_seqtool("eval-ppl", text, output, *settings)
    overall = json.loads((output / "results.json").read_text())["overall"]
    figures = {"model_perplexity": overall["perplexity"]}
    for key, value in overall["reference"].items():
        is_list = isinstance(value, dict)
        figures |= (
            {f"{key}/{index}": entry for index, entry in value.items()} if is_list else {key: value}
        )
    return figures


def _log_probs(model: Any, chunks: np.ndarray) -> np.ndarray:
    """[targets, V] from plain forward passes."""
    import torch

    with torch.no_grad():
        logits = (model(torch.tensor(ids)[None]).logits[0, WINDOW // 2 : -1] for ids in chunks)
        return np.concatenate(
            [chunk_logits.double().log_softmax(-1).numpy() for chunk_logits in logits]
        )


def _figures(
    copy_logprobs: np.ndarray, base_logprobs: np.ndarray, targets: np.ndarray, stored: bool
) -> Figures:
    """`stored` first rounds the original's log-probs as llama.cpp's file does."""
    if stored:
        top = base_logprobs.max(1, keepdims=True)
        floor = np.maximum(base_logprobs.min(1, keepdims=True), top - STORED_RANGE)
        step = (top - floor) / 65535
        base_logprobs = floor + step * np.rint((base_logprobs - floor).clip(0) / step)
    counted = base_logprobs > (-STORED_RANGE if stored else -np.inf)
    kl = (np.exp(base_logprobs) * (base_logprobs - copy_logprobs)).sum(1, where=counted)
    a, b = (
        -logprobs[np.arange(len(targets)), targets] for logprobs in (copy_logprobs, base_logprobs)
    )
    change, ours_is, theirs_is = np.exp(-a) - np.exp(-b), np.exp(a.mean()), np.exp(b.mean())
    figures = {
        "model_perplexity": ours_is,
        "perplexity": theirs_is,
        "loss_correlation": np.corrcoef(a, b)[0, 1],
        "loss_difference": (a - b).mean(),
        "perplexity_ratio": ours_is / theirs_is,
        "perplexity_difference": ours_is - theirs_is,
        "kl": kl.mean(),
        "probability_change": change.mean(),
        "probability_change_rms": np.sqrt((change**2).mean()),
        "top1_agreement": (copy_logprobs.argmax(1) == base_logprobs.argmax(1)).mean(),
    }
    for level in (0, 0.1, 1, 5, 10, 25, 50, 75, 90, 95, 99, 99.9, 100):
        name = {0: "min", 100: "max"}.get(level, level)
        figures[f"kl_percentiles/{name}"] = np.percentile(kl, level)
        figures[f"probability_change_percentiles/{name}"] = np.percentile(change, level)
    return figures
