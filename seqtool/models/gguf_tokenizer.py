"""The tokenizer of a GGUF file: another one that fits its tokens, or one rebuilt from the file.

A file lists its tokens and merges, but only names the rule that splits a text into words, and has
no normaliser. So a rebuilt tokenizer may give other ids than the one that the model learnt with.
"""

from __future__ import annotations

import re
from typing import Any

from seqtool.errors import ConfigError, counted
from seqtool.messages import warn
from seqtool.models.gguf import GgufFile, GgufHeader
from seqtool.models.hub import explained

# These are llama.cpp's names of rules for splitting text. `make parity` holds each to its ids.
_DIGIT_SPLITS = ("smollm", "starcoder")  # transformers lacks these, which set each digit apart.
# Under these, llama.cpp adds BOS unless told not to, and takes a word whole if it is a token.
_LLAMA3_SPLITS = (
    *("llama3", "llama-v3", "llama-bpe", "falcon3", "falcon-h1", "pixtral", "midm-2.0"),
    *("lfm2", "jina-v5-nano", "tekken"),
)
SPLITS = (
    *("gpt-2", "phi-2", "dbrx", "smaug-bpe", "qwen2", "deepseek-r1-qwen", "kormo", "f2llmv2"),
    *("megrez", "qwen35", "gpt-4o", "llama4", "kanana2", "minimax-m2"),
    *_DIGIT_SPLITS,
    *_LLAMA3_SPLITS,
)
_UNUSED = 5  # A token of this type only fills a row of the embedding.
_FILLER = re.compile(r"\[PAD\d+\]|<dummy\d+>")  # Older files give these another type.
_PROBE = "It's 1,234.5 or  2019!\n\n1. DON'T camelCase foo_bar(x):\n    return  42"


def rebuilt_tokenizer(file: GgufFile) -> Any:
    """Rebuild the file's tokenizer with a warning, or refuse one whose rules are not known."""
    tokenizer = _rebuilt(file)
    if tokenizer is None:
        kind, split = _kind_and_split(file.header())
        raise ConfigError(
            f"The tokenizer of {file.name} cannot be rebuilt: it is of the kind '{kind}', and "
            f"splits text by the rule '{split}'. Name the original's with model.tokenizer."
        )
    warn(
        f"The tokenizer of {file.name} is rebuilt from the file. It may split some texts "
        "differently from the original's. To use that one, name it with model.tokenizer."
    )
    return tokenizer


def fit_to_file(tokenizer: Any, tokenizer_path: str, file: GgufFile) -> None:
    """Refuse a tokenizer whose ids mean other tokens in the file. Lend it a missing template."""
    header = file.header()
    tokens = header.metadata.get("tokenizer.ggml.tokens", [])
    types = header.metadata.get("tokenizer.ggml.token_type", [None] * len(tokens))
    vocabulary = {index: token for token, index in tokenizer.get_vocab().items()}
    differing = []
    for index, (token, kind) in enumerate(zip(tokens, types, strict=True)):
        if token == vocabulary.get(index) or kind == _UNUSED or _FILLER.fullmatch(token):
            continue
        if token != vocabulary.get(index, "").replace("▁", " "):  # llama.cpp spells added ones so.
            differing.append(index)
    if differing:
        first = differing[0]
        raise ConfigError(
            f"The tokenizer of {tokenizer_path} does not fit {file.name}: they differ in "
            f"{counted(len(differing), 'token')}, such as id {first}, which is {tokens[first]!r} "
            f"in the file and {vocabulary.get(first)!r} there. Was the file made from that model?"
        )
    if not tokenizer.chat_template:
        tokenizer.chat_template = header.metadata.get("tokenizer.chat_template")
    if not tokens:
        return
    difference = _difference(tokenizer, file)
    if difference:
        warn(
            f"The tokenizer of {tokenizer_path} is used for {file.name}. It {difference}, "
            "so llama.cpp may score other tokens."
        )


def _difference(tokenizer: Any, file: GgufFile) -> str | None:
    """Say how a tokenizer with the file's tokens departs from the file's rules, if it does."""
    ids = tokenizer.encode(_PROBE, verbose=False)
    has_bos = ids[0] == tokenizer.bos_token_id
    wants_bos = _adds_bos(file.header())
    if wants_bos and not has_bos:
        return "adds no BOS, and the file asks for one"
    if has_bos and not wants_bos:
        return "adds a BOS, unlike the file"
    rebuilt = _rebuilt(file)
    if rebuilt is not None and rebuilt.encode(_PROBE) != ids:
        return "splits some texts differently from the file's rule"
    return None


def _rebuilt(file: GgufFile) -> Any:
    """Rebuild the file's tokenizer. Returns None where the file's rules are not known."""
    from tokenizers import pre_tokenizers
    from transformers import TokenizersBackend

    header = file.header()
    kind, split = _kind_and_split(header)
    if kind not in ("llama", "gemma4") and not (kind == "gpt2" and split in SPLITS):
        return None
    with explained(file.name), file.alone() as (folder, name):
        tokenizer = TokenizersBackend.from_pretrained(folder, gguf_file=name)
    tokenizer.name_or_path = file.name
    tokenizer.rebuilt_from_gguf = True
    backend = tokenizer.backend_tokenizer
    if kind == "gpt2" and split in _DIGIT_SPLITS:
        digits = pre_tokenizers.Digits(individual_digits=True)
        backend.pre_tokenizer = pre_tokenizers.Sequence([digits, backend.pre_tokenizer])
    if kind == "gpt2" and split in _LLAMA3_SPLITS:
        backend.model.ignore_merges = True
        tokenizer.add_bos_token = _adds_bos(header)
    is_spaced = header.metadata.get("tokenizer.ggml.add_space_prefix", True)
    if isinstance(backend.pre_tokenizer, pre_tokenizers.Metaspace) and not is_spaced:
        backend.pre_tokenizer.prepend_scheme = "never"
    return tokenizer


def _kind_and_split(header: GgufHeader) -> tuple[str, str]:
    kind = header.metadata.get("tokenizer.ggml.model", "none")
    split = header.metadata.get("tokenizer.ggml.pre", "default")
    return kind, split


def _adds_bos(header: GgufHeader) -> bool:
    """Tell whether llama.cpp adds BOS for this file."""
    kind, split = _kind_and_split(header)
    default = kind == "llama" or split in _LLAMA3_SPLITS
    return bool(header.metadata.get("tokenizer.ggml.add_bos_token", default))
