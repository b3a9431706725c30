"""The private names of transformers. Importing this module imports neither it nor torch."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from seqtool.private_api import imported, optional_attribute, read, write

if TYPE_CHECKING:
    import torch

_LIBRARY = "transformers"


def compile_chat_template(source: str) -> Any:
    """Compile a chat template as `apply_chat_template` does, and return the Jinja template."""
    module = imported("transformers.utils.chat_template_utils")
    return read(_LIBRARY, module, "_compile_jinja_template")(source)


def build_like(model: Any, config: Any, dtype: torch.dtype) -> Any:
    """Build a new model of the same class as `model`, without loading any weights."""
    return read(_LIBRARY, type(model), "_from_config")(config, dtype=dtype)


def dtype_plan(model: Any, dtype: torch.dtype) -> dict[str, torch.dtype]:
    """Return the name patterns of the weights that stay wider than `dtype`, with their dtypes."""
    plan: dict[str, torch.dtype] = read(_LIBRARY, model, "_get_dtype_plan")(dtype)
    return plan


def mark_loaded(tensor: torch.Tensor) -> None:
    """Mark a tensor as `from_pretrained` marks those it reads, so that none is initialised anew."""
    setattr(tensor, _loaded_mark(), True)


def is_loaded(tensor: torch.Tensor) -> bool:
    """Say whether `from_pretrained` or `mark_loaded` has marked the tensor."""
    return bool(getattr(tensor, _loaded_mark(), False))


def _loaded_mark() -> str:
    return optional_attribute("transformers.core_model_loading", "_is_hf_initialized")


def checkpoint_function_attribute() -> str:
    """Return the attribute in which a layer keeps its function for activation checkpointing."""
    return optional_attribute("transformers.modeling_layers", "_gradient_checkpointing_func")


def mark_customised(generation_config: Any) -> None:
    """Record that a generation config is more than a copy of the model config's settings."""
    write(_LIBRARY, generation_config, "_from_model_config", False)


@contextmanager
def using_attention(config: Any, name: str) -> Iterator[None]:
    """Within the block, the layers that read `config` call the attention registered as `name`."""
    # The usual setter would also overwrite sub-configs, which could not then be put back.
    attribute = "_attn_implementation_internal"
    usual = read(_LIBRARY, config, attribute)
    setattr(config, attribute, name)
    try:
        yield
    finally:
        setattr(config, attribute, usual)


def limit_implementations(
    config: Any, attention: Collection[str | None], experts: Collection[str | None]
) -> None:
    """Reset a config's choice of attention and of experts to the default, unless it is listed."""
    allowed = {"_attn_implementation": attention, "_experts_implementation": experts}
    for attribute, names in allowed.items():
        if read(_LIBRARY, config, attribute) not in names:
            setattr(config, attribute, None)


@contextmanager
def fetching_kernels_by(fetch: Callable[..., Any]) -> Iterator[None]:
    """Within the block, transformers calls `fetch` where it would download a kernel."""
    if not imported("transformers.utils").is_kernels_available():
        yield  # Without the `kernels` package, transformers has nothing to download with.
        return
    module = imported("transformers.integrations.hub_kernels")
    usual = read(_LIBRARY, module, "get_kernel_hub")
    module.get_kernel_hub = fetch
    try:
        yield
    finally:
        module.get_kernel_hub = usual
