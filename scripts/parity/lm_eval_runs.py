"""A mixed list of tasks through lm-eval's command line, and `compare` on what it writes.

The stock `hf` model runs in the peers' environment. The bootstrap shares no code with seqtool.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from scripts.bench.inputs import GPT2, MODELS, fetch_model, public_file, read_jsonl
from scripts.bench.markdown import progress
from scripts.bench.processes import PEERS_PYTHON, ROOT
from scripts.parity.checks import Check
from scripts.parity.sample_tasks import NAMES, mean_metric, write_task, write_tasks

_BLIMP_PAIRS = 300
_RESAMPLES = 20_000


def mixed_tasks(data: Path, scratch: Path) -> list[Check]:
    write_tasks(scratch)
    write_task(
        scratch,
        "agreement",
        read_jsonl(public_file(data, "blimp_anaphor_gender.jsonl"))[:_BLIMP_PAIRS],
        output_type="multiple_choice",
        doc_to_text="",
        doc_to_choice="{{[sentence_good, sentence_bad]}}",
        doc_to_target=0,
        metric_list=[mean_metric("acc")],
    )
    model = MODELS["distilgpt2"]
    stock = [str(PEERS_PYTHON), "-m", "lm_eval", "--model", "hf"]
    back_end = ["-m", "seqtool.lm_eval", "--model", "seqtool"]
    torchrun = [sys.executable, str(ROOT / "scripts/loopback_torchrun.py"), "--nproc-per-node=2"]
    expected = _evaluate(stock, model, scratch / "stock")
    one_rank = _evaluate([sys.executable, *back_end], model, scratch / "one")
    two_ranks = _evaluate([*torchrun, *back_end], model, scratch / "two")
    larger = _evaluate(stock, GPT2, scratch / "larger")
    return [
        *_back_end_checks("one rank", one_rank, expected),
        *_back_end_checks("two ranks", two_ranks, expected),
        *_compare_checks(expected, larger),
    ]


def _evaluate(command: list[str], model: str, output: Path) -> Path:
    """Run the tasks, and return the one results file that this must write."""
    progress(f"lm-eval, {output.name}")
    fetch_model(model)
    flags = ["--model_args", f"pretrained={model},dtype=float32", "--device", "cpu"]
    flags += ["--include_path", ".", "--tasks", ",".join([*NAMES, "agreement"])]
    flags += ["--batch_size", "8", "--log_samples", "--output_path", output.name]
    _run([*command, *flags], output.parent)
    (results,) = output.rglob("results_*.json")
    return results


def _run(command: list[str], folder: Path) -> str:
    settings = {"HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(ROOT)}
    settings["HF_DATASETS_CACHE"] = str(folder / "datasets")
    ended = subprocess.run(
        command, cwd=folder, env=os.environ | settings, capture_output=True, text=True
    )
    if ended.returncode:
        raise SystemExit(f"{' '.join(command)} failed:\n{ended.stderr[-4000:]}")
    return ended.stdout


def _figures(results: Path) -> dict[tuple[str, str], float]:
    """Each figure of each task and group, by their name and "<metric>,<filter>"."""
    figures = {}
    for name, result in json.loads(results.read_text())["results"].items():
        for key, value in result.items():
            if "," in key and "_stderr" not in key:
                figures[name, key] = value
    return figures


def _samples(results: Path, task: str) -> list[dict[str, Any]]:
    (path,) = results.parent.glob(f"samples_{task}_2*.jsonl")
    return sorted(read_jsonl(path), key=lambda line: line["doc_id"])


def _back_end_checks(name: str, found: Path, expected: Path) -> Iterator[Check]:
    figures = _figures(found)
    for (task, key), value in _figures(expected).items():
        is_count = key.startswith(("acc", "exact_match"))
        allowed = 1e-12 if is_count else 1e-4
        yield Check(f"{name}: {task}, {key}", figures[task, key], value, allowed, not is_count)
    texts = [[line["resps"] for line in _samples(run, "answers")] for run in (found, expected)]
    equal = sum(ours == theirs for ours, theirs in zip(*texts, strict=True))
    yield Check(f"{name}: lines with an equal generated text", equal, len(texts[1]))


def _compare_checks(first: Path, other: Path) -> Iterator[Check]:
    command = [sys.executable, "-m", "seqtool", "compare", "--json", "--no-page"]
    shown = _run([*command, str(first.parents[1]), str(other.parents[1])], first.parent)
    (comparison,) = json.loads(shown)["comparisons"]
    results = comparison["tasks"] | comparison["groups"]
    other_figures = _figures(other)
    random = np.random.default_rng(0)
    for (name, stored_key), value in _figures(first).items():
        result = results[name]
        key = stored_key.removesuffix(",none")
        title = f"compare: {name}, {key}"
        if name == "texts":
            yield Check(f"{title}, named as not paired", key in result["unpaired"], True)
            continue
        yield Check(f"{title}, first mean", result[f"{key}_baseline"], value, 1e-12)
        yield Check(f"{title}, second mean", result[key], other_figures[name, stored_key], 1e-12)

        tasks = ["quiz_short", "quiz_long"] if name == "quiz" else [name]
        changes = [_values(other, t, stored_key) - _values(first, t, stored_key) for t in tasks]
        if key != "acc_norm":  # The group weighs its tasks alike for that one alone.
            changes = [np.concatenate(changes)]
        resampled = [random.choice(part, (_RESAMPLES, len(part))).mean(1) for part in changes]
        ends = np.quantile(np.mean(resampled, 0), [0.025, 0.975])
        # Where few items flip, a bootstrap is too narrow, by up to 1.96 ** 2 items on each side.
        allowed = np.mean([1.96**2 / len(part) for part in changes])
        if key == "gold_probability":
            allowed = 0.1 * (ends[1] - ends[0])
        for side, ours, end in zip(
            ("lower", "upper"), result[f"{key}_difference_ci"], ends, strict=True
        ):
            yield Check(f"{title}, {side} end against a bootstrap", ours, end, allowed)


def _values(results: Path, task: str, stored_key: str) -> Any:
    metric, filter_name = stored_key.split(",")
    lines = _samples(results, task)
    return np.array([line[metric] for line in lines if line["filter"] == filter_name], float)
