"""Whatever becomes of a stored file, a run gives the unbroken result or a clear error.

An unexpected exception is not turned into an exit code, so a traceback fails these tests.
"""

import json
import random
import shutil
import signal
from unittest.mock import patch

import pytest
import torch

import seqtool as api
from seqtool.runs.journal import Journal
from seqtool.runtime.stop import Stopped
from seqtool.training.schedule import Schedule
from tests.cli import read_jsonl, seqtool, write_jsonl
from tests.training import plain

PLACES = 50
# For a file that is only ever compared with its checksum, so that the place makes no difference.
FEW_PLACES = 12
# One example a batch, so that no score depends on which others were restored.
ALONE = "collator.max_tokens=1"
DPO = ["objective=dpo", "train.steps=3", "train.batch_size=3", ALONE]


def damaged_copies(content, places=PLACES):
    """Cuts, zeroes and flipped bytes, at places that hold something: SQLite's pages are sparse."""
    draw = random.Random(len(content))
    filled = [place for place, byte in enumerate(content) if byte]
    for number in range(places):
        at, copy = draw.choice(filled), bytearray(content)
        if number % 3 == 0:
            del copy[at:]
        elif number % 3 == 1:
            size = len(copy[at : at + draw.choice([1, 8, 4096])])
            copy[at : at + size] = bytes(size)
        else:
            copy[at] ^= 1 << draw.randrange(7)
        yield bytes(copy)


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    root = tmp_path_factory.mktemp("inputs")
    model = plain.save_model(root / "model", num_hidden_layers=1)
    return model, write_jsonl(root / "pairs.jsonl", plain.pairs())


class Runs:
    """One command's unbroken run, and reruns in copies of a folder that has a damaged file."""

    def __init__(self, root, name, inputs, *settings):
        self.root, self.name, self.config = root, name, plain.parsed(name, *inputs, *settings)
        self.finished = root / "finished"
        assert self.run(self.finished).code == 0
        self.expected = self.figures(self.finished)

    def run(self, folder):
        return plain.outcome(self.name, lambda: self.config, folder)

    def stopped(self, owner, method, calls):
        """A folder whose run was stopped after so many calls of a method."""
        usual, seen = getattr(owner, method), []

        def stopping(*given):
            seen.append(result := usual(*given))
            if len(seen) == calls:
                signal.raise_signal(signal.SIGTERM)
            return result

        with patch.object(owner, method, stopping):
            assert self.run(self.root / "stopped").code == Stopped(signal.SIGTERM).exit_code
        return self.root / "stopped"

    def figures(self, folder):
        if self.name == "train":
            result = json.loads((folder / "train.json").read_text())["result"] | {"seconds": 0}
            return result, plain.metrics(folder), (folder / "model/model.safetensors").read_bytes()
        if self.name == "eval_ppl":
            overall = json.loads((folder / "results.json").read_text())["overall"]
            return overall, read_jsonl(folder / "documents.jsonl")
        summary = json.loads((folder / "run.json").read_text())["summary"]
        return summary, read_jsonl(folder / "scores.jsonl")

    def rerun(self, source, file, content):
        folder = self.root / "copy"
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(source, folder)
        (folder / file).write_bytes(content)
        outcome = self.run(folder)
        if outcome.code == 0:
            assert self.figures(folder) == self.expected
        else:
            assert outcome.code == 2 and str(folder) in outcome.stderr.partition("Error: ")[2]
        return outcome

    def codes(self, source, file, places=PLACES):
        copies = damaged_copies((source / file).read_bytes(), places)
        return [self.rerun(source, file, content).code for content in copies]


@pytest.fixture(scope="module")
def training(inputs, tmp_path_factory):
    runs = Runs(tmp_path_factory.mktemp("train"), "train", inputs, *DPO, "train.save_every=1")
    return runs, runs.stopped(Schedule, "lr", 2)


@pytest.mark.parametrize(
    ("name", "journal"),
    [
        ("eval_ppl", "progress-eval.sqlite"),
        ("score_logprobs", "progress-score.sqlite"),
        ("train", "progress-reference.sqlite"),
    ],
)
def test_saved_scores(inputs, tmp_path, name, journal):
    runs = Runs(tmp_path, name, inputs, *(DPO if name == "train" else [ALONE]))
    stopped = runs.stopped(Journal, "save", 2)
    assert runs.codes(stopped, journal).count(0) > PLACES // 4

    # Damage to the end of the file, or to the last score, costs only some rows.
    content = (stopped / journal).read_bytes()
    with_scores = content.rindex(b"pairs") + 40
    for copy in (
        content[:-100],
        content[:-8] + b"\xd3" * 8,
        content[:with_scores] + b"\xd3" * 8 + content[with_scores + 8 :],
    ):
        assert runs.rerun(stopped, journal, copy).code == 0


@pytest.mark.parametrize(
    ("name", "record", "lines"),
    [
        ("eval_ppl", "results.json", "documents.jsonl"),
        ("score_logprobs", "run.json", "scores.jsonl"),
    ],
)
def test_finished_scores(inputs, tmp_path, name, record, lines):
    runs = Runs(tmp_path, name, inputs, ALONE)
    assert 2 in runs.codes(runs.finished, record)
    assert set(runs.codes(runs.finished, lines, FEW_PLACES)) == {0}
    assert "is computed again" in runs.rerun(runs.finished, lines, b"").stderr


@pytest.mark.parametrize("file", ["results.json", "documents.jsonl"])
def test_compared_runs(inputs, tmp_path, file):
    first = Runs(tmp_path, "eval_ppl", inputs).finished
    other = shutil.copytree(first, tmp_path / "other")
    expected = seqtool("compare", first, other, "--json").stdout
    for content in damaged_copies((first / file).read_bytes()):
        (other / file).write_bytes(content)
        outcome = seqtool("compare", first, other, "--json")
        assert outcome.stdout == expected or (outcome.code == 2 and str(other) in outcome.stderr)


def test_a_references_scores(inputs, tmp_path):
    scores = Runs(tmp_path / "scores", "score_logprobs", inputs, "data.append_eos=true").finished
    runs = Runs(tmp_path, "train", inputs, *DPO, f"objective.reference_scores={scores}")
    for content in damaged_copies((scores / "scores.jsonl").read_bytes()):
        (scores / "scores.jsonl").write_bytes(content)
        outcome = runs.run(tmp_path / "again")
        assert outcome.code == 2 and "scores.jsonl" in outcome.stderr.partition("Error: ")[2]


@pytest.mark.parametrize(
    ("file", "places", "most_refusals"),
    [(".metadata", FEW_PLACES, 0), ("__0_0.distcp", FEW_PLACES, 0), ("progress.json", PLACES, 2)],
)
def test_a_checkpoint(training, file, places, most_refusals):
    runs, stopped = training
    assert runs.codes(stopped, f"checkpoints/step-000002/{file}", places).count(2) <= most_refusals
    said = runs.rerun(stopped, f"checkpoints/step-000002/{file}", b"torn").stderr
    assert "step-000002.damaged" in said and "Resumed after step 1" in said
    assert (runs.root / "copy/checkpoints/step-000002.damaged" / file).read_bytes() == b"torn"


@pytest.mark.parametrize(
    ("file", "places", "codes"),
    [
        ("reference.npy", FEW_PLACES, {0}),
        ("metrics.jsonl", PLACES, {2}),
        ("train.json", PLACES, {0, 2}),
    ],
)
def test_a_stopped_training_runs_other_files(training, file, places, codes):
    runs, stopped = training
    assert set(runs.codes(stopped, file, places)) <= codes


def test_the_trained_weights(training):
    runs, _ = training
    assert set(runs.codes(runs.finished, "model/model.safetensors", FEW_PLACES)) == {0}


def test_edited_weights_are_never_lost(training, tmp_path):
    runs, name = training[0], "model/model.safetensors"
    assert runs.rerun(runs.finished, name, b"edited").code == 0
    assert (runs.root / "copy/model.safetensors.damaged").read_bytes() == b"edited"
    bare = shutil.copytree(runs.finished, tmp_path / "a", ignore=shutil.ignore_patterns("step-*"))
    assert "no checkpoint is left" in runs.rerun(bare, name, b"edited").stderr
    assert (runs.root / "copy" / name).read_bytes() == b"edited"


def test_draft_features(tmp_path):
    model = plain.save_model(tmp_path / "model", num_hidden_layers=3)
    data = write_jsonl(tmp_path / "rows.jsonl", [{"input_ids": [4, 5, 6, 7]}])
    more = ["score.hidden_states=true", "score.layers=[0,1,2]"]
    plain.command("score_logprobs", model, data, tmp_path, *more)
    (file,) = tmp_path.glob("features/*/*")
    expected, whole = api.load_features(file), file.read_bytes()
    for content in damaged_copies(whole):
        file.write_bytes(content)
        try:
            found = api.load_features(file)
        except api.DataError as error:
            assert file.name in str(error)
        else:
            torch.testing.assert_close(found, expected, atol=0, rtol=0)
    for content in [*list(damaged_copies(whole))[:6], b""]:
        file.write_bytes(content)
        plain.command("score_logprobs", model, data, tmp_path, *more)
        torch.testing.assert_close(api.load_features(file), expected, atol=0, rtol=0)
