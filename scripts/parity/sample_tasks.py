"""Task files for lm-eval on seqtool's sample data, with each kind of request and of metric.

Their paths are relative, so lm-eval must run in the folder that holds them.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import yaml

from scripts.bench.inputs import read_jsonl, write_jsonl

SAMPLES = Path(__file__).resolve().parents[2] / "conf" / "samples"
NAMES = ["quiz", "answers", "belief", "texts"]

_GOLD = "['A', 'B', 'C', 'D'].index(answer)"
_CHOOSING = {
    "output_type": "multiple_choice",
    "doc_to_text": "Question: {{question}}\nAnswer:",
    "doc_to_choice": "options",
    "doc_to_target": "{{" + _GOLD + "}}",
}
_GOLD_PROBABILITY = """import math


def gold_probability(doc, results):
    shares = [math.exp(logprob) for logprob, _ in results]
    return {"gold_probability": shares["ABCD".index(doc["answer"])] / sum(shares)}
"""


def write_tasks(folder: Path) -> None:
    """Write a group of two quizzes, a generative task, a mean of floats, and a perplexity."""
    quiz = read_jsonl(SAMPLES / "sample-quiz.jsonl")
    accuracies = [mean_metric("acc"), mean_metric("acc_norm")]
    write_task(folder, "quiz_short", quiz[:6], metric_list=accuracies, **_CHOOSING)
    write_task(folder, "quiz_long", quiz[6:], metric_list=accuracies, **_CHOOSING)
    means = [{"metric": "acc"}, {"metric": "acc_norm", "weight_by_size": False}]
    group = {"group": "quiz", "task": ["quiz_short", "quiz_long"], "aggregate_metric_list": means}
    (folder / "quiz.yaml").write_text(yaml.safe_dump(group))

    first = {"function": "take_first"}
    write_task(
        folder,
        "answers",
        quiz,
        output_type="generate_until",
        doc_to_text="{{question}} {{options | join(' or ')}}?\nAnswer:",
        doc_to_target="{{options[" + _GOLD + "]}}",
        num_fewshot=2,
        fewshot_split="test",
        generation_kwargs={"until": ["\n"], "max_gen_toks": 3, "do_sample": False},
        filter_list=[
            {"name": "whole", "filter": [{"function": "remove_whitespace"}, first]},
            {"name": "word", "filter": [{"function": "regex", "regex_pattern": r"\w+"}, first]},
        ],
        metric_list=[mean_metric("exact_match")],
    )

    (folder / "belief.py").write_text(_GOLD_PROBABILITY)
    write_task(folder, "belief", quiz, metric_list=[mean_metric("gold_probability")], **_CHOOSING)
    with (folder / "belief.yaml").open("a") as file:
        file.write("process_results: !function belief.gold_probability\n")

    write_task(
        folder,
        "texts",
        read_jsonl(SAMPLES / "sample.jsonl")[:3],
        output_type="loglikelihood_rolling",
        doc_to_text="",
        doc_to_target="{{text}}",
        metric_list=[{"metric": "word_perplexity"}, {"metric": "bits_per_byte"}],
    )


def mean_metric(name: str) -> dict[str, Any]:
    return {"metric": name, "aggregation": "mean", "higher_is_better": True}


def write_task(folder: Path, name: str, rows: list[dict[str, Any]], **settings: Any) -> None:
    write_jsonl(folder / f"{name}.jsonl", rows)
    data = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": f"{name}.jsonl"}}}
    task = {"task": name, "test_split": "test", **data, **settings}
    (folder / f"{name}.yaml").write_text(yaml.safe_dump(task))
