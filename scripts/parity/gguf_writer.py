"""Write a transformers model with a byte-level tokenizer as a GGUF file.

llama.cpp's own converter is not among its packaged programs. The parity check shows that
llama.cpp reads these files as the models that they were made from.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import gguf
import numpy as np

_ARCHITECTURES = {"qwen3_moe": "qwen3moe", "gemma3_text": "gemma3"}
_TYPES = gguf.GGUFValueType


def write_gguf(
    path: Path,
    model: Any,
    tokenizer: Any,
    kind: str = "F32",
    metadata: Mapping[str, Any] | None = None,
    tensors: Mapping[str, np.ndarray] | None = None,
) -> Path:
    """`kind` is the matrices' type. `metadata` and `tensors` add entries; None drops one."""
    config = model.config
    architecture = _ARCHITECTURES.get(config.model_type, config.model_type)
    entries = {f"{architecture}.{key}": value for key, value in _settings(config).items()}
    entries |= _vocabulary(tokenizer, config.vocab_size) | dict(metadata or {})
    writer = gguf.GGUFWriter(path, entries.pop("general.architecture", architecture))
    for key, value in entries.items():
        if isinstance(value, list):
            writer.add_array(key, value)
        elif value is not None:
            tensor_type = _TYPES.UINT32 if type(value) is int else _TYPES.get_type(value)
            writer.add_key_value(key, value, tensor_type)
    arrays = dict(_tensors(model, architecture)) | _rope_factors(model) | dict(tensors or {})
    for name, array in arrays.items():
        if array is not None:
            tensor_type = gguf.GGMLQuantizationType[kind if array.ndim > 1 else "F32"]
            blocks = gguf.quantize(np.ascontiguousarray(array, np.float32), tensor_type)
            writer.add_tensor(name, blocks, raw_dtype=tensor_type)
    _finish(writer)
    return path


def write_dequantised(source: Path, path: Path) -> Path:
    """The same file with its weights in F32, for llama.cpp to multiply without its own rounding."""
    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(path, reader.fields["general.architecture"].contents())
    for key, field in reader.fields.items():
        if not key.startswith(("GGUF.", "general.")):
            writer.add_key_value(key, field.contents(), *field.types)
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, gguf.dequantize(tensor.data, tensor.tensor_type))
    _finish(writer)
    return path


def _finish(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _rope(config: Any) -> dict[str, Any]:
    rope = getattr(config, "rope_parameters", None) or {}
    return rope.get("full_attention", rope)


def _settings(config: Any) -> dict[str, Any]:
    def given(name: str) -> Any:
        return getattr(config, name, None)

    rope, width = _rope(config), config.hidden_size // config.num_attention_heads
    settings = {
        "context_length": config.max_position_embeddings,
        "block_count": config.num_hidden_layers,
        "embedding_length": config.hidden_size,
        "feed_forward_length": given("n_inner") or config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.layer_norm_epsilon": given("layer_norm_epsilon"),
        "attention.layer_norm_rms_epsilon": given("rms_norm_eps"),
        "attention.key_length": given("head_dim"),
        "attention.value_length": given("head_dim"),
        "attention.sliding_window": given("sliding_window"),
        "attn_logit_softcapping": given("attn_logit_softcapping"),
        "final_logit_softcapping": given("final_logit_softcapping"),
        "expert_count": given("num_experts"),
        "expert_used_count": given("num_experts_per_tok"),
        "expert_feed_forward_length": given("moe_intermediate_size"),
    }
    if rope:
        settings["attention.head_count_kv"] = config.num_key_value_heads
        settings["rope.freq_base"] = float(rope["rope_theta"])
        settings["rope.scaling.original_context_length"] = rope.get(
            "original_max_position_embeddings"
        )
    if config.model_type in ("llama", "phi3"):
        share = rope.get("partial_rotary_factor", 1)
        settings["rope.dimension_count"] = int((given("head_dim") or width) * share)
    if rope.get("rope_type") in ("linear", "yarn"):
        settings["rope.scaling.type"] = rope["rope_type"]
        settings["rope.scaling.factor"] = float(rope["factor"])
    if rope.get("rope_type") == "longrope":
        settings["rope.scaling.attn_factor"] = rope["attention_factor"]
    return settings


def _rope_factors(model: Any) -> dict[str, np.ndarray]:
    rope = _rope(model.config)
    if rope.get("rope_type") == "longrope":
        return {
            f"rope_factors_{k}.weight": np.array(rope[f"{k}_factor"]) for k in ("long", "short")
        }
    if rope.get("rope_type") == "llama3":
        scaled = model.model.rotary_emb.inv_freq.double().numpy()
        plain = rope["rope_theta"] ** -(np.arange(len(scaled)) / len(scaled))
        return {"rope_freqs.weight": plain / scaled}
    return {}


def _vocabulary(tokenizer: Any, size: int) -> dict[str, Any]:
    state = json.loads(tokenizer.backend_tokenizer.to_str())
    spelled = {index: token for token, index in tokenizer.get_vocab().items()}
    types = dict.fromkeys(spelled, gguf.TokenType.NORMAL)
    for added in state["added_tokens"]:
        types[added["id"]] = gguf.TokenType["CONTROL" if added["special"] else "USER_DEFINED"]
    entries = {
        "model": "gpt2",
        "pre": "gpt-2",
        "tokens": [spelled.get(index, f"[PAD{index}]") for index in range(size)],
        "token_type": [int(types.get(index, gguf.TokenType.UNUSED)) for index in range(size)],
        "merges": [" ".join(pair) for pair in state["model"]["merges"]],
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
        "add_bos_token": tokenizer.encode("a")[0] == tokenizer.bos_token_id,
    }
    template = {"tokenizer.chat_template": tokenizer.chat_template}
    return {f"tokenizer.ggml.{key}": value for key, value in entries.items()} | template


def _tensors(model: Any, architecture: str) -> Iterator[tuple[str, np.ndarray]]:
    config = model.config
    (known,) = (key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(known, config.num_hidden_layers)
    for name, weight in model.named_parameters():  # a tied head is left out
        array = weight.detach().float().numpy()
        if ".experts." in name:
            layer, is_down = name.split(".")[2], "down" in name
            parts = (
                {"down": array}
                if is_down
                else dict(zip(("gate", "up"), np.split(array, 2, 1), strict=True))
            )
            yield from ((f"blk.{layer}.ffn_{part}_exps.weight", a) for part, a in parts.items())
            continue
        name = names.get_name(name.removeprefix("transformer."), (".weight", ".bias"))
        if architecture == "llama" and name.endswith(("attn_q.weight", "attn_k.weight")):
            # llama.cpp rotates neighbours, where transformers pairs the two halves of a head.
            halves = array.reshape(-1, 2, config.head_dim // 2, array.shape[1])
            array = halves.transpose(0, 2, 1, 3).reshape(array.shape)
        elif architecture.startswith("gemma") and name.endswith("norm.weight"):
            array = array + 1
        elif architecture == "gpt2" and name.startswith("blk."):
            array = array.T
        yield name, array
