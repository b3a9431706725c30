"""`model.quantize`: bitsandbytes rounds the linear layers' weights as transformers loads them.

Only weights are rounded. Products are taken in floating point, so that a token's score depends
neither on the other tokens of its batch, nor on whether the model is training.

`nf4` has blocks of 64 weights, without double quantisation. `int8` has a scale for each row.
"""

from __future__ import annotations

import inspect
import logging
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from seqtool.engine.accounting import Mismatch
from seqtool.engine.model_info import ModelInfo
from seqtool.errors import ConfigError
from seqtool.models.source import ModelSource
from seqtool.private_api.bitsandbytes import forbid_repacking, int8_row_scales

# This finds `self.<layer>.weight` in a module's code. Asking for its device or shape is harmless,
# and Bloom slices its weights only in a mode that its released configs have off.
_READS_WEIGHT = re.compile(r"self\.(\w+)\.weight\b(?!\.device|\.shape|\[)")
# A Mamba mixer reads these only for its fused training kernel, which `_unfused` switches off.
_FUSED_BY_MIXERS = {"out_proj", "x_proj"}
_MOST_IN_EXPERTS = 0.5  # Above this share of the weights, quantising the rest would be a pretence.


def import_without_downloads() -> None:
    """Import bitsandbytes, if it is installed, before transformers or peft does.

    On a CPU with bf16 instructions, its import fetches a kernel from the Hub if it can import the
    `kernels` package. That kernel is for repacked weights, which seqtool never has.
    """
    if "bitsandbytes" in sys.modules or find_spec("bitsandbytes") is None:
        return
    modules: dict[str, Any] = sys.modules
    kernels = modules.get("kernels")
    logger = logging.getLogger("bitsandbytes.backends.cpu.ops")  # It would advise installing that.
    was_disabled = logger.disabled
    modules["kernels"] = None  # Python then refuses to import it.
    logger.disabled = True
    try:
        import_module("bitsandbytes")
    finally:
        logger.disabled = was_disabled
        del modules["kernels"]
        if kernels is not None:
            modules["kernels"] = kernels


# Before the weights load. `empty` is the model on the meta device.


def loading_options(
    source: ModelSource, empty: Any, dtype: torch.dtype, device: torch.device
) -> dict[str, Any]:
    """Return the options with which `from_pretrained` quantises the model on `device`."""
    import bitsandbytes
    from transformers import BitsAndBytesConfig
    from transformers.quantizers.base import get_keys_to_not_convert

    if device.type not in bitsandbytes.supported_torch_devices:
        raise ConfigError(
            f"bitsandbytes {bitsandbytes.__version__} cannot run {source.quantize} on "
            f"{device.type}. Use device=cpu, or do without quantize={source.quantize}."
        )
    # transformers' own list has the head, and whatever is tied to it.
    unquantised = [*get_keys_to_not_convert(empty), *_layers_read_directly(empty)]
    settings = BitsAndBytesConfig(
        load_in_4bit=source.quantize == "nf4",
        load_in_8bit=source.quantize == "int8",
        bnb_4bit_quant_type="nf4",
        bnb_4bit_compute_dtype=_product_dtype(dtype, device),
        llm_int8_skip_modules=unquantised,  # Despite its name, this holds for four bits too.
    )
    # Without a device map, transformers would put a quantised model on the first GPU.
    return {"quantization_config": settings, "device_map": device}


def _product_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """Most CPUs only emulate 16 bits, which is many times as slow as multiplying in fp32."""
    return torch.float32 if device.type == "cpu" else dtype


def check_experts(source: ModelSource, empty: Any) -> str | None:
    """Refuse a model whose weights are mostly its experts'. Return a note if a smaller part is.

    The experts of a layer share weights [experts, ., .], and bitsandbytes rounds only matrices.
    """
    stacked = 0
    for name, weight in empty.named_parameters():
        if weight.ndim == 3 and "conv" not in name:
            stacked += weight.numel()
    if not stacked or not ModelInfo(empty).has_experts:
        return None
    share = stacked / sum(weight.numel() for weight in empty.parameters())
    finding = (
        f"bitsandbytes cannot quantise stacked experts, which are {share:.0%} of the weights of "
        f"{source.path}."
    )
    if share > _MOST_IN_EXPERTS:
        raise ConfigError(
            f"{finding} So quantize={source.quantize} would save little memory, and would not show "
            "what quantising costs. Do without it: precision=bf16 and parallel=fsdp save more."
        )
    return f"{finding} They stay as they are."


def _layers_read_directly(empty: Any) -> list[str]:
    """Name the layers whose parent uses their weight itself, as Mamba does with `dt_proj`.

    The parent would take the rounded integers for the weight, or cast its input to their dtype.
    """
    read_by_class: dict[type, set[str]] = {}
    mixers = ModelInfo(empty).mixers
    names = []
    for parent_name, parent in empty.named_modules():
        if type(parent) not in read_by_class:
            read_by_class[type(parent)] = _weights_read_by(type(parent))
        read = read_by_class[type(parent)]
        if parent in mixers:
            read = read - _FUSED_BY_MIXERS
        for name, _ in parent.named_children():
            if name in read:
                names.append(f"{parent_name}.{name}".removeprefix("."))
    return names


def _weights_read_by(module_class: type) -> set[str]:
    read = set()
    for name, member in vars(module_class).items():
        if inspect.isfunction(member) and name != "__init__":
            with suppress(OSError, TypeError):  # A function may have no source file.
                read.update(_READS_WEIGHT.findall(inspect.getsource(member)))
    return read


# After the weights have loaded


def mismatched_layers(model: Any) -> list[Mismatch]:
    """Return the weights that do not fit their layers. transformers checks no quantised one."""
    mismatched: list[Mismatch] = []
    for name, layer in _quantised_layers(model):
        state = getattr(layer.weight, "quant_state", None)  # A 4-bit weight is stored flat.
        stored = layer.weight.shape if state is None else state.shape
        wanted = (layer.out_features, layer.in_features)
        if tuple(stored) != wanted:
            mismatched.append((f"{name}.weight", stored, wanted))
    return mismatched


def settle_layers(model: Any) -> None:
    """Make each of bitsandbytes' layers compute one function, in any batch and in any mode.

    A folder that was saved with such layers gets the same. Any other model is left alone.
    """
    layers = [layer for _, layer in _quantised_layers(model)]
    if not layers:
        return
    import bitsandbytes

    for layer in layers:
        if isinstance(layer, bitsandbytes.nn.Linear4bit):
            # A repacked layer computes in bf16 whatever the precision, and passes no gradient.
            forbid_repacking(layer)
            layer.forward = partial(_four_bit_forward, layer)
        else:
            layer.register_buffer("row_scales", int8_row_scales(layer), persistent=False)
            layer.forward = partial(_int8_forward, layer)
    for mixer in ModelInfo(model).mixers:
        mixer.register_forward_pre_hook(_unfused)
    # A weight that needed no conversion is a view of the mapped file, and keeps all of it in RSS.
    for weight in model.parameters():
        if type(weight) is nn.Parameter and weight.is_cpu:
            weight.data = weight.data.clone()


def _quantised_layers(model: Any) -> Iterator[tuple[str, Any]]:
    if getattr(model, "quantization_method", None) != "bitsandbytes":
        return
    import bitsandbytes

    for name, layer in model.named_modules():
        if isinstance(layer, bitsandbytes.nn.Linear4bit | bitsandbytes.nn.Linear8bitLt):
            yield name, layer


def _unfused(mixer: nn.Module, arguments: Any) -> None:
    """In train mode, a Mamba mixer hands its layers' raw weights to a GPU kernel.

    Only its own flag is cleared, so an adapter's dropout within it stays on.
    """
    mixer.training = False


def _four_bit_forward(layer: Any, x: Tensor) -> Tensor:
    """Run the layer without a CPU's autocast, which would narrow its fp32 product again."""
    with torch.autocast("cpu", enabled=False):
        output: Tensor = type(layer).forward(layer, x)
    return output


def _int8_forward(layer: Any, x: Tensor) -> Tensor:
    """Multiply by the 8-bit weight, as bitsandbytes itself does when it trains on a CPU.

    Elsewhere it rounds the input too, but for the columns in which any token of the batch has an
    outlier. Each token's result then depends on the others, and on later ones too.
    """
    dtype = x.dtype
    if torch.is_autocast_enabled(x.device.type):
        dtype = torch.get_autocast_dtype(x.device.type)
    dtype = _product_dtype(dtype, x.device)
    with torch.autocast(x.device.type, enabled=False):
        output: Tensor = _Int8Product.apply(x.to(dtype), layer.weight, layer.row_scales)  # type: ignore[no-untyped-call]
    if layer.bias is not None:
        output = output + layer.bias.to(dtype)
    return output.to(x.dtype)


class _Int8Product(torch.autograd.Function):
    """The product of x [..., in] and an 8-bit weight [out, in], of which no wide copy is kept."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
        ctx.save_for_backward(weight, scales)
        return F.linear(x, _widened(weight, scales, x.dtype))

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        weight, scales = ctx.saved_tensors
        return upstream @ _widened(weight, scales, upstream.dtype), None, None


def _widened(weight: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the values [out, in] of an 8-bit weight. A row's scale is the value of its 127."""
    return weight.data.to(dtype).mul_(scales[:, None] / 127)
