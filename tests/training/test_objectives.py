"""A new objective is one module and one YAML, also when it needs a per-token column."""

import random
import sys

import pytest
import torch

from seqtool.training import objectives
from tests.cli import seqtool, write_jsonl
from tests.training import plain

MODULE = """
import numpy as np

from seqtool.errors import BadRecord
from seqtool.training.objectives import Objective
from seqtool.types import Figure


class Weighted(Objective):
    default_lr = 0.05
    figures = {"mean_weight": Figure("mean weight", ".3f")}

    def columns(self, record, part):
        if "weights" not in record.row.fields:
            raise BadRecord("it has no weights")
        return {"weights": np.float32(record.row.fields["weights"])}

    def loss(self, targets):
        weights = targets.columns["weights"]
        return {"loss": -(weights * targets.logprobs).sum(), "mean_weight": weights.sum()}


OBJECTIVE = Weighted
"""
ANCHORED = """
from seqtool.training.objectives import Objective


class Anchored(Objective):
    reference = "tokens"

    def loss(self, targets):
        return {"loss": (targets.logprobs - targets.columns["reference_logprobs"]).square().sum()}


OBJECTIVE = Anchored
"""


@pytest.fixture
def weighted(tmp_path, monkeypatch):
    """The arguments that choose it."""
    (tmp_path / "objective").mkdir()
    (tmp_path / "objective" / "weighted.yaml").write_text("name: weighted\n")
    (tmp_path / "weighted.py").write_text(MODULE)
    monkeypatch.setattr(objectives, "__path__", [*objectives.__path__, str(tmp_path)])
    yield ["--config-dir", tmp_path, "objective=weighted"]
    sys.modules.pop(f"{objectives.__name__}.weighted", None)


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
    assert "last mean weight" in outcome.stdout
    assert "Mean weight" in (run / "report.html").read_text()


@pytest.mark.parametrize(
    ("fields", "cause"), [({}, "it has no weights"), ({"weights": [1]}, "1 values for 2 targets")]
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


def test_a_reference_can_be_a_column(weighted, llama, tmp_path):
    (tmp_path / "weighted.py").write_text(ANCHORED)
    other = plain.save_model(tmp_path / "other", seed=1)
    data, run = write_jsonl(tmp_path / "rows.jsonl", records()), tmp_path / "run"
    more = [f"reference={other}", "protocol.window=8", "data.truncate=left"]
    outcome = seqtool(*plain.arguments(llama, data, run, *more), *weighted)
    assert outcome.code == 0, outcome.stderr

    gaps = []
    for ids in (torch.tensor(record["input_ids"]) for record in records()):
        for window in (ids[first : first + 9] for first in range(0, len(ids) - 1, 8)):
            ours, theirs = (plain.load(m)(window[None, :-1]).logits[0] for m in (llama, other))
            gaps.append((ours.log_softmax(1) - theirs.log_softmax(1)).gather(1, window[1:, None]))
    expected = torch.cat(gaps).square().mean().item()
    assert expected > 0.01 and plain.metrics(run)[0]["loss"] == pytest.approx(expected, rel=1e-4)
