import json

from tests.cli import read_jsonl, seqtool

QUIZ = [
    {"question": "Sky?", "options": ["blue", "green", "café au lait"], "answer": 0},
    {"question": "Grass, mostly?", "options": ["blue", "green"], "answer": 1},
    {"question": "Snow?", "options": ["black", "a deep red", "white"], "answer": 2},
    {"question": "Coal?", "options": ["black", "white"], "answer": 0},
]
KEYS = ["task.prompt=Q: {{question}}\\nA:", "task.choices=options", "task.answer=answer"]


def outcome(model, folder, *settings):
    return seqtool("eval-tasks", f"model={model}", f"output.dir={folder}", *settings)


def evaluated(model, folder, *settings):
    """The tasks' results, and the lines of items.jsonl."""
    found = outcome(model, folder, *settings)
    assert found.code == 0, found.stderr
    results = json.loads((folder / "results.json").read_text())
    return results["tasks"], read_jsonl(folder / "items.jsonl")
