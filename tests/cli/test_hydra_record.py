"""Hydra's records: other people's are never replaced, and a stored one runs no code."""

import json
import shlex
import shutil
from pathlib import Path

import pytest
import yaml

from tests import field
from tests.cli import command_line

RECORD = (".hydra/config.yaml", ".hydra/hydra.yaml", ".hydra/overrides.yaml")
TRAP = "from pathlib import Path\nPath('ran').touch()\nclass Thing: pass\n"


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("trap.py").write_text(TRAP)


def evaluate(*settings):
    outcome = command_line(
        "eval-ppl", f"+data={field.DOCS}", f"model={field.models()}/base", *settings
    )
    assert outcome.code == 0, outcome.stderr


def plant(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text("lr: 0.1\n")
    return {name: Path(name).read_bytes() for name in names}


def assert_kept(planted):
    assert {name: Path(name).read_bytes() for name in planted} == planted


def test_another_programs_record_is_kept():
    planted = plant(*(f"theirs/{name}" for name in RECORD))
    evaluate("output.dir=theirs")
    evaluate("output.dir=theirs", "output.overwrite=true")
    assert_kept(planted)
    assert sorted(path.name for path in Path("theirs").glob(".hydra*")) == [
        ".hydra",
        ".hydra-seqtool",
    ]
    assert (
        "This run had finished" in command_line("eval-ppl", "-cp", "theirs/.hydra-seqtool").stderr
    )


def test_another_programs_sweep_is_kept():
    planted = plant("theirs/multirun.yaml", *(f"theirs/0/{name}" for name in RECORD))
    for _ in range(2):
        evaluate("-m", "protocol.window=8,16", "output.dir=theirs")
    assert_kept(planted)
    assert len(list(Path("theirs").glob("multirun*"))) == 2
    assert len(list(Path("theirs").glob("*/results.json"))) == 2


def test_a_record_that_the_user_has_edited_is_kept():
    evaluate("output.dir=out")
    config = Path("out/.hydra/config.yaml")
    config.write_text("# The run for the paper.\n" + config.read_text())
    edited = {config: config.read_bytes()}
    evaluate("output.dir=out", "output.overwrite=true", "data.limit=2")
    assert_kept(edited)


def store(content):
    Path("theirs/.hydra").mkdir(parents=True)
    Path("theirs/.hydra/config.yaml").write_text(yaml.safe_dump(content))


@pytest.mark.parametrize(
    ("content", "again"),
    [
        (
            {"hydra": {"callbacks": {"a": {"_target_": "trap.Thing"}}}},
            "++hydra.callbacks.a._target_=trap.Thing",
        ),
        ({"hydra": {"job": {"env_set": {"A": "b"}}}}, "++hydra.job.env_set.A=b"),
        ({"objective": {"_target_": "trap.Thing"}}, "objective._target_=trap.Thing"),
        ({"collator._target_": "trap.Thing"}, "collator._target_=trap.Thing"),
        ({"model": {"trust_remote_code": True}}, "model.trust_remote_code=true"),
        ({"reference": {"hub_kernels": "yes"}}, "reference.hub_kernels=yes"),
        ({"logger": {"name": "${oc.env:HOME}"}}, "logger.name=${oc.env:HOME}"),
        ({"data": {"template_args": {"a": [{"_target_": "trap.Thing"}]}}}, "template_args.a="),
    ],
)
def test_a_stored_config_runs_no_code(content, again):
    store(content)
    for flags in (["-cp", "theirs/.hydra"], ["-cn", "theirs/.hydra/config.yaml", "-m"]):
        outcome = command_line("collate-check", *flags, "data=sample")
        assert outcome.code == 2 and again in outcome.stderr, outcome.stderr
    assert not Path("ran").exists()


def test_a_stored_config_brings_in_no_other_file():
    store({"seed": 1})
    Path("theirs/.hydra/precision").mkdir()
    callback = {"hydra": {"callbacks": {"a": {"_target_": "trap.Thing"}}}}
    text = "# @package _global_\n" + yaml.safe_dump(callback)
    Path("theirs/.hydra/precision/auto.yaml").write_text(text)
    outcome = command_line("eval-ppl", "-cp", "theirs/.hydra", "data=sample")
    assert outcome.code == 2 and "runs no code" in outcome.stderr and not Path("ran").exists()


def test_what_the_message_says_to_type_repeats_the_run():
    evaluate("output.dir=theirs", "model.trust_remote_code=true")
    refusal = command_line("eval-ppl", "-cp", "theirs/.hydra")
    again = shlex.split(refusal.stderr.splitlines()[-1])
    assert refusal.code == 2 and again == ["model.trust_remote_code=true"]
    assert (
        "This run had finished" in command_line("eval-ppl", "-cp", "theirs/.hydra", *again).stderr
    )


def test_exports_keep_their_numbers_after_a_prune():
    def export():
        outcome = command_line("export", "-m", "model=run/checkpoints/*", "output.dir=exports")
        assert outcome.code == 0, outcome.stderr
        steps = {}
        for path in Path("exports").glob("*/export.json"):
            origin = json.loads(path.read_text())["provenance"]["model"]
            steps[path.parent.name] = origin["training"]["step"]
        return steps

    train = "train", f"+data={field.DOCS}", f"model={field.models()}/base", "output.dir=run"
    train += "train.save_every=1", "train.schedule=constant"
    assert command_line(*train, "train.steps=2").code == 0
    assert export() == {"0": 1, "1": 2}
    only_copy = {"exports/0/model.safetensors": Path("exports/0/model.safetensors").read_bytes()}
    assert command_line(*train, "train.steps=3").code == 0
    assert not Path("run/checkpoints/step-000001").exists()
    for name in ("step-000001.damaged", "step-000001.2.damaged", "step-000001.old"):
        shutil.copytree("run/checkpoints/step-000002", f"run/checkpoints/{name}")
    assert export() == {"0": 1, "1": 2, "2": 3}
    assert_kept(only_copy)


def test_a_job_of_a_comma_list_keeps_its_number():
    evaluate("-m", "protocol.window=8,16", "output.dir=sweep")
    evaluate("-m", "protocol.window=16,32", "output.dir=sweep", "output.overwrite=true")
    results = [json.loads(Path(f"sweep/{job}/results.json").read_text()) for job in range(3)]
    assert [result["config"]["protocol"]["window"] for result in results] == [8, 16, 32]


def test_a_stored_config_cannot_move_itself_into_hydras_section():
    """A log formatter's `()` is a function to call, and the header would put it in its place."""
    store({"hydra_logging": {"formatters": {"a": {"()": "trap.Thing"}}}})
    config = Path("theirs/.hydra/config.yaml")
    config.write_text("# @package hydra\n" + config.read_text())
    outcome = command_line("eval-ppl", "-cp", "theirs/.hydra")
    assert outcome.code == 2 and "runs no code" in outcome.stderr and not Path("ran").exists()


def test_a_record_gives_no_options_to_a_config_of_another_name():
    store({"seed": 1})
    Path("theirs/.hydra/precision").mkdir()
    callback = {"hydra": {"callbacks": {"a": {"_target_": "trap.Thing"}}}}
    text = "# @package _global_\n" + yaml.safe_dump(callback)
    Path("theirs/.hydra/precision/auto.yaml").write_text(text)
    Path("mine.yaml").write_text("seed: 2\n")
    outcome = command_line("eval-ppl", "-cn", "mine", "-cd", "theirs/.hydra")
    assert outcome.code == 2 and "runs no code" in outcome.stderr and not Path("ran").exists()


def test_an_earlier_releases_defaults_in_a_stored_config_get_no_warning():
    store({"objective": {"beta": 0.1}, "train": {"save_every": 500, "keep_checkpoints": 2}})
    settings = f"+data={field.DOCS}", f"model={field.models()}/base", "train.steps=3"
    said = command_line("eval-ppl", "-cp", "theirs/.hydra", *settings).stderr
    warnings = [line for line in said.splitlines() if line.startswith("Warning")]
    assert warnings == ["Warning: eval-ppl does not use train.steps."]
