"""Run the real lm-eval on its own definition of a preset's task, with local rows as the data."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import datasets
import lm_eval.tasks
from lm_eval import evaluate
from lm_eval.api.task import ConfigurableTask
from lm_eval.tasks._yaml_loader import load_yaml

Rows = list[dict[str, Any]]

FILES = {
    "arc_easy": "arc/arc_easy",
    "arc_challenge": "arc/arc_challenge",
    "hellaswag": "hellaswag/hellaswag",
    "piqa": "piqa/piqa",
    "winogrande": "winogrande/default",
    "openbookqa": "openbookqa/openbookqa",
    "copa": "super_glue/copa/default",
    "boolq": "super_glue/boolq/default",
    "sciq": "sciq/sciq",
    "lambada_openai": "lambada/lambada_openai",
    "blimp": "blimp/{}",
    "mmlu": "mmlu/default/mmlu_{}",
}
_SUBJECT_COLUMNS = {"blimp": "UID", "mmlu": "subject"}


def definition(preset: str, subject: str | None = None) -> dict[str, Any]:
    folder = Path(lm_eval.tasks.__file__).parent
    return load_yaml(folder / f"{FILES[preset].format(subject)}.yaml")


def peer_samples(
    model: Any,
    preset: str,
    rows: Rows,
    pool: Rows | None = None,
    shots: int = 0,
    chat: bool = False,
    limit: int | None = None,
    **changes: Any,
) -> Rows:
    """lm-eval's sample for each row. Shots come from `pool`, or from the rows themselves."""
    column, samples = _SUBJECT_COLUMNS.get(preset), {}
    for subject in dict.fromkeys(row.get(column) for row in rows):
        config = definition(preset, subject)
        config.pop("tag", None)
        places = [index for index, row in enumerate(rows) if row.get(column) == subject]
        subset = datasets.Dataset.from_list([rows[index] for index in places])
        others = [row for row in pool or () if row.get(column) == subject]
        splits = dict.fromkeys(("train", "validation", "test", "dev"), subset)
        if others:
            splits["train"] = splits["dev"] = datasets.Dataset.from_list(others)
            config.setdefault("training_split", "train")
        else:
            config |= {"test_split": "test", "fewshot_split": "test"}
        config |= {"num_fewshot": shots, **changes}
        config["custom_dataset"] = lambda splits=splits, **_: datasets.DatasetDict(splits)
        task = ConfigurableTask(config=config)
        task.set_fewshot_seed(1234)
        chats = {"apply_chat_template": chat, "fewshot_as_multiturn": chat}
        results = evaluate(model, {config["task"]: task}, limit, bootstrap_iters=0, **chats)
        samples |= {
            places[sample["doc_id"]]: sample for sample in results["samples"][config["task"]]
        }
    return [samples[index] for index in sorted(samples)]


def logprobs_of(sample: dict[str, Any]) -> list[float]:
    return [logprob for logprob, _ in sample["filtered_resps"]]
