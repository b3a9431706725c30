"""Sweeps on a real SLURM. `make test-slurm` starts it, and runs the tests that are marked."""

import json
import os
import re
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.cli import seqtool, write_jsonl
from tests.scale import cases
from tests.scale.cases import assert_plain_scores, read_json
from tests.scale.launch import PATIENCE, forked, succeeds, wait_for
from tests.training import plain

LAUNCHER = ["-m", "hydra/launcher=slurm", "hydra.launcher.tasks_per_node=2"]
MANY = cases.documents(1500, 30, 40)  # some seconds of work, in batches of one
SBATCH_EXAMPLE = Path(__file__).parents[2] / "scripts/torchrun.sbatch"


@contextmanager
def submitted(folder, *arguments):
    command = [sys.executable, "-m", "seqtool", *arguments, *LAUNCHER]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=folder, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def ended(process, code):
    stdout, stderr = process.communicate(timeout=PATIENCE)
    assert process.returncode == code, stderr
    assert "Traceback" not in stderr
    return stdout, stderr


def slurm(*command, **options):
    return subprocess.check_output(command, text=True, **options).strip()


def job_ids(sweep):
    return sorted(p.name for p in (sweep / ".submitit").iterdir() if list(p.glob("*.err")))


def final_state(job):
    def state():
        return slurm("squeue", "--noheader", "--states=all", "--format=%T", "--jobs", job)

    wait_for(lambda: state() in ("COMPLETED", "FAILED", "CANCELLED"))
    return state()


def has_saved(folder):
    journal = folder / "progress-score.sqlite"
    return journal.exists() and journal.stat().st_size > 30_000


def long_run(saved, folder):
    write_jsonl(folder / "rows.jsonl", MANY)
    settings = ["data=rows.jsonl", f"model={saved()[1]}", "collator.max_tokens=32"]
    return ["score-logprobs", *settings, "output.dir=out", "output.overwrite=true"]


@pytest.mark.slurm
def test_a_sweep_of_two_jobs_of_two_tasks(saved, tmp_path):
    data = write_jsonl(tmp_path / "rows.jsonl", cases.documents(20))
    models = [saved("llama", seed)[1] for seed in (0, 1)]
    arguments = ["eval-ppl", "data=rows.jsonl", f"model={models[0]},{models[1]}", "parallel=sp2"]
    with submitted(tmp_path, *arguments) as process:
        stdout, _ = ended(process, 0)
    (sweep,) = tmp_path.glob("multirun/*/*")
    assert [final_state(job) for job in job_ids(sweep)] == ["COMPLETED"] * 2
    losses = []
    for number, model in enumerate(models):
        alone = tmp_path / f"alone-{number}"
        assert (
            seqtool("eval-ppl", f"data={data}", f"model={model}", f"output.dir={alone}").code == 0
        )
        ours, theirs = (read_json(f / "results.json") for f in (sweep / str(number), alone))
        assert ours["provenance"]["ranks"] == 2
        assert ours["overall"]["tokens"] == theirs["overall"]["tokens"]
        assert ours["overall"]["loss"] == pytest.approx(theirs["overall"]["loss"], rel=1e-5)
        assert f"{number}/report.html" in stdout
        losses.append(theirs["overall"]["loss"])
    (comparison,) = json.loads(seqtool("compare", sweep, "--json").stdout)["comparisons"]
    assert comparison["loss_difference"] == pytest.approx(losses[1] - losses[0], abs=1e-4)


def requeued(process, out, has_begun):
    """Warn the job once it has begun, see it finish after one restart, and return its log."""
    wait_for(lambda: has_begun() or process.poll() is not None)
    (job,) = job_ids(out)
    slurm("scancel", "--signal=USR2", job)
    ended(process, 0)
    assert final_state(job) == "COMPLETED"
    assert "Restarts=1" in slurm("scontrol", "show", "job", job)
    return (out / ".submitit" / job / f"{job}_0_log.err").read_text()


@pytest.mark.slurm
def test_the_warning_saves_and_requeues_and_the_job_resumes(saved, tmp_path):
    out = tmp_path / "out"
    with submitted(tmp_path, *long_run(saved, tmp_path)) as process:
        log = requeued(process, out, lambda: has_saved(out / "0"))
    assert re.search(r"Warned by SLURM.*Resumed: [1-9]", log, re.DOTALL)
    assert_plain_scores(out / "0", saved()[0], MANY)


@pytest.mark.slurm
def test_training_is_requeued_and_ends_as_an_unbroken_run_does(tmp_path):
    start = plain.save_model(tmp_path / "start", "gpt2", resid_pdrop=0.2)
    data, out = write_jsonl(tmp_path / "pairs.jsonl", plain.pairs()), tmp_path / "out"
    run = ["train.steps=150", "train.batch_size=3", "parallel=fsdp", "output.overwrite=true"]
    with submitted(tmp_path, *plain.arguments(start, data, out, *run)) as process:
        log = requeued(process, out, (out / "0/metrics.jsonl").exists)
    assert int(re.search(r"Warned by SLURM.*Resumed after step (\d+)", log, re.DOTALL)[1]) < 150
    succeeds(2, *plain.arguments(start, data, tmp_path / "unbroken", *run))
    plain.assert_same_run(out / "0", tmp_path / "unbroken")


@pytest.mark.slurm
def test_the_jobs_of_a_sweep_build_one_token_store(tmp_path):
    start = plain.save_model(tmp_path / "start")
    data, out = write_jsonl(tmp_path / "pairs.jsonl", plain.pairs()), tmp_path / "out"
    with submitted(tmp_path, *plain.arguments(start, data, out, "train.lr=0.01,0.02")) as process:
        ended(process, 0)
    logs = [log.read_text() for log in out.glob(".submitit/*/*_0_log.err")]
    assert sorted("checking pairs: 7 records" in log for log in logs) == [False, True]
    assert plain.metrics(out / "0")[0]["loss"] == plain.metrics(out / "1")[0]["loss"]
    assert [path.parent for path in out.rglob("tokens")] == [out]


@pytest.mark.slurm
def test_a_failure_on_the_second_rank_alone_fails_the_job(saved, tmp_path):
    # Only task 1 finds no model, as when one node lacks a disk.
    (tmp_path / "model-0").symlink_to(saved()[1])
    write_jsonl(tmp_path / "rows.jsonl", cases.documents(5))
    model = "model.path='./model-${oc.env:SLURM_PROCID,0}'"
    with submitted(tmp_path, "eval-ppl", "data=rows.jsonl", model, "output.dir=out") as process:
        _, stderr = ended(process, 2)
    assert "Job #0 failed" in stderr
    assert "Rank 1 cannot use the model. model.path: there is no folder ./model-1" in stderr
    assert [final_state(job) for job in job_ids(tmp_path / "out")] == ["FAILED"]


@pytest.mark.slurm
def test_a_killed_job_and_a_refused_one_are_explained(saved, tmp_path):
    command, out = long_run(saved, tmp_path), tmp_path / "out"
    with submitted(tmp_path, *command, "hydra.launcher.partition=nowhere") as process:
        assert "invalid partition" in ended(process, 2)[1]
    with submitted(tmp_path, *command) as process:
        wait_for(lambda: has_saved(out / "0") or process.poll() is not None)
        (job,) = job_ids(out)
        slurm("scancel", "--signal=KILL", f"{job}.0")  # its tasks; the job itself would get SIGTERM
        assert "ended without a result" in ended(process, 1)[1]


@pytest.mark.slurm
def test_a_job_with_no_requeue_left_saves_and_says_so(saved, tmp_path):
    out, limits = tmp_path / "out", ["timeout_min=10", "max_num_timeout=0"]
    command = [*long_run(saved, tmp_path), *(f"hydra.launcher.{limit}" for limit in limits)]
    with submitted(tmp_path, *command) as process:
        wait_for(lambda: has_saved(out / "0") or process.poll() is not None)
        slurm("scancel", "--signal=USR2", *job_ids(out))
        assert "no requeue left" in ended(process, 1)[1]


@pytest.mark.slurm
def test_the_sbatch_example_saves_and_requeues(saved, tmp_path):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env = {**os.environ, "PATH": path, "RANKS_PER_NODE": "2"}
    command = ["sbatch", "--parsable", SBATCH_EXAMPLE, *long_run(saved, tmp_path)]
    job = slurm(*command, cwd=tmp_path, env=env)
    wait_for(lambda: has_saved(tmp_path / "out") or not slurm("squeue", "-h", "-j", job))
    slurm("scancel", "--batch", "--signal=USR1", job)
    state, log = final_state(job), (tmp_path / f"slurm-{job}.out").read_text()
    assert state == "COMPLETED", log
    assert re.search(r"Stopped by SIGUSR1.*Resumed: [1-9]", log, re.DOTALL)
    assert_plain_scores(tmp_path / "out", saved()[0], MANY)


def test_a_launcher_that_cannot_work_is_refused(tmp_path, monkeypatch):
    command = ["eval-ppl", "data=sample", f"output.dir={tmp_path}"]
    monkeypatch.setenv("PATH", str(tmp_path))
    for outcome, message in [
        (seqtool(*command, "hydra/launcher=slurm"), "Add -m"),
        (seqtool(*command, *LAUNCHER), "no sbatch"),
        (forked(2, *command, *LAUNCHER)[0], "each rank would submit"),
    ]:
        assert outcome.code == 2 and message in outcome.stderr
