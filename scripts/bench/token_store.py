"""The token store's part of `make bench-size`: train's memory and start-up as its corpus grows.

The model is tiny and random, with GPT-2's tokenizer. The corpus is documents of some hundred
tokens, whose words are drawn from that vocabulary with a natural language's skew.
"""

from __future__ import annotations

import json
import multiprocessing
import shutil
import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from scripts.bench.inputs import GPT2, write_jsonl
from scripts.bench.markdown import paragraph, progress, table
from scripts.bench.processes import start_seqtool

WINDOW = 512
_POOL_WORDS = 2_000_000  # Each document is a stretch of one long text of so many words.
_MEDIAN_WORDS = 300
_PROTOCOLS = {"rows": [], "joined": ['protocol.join="<|endoftext|>"']}


@dataclass(frozen=True)
class Start:
    seconds: float  # from the process's start to its first logged step
    private_gb: float  # the rank's peak, until then


def prepare(folder: Path, sizes: list[int]) -> None:
    """Save the model, and a corpus of about each of `sizes` million tokens."""
    import numpy as np
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
    from transformers.utils.logging import disable_progress_bar

    disable_progress_bar()
    tokenizer = AutoTokenizer.from_pretrained(GPT2)
    tokenizer.save_pretrained(folder / "gpt2")
    torch.manual_seed(0)
    config = AutoConfig.for_model("gpt2", n_layer=1, n_embd=16, n_head=2)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder / "gpt2")

    # GPT-2 numbers its tokens roughly by how common they are, so this follows Zipf's law.
    spelled = tokenizer.convert_ids_to_tokens(range(tokenizer.vocab_size))
    words = [token[1:] for token in spelled if token[0] == "Ġ" and token[1:].isascii()]
    words = [word for word in words if word.isalpha()]
    rng = np.random.default_rng(0)
    odds = 1 / np.arange(1, len(words) + 1)
    pool = []
    for number in rng.choice(len(words), _POOL_WORDS, p=odds / odds.sum()):
        pool.append(words[number] + ("." if rng.random() < 0.06 else ""))
    tokens_per_word = len(tokenizer(" ".join(pool[:10_000]), verbose=False).input_ids) / 10_000

    def documents(num_words: float) -> Iterator[dict[str, str]]:
        while num_words > 0:
            length = min(int(_MEDIAN_WORDS * rng.lognormal(0, 0.8)) + 1, _POOL_WORDS // 2)
            start = rng.integers(_POOL_WORDS - length)
            num_words -= length
            yield {"text": " ".join(pool[start : start + length])}

    for size in sizes:
        write_jsonl(folder / f"{size}M.jsonl", documents(size * 1e6 / tokens_per_word))


def bare_rate(folder: Path, corpus: Path) -> float:
    """Return the tokens a second of the tokenizer's fastest call, on texts that are in memory."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(folder / "gpt2" / "tokenizer.json"))
    tokens = 0
    seconds = 0.0
    with corpus.open() as lines:
        while True:
            texts = [json.loads(line)["text"] for line in islice(lines, 1024)]
            if not texts:
                return tokens / seconds
            started = time.perf_counter()
            encodings = tokenizer.encode_batch_fast(texts, add_special_tokens=False)
            seconds += time.perf_counter() - started
            tokens += sum(map(len, encodings))


def start(folder: Path, corpus: Path, steps: int, settings: list[str]) -> Start:
    """Train until `steps` steps are done, of which all but the last may be so already."""
    run = folder / "run"
    settings = [*settings, f"protocol.window={WINDOW}", "train.batch_size=1", "device=cpu"]
    settings += [f"train.steps={steps}", "train.schedule=constant", f"model={folder / 'gpt2'}"]
    log = run / "metrics.jsonl"
    started = time.perf_counter()
    child = start_seqtool("train", corpus, run, *settings)
    private_gb = 0.0
    while not (log.exists() and log.read_text().count("\n") == steps):
        now = child.private_gb()
        if now is None:  # It has failed, and `finish` says why.
            break
        private_gb = max(private_gb, now)
        time.sleep(0.02)
    seconds = time.perf_counter() - started
    child.finish()
    return Start(seconds, private_gb)


def measure_store(folder: Path, sizes: list[int]) -> None:
    # Libraries in this process would take memory and time from those that are measured.
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        pool.apply(prepare, (folder, sizes))
        bare = pool.apply(bare_rate, (folder, folder / f"{min(sizes)}M.jsonl"))
    rows = []
    for protocol, settings in _PROTOCOLS.items():
        for size in sizes:
            progress(f"train, {size}M tokens, {protocol}")
            corpus = folder / f"{size}M.jsonl"
            first = start(folder, corpus, 1, settings)
            resumed = start(folder, corpus, 2, settings)
            record = json.loads((folder / "run" / "train.json").read_text())
            (seen,) = record["result"]["sets"].values()
            tokens = seen["tokens"] / seen["epochs"]
            rate = tokens / (first.seconds - resumed.seconds)
            rows.append(
                [
                    f"{tokens / 1e6:,.0f}M tokens, {protocol}",
                    f"{first.seconds:.1f}",
                    f"{resumed.seconds:.1f} ({resumed.seconds / first.seconds:.0%})",
                    f"{rate:,.0f} ({rate / bare:.0%})",
                    f"{first.private_gb:.3f}",
                    f"{resumed.private_gb:.3f}",
                ]
            )
            shutil.rmtree(folder / "run")
    paragraph(
        f"The bare tokenizer makes {bare:,.0f} tokens/s. Times are until the first step is logged, "
        "and the store's rate is over what a first start takes longer than a resume."
    )
    header = ["train", "First start, s", "Resume, s", "Building, tokens/s"]
    table([*header, "Private memory, GB", "On a resume, GB"], rows)
