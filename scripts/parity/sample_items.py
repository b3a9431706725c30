"""Made-up rows for every preset, in the columns that the Hub's data sets have."""

from __future__ import annotations

from typing import Any

_THINGS = ["a kettle", "the café", "an owl", "two ladders", "naïve art", "the tide", "a rope"]
SUBJECTS = {"mmlu": ["anatomy", "high_school_physics"], "blimp": ["causative", "wh_island"]}


def sample_rows(preset: str, count: int, first: int = 0) -> list[dict[str, Any]]:
    """The rows of a preset with subjects take turns between two of them."""
    return [_row(preset, number) for number in range(first, first + count)]


def _row(preset: str, n: int) -> dict[str, Any]:
    things = [_THINGS[(n + step) % len(_THINGS)] for step in range(5)]
    question, subject = f"What lay in box {n}?", SUBJECTS.get(preset, ["", ""])[n % 2]
    labels = list("1234" if n % 5 == 1 else "ABCDE"[: 3 + n % 3])
    choices = {"text": things[: len(labels)], "label": labels}
    arc = {"id": f"q{n}", "choices": choices, "answerKey": labels[n % len(labels)]}
    rows: dict[str, dict[str, Any]] = {
        "arc_easy": arc | {"question": question},
        "arc_challenge": arc | {"question": question},
        "openbookqa": arc | {"question_stem": f"Box {n} holds"},
        "piqa": {"goal": question, "sol1": things[0], "sol2": f"{things[1]} ", "label": n % 2},
        "hellaswag": {
            "activity_label": "Packing",
            "ctx_a": f"[header] How to fill box {n} [title] Open it. [step]  Look inside.",
            "ctx_b": "" if n % 2 else "THEN she",
            "endings": [f" [substeps] adds {thing} [title] Close it. " for thing in things[:4]],
            "label": str(n % 4),
        },
        "winogrande": {
            "sentence": f"Ann lent box {n} to Bo, so _ had one fewer.",
            "option1": "Ann",
            "option2": "Bo",
            "answer": str(1 + n % 2),
        },
        "copa": {
            "premise": f"Box {n} fell over. ",
            "question": ["cause", "effect"][n % 2],
            "choice1": f"It held {things[0]}.",
            "choice2": "Éva picked it up.",
            "label": n // 2 % 2,
        },
        "boolq": {"passage": f"Box {n} is red.", "question": "is it red", "label": n % 2},
        "sciq": {
            "support": "" if n % 2 else f"  Box {n} is heavy.",
            "question": question,
            "correct_answer": things[0],
            **{f"distractor{number}": things[number] for number in (1, 2, 3)},
        },
        "lambada_openai": {"text": f'"Box {n},"  she said.\nIt held {things[0]}'},
        "blimp": {
            "sentence_good": f"Box {n} holds {things[0]}.",
            "sentence_bad": f"Box {n} hold {things[0]}.",
            "UID": subject,
        },
        "mmlu": {
            "question": f" {question} ",
            "choices": things[:4],
            "answer": n % 4,
            "subject": subject,
        },
    }
    return rows[preset]
