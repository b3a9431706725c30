"""A user's own objective, named with `objective._target_`."""

import random
import sys

import pytest
import torch

from tests.cli import seqtool, write_jsonl
from tests.training import plain

OWN = "objective._target_=tests.training.own."


@pytest.fixture
def weighted():
    return [f"{OWN}Weighted"]


def records():
    """They start alike, so that packed rows share predictions which have other weights."""
    draw = random.Random(0)
    rows = [[5, 6, 7, *(draw.randrange(3, 97) for _ in range(n))] for n in (2, 9, 20)]
    return [{"input_ids": ids, "weights": [draw.random() for _ in ids[1:]]} for ids in rows]


@pytest.mark.parametrize("window", [64, 8])
def test_a_column_reaches_the_loss_through_windows_and_shared_prefixes(
    weighted, llama, tmp_path, window
):
    data, run = write_jsonl(tmp_path / "rows.jsonl", records()), tmp_path / "run"
    more = ["train.optimizer=sgd", "train.max_grad_norm=null", f"protocol.window={window}"]
    more += ["data.truncate=left"]  # which keeps every target, in windows
    outcome = seqtool(
        *plain.arguments(llama, data, run, *more), "collator.max_tokens=24", *weighted
    )
    assert outcome.code == 0, outcome.stderr

    model, terms = plain.load(llama), []
    for record in records():
        ids = torch.tensor(record["input_ids"])
        for first in range(0, len(ids) - 1, window):
            targets = ids[first + 1 : first + window + 1]
            logprobs = model(ids[None, first : first + len(targets)]).logits[0].log_softmax(1)
            weights = torch.tensor(record["weights"][first : first + window])
            terms.append(logprobs.gather(1, targets[:, None])[:, 0] * weights)
    loss = -torch.cat(terms).mean()
    loss.backward()
    expected = {name: weight - 0.05 * weight.grad for name, weight in model.named_parameters()}
    found = dict(plain.load(run / "model").named_parameters())
    torch.testing.assert_close(found, expected, atol=1e-6, rtol=0)
    (line,), weights = plain.metrics(run), [w for record in records() for w in record["weights"]]
    assert line["loss"] == pytest.approx(loss.item(), abs=1e-5)
    assert line["mean_weight"] == pytest.approx(sum(weights) / len(weights))
    assert "batch: mean weight" in outcome.stdout and "unread-column" not in outcome.stderr
    assert "last training batch: mean weight" in (run / "report.html").read_text()


def test_an_objectives_own_figure_gets_a_chart(weighted, llama, tmp_path):
    data = write_jsonl(tmp_path / "rows.jsonl", records())
    run = tmp_path / "run"
    outcome = seqtool(*plain.arguments(llama, data, run, "train.steps=2"), *weighted)
    assert outcome.code == 0, outcome.stderr
    assert "Mean weight of each batch" in (run / "report.html").read_text()


@pytest.mark.parametrize(
    ("fields", "cause"),
    [({}, "needs 'weights', which the record lacks"), ({"weights": [1]}, "1 values for 2 targets")],
)
def test_a_record_without_its_column_is_named(weighted, llama, tmp_path, fields, cause):
    data = write_jsonl(tmp_path / "rows.jsonl", [*records(), {"input_ids": [4, 5, 6], **fields}])
    outcome = seqtool(*plain.arguments(llama, data, tmp_path / "run"), *weighted)
    assert outcome.code == 2 and "line 4" in outcome.stderr and cause in outcome.stderr


def test_a_column_is_cut_with_its_tokens(weighted, llama, tmp_path):
    data, run = write_jsonl(tmp_path / "rows.jsonl", records()), tmp_path / "run"
    outcome = seqtool(*plain.arguments(llama, data, run, "data.max_length=8"), *weighted)
    assert outcome.code == 0, outcome.stderr
    kept = [weight for record in records() for weight in record["weights"][:7]]
    assert plain.metrics(run)[0]["mean_weight"] == pytest.approx(sum(kept) / len(kept))


def test_a_reference_can_be_a_column(llama, tmp_path):
    other = plain.save_model(tmp_path / "other", seed=1)
    data, run = write_jsonl(tmp_path / "rows.jsonl", records()), tmp_path / "run"
    more = [f"reference={other}", "protocol.window=8", "data.truncate=left"]
    refused = plain.train(llama, data, run, *more, f"{OWN}Anchored", code=2).stderr
    assert "'weights' is not read" in refused and "list it in its `reads`" in refused
    plain.train(llama, data, run, *more, f"{OWN}Anchored", "check.ignore=[unread-column]")

    gaps = []
    for ids in (torch.tensor(record["input_ids"]) for record in records()):
        for window in (ids[first : first + 9] for first in range(0, len(ids) - 1, 8)):
            ours, theirs = (plain.load(m)(window[None, :-1]).logits[0] for m in (llama, other))
            gaps.append((ours.log_softmax(1) - theirs.log_softmax(1)).gather(1, window[1:, None]))
    expected = torch.cat(gaps).square().mean().item()
    assert expected > 0.01 and plain.metrics(run)[0]["loss"] == pytest.approx(expected, rel=1e-4)


def test_stored_scores_can_be_that_column(llama, tmp_path):
    other = plain.save_model(tmp_path / "other", seed=1)
    rows = [{**row, "weights": None} for row in records()]
    data, own = write_jsonl(tmp_path / "rows.jsonl", rows), f"{OWN}Anchored"
    plain.command("score_logprobs", other, data, tmp_path / "scores")
    plain.train(llama, data, tmp_path / "live", own, f"reference={other}")
    plain.train(
        llama, data, tmp_path / "stored", own, f"objective.reference_scores={tmp_path}/scores"
    )
    live, stored = (plain.metrics(tmp_path / name)[0]["loss"] for name in ("live", "stored"))
    assert stored == pytest.approx(live, rel=1e-5)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ("Absent", "has no attribute 'Absent'. Name it as module.Class"),
        ("seqtool", "it is not a subclass of seqtool.Objective"),
        ("EntropyBonus objective.args.bonsu=1", "unexpected keyword argument 'bonsu'"),
        ("Mistaken objective.args.how=mean objective.args.unit=pair", "its unit takes"),
        ("Mistaken objective.args.how=bare", "must return a dict whose 'loss'"),
        ("Mistaken objective.args.how=unsummed", "a tensor of one sum"),
        ("Mistaken objective.args.how=detached", "its loss has no gradient"),
        ("Mistaken objective.args.how=taken", "it returns 'tokens', which metrics.jsonl has"),
    ],
)
def test_a_mistake_in_it_is_named(llama, pairs, tmp_path, settings, cause):
    assert cause in plain.train(llama, pairs, tmp_path, *f"{OWN}{settings}".split(), code=2).stderr


def test_a_mean_in_place_of_a_sum_is_refused(llama, pairs, tmp_path):
    settings = f"{OWN}Mistaken", "objective.args.how=mean"
    assert "Return sums, not means" in plain.train(llama, pairs, tmp_path, *settings, code=2).stderr


def test_a_rerun_after_an_edit_is_refused(llama, pairs, tmp_path, monkeypatch):
    source = "import seqtool\nclass Own(seqtool.Objective):\n    def loss(self, targets):\n"
    source += "        return {'loss': -targets.logprobs.sum()}\n"
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    arguments = llama, pairs, tmp_path / "run", "objective._target_=edited_loss.Own"
    (tmp_path / "edited_loss.py").write_text(source)
    plain.train(*arguments)
    assert "had finished" in plain.train(*arguments).stderr
    (tmp_path / "edited_loss.py").write_text(source.replace("-targets", "-2 * targets"))
    assert "the objective's source file" in plain.train(*arguments, code=2).stderr
