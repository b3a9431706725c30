"""A GGUF file's weights, which transformers dequantises into an ordinary model."""

from __future__ import annotations

from typing import Any

from seqtool.config import ModelConfig
from seqtool.engine.accounting import some_tensors
from seqtool.errors import ConfigError
from seqtool.runtime.gguf_config import CHECKED
from seqtool.runtime.gguf_file import ROPE_TENSORS, read_header


def gguf_options(name: str) -> dict[str, Any]:
    """For `from_pretrained`. Left quantised, some architectures would download their kernels."""
    from transformers import GgufConfig

    return {"gguf_file": name, "quantization_config": GgufConfig(dequantize=True)}


def check_tensors_fit(empty: Any, source: ModelConfig) -> None:
    """Refuse a tensor that the model has no place for, which transformers would drop unsaid."""
    from transformers import modeling_gguf_pytorch_utils as loader
    from transformers.integrations.gguf import is_gguf_arch_supported

    header = read_header(source)
    if is_gguf_arch_supported(header.architecture):  # its newer loader reports such tensors
        return
    processor = loader.TENSOR_PROCESSORS.get(header.architecture, loader.TensorProcessor)()
    places = {*loader.get_gguf_hf_weights_map(empty, processor)}
    places |= {f"{name}.weight" for name in places}  # experts' weights are listed without it
    places |= {*ROPE_TENSORS} if header.architecture in CHECKED else set()
    if unused := [name for name in header.tensors if name not in places]:
        raise ConfigError(
            f"{source.path} holds {some_tensors(unused)} that a {type(empty).__name__} has no "
            "place for, so transformers cannot load this file."
        )
