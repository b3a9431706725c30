"""`data.text=` takes any text literally, and `+data=` takes the names of pipes."""

import os
from pathlib import Path

import pytest
import yaml
from hypothesis import example, given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf

from seqtool.cli.hydra_adapter import typed_config
from seqtool.cli.hydra_adapter.composed import to_yaml
from seqtool.cli.overrides import as_typed, rewrite
from tests.cli import command_line

PIECES = [
    *" \t\n\r,'\"=[](){}\\$?#:-~*é字😀\x85\u2028\ufeff\x1b",
    *["${", "${seed}", "???", "null", "123", "1e3", "true", "range(3)", "seqtool:", "\\n"],
]
CHARACTERS = st.characters(codec="utf-8", exclude_characters="\0")
TEXTS = st.lists(st.sampled_from(PIECES) | CHARACTERS, max_size=8).map("".join)
AWKWARD = " a, 'b' = \"[c]\" \\${x} ${ ../é\n\\"


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def configs(monkeypatch):
    """What each job of collate-check is handed."""
    seen = []
    monkeypatch.setattr("seqtool.commands.collate_check.run", lambda c, *_: seen.append(c) or 0)
    return seen


@given(TEXTS)
@example("???")
@example("")
@example("\x85")
@example("seqtool:sample.jsonl")
@settings(max_examples=40, deadline=None)
def test_any_text_survives_being_stored(text):
    from hydra.core.config_store import ConfigStore

    override = rewrite(f"data.text={text}", None, sweeping=True)
    assert as_typed(override) == f"data.text={text}"
    option = ConfigStore.instance().load(f"_text/{override.partition('=')[2]}.yaml").node
    stored = OmegaConf.create(to_yaml(OmegaConf.create({"data": option})))
    assert typed_config(stored).data.text == text


@pytest.mark.parametrize("text", [AWKWARD, "???"])
def test_a_sweep_takes_it_whole_and_names_no_folder_for_it(configs, text):
    named = "hydra.sweep.subdir=${hydra.job.override_dirname}"
    outcome = command_line(
        "collate-check", "-m", f"data.text={text}", "seed=1,2", "output.dir=s", named
    )
    assert outcome.code == 0, outcome.stderr
    assert [config.data.text for config in configs] == [text, text]
    records = list(Path("s").glob("*/.hydra"))
    assert len(records) == 2 and not any(text in str(record) for record in records)
    assert OmegaConf.load(records[0] / "config.yaml").data.text == text
    assert f"data.text={text}" in yaml.safe_load((records[0] / "overrides.yaml").read_text())


@pytest.mark.parametrize("text", [AWKWARD, "???", "123"])
def test_cfg_shows_it(text):
    shown = ["eval-ppl", "data.text=replaced", f"+data.text={text}", "--cfg", "job"]
    assert OmegaConf.create(command_line(*shown).stdout).data.text == text
    assert yaml.safe_load(command_line(*shown, "--resolve").stdout)["data"]["text"] == text


def test_bytes_that_are_no_text_are_refused():
    outcome = command_line("eval-ppl", os.fsdecode(b"data.text=caf\xe9"))
    assert outcome.code == 2 and "not valid UTF-8" in outcome.stderr


@pytest.mark.parametrize("path", ["-", "/dev/fd/63", "/dev/stdin"])
def test_a_pipe_is_a_path(path):
    shown = command_line("eval-ppl", f"+data={path}", "--cfg", "job").stdout
    assert yaml.safe_load(shown)["data"]["path"] == path
