"""A tiny random model of any causal architecture, made by shrinking its default config."""

from __future__ import annotations

from itertools import cycle, islice
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import Whitespace
from transformers import AutoConfig, AutoModelForImageTextToText, PreTrainedTokenizerFast

from seqtool.engine.assembly import auto_class

VOCABULARY = 128
CONTEXT = 256
_LAYERS = 4
_WINDOW = 24  # longer than the self-check's rows, and shorter than the data's
_MOST_WEIGHTS = 20_000_000

# For each size, the keys that get it wherever a config or one of its parts has them.
_SIZES = {
    0: "pad_token_id pad_index num_nextn_predict_layers mtp_num_hidden_layers",
    1: """bos_token_id decoder_start_token_id n_group topk_group n_groups mamba_n_groups
        mamba_ngroups num_expert_group first_k_dense_replace num_dense_layers""",
    2: """eos_token_id num_key_value_heads num_kv_heads swa_num_key_value_heads num_experts_per_tok
        num_experts_per_token moe_topk moe_k moe_top_k top_k_experts experts_per_token
        max_window_layers zero_expert_num
        index_n_heads index_num_heads indexer_n_heads linear_num_key_heads depth o_groups
        conf_num_hidden_layers num_layers_per_stack""",
    4: """num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads
        encoder_attention_heads num_decoder_attention_heads num_encoder_attention_heads
        swa_num_attention_heads linear_num_heads linear_num_value_heads num_query_groups
        num_experts num_local_experts n_routed_experts moe_num_experts rotary_dim mamba_dt_rank
        time_step_rank adapter_rank laurel_rank split_ngram_parts""",
    8: """head_dim d_head dim_head d_kv kv_channels swa_head_dim attention_head_size
        qk_rope_head_dim qk_nope_head_dim v_head_dim linear_head_dim linear_key_head_dim
        linear_value_head_dim mamba_n_heads mamba_num_heads mamba_d_head mamba_head_dim
        mamba_d_state ssm_state_size state_size hidden_size_per_layer_input hc_lowrank""",
    16: """kv_lora_rank q_lora_rank o_lora_rank qk_head_dim index_head_dim indexer_head_dim
        chunk_size mamba_chunk_size moe_intermediate_size expert_ffn_hidden_size router_hidden_size
        shared_expert_intermediate_size shared_experts_intermediate_size shared_intermediate_size
        moe_shared_expert_intermediate_size block_multiple_of""",
    _WINDOW: """sliding_window sliding_window_size attention_chunk_size attention_window_size
        keep_window_size local_attention index_topk indexer_budget window_size""",
    32: """hidden_size d_model n_embd emb_dim embedding_dim embedding_size input_embedding_size
        output_embedding_size word_embed_proj_dim lru_width attention_hidden_size out_hidden_size
        ple_embed_dim backbone_hidden_size hidden_size_global adapter_in_dim adapter_out_dim
        adapter_input_size vision_output_dim projector_input_dim projector_output_dim
        shape_embed_dim pronunciation_embed_dim""",
    48: """intermediate_size intermediate_size_mlp dense_intermediate_size ffn_dim ffn_hidden_size
        decoder_ffn_dim encoder_ffn_dim d_ff dff dim_ff d_inner feed_forward_size mlp_dim
        first_dense_intermediate_size mlp_only_intermediate_size""",
    64: "mamba_d_ssm",
    VOCABULARY: """vocab_size decoder_vocab_size unpadded_vocab_size vocab_size_per_layer_input
        encoder_hash_byte_group_vocab ngram_vocab_size_base""",
    CONTEXT: """max_position_embeddings original_max_position_embeddings n_positions n_ctx
        max_seq_len max_target_positions context_length""",
}
_DEPTH_KEYS = """num_hidden_layers n_layer n_layers num_layers num_blocks decoder_layers
    encoder_layers num_decoder_layers num_encoder_layers""".split()  # noqa: SIM905
_SPREAD_KEYS = ("initializer_range", "init_std")

# What the rules above cannot know. An entry also applies where its type is part of a larger model.
_HEADS = {"head_dim": 8}
_EXPERTS = {"num_experts_per_tok": 2}
_GEMMA4 = {"global_head_dim": 16, "num_kv_shared_layers": 2}
_INDEXER = {
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 8,
    "indexer_budget": _WINDOW,
    "indexer_compress_ratio": 4,
}
_ZAMBA = {
    "attention_hidden_size": 64,
    "attention_head_dim": 16,
    "num_key_value_heads": 4,
    "layers_block_type": ["linear_attention", "hybrid"] * 2,
}
_SETTINGS: dict[str, dict[str, Any]] = {
    "cohere_compass_text": {
        "rope_parameters": {
            "full_attention": {
                "rope_type": "default",
                "rope_theta": 1e4,
                "mrope_section": [2, 1, 1],
            }
        }
    },
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v2": _EXPERTS,
    "dory": {
        "n_input_layers": 1,
        "n_recurrent_layers": 2,
        "n_output_layers": 1,
        "layer_types": None,
    },
    "dots1": _EXPERTS | {"n_routed_experts": 4, "n_shared_experts": 1},
    "dots3_note_text": {
        "head_dim": 16,
        "per_layer_config": {1: {"kv_lora_rank": 8}, 3: {"kv_lora_rank": 8}},
        "layer_types": ["indexed_attention", "sliding_attention"] * 2,
    },
    "emu3": {"vocabulary_map": {"<image>": 127, "<|extra_200|>": 126}},
    "emu3_vqgan": {"base_channels": 32, "codebook_size": 8, "num_res_blocks": 1},
    "gemma3n_text": {"num_kv_shared_layers": 2, "intermediate_size": 48},
    "gemma4_text": _GEMMA4,
    "gemma4_unified_text": _GEMMA4,
    "hunyuan_v1_dense": _HEADS,
    "hunyuan_v1_moe": _HEADS,
    "kolibri1_1": {
        "head_dim": 16,
        "layer_types": ["sliding_attention", "indexed_attention"] * 2,
        "index_layers": [1, 3],
        "kv_source_layers": [0, 1, 2, 3],
    },
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
    "ministral": _HEADS,
    "nemotron": {"num_key_value_heads": 2},
    "qwen4_exp_text": _INDEXER,
    "reformer": {
        "attn_layers": ["local"] * 4,
        "axial_pos_embds_dim": [16, 16],
        "axial_pos_shape": [16, 16],
    },
    "xmod": {"default_language": "en_XX"},
    "zamba": _ZAMBA,
    "zamba2": _ZAMBA | {"mamba_headdim": 8, "hybrid_layer_ids": [1, 3]},
    "zaya": {"num_experts_per_tok": 1},
}


class TooLarge(Exception):
    """The config did not shrink enough to be built safely."""


def tiny_model(model_type: str) -> Any:
    default = AutoConfig.for_model(model_type)
    config = type(default).from_dict(_shrunk(default.to_dict()))
    with torch.device("meta"):
        weights = _build(config).num_parameters()
    if weights > _MOST_WEIGHTS:
        raise TooLarge(f"it still has {weights:,} weights")
    torch.manual_seed(0)
    return _build(config).eval()


def save_tiny_model(model_type: str, folder: Path) -> None:
    """Write a model folder with a tokenizer. It raises unless transformers can load it again."""
    tiny_model(model_type).save_pretrained(folder)
    load_plainly(folder)
    words = ["<pad>", "<s>", "</s>", *(f"w{number}" for number in range(3, VOCABULARY))]
    splitter = Tokenizer(WordLevel({word: index for index, word in enumerate(words)}, "<pad>"))
    splitter.pre_tokenizer = Whitespace()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=splitter, bos_token="<s>", eos_token="</s>"
    )
    tokenizer.save_pretrained(folder)


def load_plainly(folder: Path) -> Any:
    return auto_class(AutoConfig.from_pretrained(folder)).from_pretrained(folder)


def _build(config: Any) -> Any:
    if config.model_type == "emu3":  # Its causal class would save a config that nothing loads.
        return AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
    return auto_class(config).from_config(config, dtype=torch.float32)


def _shrunk(values: dict[str, Any]) -> dict[str, Any]:
    """A config's values with tiny sizes, and every kind of layer that the default has."""
    small = dict(values)
    depth = next((values[key] for key in _DEPTH_KEYS if values.get(key)), None)
    for key, value in values.items():
        if isinstance(value, dict) and key.endswith("config") and key != "per_layer_config":
            small[key] = _shrunk(value)
        elif isinstance(value, list) and len(value) == depth:
            kinds = list(dict.fromkeys(value))
            small[key] = list(islice(cycle(kinds), _LAYERS))
        elif isinstance(value, float) and ("drop" in key or "jitter" in key):
            small[key] = 0.0
        elif key in _SPREAD_KEYS:
            small[key] = 0.2  # At the usual 0.02, context barely moves a score and faults hide.
        elif key in _DEPTH_KEYS and value:
            small[key] = _LAYERS
        elif key == "is_decoder":
            small[key] = True
    for size, keys in _SIZES.items():
        for key in keys.split():
            if values.get(key):
                small[key] = size
    small.pop("per_layer_config", None)  # The config derives it again, for the new layers.
    if "qk_rope_head_dim" in values and "num_key_value_heads" in values:
        small["num_key_value_heads"] = small["num_attention_heads"]  # as latent attention needs
    return small | _SETTINGS.get(values.get("model_type", ""), {})
