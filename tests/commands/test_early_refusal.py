"""A changed rerun is refused before the slow imports, and only if the full check would refuse."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from seqtool.runs.identity import RunIdentity
from tests.cli import seqtool, write_jsonl
from tests.training import plain

PAIRS = ["+data=pairs.jsonl", "model=base"]
TASK = ["model=base", "+data=quiz.jsonl", "task.prompt=q", "task.choices=c", "task.answer=a"]
TWO_SETS = ["model=base", "data.sets.a=pairs.jsonl", "data.sets.b=quiz.jsonl", "data.limit=3"]
PROGRAM = """
import sys
from seqtool.cli.main import run
code = run(sys.argv[1:])
print(code, *{"torch", "transformers"} & set(sys.modules))
"""


@pytest.fixture(autouse=True)
def inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plain.save_model("base")
    write_jsonl(Path("pairs.jsonl"), plain.pairs(4))
    items = [{"q": f"w{n}", "text": "w3 w4", "c": ["w4", "w5"], "a": 0} for n in range(3, 8)]
    write_jsonl(Path("quiz.jsonl"), items)


def refused_early(*arguments):
    command = [sys.executable, "-c", PROGRAM, *arguments, "output.dir=out"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout == "2\n", done.stderr
    return done.stderr


@pytest.mark.parametrize(
    ("first", "change"),
    [
        (["eval-ppl", *PAIRS], "protocol.window=8"),
        (["eval-tasks", *TASK], "task.shots=1"),
        (["score-logprobs", *PAIRS], "score.top_k=2"),
        (["train", *PAIRS, "train.steps=2"], "train.batch_size=2"),
    ],
)
def test_other_settings_data_and_weights_are_refused_without_torch(first, change):
    assert seqtool(*first, "output.dir=out").code == 0
    plain.save_model("base", seed=1)
    for path in Path().glob("*.jsonl"):
        path.write_text(path.read_text().replace("w5", "w6"))
    message = refused_early(*first, change)
    assert all(f"  {key}: was" in message for key in ("model", "data", change.partition("=")[0]))


def test_another_commands_result_is_refused_without_torch():
    assert seqtool("eval-ppl", *PAIRS, "output.dir=out").code == 0
    assert "another command's result" in refused_early("eval-tasks", *TASK)


@pytest.mark.parametrize(
    "arguments",
    [
        ["eval-ppl", *TWO_SETS, "data.columns.id=q", "reference=base", "reference.precision=bf16"],
        ["eval-ppl", *PAIRS, "data.max_length=16", "data.truncate=right", "protocol=lm_eval"],
        ["eval-ppl", *PAIRS, "protocol.window=8", "protocol.stride=4", "data.format=jsonl"],
        ["eval-tasks", *TASK, "task.shots=1", "data.max_length=16", "device=cpu"],
        ["score-logprobs", *PAIRS, "output.keep=[prompt]", "score.entropy=true", "precision=bf16"],
        ["train", *PAIRS, "objective=dpo", "train.lora.rank=2", "train.epochs=2"],
        ["train", *PAIRS, "train.steps=1", "train.epochs=2", "train.lr=0.1"],
        ["score-logprobs", *PAIRS, "model.init=random", "seed=3"],
        ["eval-ppl", *PAIRS, "model.init=random", "seed=3"],
    ],
)
def test_all_that_is_known_early_is_what_the_run_stores(arguments, monkeypatch):
    assert seqtool(*arguments, "output.dir=out").code == 0
    stages = []
    completed = RunIdentity.completed

    def noted(first_stage, models, data, *others):
        stages.append((first_stage, models, data))
        return completed(first_stage, models, data, *others)

    monkeypatch.setattr(RunIdentity, "completed", noted)
    outcome = seqtool(*arguments, "output.dir=out")
    assert outcome.code == 0 and "had finished" in outcome.stderr, outcome.stderr
    ((first_stage, models, data),) = stages
    # The tokenizer and the device must agree with all that was taken as certain.
    assert models.items() >= {k: v for k, v in first_stage.models.items() if k != "seed"}.items()
    for name, certain in first_stage.data.items():
        assert certain.items() <= data[name].items()
    (record,) = Path("out").glob("*.json")
    stored = json.loads(record.read_text())["provenance"]["settings"]
    early = first_stage.settings
    assert {"model", "data" if "data" in stored else "data of a"} <= early.keys()
    assert early == {key: stored.get(key) for key in early}


def test_other_spellings_of_the_same_run_are_accepted():
    assert seqtool("eval-ppl", *PAIRS, "output.dir=out").code == 0
    spelled = ["protocol.window=256", "precision=fp32", "data.truncate=left", "data.format=jsonl"]
    assert "had finished" in seqtool("eval-ppl", *PAIRS, *spelled, "output.dir=out").stderr
