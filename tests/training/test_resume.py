"""Stops, kills and reruns, with dropout and AdamW."""

import errno
import os
import signal

import pytest
import torch
from filelock import FileLock

from seqtool.engine.engine import Engine
from tests.cli import write_jsonl
from tests.scale.launch import forked
from tests.training import plain
from tests.training.plain import assert_same_run, metrics, train

RUN = ["train.lr=0.003", "train.batch_size=3", "train.epochs=2"]


def saved(folder):
    return sorted(path.name for path in (folder / "checkpoints").iterdir())


@pytest.mark.parametrize(
    "more",
    [
        [],
        ["objective=dpo"],
        ["train.lora.rank=2", "train.lora.dropout=0.3", "train.activation_checkpointing=true"],
        ["train.optimizer=sgd", "precision=fp16"],
    ],
)
def test_a_resume_after_sigterm_is_bit_for_bit(dropping, pairs, tmp_path, sigterm_in_step, more):
    more = [*RUN, *more, f"train.valid.all={pairs}", "train.valid_every=4"]
    train(dropping, pairs, tmp_path / "unbroken", *more)
    folder = tmp_path / "broken"
    # The signal of step 4 is met in its validation, so that step is logged only by the next run.
    for step, logged in ((2, 2), (4, 3)):
        sigterm_in_step(step)
        assert "Stopped by SIGTERM" in train(dropping, pairs, folder, *more, code=143).stderr
        assert saved(folder)[-1] == f"step-{step:06d}" and len(metrics(folder)) == logged
        assert not (folder / "model").exists()
    assert "reference on" not in train(dropping, pairs, folder, *more).stderr
    assert [line["step"] for line in metrics(folder)] == [1, 2, 3, 4, 5, 6]
    assert_same_run(folder, tmp_path / "unbroken")


def test_dropout_is_on_and_follows_the_seed(dropping, pairs, tmp_path):
    losses = set()
    for seed in (0, 1):
        more = ["train.lr=0", "train.steps=2", "train.shuffle=false", f"seed={seed}"]
        train(dropping, pairs, tmp_path / str(seed), *more)
        losses |= {round(line["loss"], 4) for line in metrics(tmp_path / str(seed))}
    assert len(losses) == 4


def _sigkill_while_saving_step_4():
    from torch.distributed.checkpoint import FileSystemWriter

    finish = FileSystemWriter.finish

    def killing(self, *arguments, **options):
        if "step-000004" in str(self.path):
            os.kill(os.getpid(), signal.SIGKILL)
        return finish(self, *arguments, **options)

    FileSystemWriter.finish = killing


def test_a_resume_after_sigkill_in_a_save_is_bit_for_bit(dropping, pairs, tmp_path):
    more, folder = [*RUN, "train.save_every=2"], tmp_path / "killed"
    command = plain.arguments(dropping, pairs, folder, *more)
    (killed,) = forked(1, *command, faults={0: _sigkill_while_saving_step_4})
    assert killed.code == -signal.SIGKILL, killed.stderr
    assert saved(folder) == [".step-000004.partial", "step-000002"] and len(metrics(folder)) == 4
    assert "Resumed after step 2" in train(dropping, pairs, folder, *more).stderr
    assert saved(folder) == ["step-000004", "step-000006"]
    train(dropping, pairs, tmp_path / "unbroken", *more)
    assert_same_run(folder, tmp_path / "unbroken")


def test_a_full_disk_keeps_the_earlier_checkpoint(llama, pairs, tmp_path, monkeypatch):
    from torch.distributed.checkpoint import FileSystemWriter

    write = FileSystemWriter.write_data

    def failing(self, *arguments):
        if "step-000002" in str(self.path):
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(self, *arguments)

    more = [*RUN, "train.save_every=1", "train.keep_checkpoints=1"]
    with monkeypatch.context() as patch:
        patch.setattr(FileSystemWriter, "write_data", failing)
        assert "No space left" in train(llama, pairs, tmp_path, *more, code=1).stderr
    assert saved(tmp_path) == ["step-000001"]
    train(llama, pairs, tmp_path, *more)
    assert saved(tmp_path) == ["step-000006"] and len(metrics(tmp_path)) == 6


def test_a_disk_with_no_room_for_the_last_checkpoint_still_gets_the_model(
    llama, pairs, tmp_path, monkeypatch
):
    def failing(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("torch.distributed.checkpoint.FileSystemWriter.write_data", failing)
    assert "last step has no checkpoint" in train(llama, pairs, tmp_path, *plain.FOUR_STEPS).stderr
    plain.assert_equals_plain(tmp_path, llama, "sft")


@pytest.mark.parametrize(("method", "step"), [("loss_inputs", 2), ("score", 4)])
def test_a_failed_step_or_validation_keeps_the_steps_before(
    dropping, pairs, tmp_path, monkeypatch, method, step
):
    more, folder = [*RUN, f"train.valid.all={pairs}", "train.valid_every=4"], tmp_path / "failed"
    run = getattr(Engine, method)

    def failing(*arguments, **options):
        if (folder / "metrics.jsonl").exists() and len(metrics(folder)) >= 2:
            raise torch.OutOfMemoryError
        return run(*arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Engine, method, failing)
        assert "Error: Out of memory" in train(dropping, pairs, folder, *more, code=1).stderr
    assert f"Resumed after step {step}" in train(dropping, pairs, folder, *more).stderr
    train(dropping, pairs, tmp_path / "unbroken", *more)
    assert_same_run(folder, tmp_path / "unbroken")


def test_a_line_that_cannot_be_logged_keeps_its_step(llama, pairs, tmp_path, monkeypatch):
    def failing(*arguments):
        raise OSError(errno.EIO, "Input/output error")

    with monkeypatch.context() as patch:
        patch.setattr("seqtool.training.loop.append_jsonl", failing)
        train(llama, pairs, tmp_path, *RUN, code=1)
    assert "Resumed after step 1" in train(llama, pairs, tmp_path, *RUN).stderr
    assert [line["step"] for line in metrics(tmp_path)] == [1, 2, 3, 4, 5, 6]


def test_a_damaged_or_newer_checkpoint_is_named(llama, pairs, tmp_path, sigterm_in_step):
    sigterm_in_step(1)
    train(llama, pairs, tmp_path, *RUN, code=143)
    checkpoint = tmp_path / "checkpoints" / "step-000001"
    next(checkpoint.glob("*.distcp")).write_bytes(b"torn")
    assert "step-000001 is damaged" in train(llama, pairs, tmp_path, *RUN, code=2).stderr
    (checkpoint / "progress.json").write_text('{"format_version": 99}')
    assert "Upgrade seqtool" in train(llama, pairs, tmp_path, *RUN, code=2).stderr


def test_a_finished_run_prints_its_result_and_changes_are_refused(llama, pairs, tmp_path):
    folder = tmp_path / "run"
    first = train(llama, pairs, folder, *RUN, "train.save_every=6")
    written = (folder / "metrics.jsonl").read_bytes()
    again = train(llama, pairs, folder, *RUN, "collator.max_tokens=16")
    assert again.stdout == first.stdout and "had finished" in again.stderr

    refused = train(llama, pairs, folder, *RUN, "train.lr=0.5", "seed=3", code=2).stderr
    assert "train.lr: was 0.003, is now 0.5" in refused and "seed: was 0, is now 3" in refused
    other = write_jsonl(tmp_path / "pairs.jsonl", plain.pairs(6))
    assert "data: was" in train(llama, other, folder, *RUN, code=2).stderr
    assert "would replace" in train(folder / "model", pairs, folder, code=2).stderr
    with FileLock(folder / ".lock"):
        assert "in use" in train(llama, pairs, folder, *RUN, code=2).stderr
    assert (folder / "metrics.jsonl").read_bytes() == written

    train(llama, other, folder, "output.overwrite=true")
    assert len(metrics(folder)) == 1 and saved(folder) == ["step-000001"]


def test_a_requeued_job_keeps_its_progress_despite_overwrite(
    llama, pairs, tmp_path, sigterm_in_step, monkeypatch
):
    train(llama, pairs, tmp_path)  # an old run, which the job is to replace
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    sigterm_in_step(2)
    train(llama, pairs, tmp_path, *RUN, "output.overwrite=true", code=143)
    outcome = train(llama, pairs, tmp_path, *RUN, "output.overwrite=true")
    assert "Resumed after step 2" in outcome.stderr and len(metrics(tmp_path)) == 6


def test_a_model_folder_of_unknown_origin_is_kept(llama, pairs, tmp_path):
    (tmp_path / "model").mkdir()
    assert "is in the way" in train(llama, pairs, tmp_path, code=2).stderr
