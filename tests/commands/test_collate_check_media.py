"""collate-check on draft features and region captions."""

import json

import pytest
import torch
from PIL import Image

from seqtool.config import DataConfig
from seqtool.drafts import write_features
from seqtool.regions.annotations import RegionEncoder
from seqtool.types import Row, TokenizerInfo
from tests import models
from tests.audit.direct import collate_check
from tests.cli import write_jsonl


@pytest.fixture
def check(tmp_path, quick_model):
    def run(data, *more):
        folder = tmp_path / f"out-{len(list(tmp_path.iterdir()))}"
        settings = [f"data={data}", f"model={quick_model}", f"output.dir={folder}"]
        outcome = collate_check(*settings, *more)
        assert outcome.code < 2, outcome.stderr
        result = json.loads((folder / "check.json").read_text())
        found = {finding["rule"]: finding["rows"] for finding in result["findings"]}
        return outcome.code, found, result["stats"]

    return run


def test_a_features_folder(check, tmp_path):
    folder = tmp_path / "features"

    def write(index, length=4, aux=(4, 6), final=(4, 2), value=0.0, mask=1, first=5):
        ids = [first, *range(index, index + length - 1)]
        states = torch.full(aux, value), torch.zeros(final)
        return write_features(folder, index, ids, [mask] * length, *states)

    write(1)
    write(2, 6, (6, 6), (6, 2))
    code, found, stats = check(folder, "collator=padded")
    assert (code, found, stats["target_tokens"]) == (0, {}, 2 + 4)

    short = write(0)
    torch.save(torch.load(short) | {"aux_hidden_state": torch.zeros(1, 3, 6)}, short)
    write(3, aux=(4, 7))
    write(4, aux=(4, 9), final=(4, 3))
    write(5, value=torch.nan)
    write(6, value=torch.inf)
    write(7, mask=0)
    write(8, first=10**6)
    write(2500).write_bytes(b"torn")
    assert check(folder, "collator=padded")[:2] == (
        1,
        {
            "feature-length": [0],
            "feature-width": [3, 4],
            "feature-nan": [5, 6],
            "no-targets": [7],
            "id-out-of-range": [8],
            "bad-record": [2500],
        },
    )
    outcome = collate_check(f"data={folder}", "collator=serving", f"output.dir={folder}")
    assert outcome.code == 2
    assert "collator=padded" in outcome.stderr


def region(caption="a dog", bbox=(2, 4, 10, 6)):
    return {"bbox": bbox and list(bbox), "caption": caption}


def image_row(*regions, image="a.png"):
    return {"image": image, "regions": list(regions)}


@pytest.fixture
def picture(tmp_path):
    Image.new("RGB", (64, 32), "red").save(tmp_path / "a.png")


@pytest.mark.parametrize("virtual_bos", [False, True])
def test_both_forms_give_one_sample_scaled_by_sam(tmp_path, picture, virtual_bos):
    (tmp_path / "VG_100K_2").mkdir()
    Image.new("RGB", (64, 32), "red").save(tmp_path / "VG_100K_2" / "7.jpg")
    genome = {"region_id": 9, "x": 2, "y": 4, "width": 10, "height": 6, "phrase": "a big red dog"}
    tokenizer = models.tokenizer(models.SMOL_INSTRUCT)
    vocabulary = TokenizerInfo(tokenizer, len(tokenizer), 256)
    encoder = RegionEncoder(vocabulary, DataConfig(max_length=5), virtual_bos)
    caption = [*tokenizer("a big red")["input_ids"], tokenizer.eos_token_id]
    for fields in (image_row(region("a big red dog")), {"id": 7, "regions": [genome]}):
        record, sample = encoder.encode(Row(0, "", fields, folder=tmp_path))
        assert sample["input_boxes"].tolist() == [
            [32, 64, 192, 160]
        ]  # 1,024 / 64 times the corners
        assert sample["pixel_values"].shape == (3, 1024, 1024)
        start = [] if virtual_bos else [tokenizer.bos_token_id]
        assert sample["input_ids"][0].tolist() == start + caption
        assert list(record.flags) == ["truncated"]
    assert (sample["metadata_image_id"], sample["metadata_region_id"]) == ([7], [9])


@pytest.mark.parametrize("mode", ["pad", "min"])
@pytest.mark.parametrize("virtual_bos", [False, True])
def test_regions_in_each_mode(check, tmp_path, picture, mode, virtual_bos):
    rows = [image_row(region(), region("a cat"), region("sky")), image_row(region("the grass"))]
    settings = [f"collator.regions={mode}", f"collator.virtual_bos={virtual_bos}"]
    data = write_jsonl(tmp_path / "regions.jsonl", rows)
    code, found, stats = check(data, "collator=regions", "parallel.sp_degree=2", *settings)
    assert (code, found) == (0, {"dropped-regions": [0]} if mode == "min" else {})
    assert (stats["regions"], stats["regions_lost_under_min"]) == (4, 2)


def test_faulty_regions(check, tmp_path, picture):
    rows = [
        image_row(region(bbox=(0, 0, 64, 32))),
        image_row(region(bbox=(60, 0, 5, 5))),
        image_row(region(bbox=(1, 1, 0, 5))),
        image_row(region(), region(bbox=None)),
        image_row(region("a cat"), region(None)),
        image_row(),
        image_row(region(), image="missing.png"),
        image_row(region(bbox=(1, 2, 3))),
        {"text": "no regions"},
        image_row(region(bbox=(0, 0, 64, 32))),
    ]
    assert check(write_jsonl(tmp_path / "regions.jsonl", rows), "collator=regions")[:2] == (
        1,
        {
            "box-outside": [1],
            "empty-box": [2],
            "missing-box": [3],
            "missing-caption": [4],
            "no-targets": [5],
            "bad-record": [6, 7, 8],
            "duplicate": [9],
        },
    )


def test_image_chats(tmp_path, picture):
    def chat(question, *images):
        messages = [{"role": "user", "content": question}, {"role": "assistant", "content": "Red."}]
        return {"messages": messages, "images": list(images)}

    Image.new("RGB", (64, 8), "blue").save(tmp_path / "b.png")
    rows = [
        chat("<image>Which colour?", "a.png"),
        chat("<image>Which colour?", "b.png"),
        chat("No image."),
        chat("<image><image>Which colour?", "a.png"),
        chat("<image>Which colour?", "missing.png"),
    ]
    data = write_jsonl(tmp_path / "chats.jsonl", rows)
    settings = [f"data={data}", "model=HuggingFaceTB/SmolVLM-256M-Instruct"]
    settings += [f"output.dir={tmp_path / 'out'}", "collator.max_tokens=4096"]
    assert collate_check(*settings, "collator=vlm").code == 1
    result = json.loads((tmp_path / "out" / "check.json").read_text())
    found = {finding["rule"]: finding["rows"] for finding in result["findings"]}
    assert (found, result["stats"]["sequences"]) == ({"image-mismatch": [3], "bad-record": [4]}, 3)
    refusal = collate_check(*settings, "collator=training", "data.limit=1")
    assert refusal.code == 2
    assert "no place for this record's images" in refusal.stderr
