import gzip
import json
import math
from importlib.metadata import version

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from tests import models, reference
from tests.cli import read_jsonl, seqtool, write_jsonl


def score(tmp_path, model, records, *settings, name="out"):
    data = write_jsonl(tmp_path / f"{name}.jsonl", records)
    folder = tmp_path / name
    outcome = seqtool(
        "score-logprobs", f"+data={data}", f"model={model}", f"output.dir={folder}", *settings
    )
    assert outcome.code == 0, outcome.stderr
    return read_jsonl(folder / "scores.jsonl"), json.loads((folder / "run.json").read_text())


def saved(folder, model):
    model.save_pretrained(folder)
    return folder


def test_each_shape_has_its_line_and_the_run_its_provenance(tmp_path, quick_model):
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello."}]
    records = [
        {"text": "A cat sat.", "id": 7, "source": "x"},
        {"prompt": "A cat", "completion": " sat."},
        {"prompt": "A cat", "chosen": " sat.", "rejected": " flew off."},
        {"prompt": "A cat", "completions": [" sat.", " flew off."]},
        {"messages": chat},
        {"text": 5},
    ]
    settings = ("output.keep=[source]", "data.on_error=skip", "score.temperature=0.6")
    lines, run = score(tmp_path, quick_model, records, *settings)
    text, completion, pair, group, reply, skipped = lines
    assert [line["index"] for line in lines] == list(range(6))
    assert (text["id"], text["source"], text["num_tokens"]) == (7, "x", 4)
    assert [pair["chosen"], pair["rejected"]] == group["completions"]
    assert completion["tokens_hash"] == pair["chosen"]["tokens_hash"]
    assert models.tokenizer(models.SMOL_INSTRUCT).decode(reply["token_ids"]) == "Hello.<|im_end|>"
    assert "text" in skipped["error"]
    assert (run["format_version"], run["summary"]["skipped"]) == (1, 1)
    assert run["config"]["score"]["temperature"] == 0.6
    assert "packed" in run["provenance"]["fast_paths"]
    assert run["provenance"]["versions"]["torch"] == version("torch")


def test_the_summary_follows_from_the_lines(tmp_path, tiny_model):
    sides = [(" no", " certainly not, never"), (" yes, of course it is", " yes"), (" a", " b c d")]
    records = [{"prompt": "Q:", "chosen": a, "rejected": b} for a, b in sides]
    records += [{"prompt": "Q:", "completions": list(pair), "label": 1} for pair in sides]
    lines, run = score(tmp_path, tiny_model, records)
    totals = np.array([[each["logprob"] for each in line["completions"]] for line in lines[3:]])
    per_byte = totals / [[len(side) for side in pair] for pair in sides]
    summary = run["summary"]
    assert summary["mean_logprob"] == pytest.approx(totals.mean())
    assert summary["score_perplexity"] == pytest.approx(math.exp(-totals.mean()))
    assert summary["chosen_win_rate"] == 2 / 3 and summary["accuracy"] == 1 / 3
    assert summary["accuracy_normalised"] == (per_byte.argmax(1) == 1).mean() != 1 / 3


def test_an_empty_side_does_not_win_by_default(tmp_path, quick_model):
    _, run = score(tmp_path, quick_model, [{"prompt": "Q:", "chosen": "", "rejected": " No."}])
    assert run["summary"]["unranked"] == 1 and "chosen_win_rate" not in run["summary"]


def test_every_collator_gives_the_same_scores(tmp_path, quick_model):
    records = [
        {"prompt": "Is it?" * n, "chosen": " Yes.", "rejected": " No, never."} for n in (1, 5)
    ]
    found = [
        [
            value
            for line in score(tmp_path, quick_model, records, f"collator={name}", name=name)[0]
            for side in ("chosen", "rejected")
            for value in line[side]["token_logprobs"]
        ]
        for name in ("packed", "training", "preference", "serving", "padded", "vlm")
    ]
    assert np.ptp(found, axis=0).max() < 1e-4


@pytest.mark.parametrize(
    "content, setting, message",
    [
        (b'{"text": "ok"}\n{"text": oops}\n', "seed=0", "rows.jsonl.gz, line 2"),
        (b"", "seed=0", "rows.jsonl.gz"),
        (b'{"text": ""}\n', "seed=0", "no token to score"),
        (b'{"text": "ok"}\n', "collator=preference", "takes pairs"),
        (b'{"text": "ok"}\n', "collator=regions", "only in collate-check"),
        (b'{"text": "ok"}\n', "score.hidden_states=true", "three different layers"),
    ],
)
def test_refusals(tmp_path, quick_model, content, setting, message):
    data = tmp_path / "rows.jsonl.gz"
    data.write_bytes(gzip.compress(content))
    outcome = seqtool(
        "score-logprobs", f"+data={data}", f"model={quick_model}", f"output.dir={tmp_path}", setting
    )
    assert (outcome.code, outcome.stdout) == (2, "")
    assert message in outcome.stderr
    assert not (tmp_path / "scores.jsonl").exists()


def test_rollouts_match_their_sampler_only_at_its_temperature(tmp_path):
    model = models.tiny("llama")
    prompts = torch.tensor([[0, 0, 0, 5, 6], [7, 8, 9, 10, 11]]).repeat_interleave(4, 0)
    sampled = model.generate(
        prompts,
        attention_mask=prompts != 0,
        do_sample=True,
        temperature=0.7,
        top_k=0,
        max_new_tokens=30,
        eos_token_id=list(range(20, 26)),
        output_scores=True,
        return_dict_in_generate=True,
    )
    actions = sampled.sequences[:, 5:]
    ended = ((actions >= 20) & (actions < 26)).long()
    action_mask = ended.cumsum(1) - ended == 0
    assert not action_mask.all()
    logprobs = torch.stack(sampled.scores, 1).log_softmax(2).gather(2, actions[..., None])[..., 0]
    rollouts = {
        "input_ids": sampled.sequences,
        "attention_mask": torch.cat([prompts != 0, action_mask], 1).long(),
        "action_mask": action_mask.long(),
        "action_log_probs": logprobs,
    }
    records = [{key: v[rows].tolist() for key, v in rollouts.items()} for rows in (0, slice(4, 8))]
    folder = saved(tmp_path / "model", model)

    (single, group), run = score(tmp_path, folder, records, "score.temperature=0.7")
    for row, found in zip([0, 4, 5, 6, 7], [single, *group["completions"]], strict=True):
        np.testing.assert_allclose(
            found["token_logprobs"], logprobs[row, action_mask[row]], atol=1e-4
        )
    assert run["summary"]["sampler_max_gap"] < 1e-4

    (single,), run = score(tmp_path, folder, records[:1], name="warm")
    ratio = np.exp(single["token_logprobs"] - logprobs[0, action_mask[0]].double().numpy())
    summary = run["summary"]
    assert summary["sampler_mean_gap"] == pytest.approx(np.abs(np.log(ratio)).mean())
    assert summary["sampler_max_gap"] == pytest.approx(single["sampler_gap"]["max"])
    assert summary["sampler_kl"] == pytest.approx((ratio - 1 - np.log(ratio)).mean())
    assert summary["importance_ratio_range"] == pytest.approx([ratio.min(), ratio.max()])
    assert summary["sampler_mean_gap"] > 0.1


@pytest.mark.parametrize(
    "setting, layers", [("seed=0", [1, 3, 4]), ("score.layers=[0,2,6]", [0, 2, 6])]
)
def test_draft_features_are_the_models_hidden_states(tmp_path, setting, layers):
    model = models.tiny("llama", num_hidden_layers=8)
    records = [
        {"input_ids": [5, 6, 7, 8, 9, *ending], "loss_mask": [0] * 5 + [1, 1, 0]}
        for ending in ([10, 11, 12], [13, 14, 15])
    ]
    score(tmp_path, saved(tmp_path / "model", model), records, "score.hidden_states=true", setting)
    for index, record in enumerate(records):
        stored = torch.load(tmp_path / f"out/features/rows_0-2000/data_{index}.ckpt")
        plain = model(torch.tensor([record["input_ids"]]), output_hidden_states=True)
        assert {key: stored[key].tolist() for key in record} == record
        expected = torch.cat([plain.hidden_states[layer + 1] for layer in layers], 2)
        torch.testing.assert_close(stored["aux_hidden_state"], expected, atol=1e-4, rtol=1e-5)
        logits = model.lm_head(stored["hidden_state"])
        torch.testing.assert_close(logits, plain.logits, atol=1e-4, rtol=0)
    features = f"+data={tmp_path / 'out/features'}"
    checked = seqtool("collate-check", features, "collator=padded", f"output.dir={tmp_path / 'c'}")
    assert checked.code == 0, checked


@pytest.mark.parametrize("architecture", ["llama", "cohere", "bloom"])
def test_a_reference_gives_the_kl_of_full_logits(tmp_path, architecture):
    model, other = models.tiny("llama"), models.tiny(architecture, seed=1)
    records = [{"input_ids": list(range(3, end))} for end in (30, 9)]
    setting = f"reference={saved(tmp_path / 'reference', other)}"
    lines, run = score(tmp_path, saved(tmp_path / "model", model), records, setting)
    for record, line in zip(records, lines, strict=True):
        ours, theirs = (reference.distributions(m, record["input_ids"]) for m in (model, other))
        kl = (theirs.exp() * (theirs - ours)).sum(1)
        np.testing.assert_allclose(line["token_kl"], kl, atol=1e-5, rtol=0)
        expected = reference.log_probs(other, record["input_ids"])
        np.testing.assert_allclose(line["reference_token_logprobs"], expected, atol=1e-4)
        assert line["top1_agreement"] == (ours.argmax(1) == theirs.argmax(1)).double().mean()
    assert run["summary"]["kl"] == pytest.approx(
        np.mean([*lines[0]["token_kl"], *lines[1]["token_kl"]])
    )
    assert ("packed" in run["provenance"]["fast_paths"]) == (architecture != "bloom")


def test_a_model_against_itself_and_against_its_bf16_copy(tmp_path, quick_model):
    records = [{"prompt": "A cat", "chosen": " sat down.", "rejected": " flew off."}]
    (line,), run = score(tmp_path, quick_model, records, f"reference={quick_model}")
    assert (run["summary"]["kl"], run["summary"]["top1_agreement"], line["dpo_margin"]) == (0, 1, 0)

    settings = (f"reference={quick_model}", "reference.precision=bf16")
    (line,), run = score(tmp_path, quick_model, records, *settings, name="half")
    chosen, rejected = (
        line[s]["logprob"] - line[s]["reference_logprob"] for s in records[0] if s != "prompt"
    )
    assert line["dpo_margin"] == pytest.approx(chosen - rejected) == run["summary"]["dpo_margin"]
    assert 0 < run["summary"]["kl"] < 1e-2


def test_a_reference_with_another_vocabulary_is_refused(tmp_path, quick_model):
    other = saved(tmp_path / "other", models.tiny("llama"))
    outcome = seqtool(
        "eval-ppl",
        "+data=sample",
        f"model={quick_model}",
        f"reference={other}",
        f"output.dir={tmp_path}",
    )
    assert outcome.code == 2 and "another vocabulary" in outcome.stderr


def test_an_adapter_by_key_or_as_the_model(tmp_path, quick_model):
    from peft import LoraConfig, get_peft_model

    lora = LoraConfig(target_modules="all-linear", init_lora_weights=False)
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(quick_model), lora).eval()
    adapter, row = saved(tmp_path / "adapter", adapted), list(range(3, 20))
    for name, model, setting in [
        ("a", quick_model, f"model.adapter={adapter}"),
        ("b", adapter, "seed=0"),
    ]:
        (line,), run = score(tmp_path, model, [{"input_ids": row}], setting, name=name)
        np.testing.assert_allclose(
            line["token_logprobs"], reference.log_probs(adapted, row), atol=1e-4
        )
        assert run["provenance"]["switched_off"] == {}
