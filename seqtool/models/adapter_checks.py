"""Refuse a peft adapter that fits its base, but would not give the model that was trained."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from seqtool.errors import ConfigError

if TYPE_CHECKING:
    from torch import Tensor

# These starts subtract something from the base's weights that loading cannot compute again.
_UNREPEATABLE_STARTS = {
    "pissa_niter": "a randomised SVD",
    "corda": "statistics of its calibration data",
    "astra": "statistics of its calibration data",
    "lora_ga": "the gradients of its first batches",
}
# An adapter's change to a layer is a product of such tensors, so one that is zero cancels it.
_FACTOR = re.compile(
    r"(?P<layer>.*)\.((lora|delora|gralora|hira)_(embedding_)?[ABE]|hada_w[12]_[ab]"
    r"|lokr_w[12](_[ab])?|oft_R|ia3_l|p?vera_lambda_[bd]|randlora_(lambda|gamma)"
    r"|(fourierft|waveft)_spectrum|shira_weight|paca_delta)(\.weight)?"
)
# These only project, place or scale such a product, so they change nothing by themselves.
_COMPANION = re.compile(r".*\.((p?vera|randlora)_[AB]|(shira|paca)_indices|delora_(lambda|w_norm))")


def check_repeatable_start(peft_config: Any, adapter: str) -> None:
    """Refuse an adapter whose start changed its base in a way that loading cannot repeat."""
    start = str(getattr(peft_config, "init_lora_weights", ""))
    for prefix, source in _UNREPEATABLE_STARTS.items():
        if start.startswith(prefix):
            raise ConfigError(
                f"The adapter {adapter} has init_lora_weights={start}. That changed the base's "
                f"weights by {source}, which loading cannot repeat, so its scores would be wrong.\n"
                "Convert it to plain LoRA where it was trained: model.save_pretrained(folder, "
                "path_initial_model_for_weight_conversion=<the adapter as saved before training>). "
                "Or, if the changed base was saved, name that as the model and set "
                "init_lora_weights to true in adapter_config.json."
            )


def check_has_effect(
    peft_config: Any, stored: Mapping[str, Tensor], adapter: str, originals: Mapping[str, Tensor]
) -> None:
    """Refuse an adapter under which the scores would be the base's.

    `stored` has the adapter's tensors. `originals` has, for those that stand in for a weight of
    the base, the value that changes nothing. Any other tensor is taken to have an effect.
    """
    if getattr(peft_config, "init_lora_weights", None) in ("pissa", "olora", "loftq"):
        return  # Loading changes the base itself.
    layers = set()
    cancelled = set()
    for name, tensor in stored.items():
        if _COMPANION.fullmatch(name):
            continue
        factor = _FACTOR.fullmatch(name)
        if factor is None:
            if not _is_unchanged(name, tensor, originals.get(name)):
                return
            continue
        layers.add(factor["layer"])
        neutral = 1 if name.endswith(".ia3_l") else 0
        if (tensor == neutral).all():
            cancelled.add(factor["layer"])
    is_unscaled = getattr(peft_config, "lora_alpha", None) == 0 and not peft_config.alpha_pattern
    if layers and (layers == cancelled or is_unscaled):
        raise ConfigError(
            f"The adapter {adapter} changes nothing: its update to every layer is zero, so the "
            "scores would be its base's. Was it saved before training, or without gathering its "
            "weights from the ranks? For the base's scores, name the base alone, with "
            "model.adapter=none if the adapter lies in its folder."
        )


def _is_unchanged(name: str, tensor: Tensor, original: Tensor | None) -> bool:
    if name.endswith(".lora_B.bias"):
        return not tensor.any()
    if original is None or original.shape != tensor.shape or not original.is_floating_point():
        return False
    return tensor.to(original).allclose(original, rtol=1e-6, atol=0)
