import copy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from seqtool.collate.collators import (
    Collator,
    PackedCollator,
    PaddedCollator,
    PreferenceCollator,
    ServingCollator,
    TrainingCollator,
    VisionCollator,
)
from seqtool.regions.collator import RegionCollator
from tests import models

_ = -100
SAMPLES = [{"tokens": [5, 6, 7], "masks": [0, 1, 1]}, {"tokens": [8, 9], "masks": [0, 1]}]

FORMS = [
    list,
    np.array,
    torch.tensor,
    lambda row: [row],
    lambda row: np.array([row], np.uint16),
    lambda row: torch.tensor([row], dtype=torch.int32),
    lambda row: np.array(row[::-1])[::-1],
]
# Ids are few, so that the pad id often is a real token.
ROW = st.lists(st.tuples(st.integers(0, 4), st.booleans()), min_size=1, max_size=9)
BATCH = st.lists(ROW, min_size=1, max_size=5)
SETTINGS = {"pad_id": st.integers(0, 4), "sp_degree": st.integers(1, 4)}
SPELLING = {"form": st.sampled_from(FORMS), "kind": st.sampled_from([bool, int, float])}


def lists(batch):
    return {
        key: value.tolist() if torch.is_tensor(value) else value for key, value in batch.items()
    }


def text(row, form=list, kind=int):
    return {"tokens": form([t for t, _m in row]), "masks": form([kind(m) for _t, m in row])}


def padded_sample(ids, **more):
    return {"input_ids": ids, "attention_mask": [1] * len(ids), "loss_mask": [1] * len(ids), **more}


def width_for(rows, multiple):
    width = max(map(len, rows))
    while width % multiple:
        width += 1
    return width


def right_padded(rows, width, pad_id):
    tokens = [[t for t, _m in row] + [pad_id] * (width - len(row)) for row in rows]
    labels = [[t if m else _ for t, m in row] + [_] * (width - len(row)) for row in rows]
    return tokens, labels


def test_training_example():
    assert lists(TrainingCollator()(SAMPLES)) == {
        "tokens": [[5, 6, 7], [8, 9, 0]],
        "labels": [[_, 6, 7], [_, 9, _]],
    }


def test_packed_example():
    assert lists(PackedCollator(sp_degree=4)(SAMPLES)) == {
        "tokens": [[5, 6, 7, 8, 9, 0, 0, 0]],
        "labels": [[_, 6, 7, _, 9, _, _, _]],
        "position_ids": [[0, 1, 2, 0, 1, 0, 0, 0]],
        "cu_seqlens": [0, 3, 5],
        "max_seqlen": 3,
    }


def test_an_eos_that_is_also_the_pad_stays_a_target():
    batch = TrainingCollator(pad_id=2)([{"tokens": [5, 2], "masks": [0, 1]}, SAMPLES[0]])
    assert batch["labels"][0].tolist() == [_, 2, _]


@given(rows=BATCH, **SETTINGS, **SPELLING)
def test_training(rows, pad_id, sp_degree, form, kind):
    batch = TrainingCollator(pad_id, sp_degree)([text(row, form, kind) for row in rows])
    tokens, labels = right_padded(rows, width_for(rows, sp_degree), pad_id)
    assert lists(batch) == {"tokens": tokens, "labels": labels}
    assert batch["tokens"].dtype == batch["labels"].dtype == torch.int64


@given(pairs=st.lists(st.tuples(ROW, ROW), min_size=1, max_size=4), **SETTINGS, **SPELLING)
def test_preference(pairs, pad_id, sp_degree, form, kind):
    samples = [{"chosen": text(a, form, kind), "rejected": text(b, form, kind)} for a, b in pairs]
    batch = lists(PreferenceCollator(pad_id, sp_degree)(samples))
    width = width_for([row for pair in pairs for row in pair], sp_degree)
    assert len(batch) == 4
    for side, rows in zip(("chosen", "rejected"), zip(*pairs, strict=True), strict=True):
        expected = right_padded(rows, width, pad_id)
        assert (batch[f"{side}_tokens"], batch[f"{side}_labels"]) == expected


@given(rows=BATCH, **SETTINGS, **SPELLING)
def test_serving(rows, pad_id, sp_degree, form, kind):
    batch = ServingCollator(pad_id, sp_degree)([text(row, form, kind) for row in rows])
    gaps = [(width_for(rows, sp_degree) - len(row), row) for row in rows]
    assert batch["padding_mask"].dtype == torch.bool
    assert lists(batch) == {
        "tokens": [[pad_id] * gap + [t for t, _m in row] for gap, row in gaps],
        "padding_mask": [[False] * gap + [True] * len(row) for gap, row in gaps],
        "position_ids": [[0] * gap + list(range(len(row))) for gap, row in gaps],
    }


@given(rows=BATCH, **SETTINGS, **SPELLING)
def test_packed(rows, pad_id, sp_degree, form, kind):
    batch = lists(PackedCollator(pad_id, sp_degree)([text(row, form, kind) for row in rows]))
    flat = [(t, m and at > 0) for row in rows for at, (t, m) in enumerate(row)]
    width = width_for([flat], sp_degree)
    assert (batch["tokens"], batch["labels"]) == right_padded([flat], width, pad_id)
    for row, start, end in zip(rows, batch["cu_seqlens"], batch["cu_seqlens"][1:], strict=False):
        assert batch["position_ids"][0][start:end] == list(range(len(row)))
    assert (len(batch["cu_seqlens"]), batch["cu_seqlens"][-1]) == (len(rows) + 1, len(flat))


@given(rows=BATCH, **SETTINGS, **SPELLING)
def test_padded(rows, pad_id, sp_degree, form, kind):
    samples = [
        {"input_ids": s["tokens"], "attention_mask": form([1] * len(row)), "loss_mask": s["masks"]}
        for row in rows
        for s in [text(row, form, kind)]
    ]
    width = width_for(rows, sp_degree)
    assert lists(PaddedCollator(pad_id, sp_degree)(samples)) == {
        "input_ids": right_padded(rows, width, pad_id)[0],
        "attention_mask": [[1] * len(row) + [0] * (width - len(row)) for row in rows],
        "loss_mask": [[int(m) for _t, m in row] + [0] * (width - len(row)) for row in rows],
        "hidden_state": None,
        "target": None,
    }


def test_padded_states_keep_their_values_and_dtype():
    long, short = torch.randn(1, 3, 6).bfloat16(), torch.randn(1, 6).bfloat16()
    samples = [
        padded_sample([1, 2, 3], hidden_state=long, target=long[..., :2]),
        padded_sample([4], hidden_state=short, target=short[:, :2]),
    ]
    batch = PaddedCollator(sp_degree=2)(samples)
    expected = torch.zeros(2, 4, 6, dtype=torch.bfloat16)
    expected[0, :3], expected[1, :1] = long[0], short
    torch.testing.assert_close(batch["hidden_state"], expected, rtol=0, atol=0)
    torch.testing.assert_close(batch["target"], expected[..., :2], rtol=0, atol=0)


def test_vision_joins_patches_and_grids_around_text_only_samples():
    one, two = torch.randn(4, 3), torch.randn(6, 3)
    samples = [
        padded_sample([1, 2], pixel_values=one, image_grid_thw=[1, 2, 2], id="a"),
        padded_sample([3], pixel_values=None, id="b"),
        padded_sample([4, 5, 6], pixel_values=two, image_grid_thw=np.array([[1, 2, 1], [1, 2, 2]])),
    ]
    samples[0]["mm_token_type_ids"], samples[2]["mm_token_type_ids"] = [[0, 1]], [1, 1, 0]
    batch = VisionCollator()(samples)
    assert torch.equal(batch["pixel_values"], torch.cat([one, two]))
    assert batch["image_grid_thw"].tolist() == [[1, 2, 2], [1, 2, 1], [1, 2, 2]]
    assert batch["mm_token_type_ids"].tolist() == [[0, 1, 0], [0, 0, 0], [1, 1, 0]]
    assert batch["input_ids"].tolist() == [[1, 2, 0], [3, 0, 0], [4, 5, 6]]
    assert VisionCollator()(samples[1:2])["pixel_values"] is None


def test_vision_passes_fields_that_keep_a_batch_axis():
    def sample(images):
        pixels, mask = torch.ones(1, images, 3, 2, 2), torch.ones(1, images, 2, 2)
        return padded_sample([1], pixel_values=pixels, pixel_attention_mask=mask)

    batch = VisionCollator()([sample(1), padded_sample([2]), sample(2)])
    assert batch["pixel_values"].amax((2, 3, 4)).tolist() == [[1, 0], [0, 0], [1, 1]]
    assert batch["pixel_attention_mask"].shape == (3, 2, 2, 2)


def sample_for(collator):
    ids, mask = torch.tensor([5, 6]), torch.tensor([1, 1])
    if collator is PreferenceCollator:
        return {side: sample_for(TrainingCollator) for side in ("chosen", "rejected")}
    if collator is RegionCollator:
        return {"input_ids": [ids], "attention_mask": [mask], "input_boxes": torch.ones(1, 4)}
    if collator is VisionCollator:
        return sample_for(PaddedCollator) | {"pixel_values": torch.ones(4, 3)}
    if collator is PaddedCollator:
        return {"input_ids": ids, "loss_mask": mask.clone(), "attention_mask": mask}
    return {"tokens": ids, "masks": mask}


EVERY = pytest.mark.parametrize(
    "collator",
    [
        TrainingCollator,
        PreferenceCollator,
        ServingCollator,
        PaddedCollator,
        VisionCollator,
        RegionCollator,
        PackedCollator,
    ],
)


@EVERY
def test_the_protocol_holds_and_the_input_is_left_alone(collator):
    samples = [sample_for(collator)]
    before = copy.deepcopy(samples)
    assert isinstance(collator(), Collator)
    batch = collator().collate_batch(samples)
    assert lists(batch) == lists(collator()(samples))
    for value in filter(torch.is_tensor, batch.values()):
        value.zero_()  # shows a batch that shares memory with its samples
    torch.testing.assert_close(samples, before)


@EVERY
def test_refusals_name_the_sample(collator):
    with pytest.raises(ValueError, match="empty"):
        collator()([])
    with pytest.raises(ValueError, match="sp_degree"):
        collator(sp_degree=0)
    with pytest.raises(ValueError, match="pad_id"):
        collator(pad_id=None)

    bad = sample_for(collator)
    fields = bad.get("rejected", bad)
    key = "masks" if "masks" in fields else "attention_mask"
    for mask, cause in [([[1, 1, 1]], "length 3"), ([[-100, 6]], "only 0 and 1"), (None, "")]:
        fields[key] = mask
        with pytest.raises(ValueError, match=f"^sample 1.*{key}.*{cause}"):
            collator()([sample_for(collator), bad])
    del fields[key]
    with pytest.raises(ValueError, match=f"^sample 0.*{key}"):
        collator()([bad, sample_for(collator)])


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ({}, "sample 1 has no 'hidden_state'"),
        ({"hidden_state": torch.ones(1, 4)}, "sample 1 has no 'target'"),
        ({"hidden_state": torch.ones(2, 4), "target": torch.ones(1, 4)}, "sample 1.*length 2"),
        ({"hidden_state": torch.ones(1, 1), "target": torch.ones(1, 4)}, "sample 1.*shape"),
    ],
)
def test_states_that_do_not_fit_are_refused(second, message):
    first = padded_sample([1], hidden_state=torch.ones(1, 4), target=torch.ones(1, 4))
    with pytest.raises(ValueError, match=message):
        PaddedCollator()([first, padded_sample([2], **second)])


def test_patches_without_their_grid_are_refused():
    whole = padded_sample([1], pixel_values=torch.ones(4, 3), image_grid_thw=[1, 2, 2])
    with pytest.raises(ValueError, match="sample 1 has no 'image_grid_thw'"):
        VisionCollator()([whole, padded_sample([2], pixel_values=torch.ones(4, 3))])


@pytest.mark.parametrize("tokens", [[1.5, 2], ["a", "b"], [[1, 2], [3, 4]], [[1], [2, 3]], 7])
def test_tokens_that_are_no_row_of_ids_are_refused(tokens):
    with pytest.raises(ValueError, match="sample 0: 'tokens'"):
        ServingCollator()([{"tokens": tokens}])


@torch.no_grad()
def test_greedy_generation_from_a_serving_batch_equals_one_prompt_at_a_time():
    model = models.tiny("gpt2")  # its learned positions show a wrong position id
    prompts = [[5, 0, 7, 8, 9, 10, 11], [0, 12], [13, 14, 15]]
    batch = ServingCollator(sp_degree=4)([{"tokens": prompt} for prompt in prompts])
    tokens, mask, positions = batch["tokens"], batch["padding_mask"], batch["position_ids"]
    settings = {"max_new_tokens": 6, "do_sample": False, "eos_token_id": None}
    together = model.generate(tokens, attention_mask=mask, **settings)[:, -6:]
    logits = model(tokens, attention_mask=mask, position_ids=positions).logits[:, -1]
    for prompt, generated, last in zip(prompts, together, logits, strict=True):
        torch.testing.assert_close(last, model(torch.tensor([prompt])).logits[0, -1])
        for token in generated.tolist():
            assert token == model(torch.tensor([prompt])).logits[0, -1].argmax()
            prompt.append(token)
