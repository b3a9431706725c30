"""Account for every tensor: the model gets all that it needs, and the files hold nothing more.

transformers and peft fill a missing tensor with fresh numbers and drop one that has no place.
Either way the model runs, and every score is silently wrong.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from torch import nn

from seqtool.errors import ConfigError, counted
from seqtool.private_api.torch import child_module

Mismatch = tuple[str, Sequence[int], Sequence[int]]  # a name, its stored shape and the model's

# Constants that older versions of transformers saved, and that are now computed from the config.
_CONSTANTS = re.compile(
    r"(^|\.)((attn|attention)\.bias|masked_bias|(causal_)?mask|\w*inv_freq|(cos|sin)_cached"
    r"|(rope\.)?freqs(_cis)?|position_ids|slopes|alibi|embed_positions\.weights|_float_tensor"
    r"|version|_extra_state|num_batches_tracked)$"
)
# Parts that run beside the language model or after it, so that its logits do not depend on them.
_SIDE_PARTS = re.compile(
    r"(?<![a-z])(heads?(?=\.)|mtp|nextn|draft|medusa|eagle|score|classifier|pooler|seq_relationship"
    r"|vision|visual|image|audio|speech|mm_projector|multi_modal_projector|connector"
    r"|crossattention|cross_attn)(?![a-z])"
)
# An inference server quantises activations and its cache by these. The weights do not need them.
_SERVING_SCALES = re.compile(r"\.(q|k|v|kv|prob|input|output|activation)_scale$")
# What marks a layer after the last as a multi-token predictor, as DeepSeek's and GLM's are stored.
_DRAFT_LAYER = re.compile(r"(.*\.\d+\.)(eh_proj|enorm|hnorm|shared_head)\.")
_SHOWN = 3


def account_for_model(model: Any, report: dict[str, Any], path: str) -> list[str]:
    """Refuse files that do not fit their config. Returns the harmless tensors that are not used.

    `report` is the loading info of `from_pretrained`.
    """
    unused = _without_constants(model, report["unexpected_keys"])
    draft_layers = _draft_layers(unused)
    quantised = getattr(model, "hf_quantizer", None) is not None

    def is_harmless(name: str) -> bool:
        # The files may name a tensor from the model's root, or from its decoder.
        rest = min((_below(root, name) for root in (model, model.base_model)), key=len)
        if "lora_" in name:
            return False
        if rest == name or _SIDE_PARTS.search(rest) or _SERVING_SCALES.search(name):
            return True
        # GPTQ stores a bias of zeros for each layer that has none.
        return name.startswith(draft_layers) or (quantised and rest == "bias")

    kind = type(model).__name__
    needed = [name for name in unused if not is_harmless(name)]
    faults = _faults(report["missing_keys"], needed, report["mismatched_keys"], f"a {kind}")
    if faults:
        raise ConfigError(
            f"{path} {faults}. Is it a whole causal language model, and is its config.json the "
            "one that these weights were saved with?"
        )
    return unused


def account_for_checkpoint(model: Any, shapes: Mapping[str, Sequence[int]], path: str) -> None:
    """Refuse a checkpoint whose tensors, of these `shapes`, do not make `model` whole."""
    places = model.state_dict(keep_vars=True)
    # Tensors go by their identity, since a tied one is stored under only one of its names.
    stored = {id(places[name]) for name in shapes if name in places}
    missing = [name for name, place in places.items() if place.is_meta and id(place) not in stored]
    mismatched: list[Mismatch] = []
    for name, shape in shapes.items():
        if name in places and shape != places[name].shape:
            mismatched.append((name, shape, places[name].shape))
    faults = _faults(
        missing, shapes.keys() - places.keys(), mismatched, f"a {type(model).__name__}"
    )
    if faults:
        raise ConfigError(
            f"{path} {faults}. Was it trained with another version of transformers? That version "
            "can write it as a model's folder, with `seqtool export`."
        )


def account_for_adapter(
    model: nn.Module,
    adapter: str,
    base: str,
    missing: Collection[str] = (),
    unused: Collection[str] = (),
    mismatched: Collection[Mismatch] = (),
) -> list[str]:
    """Refuse an adapter that does not fit `base`. Returns the harmless tensors it does not use."""
    unused = _without_constants(model, unused)
    needed = [name for name in unused if not _SIDE_PARTS.search(_below(model, name))]
    faults = _faults(missing, needed, mismatched, "its adapter_config.json on that model")
    if faults:
        raise ConfigError(
            f"The adapter {adapter} does not fit {base}: it {faults}. Was it trained on this "
            "model, and saved by peft's save_pretrained?"
        )
    return unused


def some_tensors(names: Iterable[str]) -> str:
    """Count the tensors and name the first few, as in `5 tensors (a, b, c, ...)`."""
    ordered = sorted(names)
    shown = ordered[:_SHOWN]
    if len(ordered) > _SHOWN:
        shown.append("...")
    return f"{counted(len(ordered), 'tensor')} ({', '.join(shown)})"


def _faults(
    missing: Collection[str], unused: Collection[str], mismatched: Collection[Mismatch], user: str
) -> str:
    """Say what is wrong with the files, as a sentence's predicate. It is empty if nothing is."""
    faults = []
    if missing:
        faults.append(f"lacks {some_tensors(missing)} that {user} needs")
    if unused:
        faults.append(f"holds {some_tensors(unused)} that {user} has no place for")
    if mismatched:
        name, stored, wanted = min(mismatched, key=lambda mismatch: mismatch[0])
        faults.append(
            f"holds {counted(len(mismatched), 'tensor')} of another shape, such as {name}, "
            f"which is {list(stored)} where {user} needs {list(wanted)}"
        )
    return ", and ".join(faults)


def _draft_layers(names: Iterable[str]) -> tuple[str, ...]:
    """Return the name prefixes of the layers that are multi-token predictors."""
    prefixes = set()
    for name in names:
        match = _DRAFT_LAYER.match(name)
        if match:
            prefixes.add(match[1])
    return tuple(prefixes)


def _without_constants(model: nn.Module, names: Iterable[str]) -> list[str]:
    computed = {name for name, _ in model.named_buffers(remove_duplicate=False)}
    return [name for name in names if name not in computed and not _CONSTANTS.search(name)]


def _below(module: nn.Module, name: str) -> str:
    """Return the rest of a tensor's dotted name, after the innermost module that `module` has."""
    first, _, rest = name.partition(".")
    child = child_module(module, first)
    if child is None or not rest:
        return name
    return _below(child, rest)
