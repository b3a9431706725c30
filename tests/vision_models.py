"""Vision-language models that are cheap to run."""

import copy
import json

from tests import models

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"

QWEN2_VL_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ '<|vision_start|><|image_pad|><|vision_end|>' if part.type == 'image' else part.text }}"
    "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def save_tiny_qwen2_vl(folder):
    """A random Qwen2-VL with SmolLM2's tokenizer. Its template is the processor's alone."""
    import torch
    from transformers import Qwen2VLConfig, Qwen2VLForConditionalGeneration

    tokenizer = copy.deepcopy(models.tokenizer(models.SMOL))
    names = ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
    tokenizer.add_tokens(names, special_tokens=True)
    image, video, start, end = tokenizer.convert_tokens_to_ids(names)
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
    config = Qwen2VLConfig(
        text_config={**models.TINY, "vocab_size": len(tokenizer), "rope_parameters": rope},
        vision_config={"depth": 1, "embed_dim": 16, "num_heads": 2, "hidden_size": 32},
        image_token_id=image,
        video_token_id=video,
        vision_start_token_id=start,
        vision_end_token_id=end,
    )
    config.vision_config.initializer_range = 0.2
    torch.manual_seed(0)
    Qwen2VLForConditionalGeneration(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    settings = {
        "image_processor_type": "Qwen2VLImageProcessor",
        "processor_class": "Qwen2VLProcessor",
        "size": {"shortest_edge": 28 * 28, "longest_edge": 200 * 200},
    }
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": QWEN2_VL_TEMPLATE}))
    return folder


def smolvlm_processor(side):
    """SmolVLM's processor, set to see each image as one tile. It was trained on a side of 512."""
    from transformers import AutoProcessor

    processor = AutoProcessor.from_pretrained(SMOLVLM)
    processor.image_processor.do_image_splitting = False
    processor.image_processor.size = {"longest_edge": side}
    processor.image_processor.max_image_size = {"longest_edge": side}
    processor.image_seq_len = (side // 64) ** 2
    return processor


def noise(width, height):
    import numpy as np
    from PIL import Image

    return Image.fromarray(np.random.default_rng(width).integers(0, 256, (height, width, 3), "u1"))
