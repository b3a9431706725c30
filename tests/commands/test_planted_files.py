"""With default settings, no command changes or removes a user's file, whatever its name.

The names are not listed here. They are whatever the commands write into an empty folder, so a new
kind of output is covered as soon as it exists.
"""

import os
import random
import shutil
from pathlib import Path

import pytest

from seqtool.runs.outputs import TOKEN_FILES, TOKEN_INDEXES
from tests.cli import command_line, write_jsonl
from tests.training import plain

# A finished run has removed these, or writes them only after damage.
PASSING_NAMES = [
    "progress-eval.sqlite",
    "progress-tasks.sqlite",
    "progress-score.sqlite",
    "progress-reference.sqlite",
    "eval.html",
    "tasks.html",
    "check.html",
    "scores.html",
    "documents.jsonl.damaged",
    "scores.jsonl.damaged",
    "report.html.old",
    "run.old",
]
# What a user's file may hold: anything, or something that looks like seqtool's file of that name.
CONTENTS = {
    ".json": '{\n  "mine": %d\n}\n',
    ".jsonl": '{"step": %d, "mine": true}\n',
    ".yaml": "mine: %d\n",
    ".csv": "index,mine\n0,%d\n",
    ".html": "<!doctype html><title>Mine</title>%d",
}


class Bench:
    """The inputs, and a command line for each kind of run."""

    def __init__(self, folder):
        self.model = plain.save_model(folder / "llama")
        self.pairs = write_jsonl(folder / "pairs.jsonl", plain.pairs(4))
        self.rough = write_jsonl(folder / "rough.jsonl", [{"text": "w4 w5"}, {"text": 1}])
        quiz = [{"q": f"w{n}", "c": ["w9", "w10"], "a": n % 2} for n in range(3, 7)]
        self.quiz = write_jsonl(folder / "quiz.jsonl", quiz)
        self.source = folder / "source"
        assert command_line(*self.line("train", self.source)).code == 0

    def line(self, kind, out):
        model, data = f"model={self.model}", f"+data={self.pairs}"
        train = ["train", data, "train.batch_size=2", "train.schedule=constant"]
        valid = [f"train.valid.dev={self.pairs}", "train.keep_best=true"]
        task = [f"+data={self.quiz}", "task.prompt=q", "task.choices=c", "task.answer=a"]
        lines = {
            "check": ["collate-check", model, f"+data={self.rough}", "check.write_clean=true"],
            "eval": ["eval-ppl", model, data],
            "tasks": ["eval-tasks", model, *task],
            "score": ["score-logprobs", model, data, "output.table=csv"],
            "train": [*train, model],
            "dpo": [*train, model, "objective=dpo", *valid],
            "lora": [*train, f"model={self.source}/model", "train.lora.rank=2"],
            "export": ["export", f"model={self.source}/model"],
            "sweep": ["eval-ppl", "-m", model, data, "protocol.window=8,16"],
        }
        # An export wants a folder to itself.
        return [*lines[kind], f"output.dir={out / 'release' if kind == 'export' else out}"]


KINDS = ["check", "eval", "tasks", "score", "train", "dpo", "lora", "export", "sweep"]
TRAINING = ["train", "dpo", "lora"]


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    return Bench(tmp_path_factory.mktemp("inputs"))


@pytest.fixture(scope="module")
def names(bench, tmp_path_factory):
    """For each kind of run, all that it writes: files, folders and links."""
    written = {}
    for kind in KINDS:
        out = tmp_path_factory.mktemp(kind)
        outcome = command_line(*bench.line(kind, out))
        assert outcome.code == (1 if kind == "check" else 0), outcome.stderr
        paths = [path.relative_to(out) for path in out.rglob("*")]
        # Inside the token store's two folders, every name is a hash, and a damaged file is rebuilt.
        paths = [path for path in paths if not {TOKEN_FILES, TOKEN_INDEXES} & {*path.parent.parts}]
        written[kind] = sorted(path.as_posix() for path in paths)
    return written


def plant(file, planted):
    """Put a user's file here, unless something is in the way, and note its content."""
    if os.path.lexists(file) or any(parent.is_file() for parent in file.parents):
        return
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(CONTENTS.get(file.suffix, "mine %d") % len(planted))
    planted[file] = file.read_bytes()


def run_past_refusals(line, top, planted, asked_for):
    """Run a command. Where a refusal names planted files, move them as a user would, and repeat."""
    while True:
        outcome = command_line(*line)
        assert "Traceback" not in outcome.stderr, outcome.stderr
        for file, content in (planted | asked_for).items():
            assert file.is_file() and file.read_bytes() == content, (file, line, outcome.stderr)
        words = {word.strip(".,:'") for word in outcome.stderr.split()} - {str(top)}
        named = [file for file in planted if words & {str(file), *map(str, file.parents)}]
        if outcome.code != 2 or not named:
            return outcome
        for file in named:
            del planted[file]
            file.unlink()
            for folder in file.parents:
                if folder != top and not any(folder.iterdir()):
                    folder.rmdir()


@pytest.mark.parametrize("kind", KINDS)
def test_a_file_under_each_name_survives_until_the_command_runs(bench, names, tmp_path, kind):
    planted = {}
    for name in sorted(names[kind] + PASSING_NAMES, reverse=True):
        plant(tmp_path / name, planted)
    outcome = run_past_refusals(bench.line(kind, tmp_path), tmp_path, planted, {})
    assert outcome.code == (1 if kind == "check" else 0), outcome.stderr
    assert planted


@pytest.mark.parametrize("seed", range(3))
def test_random_sequences_of_commands_lose_nothing(bench, names, tmp_path, seed):
    rng = random.Random(seed)
    training = TRAINING[seed % len(TRAINING)]
    kinds = [*(kind for kind in KINDS if kind not in TRAINING), *[training] * 5]
    every_name = sorted({name for kind in kinds for name in names[kind]} | {*PASSING_NAMES})
    planted, asked_for, steps = {}, {}, 0
    for _ in range(14):
        for name in rng.sample(every_name, 7):
            plant(tmp_path / name, planted)
        kind = rng.choice(kinds)
        if not steps:  # train would refuse to replace the page of an evaluation that came first.
            kind = training
        line = bench.line(kind, tmp_path)
        if kind == training:
            wanted = max(2, steps + rng.choice([0, 1, 2]))
            line.append(f"train.steps={wanted}")
            if not steps:  # Nobody repeats these when they make a run longer.
                line += ["train.save_every=1", "train.keep_checkpoints=all"]
        outcome = run_past_refusals(line, tmp_path, planted, asked_for)
        if kind == training and outcome.code == 0:
            steps = wanted
            for step in range(1, steps + 1):
                weights = tmp_path / f"checkpoints/step-{step:06d}/__0_0.distcp"
                asked_for.setdefault(weights, weights.read_bytes())
    assert len(planted) > 10 and len(asked_for) > 2


@pytest.mark.parametrize("kind", ["check", "eval", "tasks", "score", "dpo", "lora", "sweep"])
def test_a_users_edit_of_each_output_is_still_somewhere_after_a_rerun(bench, tmp_path, kind):
    first = tmp_path / "first"
    command_line(*bench.line(kind, first))
    out, longer = tmp_path / "run", ["train.epochs=2"] * (kind in TRAINING)
    for file in sorted(first.glob("*.*")):
        if not file.is_file() or not file.stat().st_size:
            continue
        shutil.copytree(first, out, symlinks=True)
        edited = file.read_bytes() + b"\nA note of mine.\n"
        (out / file.name).write_bytes(edited)
        outcome = command_line(*bench.line(kind, out), *longer)
        assert "Traceback" not in outcome.stderr, outcome.stderr
        kept = [path.read_bytes() for path in filter(Path.is_file, out.rglob(f"{file.name}*"))]
        assert edited in kept, (file.name, outcome.stderr)
        shutil.rmtree(out)
