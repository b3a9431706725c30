from dataclasses import dataclass

from seqtool.config import Config, DataConfig
from seqtool.config.fields import Binds, Command, bound_settings, changed_keys, section, setting


def test_a_field_declares_what_it_binds_or_follows_its_section():
    @section(Command.TRAIN, Binds.WORK)
    @dataclass
    class Knobs:
        plain: int = 1
        free: int = setting(2, binds=Binds.NOTHING)
        shared: int = setting(3, used_by=Command.TRAIN | Command.EVAL_PPL)

    assert bound_settings(Knobs(), Binds.WORK, Command.TRAIN) == {"plain": 1, "shared": 3}
    assert bound_settings(Knobs(), Binds.WORK, Command.EVAL_PPL, "x.") == {"x.shared": 3}


def test_a_default_list_is_not_shared():
    Config().output.keep.append("label")
    DataConfig().sets["a"] = "b"
    assert Config().output.keep == [] and DataConfig().sets == {}


def test_a_setting_that_is_newer_than_a_stored_run_counts_once_it_is_on():
    assert changed_keys({"old": 0}, {"old": 0, "new": False, "newer": []}) == []
    assert changed_keys({"names": None}, {"names": []}) == []
    assert changed_keys({"old": 0, "gone": 1}, {"old": None, "new": True}) == ["old", "gone", "new"]
