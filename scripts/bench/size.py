"""`make bench-size`: time and peak RSS of the commands on inputs of ten times the usual size.

The model is tiny and random, with a small vocabulary, so the figures show reading, tokenising,
batching and writing. Start-up is measured on one row and taken off the rates.
"""

from __future__ import annotations

import json
import multiprocessing
import random
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from scripts.bench.inputs import count, make_parser, write_jsonl
from scripts.bench.markdown import machine, paragraph, progress, table
from scripts.bench.processes import Usage, run_seqtool, set_threads

TEXT = (
    "the a of to and in is it that for on with as river market engine winter garden letter number "
    "city music stone paper light water question answer small early quickly finds makes explains"
)
WORDS = TEXT.split()
COMMANDS = ("eval-ppl", "score-logprobs")


def sentences() -> Iterator[str]:
    rng = random.Random(0)
    while True:
        yield " ".join(rng.choices(WORDS, k=rng.randint(5, 15))) + "."


def save_tiny_model(folder: Path) -> None:
    """In a process of its own: torch in this one would count into every command's peak RSS."""
    import torch
    from tokenizers import ByteLevelBPETokenizer
    from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast
    from transformers.utils.logging import disable_progress_bar

    disable_progress_bar()
    folder.mkdir()
    trained = ByteLevelBPETokenizer()
    trained.train_from_iterator([TEXT] * 2, 512, special_tokens=["<s>"], show_progress=False)
    trained.save(file := str(folder / "tokenizer.json"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_file=file, bos_token="<s>", eos_token="<s>")
    tokenizer.save_pretrained(folder)
    config = AutoConfig.for_model(
        "llama",
        vocab_size=len(tokenizer),
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=1024,
        bos_token_id=0,
        eos_token_id=0,
    )
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)


def write_rows(folder: Path, rows: int) -> Path:
    texts = sentences()
    return write_jsonl(folder / f"{rows}.jsonl", ({"text": next(texts)} for _ in range(rows)))


def write_document(folder: Path, megabytes: float) -> Path:
    path, texts, size = folder / f"{megabytes}.txt", sentences(), 0
    with path.open("w") as file:
        while size < megabytes * 1e6:
            size += file.write(next(texts) + "\n")
    return path


def measure(command: str, data: Path, model: Path) -> tuple[Usage, int]:
    """With the count of tokens that the command says it scored."""
    progress(f"{command}, {data.name}")
    output = data.parent / "run"
    usage = run_seqtool(command, data, output, f"model={model}", "device=cpu")
    file, key = ("results.json", "overall") if command == "eval-ppl" else ("run.json", "summary")
    tokens = json.loads((output / file).read_text())[key]["tokens"]
    shutil.rmtree(output)
    return usage, tokens


def main() -> None:
    parser = make_parser(__doc__, data=False)
    parser.add_argument("--commands", nargs="+", choices=COMMANDS, default=COMMANDS)
    parser.add_argument("--rows", type=count, nargs="*", default=[100_000, 1_000_000])
    parser.add_argument("--megabytes", type=float, nargs="*", default=[1, 10])
    arguments = parser.parse_args()
    set_threads(arguments.threads)
    paragraph(f"{machine(arguments.threads)}; a random one-layer Llama; one run each.")
    with tempfile.TemporaryDirectory() as name:
        folder, model = Path(name), Path(name, "model")
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            pool.apply(save_tiny_model, [model])
        inputs = {f"{n:,} short rows": write_rows(folder, n) for n in arguments.rows}
        inputs |= {f"one {n:g} MB document": write_document(folder, n) for n in arguments.megabytes}
        for command in arguments.commands:
            start, tokens = measure(command, write_rows(folder, 1), model)
            rows = [["one row", tokens, f"{start.seconds:.1f}", "-", f"{start.peak_gb:.2f}"]]
            for label, data in inputs.items():
                usage, tokens = measure(command, data, model)
                net = usage.seconds - start.seconds
                rate = f"{tokens / net:,.0f}" if net > 1 else "-"  # else start-up's noise rules
                rows.append(
                    [label, f"{tokens:,}", f"{usage.seconds:.1f}", rate, f"{usage.peak_gb:.2f}"]
                )
            header = ["Tokens", "Whole command, s", "Tokens/s after start-up", "Peak RSS, GB"]
            table([command, *header], rows)


if __name__ == "__main__":
    main()
