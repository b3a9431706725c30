"""A step's figures, flattened for metrics.jsonl and parsed back."""

from seqtool.metrics.steps import StepLog, ValidationHistory
from seqtool.metrics.validation import Measurement, Validation


def evaluated(loss, **more):
    return {"loss": loss, "loss_ci": [loss - 1, loss + 1], "nll": 9.0, "without_targets": 0, **more}


def validation():
    groups = {"a/b": {"loss": 2.0, "loss_ci": [1.0, 3.0], "tokens": 5}}
    sets = {"web": evaluated(2.0, groups=groups, interval="documents"), "web/new": evaluated(3.0)}
    tasks = {"quiz": {"acc": 0.5, "acc_ci": None, "gold_bits_per_byte": 1.5}}
    return Validation.from_results(sets, tasks, {"web": {"acc": 0.25, "acc_ci": [0.0, 0.5]}})


def test_a_line_has_tasks_then_sets_then_the_objectives_figures():
    line = StepLog(3, {"loss": 1.0}, validation()).line()
    assert [key for key in line if not key.endswith("_95")] == [
        *("step", "loss", "valid/quiz/acc", "valid/quiz/gold_bits_per_byte"),
        *("valid/web/loss", "valid/web/nll", "valid/web/without_targets"),
        "valid/web/groups/a/b/loss",
        *("valid/web/new/loss", "valid/web/new/nll", "valid/web/new/without_targets"),
        "valid/web/acc",
    ]
    assert (line["valid/web/acc_lower_95"], line["valid/web/acc_upper_95"]) == (0.0, 0.5)


def test_a_line_is_parsed_back_though_names_have_slashes_and_a_set_has_an_acc():
    log = StepLog(3, {"loss": 1.0}, validation())
    parsed = StepLog.from_line(log.line())
    assert parsed == log and list(parsed.line()) == list(log.line())
    assert parsed.validation.sets["web"].groups == {"a/b": {"loss": Measurement(2.0, [1.0, 3.0])}}


def test_figures_on_replaced_data_are_left_out_of_the_steps():
    lines = [StepLog(step, {"loss": 1.0}, validation()).line() for step in (1, 2)]
    final = StepLog(2, validation=Validation.from_results({"web": evaluated(7.0)}, {}))
    stored = ValidationHistory(final=final, since={"web": 3}).record()
    first, last = ValidationHistory.from_record(stored).steps(lines)
    assert list(first.validation.results) == ["quiz", "web/new"]
    assert last.validation.sets["web"].value("loss") == 7.0 and last.batch == {"loss": 1.0}
