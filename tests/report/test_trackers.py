import json
import struct

import pytest

from seqtool.config import LoggerConfig
from seqtool.report.trackers import Trackers, evaluation_entries

RESULT = {
    "loss": 2.5,
    "loss_ci": [2.25, 2.75],
    "perplexity": None,
    "model": "my/model",
    "groups": {"code": {"loss": 1.5, "tokens": 3}},
}


def log_checkpoints(tmp_path, **logger):
    """Two runs of one name, the later checkpoint first."""
    for step, loss in ((200, 2.0), (100, 2.5)):
        config = LoggerConfig(name="my run", dir=str(tmp_path / "logs"), **logger)
        with Trackers(config, tmp_path / str(step), {"seed": step}) as trackers:
            trackers.log(evaluation_entries({"datasets": {"wiki": RESULT | {"loss": loss}}}), step)


def wandb_records(path):
    """A .wandb file is a LevelDB log after a 7-byte header."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, at, pending = path.read_bytes(), 7, b""
    while at + 7 <= len(content):
        if (left := 32768 - at % 32768) < 7:
            at += left
            continue
        _, length, kind = struct.unpack_from("<IHB", content, at)
        pending += content[at + 7 : at + 7 + length]
        at += 7 + length
        if kind in (1, 4):  # a whole record, or its last piece
            yield Record.FromString(pending)
            pending = b""


def as_dict(items):
    return {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in items}


def test_wandb_runs_of_one_name_form_one_curve(tmp_path, caplog):
    import wandb

    log_checkpoints(tmp_path, wandb=True)
    wandb.teardown()
    assert "Warning: " not in caplog.text
    files = tmp_path.glob("logs/wandb/offline-run-*/*.wandb")
    records = [record for path in files for record in wandb_records(path)]
    runs = [record.run for record in records if record.HasField("run")]
    assert len({run.run_id for run in runs}) == 1
    assert {(run.project, run.display_name) for run in runs} == {("seqtool", "my run")}
    assert {as_dict(run.config.update)["seed"] for run in runs} == {100, 200}
    assert {r.metric.step_metric for r in records if r.metric.glob_name == "*"} == {"step"}
    rows = [as_dict(record.history.item) for record in records if record.HasField("history")]
    assert {row["step"]: row["valid/wiki/loss"] for row in rows} == {100: 2.5, 200: 2.0}
    assert rows[0]["valid/wiki/loss_upper_95"] == 2.75
    assert rows[0]["valid/wiki/model"] == "my/model"
    assert "valid/wiki/perplexity" not in rows[0]


def test_tensorboard_runs_of_one_name_form_one_curve(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    log_checkpoints(tmp_path, tensorboard=True)
    events = EventAccumulator(str(tmp_path / "logs/tensorboard/my_run")).Reload()
    assert {e.step: e.value for e in events.Scalars("valid/wiki/loss")} == {100: 2.5, 200: 2.0}
    assert events.Scalars("valid/wiki/groups/code/loss")[0].value == 1.5
    # Files of the same second are read in the order of their names, which puts .10 before .9.
    configs = [e.tensor_proto.string_val[0] for e in events.Tensors("config/text_summary")]
    assert sorted(map(json.loads, configs), key=str) == [{"seed": 100}, {"seed": 200}]


@pytest.mark.parametrize("name", ["wandb", "tensorboard"])
def test_a_tracker_that_cannot_start_costs_one_warning(tmp_path, caplog, name):
    (tmp_path / "file").touch()
    with Trackers(LoggerConfig(**{name: True}), tmp_path / "file", {}) as trackers:
        trackers.log({"loss": 1.0}, 1)
    assert caplog.text.count(f"Warning: {name} failed") == 1


def test_a_tracker_that_fails_midway_costs_one_warning(tmp_path, caplog):
    with Trackers(LoggerConfig(tensorboard=True), tmp_path, {}) as trackers:
        trackers.log({"loss": object()}, 1)
        trackers.log({"loss": object()}, 2)
    assert caplog.text.count("Warning: tensorboard failed") == 1


def test_no_logger_writes_nothing(tmp_path):
    with Trackers(LoggerConfig(), tmp_path, {}) as trackers:
        trackers.log({"loss": 1.0}, 1)
    assert not list(tmp_path.iterdir())
