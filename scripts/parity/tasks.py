"""eval-tasks and the model for lm-eval, against the real lm-eval and GPT-2's published results."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from heapq import nlargest
from pathlib import Path
from typing import Any

from scripts.bench.inputs import MODELS, fetch_model, public_file, read_jsonl, write_jsonl
from scripts.bench.markdown import progress
from scripts.bench.processes import run_seqtool
from scripts.parity.checks import Check
from scripts.parity.sample_items import sample_rows

Rows = list[dict[str, Any]]

PUBLIC = {
    "arc_easy": "tasks/arc_easy_val.jsonl",
    "arc_challenge": "tasks/arc_challenge_val.jsonl",
    "hellaswag": "tasks/hellaswag_val_first500.jsonl",
    "piqa": "tasks/piqa_val.jsonl",
    "winogrande": "tasks/winogrande_val.jsonl",
    "openbookqa": "tasks/openbookqa_val.jsonl",
    "copa": "tasks/copa_val.jsonl",
    "boolq": "tasks/boolq_val_first200.jsonl",
    "lambada_openai": "lambada_test.jsonl",
    "blimp": "blimp_anaphor_gender.jsonl",
}
MADE_UP = ("sciq", "mmlu")
# A name, then the model, shots, whether to chat, and how many items of each task are scored.
MODES = [
    ("no shots", MODELS["distilgpt2"], 0, False, 20),
    ("five fresh shots", MODELS["distilgpt2"], 5, False, 4),
    ("chat template", "HuggingFaceTB/SmolLM2-135M-Instruct", 0, True, 6),
]
_LONGEST = 6  # items of each task
_READY_MADE = ["task.prompt={{query}}", "task.choices=choices", "task.answer=gold"]
# GPT-2's right items, as others have published them from lm-eval.
PUBLISHED = [
    ("tasks/arc_challenge_test.jsonl", _READY_MADE, {"acc": 223, "acc_norm": 266}),
    (PUBLIC["piqa"], ["task=piqa"], {"acc": 1156, "acc_norm": 1149}),
    (PUBLIC["winogrande"], ["task=winogrande"], {"acc": 654}),
]


def published_tasks(data: Path, scratch: Path) -> list[Check]:
    model, checks = "openai-community/gpt2", []
    fetch_model(model)
    for name, task, expected in PUBLISHED:
        file = public_file(data, name)
        run_seqtool(
            "eval-tasks", file, scratch / file.stem, f"model={model}", "precision=fp32", *task
        )
        (task_result,) = json.loads((scratch / file.stem / "results.json").read_text())[
            "tasks"
        ].values()
        for key, right in expected.items():
            checks.append(Check(f"{file.stem}, right by {key}", task_result["right"][key], right))
    return checks


def task_scores(data: Path, scratch: Path) -> list[Check]:
    """Each preset's first items, by eval-tasks, by lm-eval, and by lm-eval on seqtool's engine."""
    from lm_eval.models.huggingface import HFLM

    from scripts.parity.lm_eval_tasks import logprobs_of, peer_samples
    from seqtool.lm_eval import SeqtoolLM

    checks, sets = [], dict(_sets(data))
    files = {name: write_jsonl(scratch / f"{name}.jsonl", rows) for name, rows in sets.items()}
    for number, (mode, model, shots, chat, limit) in enumerate(MODES):
        fetch_model(model)
        output = scratch / str(number)
        settings = [f"model={model}", "precision=fp32", f"data.limit={limit}"]
        settings += _settings(list(sets), shots, chat)
        run_seqtool(
            "eval-tasks", None, output, *settings, *(f"data.sets.{n}={files[n]}" for n in sets)
        )
        lines = read_jsonl(output / "items.jsonl")
        peer = HFLM(model, device="cpu", dtype="float32")
        back_end = SeqtoolLM(model, device="cpu", precision="fp32")
        for name, rows in sets.items():
            progress(f"{mode}, {name}")
            ours = [line for line in lines if line["task"] == name]
            peer_lines, through = (
                peer_samples(tool, name, rows, None, shots, chat, limit, fewshot_config=None)[
                    :limit
                ]
                for tool in (peer, back_end)
            )
            for who, scored, logprobs in (
                ("eval-tasks", ours, [line["logprobs"] for line in ours]),
                ("back end", through, list(map(logprobs_of, through))),
            ):
                gap = _largest_gap(logprobs, map(logprobs_of, peer_lines))
                checks.append(Check(f"{mode}, {name}, {who}: largest gap", gap, 0, 1e-3))
                for key in (key for key in ("acc", "acc_norm") if key in peer_lines[0]):
                    counts = (sum(tool[key] for tool in side) for side in (scored, peer_lines))
                    checks.append(Check(f"{mode}, {name}, {who}: right by {key}", *counts))
    return checks


def longest_items(data: Path, scratch: Path) -> list[Check]:
    """Against lm-eval with an fp64 softmax: on a CPU, its fp32 one errs by 2e-5 for each token."""
    from lm_eval.models.huggingface import HFLM

    from scripts.parity.lm_eval_tasks import logprobs_of, peer_samples

    model, checks = MODELS["distilgpt2"], []
    fetch_model(model)
    sets = {name: nlargest(_LONGEST, rows, lambda row: len(str(row))) for name, rows in _sets(data)}
    files = [f"data.sets.{n}={write_jsonl(scratch / f'{n}.jsonl', sets[n])}" for n in sets]
    settings = [f"model={model}", "precision=fp32", *_settings(list(sets), 0, False)]
    run_seqtool("eval-tasks", None, scratch / "run", *settings, *files)
    lines = read_jsonl(scratch / "run" / "items.jsonl")
    peer = HFLM(model, device="cpu", dtype="float32", softmax_dtype="float64")
    for name, rows in sets.items():
        ours = [line["logprobs"] for line in lines if line["task"] == name]
        gap = _largest_gap(ours, map(logprobs_of, peer_samples(peer, name, rows)))
        checks.append(Check(f"{name}: largest gap", gap, 0, 1e-3))
    return checks


def _largest_gap(our_scores: Iterable[list[float]], peer_scores: Iterable[list[float]]) -> float:
    items = zip(our_scores, peer_scores, strict=True)
    return max(abs(a - b) for both in items for a, b in zip(*both, strict=True))


def task_tokens(data: Path, scratch: Path) -> list[Check]:
    """Every request of every file, as token ids. No model runs, so it takes whole files."""
    from lm_eval.models.huggingface import HFLM

    from scripts.parity.lm_eval_tasks import peer_samples

    class Listener(HFLM):
        def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[Any]:
            heard.extend((context, scored) for _, context, scored in requests)
            return [(0.0, False)] * len(requests)

    checks = []
    for mode, model, shots, chat, _ in [*MODES, ("chat with five shots", MODES[-1][1], 5, True, 0)]:
        peer = Listener(model, device="cpu")
        for name, rows in _sets(data):
            heard: list[tuple[list[int], list[int]]] = []
            peer_samples(peer, name, rows, None, shots, chat, fewshot_config=None)
            longest = peer.max_length + 1
            peer_sequences = [
                ((context + scored)[-longest:], len(scored)) for context, scored in heard
            ]
            our_sequences = _sequences(
                model, name, write_jsonl(scratch / "rows.jsonl", rows), shots, chat
            )
            equal = sum(a == b for a, b in zip(our_sequences, peer_sequences, strict=True))
            checks.append(Check(f"{mode}, {name}: equal requests", equal, len(peer_sequences)))
    return checks


def _sets(data: Path) -> Iterator[tuple[str, Rows]]:
    for name, file in PUBLIC.items():
        rows = read_jsonl(public_file(data, file))
        if name == "boolq":  # as in SuperGLUE's copy, which lm-eval reads
            rows = [row | {"label": int(row["answer"])} for row in rows]
        yield name, rows
    for name in MADE_UP:  # lm-eval takes one subject after the other
        yield name, sorted(sample_rows(name, 48), key=lambda row: row.get("subject", ""))


def _settings(names: list[str], shots: int, chat: bool) -> list[str]:
    settings = [f"task=[{','.join(names)}]", f"task.shots={shots}", f"task.chat={chat}"]
    if shots:
        settings.append("task.shot_order=fresh")
    return settings


def _sequences(model: str, name: str, file: Path, shots: int, chat: bool) -> list[Any]:
    """Each choice's ids, and how many of them are scored."""
    from seqtool.config import Config, DataConfig, ModelConfig, TaskConfig
    from seqtool.data.tokenize.vocabulary import load_vocabulary
    from seqtool.models.resolve import resolve_model
    from seqtool.prepare.inputs import open_tasks
    from seqtool.prepare.job import Job
    from seqtool.runtime.world import World
    from seqtool.tasks.definitions import tasks_of

    rules = TaskConfig([name], shots=shots, shot_order="fresh", chat=chat)
    (task,) = open_tasks(tasks_of(rules, DataConfig(str(file))), Job(World(), Path()))
    loader = task.loader(load_vocabulary(resolve_model(ModelConfig(model))), Config())
    examples = (e for block in loader.blocks(World()) for r in block for e in r.examples())
    return [(example.tokens.tolist(), example.num_targets) for example in examples]
