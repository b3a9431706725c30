"""check_batches on transformers' own collators, with masks from the templates' generation tags."""

import copy
import json
import random
import re
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from accelerate.data_loader import prepare_data_loader
from transformers import (
    DataCollatorForLanguageModeling,
    DataCollatorForSeq2Seq,
    DataCollatorWithFlattening,
    set_seed,
)

import seqtool
from tests import models
from tests.chat_templates import STYLES, call, reply, result, stock, tokenizer_with, user
from tests.data.tools import PROSE, encode, llama_style

CHATS = [
    [user("Name a colour."), reply("Red, like a rose.")],
    [user("Hi"), reply("Hello."), user("And the sky?"), reply("It is blue, as a rule, by day.")],
    [user("Count to five."), reply("One, two, three, four and five.")],
]
TOOL_CHAT = [
    {"role": "system", "content": "Be brief."},
    user("Weather?"),
    reply("", tool_calls=[call("look", {"at": "sky"}, id="abcdefghi")]),
    result("Foggy all day", tool_call_id="abcdefghi"),
    reply("Fog."),
]
# Each style's start token, EOS, and end of a turn.
FAMILIES = {
    "chatml": ("<|im_start|>", "<|im_end|>", "<|im_end|>"),
    "qwen3": (None, "<|im_end|>", "<|im_end|>"),
    "llama3": ("<|begin_of_text|>", "<|eot_id|>", "<|eot_id|>"),
    "gemma": ("<bos>", "<|endoftext|>", "<end_of_turn>"),
    "mistral": ("<s>", "</s>", "</s>"),
    "gpt-oss": (None, "<|return|>", "<|return|>"),
}
each_style = pytest.mark.parametrize("style", FAMILIES)


@cache
def family(style, pad="<empty_output>"):
    tokenizer = tokenizer_with(style)
    bos, eos, _ = FAMILIES[style]
    tokenizer._special_tokens_map = dict(tokenizer._special_tokens_map)  # The copy is shallow.
    tokenizer.bos_token, tokenizer.eos_token, tokenizer.pad_token = bos, eos, pad
    return tokenizer


def sample(chat, style, limit=None):
    encoded = family(style).apply_chat_template(
        chat, chat_template=STYLES[style], return_assistant_tokens_mask=True
    )
    ids = encoded["input_ids"]
    labels = np.where(encoded["assistant_masks"], ids, -100).tolist()
    return {"input_ids": ids[:limit], "labels": labels[:limit]}


def samples(style, limit=None):
    return [sample(chat, style, limit) for chat in CHATS]


def padded(rows, style):
    return DataCollatorForSeq2Seq(family(style))(rows)


def check(batch, tokenizer):
    return seqtool.check_batches([batch], tokenizer, show=0)


def found(batch, tokenizer):
    report = check(batch, tokenizer)
    assert report["passed"] == (not report["findings"])
    return {finding["rule"]: finding["rows"] for finding in report["findings"]}


def detail(batch, tokenizer, rule):
    (finding,) = [f for f in check(batch, tokenizer)["findings"] if f["rule"] == rule]
    return finding["examples"][0]["detail"]


def all_targets(*rows):
    return {"input_ids": list(rows), "labels": list(rows)}


@each_style
def test_sound_batches_pass_in_every_layout(style):
    rows = samples(style)
    left = copy.copy(family(style))
    left.padding_side = "left"
    flatten = DataCollatorWithFlattening
    ours = [{"tokens": r["input_ids"], "masks": np.array(r["labels"]) != -100} for r in rows]
    batches = [
        padded(rows, style),
        DataCollatorForSeq2Seq(left, return_tensors="np")(rows),
        flatten()(rows),
        flatten(return_position_ids=False, return_flash_attn_kwargs=True)(rows),
        flatten(return_position_ids=False, return_seq_idx=True)(rows),
        seqtool.PackedCollator(sp_degree=64, pad_id=family(style).pad_token_id)(ours),
        seqtool.TrainingCollator(pad_id=family(style).pad_token_id)(ours),
    ]
    targets = sum(label != -100 for row in rows for label in row["labels"])
    tokens = sum(len(row["input_ids"]) for row in rows)
    for batch in batches:
        report = check(batch, family(style))
        stats = report["stats"]
        assert (report["passed"], report["findings"]) == (True, [])
        assert (stats["sequences"], stats["tokens"], stats["target_tokens"]) == (3, tokens, targets)


@each_style
def test_prompts_that_are_trained_on_are_found(style):
    rows = samples(style)
    rows[1]["labels"] = rows[1]["input_ids"]
    assert found(padded(rows, style), family(style)) == {"prompt-target": [1]}
    # One word of the second question is enough.
    row = sample(CHATS[1], style)
    sky = row["input_ids"].index(family(style).convert_tokens_to_ids("Ġsky"))
    row["labels"][sky] = row["input_ids"][sky]
    said = detail(row, family(style), "prompt-target")
    assert re.fullmatch(r"1 of \d+ targets are in prompts, the first in a user turn: 'sky'", said)


@pytest.mark.parametrize("style", ["qwen3", "llama3", "mistral", "gpt-oss"])
@pytest.mark.parametrize("word", ["Ġday", "Ġbrief"])
def test_tool_and_system_turns_are_prompts(style, word):
    row = sample(TOOL_CHAT, style)
    assert found(row, family(style)) == {}
    place = row["input_ids"].index(family(style).convert_tokens_to_ids(word))
    row["labels"][place] = row["input_ids"][place]
    assert found(row, family(style)) == {"prompt-target": [0]}


@each_style
def test_a_reply_that_is_cut_is_found(style):
    rows = samples(style)
    rows[2] = sample(CHATS[2], style, limit=-4)
    assert found(padded(rows, style), family(style)) == {"missing-eos": [2]}
    assert "cut at max_length" in detail(padded(rows, style), family(style), "missing-eos")


@each_style
def test_an_end_token_that_is_masked_as_padding_is_found(style):
    tokenizer = family(style, pad=FAMILIES[style][2])
    rows = [{"input_ids": row["input_ids"]} for row in samples(style)]
    batch = DataCollatorForLanguageModeling(tokenizer, mlm=False)(rows)
    assert found(batch, tokenizer) == {"prompt-target": [0, 1, 2], "missing-eos": [0, 1, 2]}
    assert "pad_token" in detail(batch, tokenizer, "missing-eos")


@each_style
def test_shifted_labels_are_found_unless_their_key_says_so(style):
    batch = dict(padded(samples(style), style))
    shifted = torch.nn.functional.pad(batch.pop("labels")[:, 1:], (0, 1), value=-100)
    assert found(batch | {"labels": shifted}, family(style)) == {"shifted-labels": [0, 1, 2]}
    assert found(batch | {"shift_labels": shifted}, family(style)) == {}
    # This way to shift leaves each row's last token, which may be its end, only among the labels.
    rows = [{"input_ids": r["input_ids"][:-1], "labels": r["labels"][1:]} for r in samples(style)]
    batch = dict(padded(rows, style))
    assert found(batch, family(style)) == {"shifted-labels": [0, 1, 2]}
    batch["shift_labels"] = batch.pop("labels")
    assert found(batch, family(style)) == {}


@pytest.mark.parametrize("style", ["llama3", "gemma", "mistral", "gpt-oss"])
def test_chats_that_attend_to_each_other_are_found(style):
    batch = DataCollatorWithFlattening(return_position_ids=False)(samples(style))
    assert found(batch, family(style)) == {"cross-document": [0]}


def test_joined_chats_without_a_start_token_show_in_their_system_turns_or_their_cuts():
    flatten = DataCollatorWithFlattening(return_position_ids=False)
    system = TOOL_CHAT[0]
    instructed = flatten([sample([system, *chat], "chatml") for chat in CHATS])
    assert found(instructed, family("chatml")) == {"cross-document": [0]}
    reminded = [system, *CHATS[0], {"role": "system", "content": "Go on."}, *CHATS[2]]
    assert found(sample(reminded, "chatml"), family("chatml")) == {}

    stream = flatten(samples("chatml"))
    wrapped = {key: values[:, 5:-4] for key, values in stream.items()}
    assert found(wrapped, family("chatml")) == {"cross-document": [0], "missing-eos": [0]}
    cut_from_the_left = {key: values[:, 5:] for key, values in stream.items()}
    assert found(cut_from_the_left, family("chatml")) == {}


def test_positions_keep_documents_apart_only_without_an_attention_mask():
    batch = DataCollatorWithFlattening()(samples("chatml"))
    masked = batch | {"attention_mask": torch.ones_like(batch["input_ids"])}
    assert found(masked, family("chatml")) == {"cross-document": [0]}
    # This is why: with the mask, the model's later documents see the first.
    model = models.tiny("llama")
    ids = batch["input_ids"] % 97
    with torch.no_grad():
        apart = model(ids, position_ids=batch["position_ids"], use_cache=False).logits
        leaky = model(ids, masked["attention_mask"], batch["position_ids"], use_cache=False).logits
    assert not torch.allclose(apart, leaky, atol=1e-3)


@pytest.mark.parametrize("is_additive", [False, True])
def test_a_mask_for_each_pair_of_positions_is_read(is_additive):
    batch = DataCollatorWithFlattening(return_position_ids=False, return_seq_idx=True)(
        samples("llama3")
    )
    documents = batch.pop("seq_idx")[0]
    apart = (documents[:, None] == documents).tril()[None, None]
    for sees, expected in ((apart, {}), (torch.ones_like(apart).tril(), {"cross-document": [0]})):
        mask = torch.where(sees, 0, -torch.inf).bfloat16() if is_additive else sees
        assert found(batch | {"attention_mask": mask}, family("llama3")) == expected


def test_packed_rows_with_trls_padding_and_offsets_through_all_rows():
    tokenizer = family("llama3")
    first, second, third = samples("llama3")
    width = len(first["input_ids"]) + len(second["input_ids"]) + 1
    batch = {"input_ids": [], "labels": [], "position_ids": []}
    for row in ([first, second], [third]):
        rest = width - sum(len(document["input_ids"]) for document in row)
        filler = {"input_ids": [tokenizer.pad_token_id] * rest, "labels": [-100] * rest}
        for key, values in DataCollatorWithFlattening()([*row, filler]).items():
            batch[key].append(values[0].tolist())
    starts = np.flatnonzero(np.ravel(batch["position_ids"]) == 0).tolist()
    report = check(batch | {"cu_seq_lens_q": [*starts, 2 * width, 2 * width]}, tokenizer)
    stats = report["stats"]
    assert (report["findings"], stats["records"], stats["sequences"]) == ([], 2, 3)
    assert stats["padding_waste"] == {"dataloader": (2 * width - stats["tokens"]) / (2 * width)}


def test_preference_batches_of_both_kinds():
    tokenizer = family("gemma")
    chosen = samples("gemma")
    rejected = [*chosen[:2], sample(CHATS[2], "gemma", limit=4)]
    stacked = dict(padded(chosen + rejected, "gemma"))
    stacked["completion_mask"] = (stacked.pop("labels") != -100).long()
    assert found(stacked, tokenizer) == {"no-targets": [5]}
    by_side = {"prompt": ["text"] * 3}
    for side, rows in (("chosen", chosen), ("rejected", rejected)):
        by_side |= {f"{side}_{key}": value for key, value in padded(rows, "gemma").items()}
    (finding,) = check(by_side, tokenizer)["findings"]
    assert (finding["rows"], finding["examples"][0]["place"]) == ([5], "batch 1, rejected")


def test_a_second_start_token_is_found():
    row = sample(CHATS[0], "llama3")
    doubled = {key: values[:1] + values for key, values in row.items()}
    assert found(doubled, family("llama3")) == {"double-bos": [0]}


def test_scored_padding_and_foreign_labels_are_found():
    batch = padded(samples("gemma"), "gemma")
    pads = batch["attention_mask"] == 0
    scored = dict(batch, labels=torch.where(pads, batch["input_ids"], batch["labels"]))
    assert found(scored, family("gemma")) == {"padding-target": [0, 2]}
    batch["labels"][1, 2] = 7
    assert "batch-mismatch" in found(batch, family("gemma"))


@pytest.mark.parametrize("pad", ["<empty_output>", "</s>"])
def test_rows_that_came_padded_and_are_scored_whole_are_found(pad):
    tokenizer = family("mistral", pad)
    text = [*tokenizer.encode("The end."), tokenizer.eos_token_id]
    pads = [tokenizer.pad_token_id] * 12
    batch = all_targets(text + pads, pads + text) | {"attention_mask": np.ones((2, len(text) + 12))}
    assert found(batch, tokenizer) == {"padding-target": [0, 1]}
    assert list(encode(batch, tokenizer, "train").flags) == ["padding-target"]


def test_an_eos_that_the_attention_mask_hides_is_put_down_to_the_pad_token():
    tokenizer = family("mistral", pad="</s>")
    batch = DataCollatorForSeq2Seq(tokenizer)(samples("mistral")[::2])
    is_pad = batch["input_ids"] == tokenizer.pad_token_id
    batch = dict(batch, attention_mask=~is_pad, labels=batch["labels"].masked_fill(is_pad, -100))
    assert "pad_token" in detail(batch, tokenizer, "missing-eos")


@pytest.mark.parametrize("name", [models.GPT2, "llama3", "chatml", "mistral"])
def test_plain_text_raises_no_alarm_however_it_is_packed(name):
    tokenizer = family(name) if name in FAMILIES else models.tokenizer(name)
    stream = []
    for text in (PROSE, "", "", "Llama 2 closes a prompt with [/INST].", PROSE):
        if tokenizer.bos_token_id != tokenizer.eos_token_id and name != "chatml":
            stream.append(tokenizer.bos_token_id)
        stream += [*tokenizer.encode(text), tokenizer.eos_token_id]
    windows = [stream[start : start + 24] for start in range(len(stream) - 24)]
    assert found(all_targets(*windows), tokenizer) == {}


def test_plain_text_must_learn_the_eos_that_it_has():
    tokenizer = copy.deepcopy(models.tokenizer(models.GPT2))
    tokenizer.pad_token = tokenizer.eos_token
    rows = [tokenizer(text) for text in ("The end.<|endoftext|>", "It goes on and on and on")]
    batch = DataCollatorForLanguageModeling(tokenizer, mlm=False)(rows)
    assert found(batch, tokenizer) == {"missing-eos": [0]}


@pytest.mark.parametrize("tokenizer", [llama_style, lambda: models.tokenizer(models.GPT2)])
def test_completions_without_a_template(tokenizer):
    tokenizer = tokenizer()
    prompt = tokenizer.encode("The harbour was quiet")
    completion = [
        *tokenizer.encode("that morning", add_special_tokens=False),
        tokenizer.eos_token_id,
    ]
    row = {"input_ids": prompt + completion, "labels": [-100] * len(prompt) + completion}
    assert found(row, tokenizer) == {}
    assert found({key: ids[:-1] for key, ids in row.items()}, tokenizer) == {"missing-eos": [0]}
    assert found({key: ids * 2 for key, ids in row.items()}, tokenizer) == {"cross-document": [0]}


def test_headers_of_plain_text_under_a_tokenizer_that_marks_spaces():
    tokenizer = copy.copy(llama_style())
    tokenizer.chat_template = stock("mistral")
    prompt = tokenizer.encode("[INST] What opens a turn?[/INST]")
    whole = tokenizer.encode("[INST] What opens a turn?[/INST] It is [INST], I think.</s>")
    row = {"input_ids": whole, "labels": [-100] * len(prompt) + whole[len(prompt) :]}
    assert found(row, tokenizer) == {}
    assert found(all_targets(whole), tokenizer) == {"prompt-target": [0]}


def test_the_masks_and_findings_are_printed(capsys):
    rows = samples("chatml")
    rows[0]["labels"] = rows[0]["input_ids"]
    loader = torch.utils.data.DataLoader(rows, 2, collate_fn=lambda some: padded(some, "chatml"))
    report = seqtool.check_batches(loader, family("chatml"))
    printed = capsys.readouterr().out
    assert re.search(r'target +"Hello\.<\|im_end\|>"', printed)
    assert re.search(r'padding +"<empty_output>"', printed)
    assert "Batch 1: 2 ×" in printed and "Batch 2" not in printed
    assert "assistant_only_loss=True" in printed and "check.ignore" not in printed
    assert "Failed: 1 error and 0 warnings in 3 records." in printed
    assert json.loads(json.dumps(report)) == report
    assert seqtool.check_batches(loader, family("chatml"), show=False) == report
    assert not capsys.readouterr().out


def test_what_was_not_checked_is_said(capsys):
    endless = iter(lambda: all_targets([5, 6, 7]), None)
    report = seqtool.check_batches(endless, models.tokenizer(models.GPT2), limit=3)
    printed = capsys.readouterr().out
    assert report["stats"]["batches"] == 3
    assert "after limit=3 were not read" in printed and "No chat template" in printed


@pytest.mark.parametrize("limit", [1, None])
@pytest.mark.parametrize("shuffler", ["torch", "loader", "sampler", "accelerate"])
def test_training_goes_as_it_would_have_without_the_check(shuffler, limit):
    def collate(rows):
        return all_targets(*rows) | {"noise": [random.random(), np.random.rand()]}

    def training(is_checked):
        set_seed(0)
        rows = [[token, token + 1] for token in range(100, 112)]
        own = torch.Generator().manual_seed(1)
        settings = {"shuffle": True, "generator": own if shuffler == "loader" else None}
        if shuffler == "sampler":
            settings = {"sampler": torch.utils.data.RandomSampler(rows, generator=own)}
        loader = torch.utils.data.DataLoader(rows, 4, collate_fn=collate, **settings)
        if shuffler == "accelerate":
            loader = prepare_data_loader(
                loader, num_processes=1, process_index=0, use_seedable_sampler=True
            )
        if is_checked:
            seqtool.check_batches(loader, family("chatml"), limit=limit, show=0)
        return [*loader, *loader, torch.rand(1).item()]

    assert training(is_checked=True) == training(is_checked=False)


def test_a_processor_brings_its_own_template():
    processor = SimpleNamespace(tokenizer=family("chatml"), chat_template=stock("gemma"))
    ids = sample(CHATS[0], "gemma")["input_ids"]
    assert found(all_targets(ids), processor) == {"prompt-target": [0]}
    assert family("chatml").chat_template == stock("chatml")


@pytest.mark.parametrize(
    ("batches", "cause"),
    [
        ([], "gave no batch"),
        ([[{"prompt": "Hi"}]], "Batch 1 is a list"),
        ([all_targets([5, 6]), {"text": ["Hi"]}], r"Batch 2 .* Its keys are \['text'\]"),
        ([{"input_ids": [[5, 6]]}], "neither 'labels' nor a mask"),
        ([all_targets([5, 6], [7])], "rows of different lengths"),
        ([all_targets([0.5, 6])], "must hold token ids"),
        ([{"input_ids": [[5, 6]], "labels": [1]}], r"'labels' has the shape \(1,\)"),
    ],
)
def test_what_cannot_be_read_is_refused(batches, cause):
    with pytest.raises(seqtool.DataError, match=cause):
        seqtool.check_batches(batches, family("chatml"))
