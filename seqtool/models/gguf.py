"""A GGUF file, here or on the Hub: its header, and the transformers config that it stands for.

transformers reads a file's sizes, but not its RoPE scaling, soft caps or attention scale. Without
them the model still runs, and what they change would be taken for the damage of quantisation. So
every setting and every tensor of a file is accounted for.
"""

from __future__ import annotations

import copy
import math
import re
import struct
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from seqtool.config import ModelConfig
from seqtool.errors import ConfigError, SeqtoolError, counted, either
from seqtool.models.fingerprints import file_stamp
from seqtool.models.hub import Hub, Location, explained

Settings = dict[str, Any]

_ON_HUB = re.compile(r"(?P<repo>(?P<owner>\w[\w.-]*)/[\w.-]+)/(?P<file>.+)")
_PART = re.compile(r"-\d{5}-of-(?!00001)\d{5}\.gguf$")
# These tensors hold settings of RoPE, and are no weights.
_ROPE_DIVISORS = "rope_freqs.weight"
_ROPE_SHORT_FACTORS = "rope_factors_short.weight"
_ROPE_LONG_FACTORS = "rope_factors_long.weight"
_ROPE_TENSORS = (_ROPE_DIVISORS, _ROPE_SHORT_FACTORS, _ROPE_LONG_FACTORS)

# `make parity` holds each of these to llama.cpp's own scores.
CHECKED = ("llama", "qwen2", "qwen3", "qwen3moe", "gemma2", "gemma3", "phi3", "gpt2")
# transformers reads these sizes itself, or the tensors' shapes confirm them.
_NEEDED = ("context_length", "block_count", "embedding_length", "attention.head_count")
_SIZES = {
    *_NEEDED,
    *("feed_forward_length", "vocab_size", "attention.head_count_kv", "attention.value_length"),
    *("attention.layer_norm_rms_epsilon", "attention.layer_norm_epsilon", "rope.freq_base"),
    *("expert_count", "expert_used_count", "rope.scaling.finetuned"),
}
_SOFT_CAPS = ("attn_logit_softcapping", "final_logit_softcapping")
# These map a file's name for a setting to the config's.
_RENAMED = {
    "gpt2": {"context_length": "n_positions", "feed_forward_length": "n_inner"},
    "qwen3moe": {"expert_feed_forward_length": "moe_intermediate_size"},
    "gemma2": {"attention.sliding_window": "sliding_window", **{cap: cap for cap in _SOFT_CAPS}},
    "gemma3": {
        "attention.sliding_window": "sliding_window",
        "rope.freq_base_swa": "rope_local_base_freq",
        "final_logit_softcapping": "final_logit_softcapping",
    },
}
# No file states Gemma's attention scale. As llama.cpp does, tell the 27B models by their depth.
_GEMMA_27B = {("gemma2", 46), ("gemma3", 62)}
_LLAMA3 = {
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
# The tensors' shapes confirm these, or no score depends on them.
_IDLE = re.compile(
    r"(context_length|block_count|embedding_length|vocab_size|expert_count|\w*feed_forward_length"
    r"|attention\.(key|value)_length\w*|attention\.head_count_kv|shortconv\.l_cache|ssm\.\w+_size"
    r"|ssm\.conv_kernel|ssm\.time_step_rank|rope\.scaling\.finetuned|pooling_type"
    r"|tensor_data_layout|nextn_predict_layers)"
)
# Configs have these names for a file's setting, beside the last part of its key.
_CONFIG_NAMES = {
    "attention.head_count": ("num_attention_heads", "n_head"),
    "attention.layer_norm_epsilon": ("layer_norm_eps", "norm_epsilon", "norm_eps"),
    "attention.layer_norm_rms_epsilon": ("rms_norm_eps", "norm_eps", "layer_norm_epsilon"),
    "attention.scale": ("attention_multiplier",),
    "attention.shared_kv_layers": ("num_kv_shared_layers",),
    "embedding_length_per_layer_input": ("hidden_size_per_layer_input",),
    "expert_used_count": ("num_experts_per_tok", "top_k_experts"),
    "expert_weights_norm": ("norm_topk_prob",),
    "rope.dimension_count": ("rotary_dim",),
    "rope.dimension_count_swa": ("rotary_dim",),
    "rope.freq_base": ("rope_theta",),
    "rope.freq_base_swa": ("rope_theta",),
    "rope.scaling.type": ("rope_type",),
    "rope.scaling.original_context_length": ("original_max_position_embeddings",),
    "rope.scaling.attn_factor": ("attention_factor",),
    "rope.scaling.yarn_attn_factor": ("attention_factor",),
    "rope.scaling.yarn_beta_fast": ("beta_fast",),
    "rope.scaling.yarn_beta_slow": ("beta_slow",),
}
# llama.cpp takes these values where a file has no such key. For any other key, it takes zero.
_NEUTRAL = {
    "attention.causal": True,
    "rope.scaling.type": "none",
    "rope.scaling.factor": 1.0,
    "rope.scaling.attn_factor": 1.0,
    "rope.scaling.yarn_attn_factor": 1.0,
}


@dataclass(frozen=True)
class GgufHeader:
    """A header holds all of a file but its weights."""

    metadata: dict[str, Any]  # An array of strings is given by its length, but for the tokens.
    tensors: tuple[str, ...]
    rope_factors: dict[str, list[float]]  # These are the values of any RoPE tensors.

    @property
    def architecture(self) -> str:
        return str(self.metadata["general.architecture"])

    def settings(self) -> Settings:
        """Return the settings of the file's architecture, by their keys without its name."""
        prefix = f"{self.architecture}."
        settings = {}
        for key, value in self.metadata.items():
            if key.startswith(prefix):
                settings[key.removeprefix(prefix)] = value
        return settings


@dataclass(frozen=True)
class GgufFile:
    """A GGUF file that is on this machine. The `name` of one on the Hub is owner/name/file.gguf."""

    name: str
    path: Path  # This is the file itself, or its copy in the Hub's cache.
    commit: str | None = None

    @classmethod
    def locate(cls, explicit: ModelConfig, role: str, hub: Hub) -> GgufFile:
        """Find or download the file, and refuse what can be told without torch."""
        name = str(explicit.path)
        if find_spec("gguf") is None:
            raise ConfigError(
                f"{name} is a GGUF file, which needs the extra seqtool[gguf]. "
                "In seqtool's folder, run: pip install '.[gguf]'"
            )
        if explicit.init == "random":
            raise ConfigError(f"{role}.init=random needs a config.json, and {name} is a GGUF file.")
        if _PART.search(name):
            raise _split_file_error(name)
        if Path(name).exists():
            file = cls(name, Path(name))
        else:
            file = cls._download(name, explicit.revision, hub)

        with explained(name), file.path.open("rb") as stream:
            start = stream.read(24)
        if start.startswith(b"version https://git-lfs"):
            raise ConfigError(
                f"{name} is only a Git LFS pointer. Run `git lfs pull` to get the file."
            )
        if not start.startswith(b"GGUF"):
            raise ConfigError(
                f"{name} is no GGUF file, as it does not start with the letters GGUF."
            )
        return file

    @classmethod
    def _download(cls, name: str, revision: str | None, hub: Hub) -> GgufFile:
        from huggingface_hub import hf_hub_download

        parts = _ON_HUB.fullmatch(name)
        if parts is None or Path(parts["owner"]).exists():
            raise ConfigError(
                f"There is no file {name}. For one on the Hub, write owner/name/file.gguf"
            )
        repo = hub.locate(parts["repo"], parts["file"], revision)
        if repo.commit is None:
            raise ConfigError(f"{repo.path} has no file {parts['file']}.")
        with repo.loading():
            path = hf_hub_download(repo.path, parts["file"], revision=repo.commit)
        return cls(name, Path(str(path)), repo.commit)

    def header(self) -> GgufHeader:
        """Read the header. A file that is cut short, or is one part of several, is refused."""
        return _read_header(self, file_stamp(self.path))

    @contextmanager
    def alone(self) -> Iterator[tuple[str, str]]:
        """Yield a folder and the file's name in it, as transformers would read what lies beside."""
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "model.gguf").symlink_to(self.path.resolve())
            yield folder, "model.gguf"

    def doubt(self) -> str | None:
        """Say why the loaded model may compute something other than the file describes."""
        architecture = self.header().architecture
        if architecture in CHECKED:
            return None
        return (
            f"{self.name} has the architecture {architecture}, which seqtool has not checked "
            "against llama.cpp, so its scores may be wrong. To find out, score an unquantised GGUF "
            "file of this model with the original as the reference: its KL must be near 0."
        )


@lru_cache(maxsize=2)
def _read_header(file: GgufFile, stamp: tuple[int, ...]) -> GgufHeader:
    """A header is cached for as long as `stamp` holds, since a large vocabulary takes seconds."""
    from gguf import GGUFReader
    from transformers.integrations.gguf import read_gguf_metadata

    try:
        reader = GGUFReader(file.path)
        part_count = reader.get_field("split.count")
        if part_count and part_count.contents() > 1:
            raise _split_file_error(file.name)
        metadata, tensors = read_gguf_metadata(str(file.path), ("tokenizer.ggml.tokens",))
    except (ValueError, IndexError, KeyError, OverflowError, struct.error) as error:
        if "GGMLQuantizationType" in str(error):
            raise ConfigError(
                f"{file.name} uses a quantisation that the gguf package does not know ({error}). "
                "Try: pip install --upgrade gguf"
            ) from error
        raise ConfigError(
            f"{file.name} is cut short or damaged. Copy or download it again. "
            f"The reader said: {str(error)[:200]}"
        ) from error
    rope_factors = {}
    for tensor in reader.tensors:
        if tensor.name in _ROPE_TENSORS:
            rope_factors[tensor.name] = tensor.data.tolist()
    return GgufHeader(metadata, tensors, rope_factors)


def _split_file_error(name: str) -> ConfigError:
    return ConfigError(
        f"{name} is one part of a split GGUF file, which transformers cannot read. Join the parts "
        "with llama.cpp: llama-gguf-split --merge <the first part> whole.gguf"
    )


def unplaced_tensors(file: GgufFile, config: Any) -> list[str]:
    """Return the tensors that the model has no place for, which transformers would drop unsaid."""
    import torch
    from transformers import AutoModelForCausalLM
    from transformers import modeling_gguf_pytorch_utils as loader
    from transformers.integrations.gguf import is_gguf_arch_supported

    header = file.header()
    if is_gguf_arch_supported(header.architecture):  # Its newer loader reports such tensors.
        return []
    with torch.device("meta"):
        empty_model = AutoModelForCausalLM.from_config(copy.deepcopy(config))
    processor = loader.TENSOR_PROCESSORS.get(header.architecture, loader.TensorProcessor)()
    places = set(loader.get_gguf_hf_weights_map(empty_model, processor))
    places |= {f"{name}.weight" for name in places}  # Experts' weights are listed without it.
    if header.architecture in CHECKED:
        places.update(_ROPE_TENSORS)
    return [name for name in header.tensors if name not in places]


def checked_config(file: GgufFile, original: Location | None, trust_remote_code: bool) -> Any:
    """Return the file's config, or its original's where the file has a setting that nothing reads.

    The original is the model whose tokenizer the file takes, which by default is the reference.
    """
    from transformers import AutoConfig

    with explained(file.name):
        values, unread_keys = _config_values(file, file_stamp(file.path))
        config = AutoConfig.for_model(**copy.deepcopy(values))
    header = file.header()
    unread = _lacking_settings(header, unread_keys, config)
    if not unread:
        return config

    problem = (
        f"{file.name} has {counted(len(unread), 'setting')} that transformers does not read "
        f"({', '.join(unread)}), so its scores would be wrong."
    )
    stand_in = _text_config(original, trust_remote_code)
    if original is None or stand_in is None:
        raise ConfigError(
            f"{problem} The config of the model that it was made from may have the same values. "
            "Name that model with reference=<original>, or with model.tokenizer=<original>."
        )
    lacking = _lacking_settings(header, header.settings(), stand_in)
    if lacking:
        raise ConfigError(
            f"{problem} The config of {original.path} cannot stand in, as it does not have "
            f"{', '.join(lacking)}. Was the file made from that model?"
        )
    vars(stand_in).pop("quantization_config", None)
    stand_in.vocab_size = config.vocab_size
    stand_in.tie_word_embeddings = config.tie_word_embeddings
    return stand_in


def _text_config(original: Location | None, trust_remote_code: bool) -> Any:
    if original is None:
        return None
    try:
        return original.read_config(trust_remote_code).get_text_config()
    except SeqtoolError:  # The tokenizer may be sound all the same.
        return None


@lru_cache(maxsize=4)
def _config_values(file: GgufFile, stamp: tuple[int, ...]) -> tuple[Settings, list[str]]:
    """Return the config's values, and the file's keys that went unread. `stamp` keys the cache."""
    from transformers import PreTrainedConfig

    header = file.header()
    file_type = header.metadata.get("general.type", "model")
    if file_type != "model":
        raise ConfigError(
            f"{file.name} is a GGUF file of the type '{file_type}', and no whole model."
        )
    with file.alone() as (folder, name):
        try:
            values, _ = PreTrainedConfig.get_config_dict(folder, gguf_file=name)
        except ValueError as error:
            if "is not supported" not in str(error):
                raise
            raise ConfigError(
                f"{file.name} has the architecture {header.architecture}, which transformers "
                f"cannot load from a GGUF file. It can load {either(list(CHECKED))}, among others."
            ) from error
    unread = header.settings()
    if header.architecture not in CHECKED:
        return values, sorted(unread.keys() - _read_by_transformers(header, values["model_type"]))

    for key in _NEEDED:
        if key not in unread:
            raise ConfigError(
                f"{file.name} is damaged: it lacks the setting {header.architecture}.{key}."
            )
    values.setdefault("pad_token_id", None)  # The class's default is some other model's.
    values |= _take_layer_settings(header.architecture, unread)
    rope_scaling = _take_rope_scaling(header, unread, file.name)
    if rope_scaling:
        values["rope_scaling"] = rope_scaling
    return values, sorted(unread.keys() - _SIZES)


def _take_layer_settings(architecture: str, unread: Settings) -> Settings:
    """Return the config's values for the layers, and take the keys behind them out of `unread`."""
    width_per_head = unread["embedding_length"] // unread["attention.head_count"]
    head_dim = unread.pop("attention.key_length", width_per_head)
    values: Settings = {}
    if architecture != "gpt2":
        values["head_dim"] = head_dim
    if architecture == "llama":  # transformers takes a file named "mistral" for another design.
        values["model_type"] = "llama"
    if architecture in ("gemma2", "gemma3"):
        is_27b = (architecture, unread["block_count"]) in _GEMMA_27B
        values["query_pre_attn_scalar"] = width_per_head if is_27b else head_dim
    if architecture == "gemma3" and not unread.get("attention.sliding_window"):
        values["layer_types"] = ["full_attention"] * unread["block_count"]
    if architecture == "phi3":
        values["sliding_window"] = unread.pop("attention.sliding_window", None) or None
        values["partial_rotary_factor"] = unread.pop("rope.dimension_count", head_dim) / head_dim
        values["original_max_position_embeddings"] = unread.get(
            "rope.scaling.original_context_length", unread["context_length"]
        )
    if unread.get("rope.dimension_count") == head_dim:
        del unread["rope.dimension_count"]
    for key, config_name in _RENAMED.get(architecture, {}).items():
        if key in unread:
            values[config_name] = unread.pop(key)
    return values


def _take_rope_scaling(header: GgufHeader, unread: Settings, file_name: str) -> Settings | None:
    """Return the config's `rope_scaling`, and take the keys behind it out of `unread`."""
    context = header.settings()["context_length"]
    tensors = header.rope_factors
    rope_type = unread.pop("rope.scaling.type", "linear")
    factor = unread.pop("rope.scaling.factor", 1.0)
    original_context = unread.pop("rope.scaling.original_context_length", context)
    is_scaled = rope_type != "none" and factor not in (0, 1)
    if not is_scaled and not tensors:
        return None
    if rope_type == "linear" and not tensors:
        return {"rope_type": rope_type, "factor": factor}
    if rope_type == "yarn" and not tensors:
        scaling = {"rope_type": rope_type, "factor": factor}
        for beta in ("beta_fast", "beta_slow"):
            if f"rope.scaling.yarn_{beta}" in unread:
                scaling[beta] = unread.pop(f"rope.scaling.yarn_{beta}")
        scaling["original_max_position_embeddings"] = original_context
        return scaling
    if not is_scaled and tensors.keys() == {_ROPE_SHORT_FACTORS, _ROPE_LONG_FACTORS}:
        return {
            "rope_type": "longrope",
            "factor": context / original_context,
            "short_factor": tensors[_ROPE_SHORT_FACTORS],
            "long_factor": tensors[_ROPE_LONG_FACTORS],
            "attention_factor": unread.pop("rope.scaling.attn_factor", 1.0),
            "original_max_position_embeddings": original_context,
        }
    if not is_scaled and tensors.keys() == {_ROPE_DIVISORS}:
        divisors = tensors[_ROPE_DIVISORS]
        if _follow_llama3_rule(divisors, unread.get("rope.freq_base", 10000.0)):
            return {"rope_type": "llama3", "factor": max(divisors), **_LLAMA3}
    raise ConfigError(
        f"{file_name} scales RoPE in a way that seqtool cannot give to transformers "
        f"({either(list(tensors)) if tensors else rope_type}), so its scores would be wrong."
    )


def _follow_llama3_rule(divisors: list[float], base: float) -> bool:
    """A file has what each frequency is divided by, where a config has the rule behind that."""
    low, high, context = _LLAMA3.values()
    turns = context / (2 * math.pi * base ** (np.arange(len(divisors)) / len(divisors)))
    kept = ((turns - low) / (high - low)).clip(0, 1)
    return np.allclose(divisors, 1 / (kept + (1 - kept) / max(divisors)), rtol=1e-4)


def _read_by_transformers(header: GgufHeader, model_type: str) -> set[str]:
    """Return the keys of the header's settings that transformers puts into the config."""
    from transformers.integrations.ggml import GGUF_CONFIG_MAPPING
    from transformers.integrations.gguf import GGUF_CONFIG_ARCHS, get_gguf_config

    if header.architecture not in GGUF_CONFIG_ARCHS:
        names = GGUF_CONFIG_MAPPING.get(model_type.removesuffix("_text"), {})
        return {key for key, name in names.items() if name is not None}
    # Its newer reader has no table, so the keys that it looks up are noted.
    metadata = _RecordingDict(header.metadata)
    get_gguf_config(metadata, header.tensors)
    return {key.removeprefix(f"{header.architecture}.") for key in metadata.looked_up}


class _RecordingDict(dict[str, Any]):
    """This mapping notes the keys that are looked up in it."""

    def __init__(self, content: dict[str, Any]) -> None:
        super().__init__(content)
        self.looked_up: set[str] = set()

    def __getitem__(self, key: str) -> Any:
        self.looked_up.add(key)
        return super().__getitem__(key)


def _lacking_settings(header: GgufHeader, keys: Iterable[str], config: Any) -> list[str]:
    """List as `key=value` those of the file's `keys` whose value a transformers config lacks."""
    settings = header.settings()
    config_settings = _config_settings(config)
    lacking = []
    for key in sorted(keys):
        if _IDLE.fullmatch(key):
            continue
        names = (key.rpartition(".")[2], *_CONFIG_NAMES.get(key, ()))
        candidates = []
        for name, value in config_settings:
            if name in names and value is not None:
                candidates.append(value)
        if key == "rope.scaling.type" or not candidates:
            candidates.append(_NEUTRAL.get(key, 0))
        if not any(_is_equal(settings[key], candidate) for candidate in candidates):
            lacking.append(f"{header.architecture}.{key}={settings[key]}")
    return lacking


def _config_settings(config: Any) -> list[tuple[str, Any]]:
    """List a config's names and values, with those that a file states and a config only implies."""
    settings = list(_flattened(config.to_dict()))
    by_name = dict(settings)
    head_dims = [value for name, value in settings if name.endswith("head_dim") and value]
    if not head_dims and by_name.get("num_attention_heads"):
        head_dims = [by_name["hidden_size"] // by_name["num_attention_heads"]]
    if by_name.get("layer_types"):
        is_sliding = [layer_type == "sliding_attention" for layer_type in by_name["layer_types"]]
        settings.append(("sliding_window_pattern", is_sliding))
    for head_dim in head_dims:
        settings.append(("rotary_dim", int(head_dim * (by_name.get("partial_rotary_factor") or 1))))
    return settings


def _flattened(values: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if isinstance(value, dict):
            yield from _flattened(value)
        else:
            yield str(name), value


def _is_equal(in_file: Any, in_config: Any) -> bool:
    if isinstance(in_file, int | float) and isinstance(in_config, int | float):
        return math.isclose(in_file, in_config, rel_tol=1e-6)  # A file's floats have 32 bits.
    return bool(in_file == in_config)
