"""Columns and sets may have names that Hydra's grammar does not take."""

import pytest
from omegaconf import OmegaConf

from tests import field
from tests.cli import command_line, read_jsonl


@pytest.mark.parametrize("flags", [[], ["-m"]])
def test_odd_columns_are_kept(tmp_path, flags):
    data = f"+data={field.INPUTS / 'odd-columns.csv'}", "data.columns.text=Sentence"
    settings = f"model={field.models() / 'base'}", f"output.dir={tmp_path}"
    outcome = command_line(
        "score-logprobs", *flags, *data, *settings, "output.keep=[item#,Bedingung_ä]"
    )
    assert outcome.code == 0, outcome.stderr
    (scores,) = tmp_path.rglob("scores.jsonl")
    (line,) = read_jsonl(scores)
    kept = line.get("keep", line)
    assert (kept["item#"], kept["Bedingung_ä"]) == ("1", "a")


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("output.keep=item#,Correct answer", ["item#", "Correct answer"]),
        (
            "output.keep=[RT (ms),it's,007,1.10,true,a=b]",
            ["RT (ms)", "it's", "007", "1.10", "true", "a=b"],
        ),
        ("output.keep=['a,b',句子]", ["a,b", "句子"]),
        ("data.header=[Frage?,Ä,B]", ["Frage?", "Ä", "B"]),
        ("task.choices=[Option ä,b#]", ["Option ä", "b#"]),
        ("data.columns.text=Satz (ä)", "Satz (ä)"),
        ("data.sets.größe=a.txt", "a.txt"),
        ("data.sets={größe:ä.txt}", {"größe": "ä.txt"}),
        ("score.layers=[0,1,2]", [0, 1, 2]),
    ],
)
def test_a_name_stays_as_it_was_typed(setting, expected):
    outcome = command_line("score-logprobs", setting, "--cfg", "job", "--resolve")
    assert outcome.code == 0, outcome.stderr
    assert OmegaConf.select(OmegaConf.create(outcome.stdout), setting.partition("=")[0]) == expected
