"""When a model's folder is replaced, the user's own files in it stay."""

from __future__ import annotations

import os
import shutil
from pathlib import Path

# An earlier model's. One that stayed, such as a shard or a template, could be loaded with the new.
_MODEL_FILES = (
    *("config.json", "generation_config.json", "adapter_config.json", "export.json"),
    *("model.safetensors", "model-*-of-*.safetensors", "model.safetensors.index.json"),
    *("pytorch_model.bin", "pytorch_model-*-of-*.bin", "pytorch_model.bin.index.json"),
    *("adapter_model.safetensors", "adapter_model.bin"),
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "tekken.json", "spiece.model"),
    *("vocab.json", "vocab.txt", "merges.txt", "added_tokens.json", "special_tokens_map.json"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates"),
    "*processor_config.json",
)


def carry_over(old: Path, new: Path) -> None:
    """Link the user's other files, such as a model card or `.git`, into the new folder."""
    for entry in old.iterdir() if old.is_dir() else ():
        place = new / entry.name
        if entry.name == "README.md":  # peft writes a blank one
            place.unlink(missing_ok=True)
        if any(map(entry.match, _MODEL_FILES)) or place.exists():
            continue
        if entry.is_symlink():
            place.symlink_to(entry.readlink())
        elif entry.is_dir():
            shutil.copytree(entry, place, symlinks=True, copy_function=_link)
        else:
            _link(str(entry), str(place))


def _link(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # the file system has no hard links
        shutil.copy2(source, target)
