"""Round a model to 16 bits, and measure how much of what training changed is left.

A weight that began as a 16-bit number is rounded back to that number, unless it has moved by half
a step. So a short run can vanish whole, though each weight is off by less than 0.4%.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from seqtool.config import ModelConfig
from seqtool.engine.accounting import some_tensors
from seqtool.engine.adapters import replaced_weights
from seqtool.engine.assembly import skeleton
from seqtool.engine.hub_kernels import downloads_refused
from seqtool.errors import ConfigError
from seqtool.training.export import base_of

_ROWS, _TOKENS = 8, 16
_NO_EFFECT = 1e-5  # In nats. Below this, a change cannot be told from fp32's rounding.


class Probe(NamedTuple):
    """A model's log-probs of all tokens on a fixed input, each as [rows, positions, vocabulary]."""

    exact: Tensor
    rounded: Tensor  # with the weights rounded, but computed in fp32 as well


@torch.no_grad()
def probe_logprobs(model: Any, size: int) -> Tensor:
    """The log-probs [rows, positions, size] of the first `size` ids, on a fixed input of them."""
    # The special tokens, such as an image's placeholder, are mostly at the two ends.
    seeded = torch.Generator().manual_seed(0)
    ids = torch.randint(size // 32, size // 2, (_ROWS, _TOKENS), generator=seeded)
    logits = model(input_ids=ids, use_cache=False).logits
    # A learnt prompt puts positions of its own in front.
    logprobs: Tensor = logits[:, -_TOKENS:, :size].log_softmax(-1)
    return logprobs


def share_left(untrained: Probe, trained: Probe) -> float | None:
    """The share of training's effect that rounding leaves. None if the probe shows no effect.

    It is the projection of the rounded models' difference on the exact models' difference, so
    rounding noise in other directions counts neither way.
    """
    effect = trained.exact - untrained.exact
    if effect.abs().mean() < _NO_EFFECT:
        return None
    left = trained.rounded - untrained.rounded
    return float(((left * effect).sum() / effect.square().sum()).clamp(0, 1))


def stored_dtypes(model: Any, source: ModelConfig, dtype: torch.dtype) -> dict[str, torch.dtype]:
    """Each float tensor's dtype in a file of `dtype`. An architecture may keep some in fp32.

    If the model has an adapter, only the tensors that go into the adapter's file are listed.
    """
    design = {}
    if base_of(model) is model:
        with downloads_refused(source):
            design = skeleton(model.config, source, dtype).state_dict()
    replaced, dtypes = replaced_weights(model), {}
    for name, tensor in model.state_dict().items():
        is_stored = base_of(model) is model or name in replaced
        if tensor.is_floating_point() and (is_stored or model.active_adapter in name.split(".")):
            dtypes[name] = design[name].dtype if name in design else dtype
    return dtypes


@torch.no_grad()
def round_weights(model: Any, dtypes: dict[str, torch.dtype]) -> None:
    """Give each tensor the values that it has in its dtype. It stays in fp32, so the model runs."""
    tensors = model.state_dict(keep_vars=True)
    weights = [name for name in dtypes if isinstance(tensors[name], nn.Parameter)]
    broken = [name for name in weights if not tensors[name].isfinite().all()]
    if broken:
        raise ConfigError(f"The model has NaN or infinity in {some_tensors(broken)}.")
    overflows = {}
    for name, dtype in dtypes.items():
        tensor = tensors[name]
        rounded = tensor.to(dtype)
        is_lost = rounded.isinf() & tensor.isfinite()
        if is_lost.any():
            overflows[name] = float(tensor[is_lost].abs().max())
        tensor.data = rounded.to(tensor.dtype)
    if overflows:
        largest = torch.finfo(dtypes[next(iter(overflows))]).max
        raise ConfigError(
            f"export.dtype holds numbers up to {largest:,.0f}, and there is one of "
            f"{max(overflows.values()):,.0f} in {some_tensors(overflows)}. "
            "Use export.dtype=bf16 or fp32."
        )


def narrow(model: Any, dtypes: dict[str, torch.dtype], dtype: torch.dtype) -> None:
    """Convert each tensor to its dtype. `dtype` is the one that the config states."""
    tensors = model.state_dict(keep_vars=True)
    for name in dtypes:
        tensors[name].data = tensors[name].data.to(dtypes[name])
    for key in model.config.sub_configs:
        part = getattr(model.config, key, None)
        if part is not None:
            part.dtype = dtype  # Saving updates only the outer config's.
