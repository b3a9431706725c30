"""Tiny GGUF files, as seqtool and llama.cpp each read them: the model, and the tokenizer.

The check writes these files itself, so it does not cover llama.cpp's converter.
"""

from __future__ import annotations

import json
import logging
import math
from pathlib import Path

from scripts.bench.inputs import public_file
from scripts.parity import llama_cpp
from scripts.parity.checks import Check
from scripts.parity.gguf_models import CASES, sentencepiece, tiny_model, tiny_tokenizer

WINDOW = 128
AWKWARD = (
    "It's 1,234.50, or  2019!\n\n1. DON'T\tcamelCase foo_bar(x):\r\n    return  42 / a/b\n"
    "naïve 日本語 🙂   \n\n\nThe end."
)


def architectures(data: Path, scratch: Path) -> list[Check]:
    """llama.cpp looks GELU up in a table of 16-bit values, so those models get more room."""
    from scripts.parity.gguf_writer import write_gguf
    from seqtool import Scorer

    logging.getLogger("seqtool").setLevel(logging.ERROR)
    text = public_file(data, "wiki.test.raw").read_text(encoding="utf-8")[:700]
    source = scratch / "text.txt"
    source.write_text(text, encoding="utf-8")
    tokenizer, checks = tiny_tokenizer(), []
    for case in CASES:
        file = write_gguf(scratch / f"{len(checks)}.gguf", tiny_model(case), tokenizer)
        scorer = Scorer.from_pretrained(file, precision="fp32", device="cpu")
        loss = scorer.perplexity([{"text": text}], protocol="llama_cpp", window=WINDOW)["loss"]
        peer_loss = math.log(llama_cpp.perplexity(file, source, WINDOW, *llama_cpp.F32_CACHE))
        allowed = 2e-4 if case.startswith(("gemma", "gpt2")) else 1e-5
        checks.append(Check(f"loss of {case}", loss, peer_loss, allowed))
    return checks


def tokenizers(data: Path, scratch: Path) -> list[Check]:
    """Each rule for splitting text that is accepted, on GPT-2's first 6,000 tokens."""
    from scripts.parity.gguf_writer import write_gguf
    from seqtool.models.gguf import GgufFile
    from seqtool.models.gguf_tokenizer import SPLITS, rebuilt_tokenizer

    logging.getLogger("seqtool").setLevel(logging.ERROR)
    text = (
        public_file(data, "wiki.test.raw").read_text(encoding="utf-8")[:20_000].lstrip() + AWKWARD
    )
    source = scratch / "text.txt"
    source.write_bytes(text.encode())
    tokenizer = tiny_tokenizer(6000)
    model = tiny_model("llama", vocab_size=len(tokenizer))
    # The last tokens lose their merges, so that only a rule which takes whole words finds them.
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"][:-500]
    shared = {"merges": [" ".join(pair) for pair in merges], "add_bos_token": None}
    cases = {split: shared | {"pre": split} for split in SPLITS}
    cases["SentencePiece"] = pieces = sentencepiece(tokenizer, len(tokenizer))
    cases["SentencePiece, no leading space"] = pieces | {"add_space_prefix": False}
    checks = []
    for name, entries in cases.items():
        metadata = {f"tokenizer.ggml.{key}": value for key, value in entries.items()}
        file = write_gguf(scratch / f"{len(checks)}.gguf", model, tokenizer, metadata=metadata)
        our_ids = rebuilt_tokenizer(GgufFile(str(file), file)).encode(text)
        peer_ids = llama_cpp.token_ids(file, source)
        equal = sum(a == b for a, b in zip(our_ids, peer_ids, strict=False))
        checks.append(Check(f"equal ids, {name}", equal, max(len(our_ids), len(peer_ids))))
    return checks
