"""No stored result stands for other images, whatever their files are called."""

import json
from contextlib import closing
from pathlib import Path

import pytest

from seqtool.errors import RunError
from seqtool.runs.journal import Journal
from seqtool.training.examples import TrainingSet
from tests import vision_models
from tests.cli import read_jsonl, seqtool, write_jsonl

PAIR = {
    "prompt": [{"role": "user", "content": "<image>What?"}],
    "chosen": "Snow.",
    "rejected": "No",
}
SCORE = "score-logprobs", "output.dir=scored", "data.append_eos=true", "data.truncate=right"
TRAIN = "train", "output.dir=trained", "objective=dpo", "train.steps=1", "train.batch_size=2"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return vision_models.save_tiny_qwen2_vl(tmp_path_factory.mktemp("vision") / "model")


@pytest.fixture
def run(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_images(0, 90)
    write_jsonl(Path("pairs.jsonl"), [PAIR | {"images": [f"{name}/1.png"]} for name in "ab"])

    def run_command(command, *settings, code=0):
        outcome = seqtool(command, "+data=pairs.jsonl", f"model={model}", *settings)
        assert outcome.code == code, outcome.stderr
        return " ".join(outcome.stderr.split())

    return run_command


def save_images(*angles):
    for name, angle in zip("ab", angles, strict=True):
        Path(name).mkdir(exist_ok=True)
        vision_models.noise(56, 56).rotate(angle).save(f"{name}/1.png")


def logprobs():
    return [line["chosen"]["logprob"] for line in read_jsonl(Path("scored/scores.jsonl"))]


def store_as_released(file):
    """An earlier release stored only the first part of the data's and the tokenizer's hashes."""
    record = json.loads(file.read_text())
    record["provenance"]["checksum"] = None
    settings = record["provenance"]["settings"]
    text = json.dumps(record, indent=2)
    for key in ("data", "model.tokenizer"):
        text = text.replace(settings[key], settings[key].partition("-")[0])
    file.write_text(text)


def test_scores_of_swapped_images_are_refused_and_a_releases_are_computed_again(run):
    run(*SCORE)
    before = logprobs()
    assert abs(before[0] - before[1]) > 0.01
    save_images(90, 0)
    assert "a run that differs" in run(*SCORE, code=2)
    assert "on other images" in run(*TRAIN, "objective.reference_scores=scored", code=2)

    store_as_released(Path("scored/run.json"))
    picked = seqtool(
        "select", "scored", "--by=loss", "--part=chosen", "--lowest=1", "--output=a.jsonl"
    )
    assert "does not show" in picked.stderr and not Path("a.jsonl").exists()
    assert "another hash of the images" in run(*SCORE)
    assert logprobs() == pytest.approx(before[::-1], abs=1e-4)
    assert "had finished" in run(*SCORE)


def test_a_releases_saved_scores_are_not_resumed(run, monkeypatch):
    def fail(*arguments):
        raise RunError("The disk is gone.")

    with monkeypatch.context() as patch:
        patch.setattr("seqtool.prepare.scoring.describe_run", fail)
        run(*SCORE, code=1)
    before = logprobs()
    path = Path("scored/progress-score.sqlite")
    with closing(Journal(path)) as journal:
        settings = journal.settings()
    for key in ("data", "model.tokenizer"):
        settings[key] = settings[key].partition("-")[0]
    Journal(path, settings).close()

    save_images(90, 0)
    assert "saved scores had another hash of the images" in run(*SCORE)
    assert logprobs() == pytest.approx(before[::-1], abs=1e-4)


def test_a_releases_training_resumes(run):
    run(*TRAIN)
    store_as_released(Path("trained/train.json"))
    assert "Training goes on" in run(*TRAIN, "train.steps=2")
    assert [line["step"] for line in read_jsonl(Path("trained/metrics.jsonl"))] == [1, 2]


def test_training_stops_if_an_image_changes_under_it(run, monkeypatch):
    read_image_rows = TrainingSet.read_image_rows

    def swap_afterwards(data):
        read_image_rows(data)
        save_images(90, 0)

    monkeypatch.setattr(TrainingSet, "read_image_rows", swap_afterwards)
    assert "its images have changed since the run began" in run(*TRAIN, code=2)
