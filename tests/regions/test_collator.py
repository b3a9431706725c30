import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from seqtool.regions.collator import RegionCollator

_ = -100


def image(captions, **more):
    count = len(captions)
    return {
        "input_ids": captions,
        "attention_mask": [[1] * len(caption) for caption in captions],
        "input_boxes": torch.arange(1.0, count * 4 + 1).view(count, 4),
        "metadata_region_id": list(range(1, count + 1)),
        "metadata_captions": [str(caption) for caption in captions],
        **more,
    }


def test_virtual_bos_example_with_eos_as_the_pad():
    batch = RegionCollator(virtual_bos=True)([image([[5, 6, 0], [7, 0]])])
    assert batch["labels"].tolist() == [[[_, 5, 6, 0], [_, 7, 0, _]]]
    assert batch["input_ids"].tolist() == [[[5, 6, 0], [7, 0, 0]]]


def test_captions_that_a_tokenizer_padded_on_the_left_end_up_right_padded():
    sample = {"input_ids": [[5, 6, 0], [0, 7, 0]], "attention_mask": [[1, 1, 1], [0, 1, 1]]}
    batch = RegionCollator()([sample])
    assert batch["labels"].tolist() == [[[5, 6, 0], [7, 0, _]]]
    assert batch["attention_mask"].tolist() == [[[1, 1, 1], [1, 1, 0]]]


def test_samples_without_captions_are_skipped_and_counted():
    collator = RegionCollator()
    empty = [{"input_ids": None, "attention_mask": None}, image([])]
    assert collator(empty) is None
    batch = collator([*empty, image([[5]])])
    assert batch["input_ids"].tolist() == [[[5]]]
    assert (batch["skipped_samples"], collator.skipped_samples) == (2, 4)


def test_other_fields():
    def sample(name):
        points, labels = (
            torch.ones(1, 2, 1, 2),
            torch.ones(1, 2, 1),
        )  # with a processor's batch axis
        more = {"pixel_values": torch.ones(3, 2, 2), "name": name, "images": None}
        return image([[5], [6]], input_points=points, input_labels=labels, **more)

    batch = RegionCollator()([sample("a"), sample("b")])
    assert batch["pixel_values"].shape == (2, 3, 2, 2)
    assert batch["input_points"].shape == (2, 2, 1, 2)
    assert batch["input_labels"].shape == (2, 2, 1)
    assert (batch["name"], batch["images"]) == (["a", "b"], None)


def test_a_region_field_of_another_length_is_refused():
    with pytest.raises(ValueError, match="sample 1: 'input_boxes'"):
        RegionCollator(regions="min")([image([[5]]), image([[5], [6]], input_boxes=[[1, 2, 3, 4]])])
    with pytest.raises(ValueError, match="regions"):
        RegionCollator(regions="max")


CAPTIONS = st.lists(st.lists(st.integers(0, 3), min_size=1, max_size=6), min_size=1, max_size=4)


@given(
    images=st.lists(CAPTIONS, min_size=1, max_size=4),
    mode=st.sampled_from(["pad", "min"]),
    virtual_bos=st.booleans(),
    sp_degree=st.integers(1, 3),
)
def test_both_modes(images, mode, virtual_bos, sp_degree):
    collator = RegionCollator(1, sp_degree, mode, virtual_bos)
    samples = [image(captions) for captions in images]
    batch = collator(samples)
    size = min(map(len, images)) if mode == "min" else max(map(len, images))
    width = max(len(caption) for captions in images for caption in captions[:size])
    width += -width % sp_degree
    assert batch["input_ids"].shape == (len(images), size, width)
    assert collator.dropped_regions == sum(len(captions[size:]) for captions in images)
    assert ("region_mask" in batch) == (mode == "pad")
    for b, captions in enumerate(images):
        for r in range(size):
            real = r < len(captions)
            caption = captions[r] if real else []
            gap = width - len(caption)
            assert batch["input_ids"][b, r].tolist() == caption + [1] * gap
            assert batch["attention_mask"][b, r].tolist() == [1] * len(caption) + [0] * gap
            assert batch["labels"][b, r].tolist() == [_] * virtual_bos + caption + [_] * gap
            assert batch["input_boxes"][b, r, 3] == (4 * r + 4 if real else 0)
            assert batch["metadata_region_id"][b, r] == (r + 1 if real else 0)
            assert batch["metadata_captions"][b][r] == (str(caption) if real else None)
            assert mode == "min" or batch["region_mask"][b, r].item() is real


def test_a_sample_that_is_no_dict_is_named():
    with pytest.raises(ValueError, match="sample 1 is a NoneType"):
        RegionCollator()([{"input_ids": None}, None])
