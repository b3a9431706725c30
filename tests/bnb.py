"""A model as transformers and bitsandbytes quantise it, with none of seqtool's code."""

import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig


def quantised(folder, quantize, **options):
    """Its quantised layers are in train mode, in which a CPU keeps their inputs in fp32."""
    from bitsandbytes.nn import Linear4bit, Linear8bitLt

    settings = BitsAndBytesConfig(
        load_in_4bit=quantize == "nf4",
        load_in_8bit=quantize == "int8",
        bnb_4bit_quant_type="nf4",
        **options,
    )
    model = AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=settings, dtype=torch.float32, device_map="cpu"
    )
    for layer in model.modules():
        if isinstance(layer, Linear4bit | Linear8bitLt):
            layer.train()
    return model
