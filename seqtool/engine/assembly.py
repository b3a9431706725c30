"""Fill a model with a training checkpoint's weights, or with random ones.

`from_pretrained` converts tensors from the layout of an architecture's files. These are in the
live model's layout already, and some conversions, such as a transpose, would silently spoil them.
So they are assigned one at a time, and under FSDP each is cut to its shard as it arrives.
"""

from __future__ import annotations

import copy
import re
from collections.abc import Callable, Collection
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from seqtool.engine.accounting import account_for_checkpoint
from seqtool.models.checkpoint_tensors import StoredTensors
from seqtool.models.source import ModelSource
from seqtool.private_api.torch import buffer_slots
from seqtool.private_api.transformers import dtype_plan, mark_loaded

# Such a function takes a tensor's name and the tensor that is there now, and returns the new one.
Fetch = Callable[[str, Tensor], Tensor]


def auto_class(config: Any) -> Any:
    """Return the transformers class that loads a model of this config."""
    import transformers

    has_vision = getattr(config, "vision_config", None) is not None
    if has_vision and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def skeleton(config: Any, source: ModelSource, dtype: torch.dtype) -> Any:
    """Build the model with its weights on the meta device, in the dtypes that loading would give.

    Its buffers are real, as some, such as RoPE's angles, are computed here and never stored.
    """

    def to_meta(module: nn.Module, name: str, weight: nn.Parameter) -> Any:
        if weight.is_meta:
            return None
        return nn.Parameter(weight.to("meta"), weight.requires_grad)

    with nn.modules.module.register_module_parameter_registration_hook(to_meta):
        model = _from_config(config, source, dtype)
    wider_dtypes = dtype_plan(model, dtype)
    for name, tensor in model.state_dict(keep_vars=True).items():
        for pattern, wider in wider_dtypes.items():
            if tensor.is_floating_point() and re.search(pattern.replace("*", ".*"), name):
                tensor.data = tensor.data.to(wider)
    return model


def _from_config(config: Any, source: ModelSource, dtype: torch.dtype, seed: int = 0) -> Any:
    """Build a model whose weights are drawn from `seed`, and leave the global generator as is."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed % 2**64)
        return auto_class(config).from_config(
            copy.deepcopy(config), dtype=dtype, trust_remote_code=source.trust_remote_code
        )


def fill_from_checkpoint(model: Any, stored: StoredTensors, path: str, home: torch.device) -> None:
    """Load a checkpoint's tensors into `model`. It may lack the weights that are loaded already."""
    account_for_checkpoint(model, stored.shapes, path)
    _fill(model, stored.shapes, lambda name, old: stored.read(name, old.dtype), home)


def fill_at_random(
    model: Any, source: ModelSource, seed: int, home: torch.device, group: Any
) -> None:
    """Fill in the fp32 weights that `from_config` draws on a CPU after `torch.manual_seed(seed)`.

    Rank 0 alone draws them, since CPUs of other kinds draw other numbers. It sends them to the
    ranks of `group` one by one, and frees each once it is sent.
    """
    draws = group is None or dist.get_rank() == 0
    drawn: dict[str, Tensor] = {}
    if draws:
        drawn = _from_config(model.config, source, torch.float32, seed).state_dict()

    def fetch(name: str, old: Tensor) -> Tensor:
        tensor = drawn.pop(name) if draws else torch.empty(old.shape, dtype=old.dtype)
        tensor = tensor.to(old.dtype).contiguous()
        if group is not None:
            dist.broadcast(tensor.view(-1).view(torch.uint8), 0, group)
        return tensor

    # A tied tensor is fetched once, under the first of its names.
    first_names = {names[0] for names in _names_by_tensor(model.state_dict(keep_vars=True))}
    _fill(model, first_names, fetch, home)


def _names_by_tensor(places: dict[str, Tensor]) -> list[list[str]]:
    """Group a state dict's names, so that those of tied tensors are in one list."""
    groups: dict[int, list[str]] = {}
    for name, tensor in places.items():
        groups.setdefault(id(tensor), []).append(name)
    return list(groups.values())


def _fill(model: Any, names: Collection[str], fetch: Fetch, home: torch.device) -> None:
    """Replace the named tensors. One that is tied to such a tensor follows it, unless named too."""
    places = model.state_dict(keep_vars=True)
    for tied in _names_by_tensor(places):
        fetched = [name for name in tied if name in names]
        if not fetched:
            continue
        for name in fetched:
            old = places.pop(name)  # Popping lets the old weight be freed once it is replaced.
            new = fetch(name, old).to(home)
            if isinstance(old, nn.Parameter):
                new = nn.Parameter(new, requires_grad=new.is_floating_point())
            mark_loaded(new)
            _assign(model, name, new)
            if len(fetched) > 1:  # Each now has a tensor of its own, so they are tied no more.
                getattr(model, "all_tied_weights_keys", {}).pop(name, None)
        for name in tied:
            if name not in fetched:
                del places[name]
                _assign(model, name, model.get_parameter_or_buffer(fetched[0]))
    for name, buffer in model.named_buffers(remove_duplicate=False):
        _assign(model, name, buffer.to(home))


def _assign(model: nn.Module, name: str, tensor: Tensor) -> None:
    owner, _, attribute = name.rpartition(".")
    module = model.get_submodule(owner)
    buffers = buffer_slots(module)
    if attribute in buffers:  # setattr would make a buffer that is never stored persistent.
        buffers[attribute] = tensor
    else:
        setattr(module, attribute, tensor)
