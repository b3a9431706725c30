"""How compare words what its runs have stored."""

from seqtool.compare.training import _held_out_curve
from seqtool.figures import OBJECTIVE_FIGURES
from seqtool.metrics.steps import StepLog
from seqtool.report.compare_pairs import paired_notes
from tests.report.steps import validation


def test_only_an_untrained_model_is_all_tied():
    line = {"step": 0, **validation(loss=3, reward_accuracy=0.0, reward_margin=-0.001)}
    result = StepLog.from_line(line).validation.sets["held"]
    figure = OBJECTIVE_FIGURES["dpo"]["reward_accuracy"]
    curve = _held_out_curve({0: result, 2: result}, "reward_accuracy", figure)
    assert [point.is_all_ties for point in curve.points] == [True, False]


def test_a_setting_that_is_stored_as_a_hash_differs_in_words():
    differing = ["chat_template: 'ded7f9f6b982a496' and '18eaba2a999a1c7a'", "task.shots: 0 and 5"]
    assert paired_notes({"items": 3, "settings_that_differ": differing})[:2] == [
        "The runs differ in chat_template: each has its own version",
        "The runs differ in task.shots: 0 and 5",
    ]
