"""Chats from a file to their scores, against the models' own forward passes."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

from seqtool import Scorer
from tests.chat_templates import reply, user
from tests.cli import read_jsonl, seqtool, write_jsonl
from tests.vision_models import SMOLVLM, noise, save_tiny_qwen2_vl, smolvlm_processor


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return save_tiny_qwen2_vl(tmp_path_factory.mktemp("qwen2-vl"))


def score(data, model, *more):
    out = data.parent / f"scores-{data.suffix[1:]}"
    outcome = seqtool(
        "score-logprobs", f"data={data}", f"model={model}", f"output.dir={out}", *more
    )
    assert outcome.code == 0, outcome.stderr
    return read_jsonl(out / "scores.jsonl")


def photo_chats(folder, cases):
    """Each case is a question, an answer and their images."""
    records = []
    for row, (question, answer, images) in enumerate(cases):
        names = [f"{row}-{number}.png" for number in range(len(images))]
        for name, image in zip(names, images, strict=True):
            image.save(folder / name)
        records.append({"messages": [user(question), reply(answer)], "images": names})
    return records


def assert_own_forward(line, model, inputs, answer_ids):
    """The render ends in the answer and one newline."""
    assert (
        line["token_ids"]
        == answer_ids
        == inputs["input_ids"][0, -len(answer_ids) - 1 : -1].tolist()
    )
    with torch.no_grad():
        logits = model(**inputs).logits[0, -len(answer_ids) - 2 : -2]
    expected = logits.log_softmax(-1)[range(len(answer_ids)), answer_ids]
    assert line["token_logprobs"] == pytest.approx(expected.tolist(), abs=1e-4)


def test_qwen2_vl_with_images_of_different_sizes(qwen, tmp_path):
    from transformers import AutoModelForImageTextToText, AutoTokenizer, Qwen2VLImageProcessorPil

    cases = [
        ("<image>What is it?", "Some noise.", [noise(84, 56)]),
        ("No image here", "None at all.", []),
        ("This<image>or that<image>", "Both.", [noise(30, 120), noise(150, 150)]),
        ("<image>What is it?", "Some noise.", [noise(85, 56)]),  # the first one's ids
    ]
    records = photo_chats(tmp_path, cases)
    lines = score(write_jsonl(tmp_path / "chats.jsonl", records), qwen)

    model = AutoModelForImageTextToText.from_pretrained(qwen)
    tokenizer = AutoTokenizer.from_pretrained(qwen)
    patches = Qwen2VLImageProcessorPil.from_pretrained(qwen)
    for line, (question, answer, images) in zip(lines, cases, strict=True):
        inputs = dict(patches(images, return_tensors="pt")) if images else {}
        for grid in inputs.get("image_grid_thw", []):
            pads = "<|image_pad|>" * int(grid.prod() // 4)
            question = question.replace("<image>", f"<|vision_start|>{pads}<|vision_end|>", 1)
        text = (
            f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n{answer}<|im_end|>\n"
        )
        ids = torch.tensor([tokenizer.encode(text)])
        inputs.update(input_ids=ids, mm_token_type_ids=(ids == model.config.image_token_id).long())
        assert_own_forward(line, model, inputs, tokenizer.encode(answer + "<|im_end|>"))
    assert abs(lines[0]["logprob"] - lines[3]["logprob"]) > 0.01

    for record in records:
        names = record["images"]
        record["images"] = [{"bytes": (tmp_path / n).read_bytes(), "path": None} for n in names]
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "chats.parquet")
    assert score(tmp_path / "chats.parquet", qwen) == lines


@pytest.fixture(scope="module")
def smolvlm():
    from transformers import AutoModelForImageTextToText

    return AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)


def score_with(model, processor, cases):
    records = [{"messages": [user(q), reply(a)], "images": images} for q, a, images in cases]
    return list(Scorer(model, processor.tokenizer, processor=processor).score(records))


def test_smolvlm_sees_red(smolvlm):
    images = [Image.new("RGB", (64, 64), colour) for colour in ("red", "blue")]
    cases = [("<image>What colour is this image?", "Red.", [image]) for image in images]
    red, blue = score_with(smolvlm, smolvlm_processor(512), cases)
    assert red["logprob"] > blue["logprob"] + 1


def test_smolvlm_batched_equals_its_own_forward(smolvlm):
    processor = smolvlm_processor(128)
    cases = [
        ("<image>What is it?", "Noise.", [noise(64, 64)]),
        ("<image><image>Two?", "Yes.", [noise(30, 30), noise(40, 90)]),
        ("Hi", "Hello.", []),
    ]
    lines = score_with(smolvlm, processor, cases)
    for line, (question, answer, images) in zip(lines, cases, strict=True):
        text = f"<|im_start|>User:{'' if images else ' '}{question}<end_of_utterance>\n"
        text += f"Assistant: {answer}<end_of_utterance>\n"
        inputs = processor(text=text, images=images or None, return_tensors="pt")
        answer_ids = processor.tokenizer.encode(f" {answer}<end_of_utterance>")
        assert_own_forward(line, smolvlm, inputs, answer_ids)


def test_collate_check_names_the_rows_with_bad_images(qwen, tmp_path):
    image = noise(56, 56)
    cases = [("<image>a", "b", [image]), ("<image><image>", "b", [image]), ("c", "d", [image])]
    data = write_jsonl(tmp_path / "chats.jsonl", photo_chats(tmp_path, cases))
    (tmp_path / "2-0.png").write_text("not an image")
    out = tmp_path / "out"
    assert seqtool("collate-check", f"data={data}", f"model={qwen}", f"output.dir={out}").code == 1
    findings = json.loads((out / "check.json").read_text())["findings"]
    assert {f["rule"]: f["rows"] for f in findings} == {"image-mismatch": [1], "bad-record": [2]}
