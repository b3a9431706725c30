"""A program written against a release keeps working. Its surface may grow, but never change."""

from pathlib import Path

import pytest

from seqtool.config import USUAL_KEPT, USUAL_SAVE_EVERY, ObjectiveConfig
from seqtool.training.objective_config import load_objective, objective_settings
from tests.cli import seqtool
from tests.released import surface

CHANGELOG = (Path(__file__).parents[2] / "CHANGELOG.md").read_text()
# The defaults that were changed on purpose, with today's values. The changelog must name each.
NEW_DEFAULTS = {
    "data.turns": "auto",
    "objective.beta": None,
    "train.keep_checkpoints": None,
    "train.save_every": None,
    "signal_delay_s": 300,
}


@pytest.fixture
def promised(release):
    return surface.read(release / "surface.json")


def changed(old, new):
    """The entries of `old` that `new` lacks or has another value for."""
    return {key: value for key, value in old.items() if key not in new or new[key] != value}


def upgraded(settings):
    return {key: NEW_DEFAULTS.get(key, value) for key, value in settings.items()}


def missing(old, new):
    """Of each list in `old`, the items that its like in `new` lacks."""
    lost = {key: set(items) - set(new.get(key, ())) for key, items in old.items()}
    return {key: items for key, items in lost.items() if items}


def test_every_name_is_there_and_takes_the_same_calls(release, promised):
    names = surface.names(release / "model")
    assert promised["names"].keys() - names.keys() == set()
    for name, old in promised["names"].items():
        if old is None:
            continue
        new = names[name]
        assert new["positional"][: len(old["positional"])] == old["positional"], name
        assert old["named"].keys() - new["named"].keys() == set(), name
        defaults = {key: value for key, value in old["named"].items() if value != surface.REQUIRED}
        assert changed(defaults, new["named"]) == {}, name
        required = {key for key, value in new["named"].items() if value == surface.REQUIRED}
        assert required - old["named"].keys() == set(), name


def test_classes_keep_their_bases(promised):
    assert missing(promised["bases"], surface.bases()) == {}


def test_config_keys_keep_their_defaults(promised):
    assert changed(upgraded(promised["config"]), surface.config()) == {}
    assert changed(upgraded(promised["launcher"]), surface.launcher()) == {}
    assert [key for key in NEW_DEFAULTS if f"{key}`" not in CHANGELOG] == []


def test_defaults_that_are_resolved_later_keep_their_values(promised):
    assert promised["config"]["train.keep_checkpoints"] == USUAL_KEPT
    assert promised["config"]["train.save_every"] == USUAL_SAVE_EVERY
    for option, settings in promised["options"]["objective"].items():
        config = ObjectiveConfig(option)
        beta = objective_settings(config, load_objective(config)).get("objective.beta")
        assert beta in (None, (promised["config"] | settings)["objective.beta"]), option


def test_group_options_keep_their_meaning(promised):
    for group, options in surface.options(promised["options"]).items():
        defaults = {k: v for k, v in promised["config"].items() if k.startswith(f"{group}.")}
        for option, settings in options.items():
            expected = defaults | promised["options"][group][option]
            # An option that fills an empty mapping, such as task.data, lists the mapping's keys.
            expected = {key: value for key, value in expected.items() if value != {}}
            assert changed(upgraded(expected), settings) == {}, f"{group}={option}"


def test_commands_and_flags_are_taken(promised):
    codes = {line: seqtool(*line.split()).code for line in promised["command_lines"]}
    assert codes == promised["command_lines"]


def test_outputs_keep_their_keys(promised, today):
    # An export's tokenizer_config.json is its source's file, and has that file's keys.
    ours = {
        key: keys for key, keys in promised["output_keys"].items() if key != "tokenizer_config.json"
    }
    assert missing(ours, surface.output_keys(today)) == {}
