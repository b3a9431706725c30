"""Compare the tokenizer fingerprints that runs store.

A fingerprint is "<hash of the vocabulary>-<hash of the rules that split text>". Earlier releases
stored the first part alone.
"""

from __future__ import annotations


def same_vocabulary(first: str | None, second: str | None) -> bool:
    """Whether two tokenizers give each token the same id. None stands for no tokenizer."""
    if first is None or second is None:
        return first == second
    return first.partition("-")[0] == second.partition("-")[0]


def same_tokenizer(first: str | None, second: str | None) -> bool:
    """Whether two tokenizers also split text alike, as far as both fingerprints tell."""
    if first is not None and second is not None and "-" in first and "-" in second:
        return first == second
    return same_vocabulary(first, second)
