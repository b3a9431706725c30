"""The warm-up, stable and decay schedule, and runs with it that are made longer."""

import errno
import math
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
from transformers import get_wsd_schedule

from seqtool.config import Config, TrainConfig
from seqtool.runs.outputs import is_output
from seqtool.runtime.world import World
from seqtool.training.folder import TrainFolder
from seqtool.training.learning_rate import Decay, decay_of, learning_rate
from tests.cli import seqtool
from tests.scale.launch import all_succeed, forked
from tests.training import plain
from tests.training.plain import assert_same_run, metrics, record, train

WSD = ["train.schedule=wsd", "train.lr=0.003", "train.batch_size=3"]


def rates(steps, **settings):
    config = TrainConfig(**settings)
    return [learning_rate(config, 0.003, steps, step) for step in range(1, steps + 1)]


def saved(folder):
    return sorted(int(path.name[5:]) for path in folder.glob("step-*[0-9]"))


@pytest.mark.parametrize(("decay_steps", "length"), [(None, 5), (1, 1), (9, 9), (23, 23)])
def test_the_decay_is_that_of_transformers(decay_steps, length):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.003)
    peer = get_wsd_schedule(optimizer, 0, length, 23, decay_type="linear", min_lr_ratio=0.1)
    expected = [0.003 * peer.lr_lambdas[0](step) for step in range(23)]
    found = rates(23, schedule="wsd", decay_steps=decay_steps, min_lr=0.0003)
    assert found == pytest.approx(expected, rel=1e-12)


def test_the_other_schedules_keep_their_bits_and_take_a_floor():
    done = [step / 8 for step in range(8)]
    shares = {
        "linear": [1 - part for part in done],
        "cosine": [(1 + math.cos(math.pi * part)) / 2 for part in done],
        "constant": [1] * 8,
    }
    warmup = [0.003 * step / 4 for step in (1, 2, 3)]
    for name, of_peak in shares.items():
        assert rates(11, schedule=name, warmup_steps=3) == warmup + [0.003 * s for s in of_peak]
        floored = rates(11, schedule=name, warmup_steps=3, min_lr=0.001)
        assert floored == pytest.approx(warmup + [0.001 + 0.002 * s for s in of_peak])


@pytest.mark.parametrize("warmup", [0, 3, 30])
def test_by_default_every_longer_run_shares_the_steps_before_the_decay(warmup):
    settings = {"schedule": "wsd", "warmup_steps": warmup}
    for steps in range(1, 60):
        after = decay_of(TrainConfig(**settings), steps).after
        assert after <= decay_of(TrainConfig(**settings), steps + 1).after and after < steps
        assert rates(steps, **settings)[:after] == rates(steps + 1, **settings)[:after]


@pytest.fixture(scope="module")
def settings(held):
    """Only one checkpoint is to stay, and the best step changes within the decay."""
    kept = ["train.keep_checkpoints=1", "train.keep_resumable=1", "train.keep_best=held/loss"]
    valid = [f"train.valid.held={held}", "train.valid_every=6"]
    return [*WSD, "train.warmup_steps=2", "train.min_lr=1e-4", *kept, *valid]


@pytest.fixture(scope="module")
def whole(dropping, pairs, settings, tmp_path_factory):
    train(dropping, pairs, run := tmp_path_factory.mktemp("whole"), *settings, "train.steps=40")
    return run


@pytest.fixture(scope="module")
def shorter(dropping, pairs, settings, tmp_path_factory):
    train(dropping, pairs, run := tmp_path_factory.mktemp("short"), *settings, "train.steps=20")
    return run


@pytest.fixture
def run(shorter, tmp_path):
    return shutil.copytree(shorter, tmp_path / "run", symlinks=True)


def assert_is_the_long_run(run, whole):
    assert_same_run(run, whole)
    results = [record(folder)["result"] | {"seconds": 0} for folder in (run, whole)]
    names = [Path(result["best"].pop("checkpoint")).name for result in results]
    assert results[0] == results[1] and names[0] == names[1] == (run / "best").resolve().name
    assert saved(run / "checkpoints") == saved(whole / "checkpoints")


def test_20_steps_extended_to_40_are_the_run_of_40(dropping, pairs, settings, run, shorter, whole):
    (run / "checkpoints/step-000020/notes.txt").write_text("mine")
    said = train(dropping, pairs, run, *settings, "train.steps=40").stderr
    assert "Resumed after step 16" in said and "decay-000020" in said
    assert_is_the_long_run(run, whole)
    assert record(shorter)["result"]["best"]["step"] > 16
    assert metrics(shorter)[-1]["lr"] < metrics(run)[19]["lr"] == 0.003

    aside = run / "decay-000020"
    assert saved(aside) == [step for step in saved(shorter / "checkpoints") if step > 16]
    assert (aside / "step-000020/notes.txt").read_text() == "mine" and is_output(aside)
    for name in ("metrics.jsonl", "train.json", "report.html"):
        assert (aside / name).read_bytes() == (shorter / name).read_bytes()
    assert seqtool("compare", aside, run, "--no-page").code == 0
    assert "decay-" not in seqtool("compare", run.parent, whole, "--no-page").stdout

    # Starting over deletes the old run's files there too, and none of the user's. So a run that
    # starts from one of those checkpoints keeps it, and this folder's next run cannot start there.
    decayed = aside / "step-000020"
    tuned = run.with_name("tuned")
    train(decayed, pairs, tuned, "train.lora.rank=2", "train.steps=1")
    assert "which it needs" in train(decayed, pairs, run, "output.overwrite=true", code=2).stderr
    train(dropping, pairs, run, "output.overwrite=true")
    (left,) = run.glob("decay-*")
    assert [path.name for path in left.iterdir()] == ["step-000020.old"]
    plain.command("eval_ppl", tuned / "model", pairs, run.with_name("evaluated"))


def test_the_best_step_before_the_decay_outlives_a_better_one_within_it(llama, pairs, tmp_path):
    """The loss on the training data falls, so each validation is the best so far."""
    more = [*WSD, f"train.valid.own={pairs}", "train.keep_best=true", "train.valid_every=3"]
    train(llama, pairs, tmp_path, *more, "train.keep_checkpoints=1", "train.steps=5")
    assert record(tmp_path)["result"]["best"]["step"] == 5
    assert saved(tmp_path / "checkpoints") == [3, 4, 5]


def test_a_run_that_was_stopped_within_its_decay_extends(
    dropping, pairs, settings, whole, tmp_path, sigterm_in_step
):
    sigterm_in_step(19)
    train(dropping, pairs, tmp_path, *settings, "train.steps=20", code=143)
    train(dropping, pairs, tmp_path, *settings, "train.steps=40")
    assert_is_the_long_run(tmp_path, whole)
    assert 19 in saved(tmp_path / "decay-000020")


def _kill():
    os.kill(os.getpid(), signal.SIGKILL)


def _sigkill_before_a_checkpoint_moves():
    from seqtool.training import folder

    folder._move_into = lambda *_: _kill()


def _sigkill_before_the_log_is_cut():
    TrainFolder.keep_steps = lambda *_: _kill()


def test_kills_while_the_run_goes_back_change_nothing(dropping, pairs, settings, run, whole):
    command = plain.arguments(dropping, pairs, run, *settings, "train.steps=40")
    for fault in (_sigkill_before_a_checkpoint_moves, _sigkill_before_the_log_is_cut):
        (killed,) = forked(1, *command, faults={0: fault})
        assert killed.code == -signal.SIGKILL, killed.stderr
    train(dropping, pairs, run, *settings, "train.steps=40")
    assert_is_the_long_run(run, whole)
    assert len(metrics(run / "decay-000020")) == record(run / "decay-000020")["result"]["steps"]


def test_checkpoints_on_another_disk_stay_there(dropping, pairs, settings, run, monkeypatch):
    rename = Path.rename

    def within_one_disk(path, target):
        if path.parent != Path(target).parent:
            raise OSError(errno.EXDEV, "Invalid cross-device link")
        return rename(path, target)

    monkeypatch.setattr(Path, "rename", within_one_disk)
    assert "after step 16" in train(dropping, pairs, run, *settings, "train.steps=21").stderr
    assert (run / "checkpoints/step-000020.old/progress.json").exists()


def test_other_extensions_are_exact(dropping, pairs, held, tmp_path):
    """A step that any of them took wrongly before its decay would stay in the last."""
    more = [*WSD, "objective=dpo", "train.lora.rank=2", f"train.valid.held={held}"]
    more.append("train.warmup_steps=3")
    run = tmp_path / "extended"
    # A lone step is all decay. A kill has left it moved aside, and the run without a checkpoint.
    train(dropping, pairs, run, *more, "train.steps=1")
    TrainFolder(run, Config(), World()).leave_decay(Decay(0, 1), is_finished=True)
    train(dropping, pairs, run, *more, "train.steps=2")  # This ends within its warm-up.
    train(dropping, pairs, run, *more, "train.epochs=2", "train.decay_steps=2")
    for folder in (run, tmp_path / "whole"):
        train(dropping, pairs, folder, *more, "train.epochs=3", "train.decay_steps=4")
    assert_same_run(run, tmp_path / "whole")


def test_a_model_that_no_checkpoint_holds_is_not_replaced(dropping, pairs, tmp_path):
    train(dropping, pairs, tmp_path, *WSD, "train.steps=1")
    (tmp_path / "checkpoints").rename(tmp_path / "elsewhere")
    weights = (tmp_path / "model/model.safetensors").read_bytes()
    outcome = train(dropping, pairs, tmp_path, *WSD, "train.steps=2", code=2)
    assert "no checkpoint left" in outcome.stderr
    assert (tmp_path / "model/model.safetensors").read_bytes() == weights
    (tmp_path / "elsewhere").rename(tmp_path / "checkpoints")
    train(dropping, pairs, tmp_path, *WSD, "train.steps=2")
    assert (tmp_path / "decay-000001/step-000001").is_dir()


def test_an_extension_on_two_ranks_is_exact(dropping, pairs, held, tmp_path):
    def command(name, steps):
        more = [*WSD, f"train.valid.held={held}", "parallel=fsdp", f"train.steps={steps}"]
        return plain.arguments(dropping, pairs, tmp_path / name, *more)

    all_succeed(2, [command("whole", 4), command("extended", 3), command("extended", 4)])
    assert_same_run(tmp_path / "extended", tmp_path / "whole")


def test_new_validation_data_has_figures_from_where_the_run_went_back(
    dropping, pairs, settings, run
):
    other = [*settings, f"train.valid.held={pairs}"]
    train(dropping, pairs, run, *other, "train.steps=20")
    assert record(run)["final"]["step"] == 20
    train(dropping, pairs, run, *other, "train.steps=22")
    assert record(run)["valid_since"] == {"valid/held": 17} and "final" not in record(run)


def test_what_cannot_be_exact_is_refused_and_loses_nothing(dropping, pairs, settings, run, shorter):
    def refusal(*more):
        return " ".join(train(dropping, pairs, run, *settings, *more, code=2).stderr.split())

    assert "decay_steps: was None, is now 6" in refusal("train.steps=20", "train.decay_steps=6")
    assert "train.decay_steps=6 or less" in refusal("train.steps=22", "train.decay_steps=10")
    assert "train.min_lr: was 0.0001" in refusal("train.steps=40", "train.min_lr=0")
    (run / "checkpoints/step-000016/__0_0.distcp").write_bytes(b"torn")
    assert "step 16, before the decay" in refusal("train.steps=40")
    for tensors in run.glob("checkpoints/*/__0_0.distcp"):
        tensors.write_bytes(b"torn")
    for more in ("train.samples=1", f"train.valid.other={pairs}"):
        assert "no intact checkpoint" in refusal("train.steps=20", more)
    assert record(run) == record(shorter) and not list(run.glob("decay-*"))


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        ("train.schedule=wsd train.decay_steps=4 train.warmup_steps=2", "does not fit after"),
        ("train.min_lr=0.1", "is above train.lr=2e-05"),
    ],
)
def test_rates_that_cannot_be_meant_are_refused(llama, pairs, tmp_path, more, cause):
    assert cause in train(llama, pairs, tmp_path, "train.steps=5", *more.split(), code=2).stderr


def test_a_decay_without_its_schedule_is_refused(llama, pairs, tmp_path):
    outcome = seqtool(*plain.arguments(llama, pairs, tmp_path, "train.decay_steps=1"))
    assert outcome.code == 2 and "without train.schedule=wsd" in outcome.stderr
