"""Held-out figures, and the best checkpoint by them."""

import json
import math

import pytest
import torch

from tests.cli import read_jsonl, write_jsonl
from tests.scale.launch import succeeds
from tests.training import losses, plain
from tests.training.plain import metrics, record, train

DPO = ["objective=dpo", "train.lr=0.003", "train.batch_size=3"]


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    return plain.save_model(tmp_path_factory.mktemp("other"), seed=1)


@pytest.mark.parametrize("ranks", ["", "parallel=data", "parallel=fsdp", "parallel=sp2"])
def test_dpos_held_out_figures_are_those_of_score_logprobs(llama, pairs, held, tmp_path, ranks):
    run, more = tmp_path / "run", [*DPO, f"train.valid.held={held}", "collator.max_tokens=40"]
    if ranks:
        succeeds(2, *plain.arguments(llama, pairs, run, *more, ranks))
    else:
        train(llama, pairs, run, *more)
    plain.command("score_logprobs", run / "model", held, tmp_path / "scores", f"reference={llama}")
    expected = record(tmp_path / "scores", "run.json")["summary"]
    found = record(run)["result"]["valid"]["held"]
    assert 0 < found["reward_accuracy"] == expected["dpo_accuracy"] < 1
    assert found["reward_accuracy_ci"] == expected["dpo_accuracy_ci"]
    lines = (tmp_path / "scores" / "scores.jsonl").read_text().splitlines()
    margins = 0.1 * torch.tensor([json.loads(line)["dpo_margin"] for line in lines])
    for key, values in [("reward_margin", margins), ("objective_loss", (-margins).exp().log1p())]:
        half = 2.09302 * values.std().item() / math.sqrt(20)  # Student's, with 19 degrees
        ends = [values.mean().item() + side * half for side in (-1, 0, 1)]
        assert [found[f"{key}_ci"][0], found[key], found[f"{key}_ci"][1]] == pytest.approx(
            ends, abs=1e-5
        )


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_ties_before_the_first_update_are_no_wins(llama, pairs, held, tmp_path, precision):
    more = [f"train.valid.held={held}", f"precision={precision}", "train.batch_size=7"]
    train(llama, pairs, tmp_path, *DPO, *more, "collator.max_tokens=30")
    initial = record(tmp_path)["initial"]
    assert initial["step"] == initial["valid/held/reward_accuracy"] == 0
    assert initial["valid/held/objective_loss"] == pytest.approx(math.log(2), abs=0.01)
    assert [(line["step"], line["reward_accuracy"]) for line in metrics(tmp_path)] == [(1, 0)]


def test_a_quantised_model_does_not_tie_with_its_original(llama, pairs, held, tmp_path):
    more = ["model.quantize=nf4", "train.lora.rank=2", f"reference={llama}", "train.steps=1"]
    train(llama, pairs, tmp_path, *DPO, *more, f"train.valid.held={held}")
    assert 0 < record(tmp_path)["initial"]["valid/held/reward_accuracy"] < 1


@pytest.mark.parametrize(
    "name", ["sft", "dpo", "ipo", "simpo", "grpo", "dr_grpo", "reverse", "own"]
)
def test_step_0_has_the_objectives_loss_over_the_whole_set(llama, other, tmp_path, name):
    records, settings, loss_of = losses.CASES[name]
    rows = [{key: value for key, value in row.items() if key != "weight"} for row in records()]
    data = write_jsonl(tmp_path / "rows.jsonl", rows)
    more = [f"train.valid.held={data}", "data.append_eos=true", "train.batch_size=1"]
    more += [*settings.replace("OTHER", str(other)).split(), "train.steps=1"]
    train(llama, data, tmp_path / "run", *more)
    expected = loss_of(plain.load(llama), plain.load(other), rows).item()
    key = "valid/held/loss" if name == "sft" else "valid/held/objective_loss"
    assert record(tmp_path / "run")["initial"][key] == pytest.approx(expected, abs=1e-5)


def test_a_stored_result_knows_its_pairs_without_its_validation_data(llama, pairs, held, tmp_path):
    train(llama, pairs, tmp_path, *DPO, "train.steps=1", f"train.valid.held={held}")
    repeated = train(llama, pairs, tmp_path, *DPO, "train.steps=1")
    assert "had finished" in repeated.stderr and "chosen side's loss on held" in repeated.stdout


def test_a_set_that_the_objective_cannot_take_keeps_its_perplexity(llama, pairs, tmp_path):
    text = write_jsonl(tmp_path / "text.jsonl", [{"text": "w4 w5 w6"}])
    stderr = train(llama, pairs, tmp_path / "run", *DPO, f"train.valid.web={text}").stderr
    assert "web gets no figures of the objective" in stderr and "takes pairs" in stderr
    last = metrics(tmp_path / "run")[-1]
    assert "valid/web/loss" in last and "valid/web/objective_loss" not in last


def test_stored_reference_scores_serve_a_held_out_set(llama, other, pairs, held, tmp_path):
    sets = [f"data.sets.pairs={pairs}", f"data.sets.held={held}", "data.append_eos=true"]
    plain.command("score_logprobs", other, pairs, tmp_path / "scores", *sets)
    more = [*DPO, f"train.valid.held={held}"]
    train(llama, pairs, tmp_path / "live", *more, f"reference={other}", "data.append_eos=true")
    more += [f"train.valid.absent={held}", f"objective.reference_scores={tmp_path}/scores"]
    assert "absent gets no figures" in train(llama, pairs, tmp_path / "stored", *more).stderr
    live, stored = (metrics(tmp_path / name)[-1] for name in ("live", "stored"))
    key = "valid/held/reward_margin"
    assert stored[key] == pytest.approx(live[key], abs=1e-5)
    other_rows = train(llama, pairs, tmp_path / "unlike", *more, f"train.valid.held={pairs}").stderr
    assert "held gets no figures" in other_rows and "on other tokens" in " ".join(
        other_rows.split()
    )


def test_grpo_is_judged_by_a_figure_that_moves(llama, tmp_path):
    data = write_jsonl(tmp_path / "groups.jsonl", losses.groups()[1:])
    more = ["objective=grpo", "train.steps=3", "train.lr=0.003", "train.valid_every=1"]
    train(llama, data, tmp_path / "run", *more, f"train.valid.held={data}", "train.keep_best=true")
    result = record(tmp_path / "run")["result"]
    assert (result["best"]["figure"], result["best"]["step"]) == ("valid/held/weighted_logprob", 3)
    assert not result["valid"]["held"].keys() & {"objective_loss", "reward", "ratio"}


@pytest.mark.parametrize("by", ["constant", "column"])
def test_a_users_normaliser_sees_the_whole_set(llama, tmp_path, by):
    rows = [{"input_ids": [5, 6, 7 + n], "weights": [n % 2, 0]} for n in range(6)]
    data = write_jsonl(tmp_path / "rows.jsonl", rows)
    more = ["objective._target_=tests.training.own.Normalised", f"objective.args.by={by}"]
    train(llama, data, tmp_path / "run", *more, f"train.valid.held={data}")
    initial = record(tmp_path / "run")["initial"]
    assert initial["valid/held/objective_loss"] == pytest.approx(
        metrics(tmp_path / "run")[0]["loss"]
    )
    assert ("valid/held/objective_loss_lower_95" in initial) == (by == "column")


def test_figures_on_other_data_are_not_compared(llama, pairs, held, tmp_path):
    more = ["train.lr=0.01", "train.valid_every=1", "train.keep_best=true"]
    train(llama, pairs, tmp_path, *more, "train.steps=2", f"train.valid.dev={pairs}")
    old = record(tmp_path)["result"]["best"]
    valid = [f"train.valid.dev.path={held}", "train.valid.dev.append_eos=true"]
    outcome = train(llama, pairs, tmp_path, *more, "train.steps=4", *valid)
    new = record(tmp_path)["result"]["best"]
    assert "its validation data has changed" in outcome.stderr
    assert new["step"] > 2 and new["value"] > old["value"]
    with torch.no_grad():
        at_start = plain.sft_loss(plain.load(llama), None, read_jsonl(held)).item()
    assert record(tmp_path)["initial"]["valid/dev/loss"] == pytest.approx(at_start, abs=1e-5)


def test_the_best_checkpoint_is_kept_through_a_resume(
    llama, pairs, held, tmp_path, sigterm_in_step
):
    more = ["train.lr=0.02", "train.steps=9", "train.schedule=constant", "train.valid_every=1"]
    more += [f"train.valid.held={held}", "train.keep_checkpoints=1", "train.keep_best=held/loss"]
    sigterm_in_step(7)
    train(llama, pairs, tmp_path, *more, code=143)
    train(llama, pairs, tmp_path, *more)
    best = min(metrics(tmp_path), key=lambda line: line["valid/held/loss"])
    kept = tmp_path / "checkpoints" / f"step-{best['step']:06}"
    assert best["step"] < 7 and (tmp_path / "best").resolve() == kept
    assert sorted(kept.parent.glob("step-*")) == [kept, kept.with_name("step-000009")]
    expected = {"figure": "valid/held/loss", "step": best["step"], "value": best["valid/held/loss"]}
    assert (
        record(tmp_path)["result"]["best"].items() >= (expected | {"checkpoint": str(kept)}).items()
    )
    progress = record(kept, "progress.json")
    assert progress["tokens"] == sum(line["tokens"] for line in metrics(tmp_path)[: best["step"]])


@pytest.mark.parametrize(
    ("first", "then"),
    [
        ("held/loss", "held/perplexity"),
        ("held/loss", "max:held/loss"),
        ("held/loss", "false"),
        ("false", "held/loss"),
    ],
)
def test_another_best_figure_loses_no_checkpoint_and_says_since_when(
    llama, pairs, held, tmp_path, first, then
):
    more = ["train.lr=0.02", "train.schedule=constant", "train.valid_every=1"]
    more += [f"train.valid.held={held}", "train.keep_checkpoints=1"]
    train(llama, pairs, tmp_path, *more, "train.steps=5", f"train.keep_best={first}")
    old = record(tmp_path)["result"].get("best")
    for steps in (7, 9):
        said = train(
            llama, pairs, tmp_path, *more, f"train.steps={steps}", f"train.keep_best={then}"
        )
        assert ("was the best until now" in said.stderr) == (steps == 7 and old is not None)
    saved = {int(path.name[5:]) for path in (tmp_path / "checkpoints").iterdir()}
    new = record(tmp_path)["result"].get("best")
    assert saved == {9} | {each["step"] for each in (old, new) if each}
    assert old is None if first == "false" else old["since"] is None
    if then == "false":
        assert new is None and not (tmp_path / "best").is_symlink()
        return
    pick = max if then.startswith("max:") else min
    assert new["step"] == pick(metrics(tmp_path)[5:], key=lambda x: x["valid/held/loss"])["step"]
    assert new["since"] == 6 and "from step 6 on was" in " ".join(said.stdout.split())


@pytest.mark.parametrize(
    ("setting", "key", "pick"),
    [
        ("true", "objective_loss", min),
        ("reward_margin", "reward_margin", max),
        ("min:valid/held/chosen_reward", "chosen_reward", min),
    ],
)
def test_which_figure_is_best(llama, pairs, held, tmp_path, setting, key, pick):
    more = [f"train.valid.held={held}", "train.valid_every=1", f"train.keep_best={setting}"]
    train(llama, pairs, tmp_path, *DPO, *more)
    values = [line[f"valid/held/{key}"] for line in metrics(tmp_path)]
    assert record(tmp_path)["result"]["best"]["value"] == pick(values) and len(set(values)) == 3


@pytest.mark.parametrize(
    ("setting", "cause"),
    [("held/los", "Did you mean 'held/loss'"), ("chosen_reward", "Write max:chosen_reward")],
)
def test_a_wrong_figure_costs_no_step(llama, pairs, held, tmp_path, setting, cause):
    more = [*DPO, f"train.keep_best={setting}"]
    assert "needs train.valid" in train(llama, pairs, tmp_path, *more, code=2).stderr
    assert cause in train(llama, pairs, tmp_path, *more, f"train.valid.held={held}", code=2).stderr
    assert not (tmp_path / "metrics.jsonl").exists()
