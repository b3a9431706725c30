"""The private names of peft."""

from __future__ import annotations

from typing import Any

from seqtool.private_api import optional_attribute


def adapter_key_mapping(model: Any) -> dict[str, str] | None:
    """Return the renaming that `PeftModel.from_pretrained` applies to an adapter's tensors.

    A model's class has one only if its layers were renamed after adapters had been trained on it.
    """
    name = optional_attribute("peft.peft_model", "_checkpoint_conversion_mapping")
    mapping: dict[str, str] | None = getattr(model, name, None)
    return mapping
