"""A GGUF file's weights, which transformers dequantises into an ordinary model."""

from __future__ import annotations

from typing import Any

from seqtool.config import ModelConfig
from seqtool.engine.accounting import some_tensors
from seqtool.errors import ConfigError
from seqtool.models.gguf_config import CHECKED
from seqtool.models.gguf_file import ROPE_TENSORS, read_header


def gguf_options(name: str) -> dict[str, Any]:
    """Return the options with which `from_pretrained` loads the GGUF file `name`.

    It is dequantised, as some architectures would otherwise download their kernels.
    """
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
    places = set(loader.get_gguf_hf_weights_map(empty, processor))
    places |= {f"{name}.weight" for name in places}  # experts' weights are listed without it
    if header.architecture in CHECKED:
        places.update(ROPE_TENSORS)
    unused = [name for name in header.tensors if name not in places]
    if unused:
        raise ConfigError(
            f"{source.path} holds {some_tensors(unused)} that a {type(empty).__name__} has no "
            "place for, so transformers cannot load this file."
        )
