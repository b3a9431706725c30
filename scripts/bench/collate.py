"""Measure collate-check on short chats: its rate beside bare tokenising, and how it scales.

    python -m scripts.bench.collate                   # 10,000 and 100,000 rows
    python -m scripts.bench.collate --rows 2000 20000 --clock cpu

The bare calls are `apply_chat_template(tokenize=False)` and the tokenizer, on batches of 1,024
chats that are already in memory. Each measurement has a fresh process. Rates leave out imports and
loading the tokenizer: collate-check's time on one row is taken off its time on all.
"""

import argparse
import contextlib
import io
import json
import multiprocessing
import random
import resource
import tempfile
import time
from pathlib import Path

TEXT = (
    "the a of to and in is it that for on with as river market engine winter garden letter number "
    "city music stone paper light water question answer small early quickly finds makes explains"
)
WORDS = TEXT.split()
CLOCKS = {"wall": time.perf_counter, "cpu": time.process_time}


def write_chats(path, rows):
    """Half have one exchange and half two, of 5 to 20 words asked and 5 to 40 answered."""
    rng = random.Random(0)
    with path.open("w") as file:
        for _ in range(rows):
            messages = [
                {
                    "role": role,
                    "content": " ".join(rng.choices(WORDS, k=rng.randint(5, most))) + ".",
                }
                for role, most in [("user", 20), ("assistant", 40)] * rng.randint(1, 2)
            ]
            file.write(json.dumps({"messages": messages}) + "\n")


def bare(path, model, clock):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model)
    chats = [json.loads(line)["messages"] for line in path.read_text().splitlines()]
    tokenizer.apply_chat_template(chats[0], tokenize=False)
    start = CLOCKS[clock]()
    for first in range(0, len(chats), 1024):
        texts = tokenizer.apply_chat_template(chats[first : first + 1024], tokenize=False)
        tokenizer(texts, add_special_tokens=False)
    return CLOCKS[clock]() - start


def collate_check(path, model, clock):
    from seqtool.cli.main import run

    def seconds(*more):
        with tempfile.TemporaryDirectory() as out, contextlib.redirect_stdout(io.StringIO()):
            arguments = [f"data={path}", f"model={model}", f"output.dir={out}", *more]
            start = CLOCKS[clock]()
            with contextlib.redirect_stderr(io.StringIO()) as errors:
                code = run(["collate-check", *arguments])
            if code:
                raise RuntimeError(f"collate-check exited with {code}: {errors.getvalue()}")
            return CLOCKS[clock]() - start

    seconds("data.limit=1")  # imports
    start_up = seconds("data.limit=1")
    return seconds() - start_up, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def alone(function, *arguments):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, arguments)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, nargs="+", default=[10_000, 100_000])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--clock", choices=CLOCKS, default="wall")
    options = parser.parse_args()
    print("| Rows | Bare, s | collate-check, s | Rows/s | Share of the bare rate | Peak RSS, MiB |")
    print("|---:|---:|---:|---:|---:|---:|")
    with tempfile.TemporaryDirectory() as folder:
        for rows in options.rows:
            path = Path(folder, f"chats-{rows}.jsonl")
            write_chats(path, rows)
            floor = alone(bare, path, options.model, options.clock)
            seconds, peak = alone(collate_check, path, options.model, options.clock)
            rates = f"{rows / seconds:,.0f} | {floor / seconds:.0%}"
            print(f"| {rows:,} | {floor:.2f} | {seconds:.2f} | {rates} | {peak:.1f} |", flush=True)


if __name__ == "__main__":
    main()
