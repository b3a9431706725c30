"""One rank's long work is no hang, and a rank that dies or freezes meanwhile still ends the job."""

import os
import signal
import time
from functools import partial
from pkgutil import resolve_name

import pytest

from tests.cli import write_jsonl
from tests.scale.launch import PATIENCE, forked, succeeds, wait_for
from tests.training import plain

TIMEOUT = 8  # seconds; the ranks' start on a busy machine must fit in it
EXPORT = "transformers.modeling_utils.safe_save_file"


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    root = tmp_path_factory.mktemp("inputs")
    return plain.save_model(root / "model"), write_jsonl(root / "pairs.jsonl", plain.pairs())


@pytest.fixture
def train(inputs, tmp_path):
    return plain.arguments(*inputs, tmp_path, *plain.FOUR_STEPS, f"parallel.timeout={TIMEOUT}")


def before(name, action):
    """A fault: do `action` at the first call of the function with this dotted name."""
    owner, _, attribute = name.rpartition(".")
    owner = resolve_name(owner)
    usual = getattr(owner, attribute)

    def delayed(*arguments, **options):
        setattr(owner, attribute, usual)
        action()
        return usual(*arguments, **options)

    setattr(owner, attribute, delayed)


def slow(*names):
    for name in names:
        before(name, partial(time.sleep, 1.25 * TIMEOUT))


def test_a_slow_hash_download_checkpoint_and_export(inputs, train, tmp_path):
    faults = {
        0: partial(slow, "seqtool.prepare.inputs.scan_rows", EXPORT),
        1: partial(
            slow,
            "transformers.modeling_utils._get_resolved_checkpoint_files",
            "torch.distributed.checkpoint.FileSystemWriter.write_data",
        ),
    }
    succeeds(2, *train, "parallel=fsdp", faults=faults)
    plain.assert_equals_plain(tmp_path, inputs[0], "sft")


def test_a_slow_read_and_report(inputs, tmp_path):
    settings = [f"model={inputs[0]}", f"data={inputs[1]}", f"output.dir={tmp_path}"]
    faults = {0: partial(slow, "seqtool.commands.eval_ppl.write_page")}
    faults[1] = partial(slow, "seqtool.data.readers.reading._read_file")
    succeeds(2, "eval-ppl", *settings, f"parallel.timeout={TIMEOUT}", faults=faults)
    assert (tmp_path / "results.json").exists()


def _signal_self(number):
    os.kill(os.getpid(), number)


@pytest.mark.parametrize("parallel", ["data", "fsdp"])
def test_a_kill_during_the_export_loses_no_step(inputs, train, tmp_path, parallel):
    kill = partial(before, EXPORT, partial(_signal_self, signal.SIGKILL))
    killed, survivor = forked(2, *train, f"parallel={parallel}", faults={0: kill})
    assert (killed.code, survivor.code) == (-signal.SIGKILL, 1)
    assert "Another rank has died" in survivor.stderr and not (tmp_path / "model").exists()
    logged = (tmp_path / "metrics.jsonl").read_bytes()
    assert "Resumed after step 4" in succeeds(2, *train, f"parallel={parallel}").stderr
    assert (tmp_path / "metrics.jsonl").read_bytes() == logged  # even the steps' times
    plain.assert_equals_plain(tmp_path, inputs[0], "sft")
    assert '"packed"' in (tmp_path / "train.json").read_text().partition("fast_paths")[2][:99]


def _note_pid(path):
    path.write_text(str(os.getpid()))


def _strike_and_stall(path, number):
    os.kill(int(path.read_text()), number)
    time.sleep(PATIENCE)


def test_a_rank_that_dies_ends_an_export_that_would_not(train, tmp_path):
    pid = tmp_path / "pid"
    strike = partial(before, EXPORT, partial(_strike_and_stall, pid, signal.SIGKILL))
    exporter, _ = forked(2, *train, faults={0: strike, 1: partial(_note_pid, pid)})
    assert exporter.code == 1 and "Another rank has died" in exporter.stderr


def _freeze(pid):
    _note_pid(pid)
    _signal_self(signal.SIGSTOP)


def _kill_on_leaving(pid):
    def kill():
        wait_for(pid.exists)
        os.kill(int(pid.read_text()), signal.SIGKILL)

    before("seqtool.cli.failures.report", kill)


def test_an_exporter_that_freezes_is_a_hang(train, tmp_path):
    pid = tmp_path / "pid"
    faults = {0: partial(before, EXPORT, partial(_freeze, pid)), 1: partial(_kill_on_leaving, pid)}
    survivor = forked(2, *train, faults=faults)[1]
    assert survivor.code == 1 and f"silent for {TIMEOUT} s" in survivor.stderr
