import base64
import io

import pytest
import torch
from PIL import Image

from seqtool.config import Columns, DataConfig, ProtocolConfig
from seqtool.data.chat import Conversation, ImageMismatch
from seqtool.data.images import load_image
from seqtool.data.tokenize.encoder import Encoder
from seqtool.data.tokenize.vocabulary import load_vocabulary
from seqtool.errors import BadRecord
from seqtool.types import Row, TokenizerInfo
from tests import models
from tests.chat_templates import as_read, encode, encoder_of, reply, scored, user
from tests.vision_models import SMOLVLM, noise, save_tiny_qwen2_vl, smolvlm_processor

IMAGE = {"type": "image"}


def text(words):
    return {"type": "text", "text": words}


def png(image):
    file = io.BytesIO()
    image.save(file, "PNG")
    return file.getvalue()


@pytest.fixture(scope="module")
def qwen_folder(tmp_path_factory):
    return save_tiny_qwen2_vl(tmp_path_factory.mktemp("qwen2-vl"))


@pytest.fixture(scope="module")
def qwen(qwen_folder):
    return load_vocabulary(models.source(qwen_folder))


def encode_with(vocabulary, conversation):
    return encoder_of(vocabulary.tokenizer, vocabulary.processor).encode([as_read(conversation)])[0]


def test_every_form_of_an_image_gives_its_pixels(tmp_path):
    image = noise(5, 3)
    image.save(tmp_path / "a.png")
    url = "data:image/png;base64," + base64.b64encode(png(image)).decode()
    forms = ["a.png", str(tmp_path / "a.png"), {"bytes": None, "path": "a.png"}, {"url": url}]
    forms += [{"bytes": png(image), "path": "gone.png"}, png(image), image, image.convert("RGBA")]
    for form in forms:
        assert load_image(form, tmp_path, 15).tobytes() == image.tobytes()


def test_a_photo_is_turned_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # the orientation tag: a quarter turn
    noise(5, 3).save(tmp_path / "a.jpg", exif=exif)
    assert load_image("a.jpg", tmp_path, 15).size == (3, 5)


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ("gone.png", "'gone.png' is missing"),
        (".", "missing"),
        ("https://images.invalid/a.png", "URLs are not fetched"),
        (b"not an image", "corrupt"),
        (png(noise(9, 9))[:100], "cannot be read"),
        (png(noise(11, 10)), "11 x 10 pixels is more than data.max_image_pixels=100"),
        (noise(11, 10), "too large"),
        ({"bytes": None, "path": None}, "must be a path"),
    ],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
def test_a_bad_image_is_a_bad_record(tmp_path, value, cause):
    with pytest.raises(BadRecord, match=cause):
        load_image(value, tmp_path, 100)


def test_smolvlm_gets_its_processors_own_ids_and_tensors():
    vocabulary = load_vocabulary(models.source(SMOLVLM))
    vocabulary.processor.image_processor.size = {"longest_edge": 600}  # two tiles and an overview
    images = [noise(60, 30), noise(50, 20)]
    messages = [user("<image>Who?"), reply("Who?"), user("And<image>"), reply("Me.")]
    chat = encode_with(vocabulary, Conversation(messages, images=images))

    first, second = ({**IMAGE, "image": image} for image in images)
    parts = [[first, text("Who?")], [text("Who?")], [text("And"), second], [text("Me.")]]
    expected = vocabulary.processor.apply_chat_template(
        [{**message, "content": content} for message, content in zip(messages, parts, strict=True)],
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
    )
    assert chat.tokens.tolist() == expected.pop("input_ids")[0].tolist()
    del expected["attention_mask"]
    torch.testing.assert_close(chat.images, dict(expected), rtol=0, atol=0)
    assert chat.images["pixel_values"].shape[:2] == (1, 6)
    ends = [" Who?<end_of_utterance>", " Me.<end_of_utterance>"]
    assert scored(chat, vocabulary.tokenizer) == ends
    assert chat.tokens[list(chat.stops)].tolist() == [vocabulary.tokenizer.eos_token_id] * 2
    assert chat.image_tokens[chat.tokens == vocabulary.processor.image_token_id].all()
    assert chat.flags == {}


def test_each_way_to_place_an_image(qwen, tmp_path):
    image = noise(84, 56)
    image.save(tmp_path / "a.png")
    pad = qwen.tokenizer.convert_tokens_to_ids("<|image_pad|>")
    render = "<|im_start|>user\n<|vision_start|>" + "<|image_pad|>" * 6 + "<|vision_end|>Who?"
    render += "<|im_end|>\n<|im_start|>assistant\nMe.<|im_end|>\n"
    for content, images in [
        ("<image>Who?", ["a.png"]),
        ("Who?", "a.png"),
        ([IMAGE, text("Who?")], [image]),
        ([{"type": "image", "image": "a.png"}, text("Who?")], None),
        ([{"type": "image_url", "image_url": {"url": "a.png"}}, text("Who?")], []),
    ]:
        messages = [user(content), reply("Me.")]
        chat = encode_with(qwen, Conversation(messages, images=images, folder=tmp_path))
        assert chat.tokens.tolist() == qwen.tokenizer.encode(render)
        assert scored(chat, qwen.tokenizer) == ["Me.<|im_end|>"]
        assert chat.images["image_grid_thw"].tolist() == [[1, 4, 6]]
        assert chat.images["mm_token_type_ids"].tolist() == (chat.tokens == pad).tolist()
        assert chat.image_tokens.tolist() == (chat.tokens == pad).tolist()


def test_an_image_in_a_reply_is_no_target(qwen):
    messages = [user("Draw"), reply("Here<image>Done")]
    chat = encode_with(qwen, Conversation(messages, images=[noise(56, 56)]))
    assert scored(chat, qwen.tokenizer) == ["Here<|vision_start|>", "<|vision_end|>Done<|im_end|>"]


@pytest.mark.parametrize(
    ("content", "count"),
    [("<image><image>", 1), ("<image>", 2), ("<image>", 0), ("<image><|image_pad|>", 1)],
)
def test_images_and_placeholders_must_agree(qwen, content, count):
    conversation = Conversation([user(content), reply("a")], images=[noise(56, 56)] * count)
    assert isinstance(encode_with(qwen, conversation), ImageMismatch)


def test_image_tokens_are_checked_against_patches():
    processor = smolvlm_processor(128)
    vocabulary = TokenizerInfo(processor.tokenizer, len(processor.tokenizer), None, processor)
    vocabulary.processor.replace_image_token = lambda *_, **__: "<image>" * 3
    error = encode_with(vocabulary, Conversation([user("a"), reply("b")], images=[noise(9, 9)]))
    assert isinstance(error, ImageMismatch)
    assert str(error) == "there are 3 image tokens, but the patches make 4"


def test_a_checkpoint_without_its_processor_still_takes_text(qwen_folder, tmp_path, caplog):
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        (tmp_path / name).symlink_to(qwen_folder / name)
    vocabulary = load_vocabulary(models.source(tmp_path))
    assert vocabulary.processor is None
    assert "takes only text" in caplog.text


def test_a_text_model_refuses_images():
    messages = [user("<image>Who?"), reply("Me.")]
    assert "only text" in str(encode("chatml", Conversation(messages, images=[noise(9, 9)])))
    assert "<image>Who?" in encode("chatml", messages).text


def test_only_records_with_images_make_a_block_small(qwen):
    encoder = Encoder(qwen, DataConfig(columns=Columns(images="photo")), ProtocolConfig(), "score")

    def sizes(*records):
        rows = (Row(index, "", records[index % len(records)]) for index in range(1100))
        return [len(block) for block in encoder.blocks(rows)]

    chat = {"messages": [user("a"), reply("b")], "photo": []}
    in_part = {"messages": [user([{"type": "image_url", "image_url": "a.png"}]), reply("b")]}
    assert sizes({"text": "An image."}, chat, {"unreadable": 1}) == [1024, 76]
    assert sizes(chat | {"photo": "a.png"})[0] == sizes(in_part)[0] == 16
    assert sizes(chat, chat, in_part)[0] == 48
