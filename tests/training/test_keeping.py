"""Which checkpoints stay, and which of them a run can go on from."""

import shutil

import pytest
import torch

from seqtool.engine.loading import load_model
from seqtool.errors import ConfigError
from seqtool.runtime.world import World
from seqtool.training.checkpoints import Checkpoints
from tests import models
from tests.training import plain
from tests.training.plain import train

RUN = ["train.steps=5", "train.batch_size=3", "train.lr=0.01", "train.save_every=1"]
THIN = [*RUN, "train.keep_checkpoints=all", "train.keep_resumable=2"]


def kept(run):
    """Each checkpoint's step, and whether it has the optimiser's state."""
    found = sorted((run / "checkpoints").glob("step-*[0-9]"))
    return {int(path.name[5:]): (path / "optimizer").exists() for path in found}


def step(run, number):
    return run / "checkpoints" / f"step-{number:06d}"


@pytest.fixture(scope="module")
def whole(llama, pairs, tmp_path_factory):
    train(llama, pairs, run := tmp_path_factory.mktemp("all"), *RUN, "train.keep_checkpoints=all")
    return run


@pytest.fixture
def stopped(llama, pairs, tmp_path, sigterm_in_step):
    sigterm_in_step(4)
    train(llama, pairs, tmp_path, *THIN, code=143)
    return tmp_path


def test_all_are_kept_and_those_with_only_weights_are_the_same_models(whole, stopped):
    assert kept(whole) == dict.fromkeys(range(1, 6), True)
    assert kept(stopped) == {1: False, 2: False, 3: True, 4: True}
    sources = [models.source(step(run, 1)) for run in (whole, stopped)]
    states = [load_model(s, torch.float32, torch.device("cpu")).state_dict() for s in sources]
    torch.testing.assert_close(*states, atol=0, rtol=0)
    assert models.fingerprint(step(whole, 1)) == models.fingerprint(step(stopped, 1))


def test_after_damage_the_run_goes_back_only_to_one_with_the_optimiser(
    llama, pairs, whole, stopped
):
    (step(stopped, 4) / "optimizer/__0_0.distcp").write_bytes(b"torn")
    sound = shutil.copytree(step(stopped, 3), stopped / "sound")
    (step(stopped, 3) / "__0_0.distcp").write_bytes(b"torn")
    assert "cannot be resumed" in train(llama, pairs, stopped, *THIN, code=2).stderr
    assert len(kept(stopped)) == len(plain.metrics(stopped)) == 4
    shutil.copytree(sound, step(stopped, 3), dirs_exist_ok=True)
    assert "Resumed after step 3" in train(llama, pairs, stopped, *THIN).stderr
    plain.assert_same_run(stopped, whole)


def test_weights_alone_neither_resume_nor_start_the_run_over(llama, pairs, whole, stopped):
    for number in (3, 4):
        shutil.rmtree(step(stopped, number))
    assert "hold only weights" in train(llama, pairs, stopped, *THIN, code=2).stderr
    shutil.rmtree(step(stopped, 1))
    shutil.copytree(step(whole, 1), step(stopped, 1))
    (stopped / "metrics.jsonl").write_bytes((whole / "metrics.jsonl").read_bytes())
    said = train(llama, pairs, stopped, *THIN).stderr
    assert "Resumed after step 1" in said and "step-000002.weights" in said
    plain.assert_same_run(stopped, whole)


def test_pruning_spares_the_best(whole, tmp_path):
    folder = shutil.copytree(whole / "checkpoints", tmp_path / "checkpoints")
    checkpoints = Checkpoints(folder, 2, World(), resumable=1)
    checkpoints.prune(spared={2})
    assert kept(tmp_path) == {2: False, 4: False, 5: True}
    checkpoints.clear()
    assert kept(tmp_path) == {}


@pytest.mark.parametrize("value", ["every", "0", "1.5"])
def test_a_count_that_is_none_is_refused(value, llama, pairs, tmp_path):
    refusal = train(llama, pairs, tmp_path, f"train.keep_checkpoints={value}", code=2).stderr
    assert "train.keep_checkpoints" in refusal


def test_a_checkpoint_with_more_weights_than_are_trained_is_refused(tmp_path):
    checkpoints = Checkpoints(tmp_path, 2, World())
    checkpoints.save({"weights": {"a": torch.ones(2), "b": torch.ones(2)}}, {"step": 1})
    with pytest.raises(ConfigError, match="holds b, which this release does not train"):
        checkpoints.load(tmp_path / "step-000001", {"weights": {"a": torch.zeros(2)}})
