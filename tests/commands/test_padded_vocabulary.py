"""A reference whose vocabulary is padded to another size than the model's, as Qwen2.5's are."""

import json
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests import field
from tests.cli import read_jsonl, seqtool, write_jsonl

TOKENS = 400  # in the tokenizer
IDS = [0, 17, 399, 250, 31, 8, 120, 77, 301, 45, 9, 64]
OTHER_IDS = [0, 17, 399, 12, 200, 5]
PAIRS = [("base", "padded-teacher"), ("padded-teacher", "base"), ("less-padded", "padded-teacher")]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    for name in ("base", "padded-teacher"):
        shutil.copytree(field.models() / name, root / name)
    shutil.copytree(root / "base", root / "less-padded")
    model = AutoModelForCausalLM.from_pretrained(root / "base")
    torch.manual_seed(0)
    model.resize_token_embeddings(416, mean_resizing=False)
    model.save_pretrained(root / "less-padded")
    write_jsonl(root / "ids.jsonl", [{"input_ids": IDS}])
    return root


def log_probs(folder, rows=None, ids=IDS):
    """[targets, rows] from a plain forward pass, with the softmax over the first `rows` ids."""
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([ids[:-1]])).logits
    return logits[0, :, :rows].double().log_softmax(1)


def at_targets(table, ids=IDS):
    return table[range(len(ids) - 1), ids[1:]]


def kl(first, second):
    return (first.exp() * (first - second)).sum(1).mean().item()


def run(command, root, output, model, *settings, data="ids.jsonl"):
    given = [f"+data={root / data}", f"model={root / model}", f"output.dir={output}"]
    outcome = seqtool(command, *given, *settings)
    assert outcome.code == 0, outcome.stderr


def first_step(root, output, model, *settings, **data):
    run("train", root, output, model, "train.steps=1", *settings, **data)
    return read_jsonl(output / "metrics.jsonl")[0]


@pytest.mark.parametrize(("model", "reference"), PAIRS)
def test_scores_leave_the_padding_out_and_keep_the_models_own(root, tmp_path, model, reference):
    given = f"reference={root / reference}"
    run("score-logprobs", root, tmp_path / "scores", model, given, "score.entropy=true")
    run("eval-ppl", root, tmp_path / "eval", model, given)
    whole, theirs = log_probs(root / model), log_probs(root / reference, TOKENS)
    divergence = kl(theirs, log_probs(root / model, TOKENS))

    (line,) = read_jsonl(tmp_path / "scores/scores.jsonl")
    assert line["token_logprobs"] == pytest.approx(at_targets(whole).tolist(), abs=1e-5)
    assert line["token_entropy"] == pytest.approx((-whole.exp() * whole).sum(1).tolist(), abs=1e-5)
    assert line["reference_logprob"] == pytest.approx(at_targets(theirs).sum().item(), abs=1e-4)
    summary = json.loads((tmp_path / "scores/run.json").read_text())["summary"]
    assert summary["kl"] == pytest.approx(divergence, abs=1e-5)
    overall = json.loads((tmp_path / "eval/results.json").read_text())["overall"]
    assert overall["loss"] == pytest.approx(-at_targets(whole).mean().item(), abs=1e-5)


@pytest.mark.parametrize(("model", "teacher"), PAIRS[:2])
def test_live_distillation(root, tmp_path, model, teacher):
    settings = ["objective=distill", "objective.sft_weight=1", f"reference={root / teacher}"]
    step = first_step(root, tmp_path, model, *settings)

    student = AutoModelForCausalLM.from_pretrained(root / model)
    logits, theirs = student(torch.tensor([IDS[:-1]])).logits[0], log_probs(root / teacher, TOKENS)
    divergence = (theirs.exp() * (theirs - logits[:, :TOKENS].log_softmax(1))).sum(1).mean()
    sft_loss = -at_targets(logits.log_softmax(1)).mean()
    (divergence + sft_loss).backward()
    norm = torch.nn.utils.get_total_norm([weight.grad for weight in student.parameters()])
    assert step["kl"] == pytest.approx(divergence.item(), abs=1e-5)
    assert step["sft_loss"] == pytest.approx(sft_loss.item(), abs=1e-5)
    assert step["grad_norm"] == pytest.approx(norm.item(), rel=1e-4)


def test_distillation_from_a_stored_top_k(root, tmp_path):
    run("score-logprobs", root, tmp_path / "top", "padded-teacher", "score.top_k=16")
    settings = ["objective=distill", f"objective.reference_scores={tmp_path / 'top'}"]
    step = first_step(root, tmp_path / "run", "base", *settings)

    values, ids = log_probs(root / "padded-teacher").topk(16)
    assert (ids >= TOKENS).any()
    divergences = []
    for top, top_ids, ours in zip(values, ids, log_probs(root / "base"), strict=True):
        real = top_ids < TOKENS
        divergences.append(kl(top[real].log_softmax(0)[None], ours[top_ids[real]][None]))
    assert step["loss"] == pytest.approx(sum(divergences) / len(divergences), abs=1e-5)


@pytest.mark.parametrize(("model", "reference"), PAIRS[:2])
def test_dpo(root, tmp_path, model, reference):
    sides = {"prompt": IDS[:1], "chosen": IDS[1:], "rejected": OTHER_IDS[1:]}
    data = write_jsonl(tmp_path / "pair.jsonl", [sides])
    settings = ["objective=dpo", "data.append_eos=false", f"reference={root / reference}"]
    step = first_step(root, tmp_path / "run", model, *settings, data=data)

    def reward(ids):
        ours, theirs = log_probs(root / model, None, ids), log_probs(root / reference, TOKENS, ids)
        return 0.1 * (at_targets(ours, ids) - at_targets(theirs, ids)).sum()

    expected = -torch.nn.functional.logsigmoid(reward(IDS) - reward(OTHER_IDS))
    assert step["loss"] == pytest.approx(expected.item(), abs=1e-5)


def test_a_padding_row_in_the_data_is_a_bad_record(root, tmp_path):
    data = write_jsonl(tmp_path / "padding.jsonl", [{"input_ids": [0, 5, 420]}])
    models = [f"model={root / 'padded-teacher'}", f"reference={root / 'base'}"]
    outcome = seqtool("eval-ppl", f"+data={data}", *models, f"output.dir={tmp_path / 'run'}")
    assert outcome.code != 0 and "token id 420 is outside" in outcome.stderr


def test_scoring_stays_within_the_window_that_the_reference_was_pretrained_at(root, tmp_path):
    settings = ["model.init=random", "protocol.window=8", "train.steps=1"]
    run("train", root, tmp_path / "short", "base", *settings, data=field.DOCS)
    reference = f"reference={tmp_path / 'short/model'}"
    run("eval-ppl", root, tmp_path / "eval", "base", reference, data=field.DOCS)
    results = json.loads((tmp_path / "eval/results.json").read_text())
    (data,) = results["provenance"]["data"].values()
    assert data["settings"]["protocol.window"] == 8
