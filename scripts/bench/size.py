"""`make bench-size`: time and peak RSS of the commands on inputs of ten times the usual size.

The model is tiny and random, with a small vocabulary, so the figures show reading, tokenising,
batching and writing. Start-up is measured on one row and taken off the rates.

Three further inputs are small files that would fill memory if what they repeat were held each time:
windows at stride 1, a group's prompt, and a Parquet cell. `--only growth` runs these alone, and
`--only tables` has score-logprobs write tables of about as many rows as `--rows` says.

`--only select` picks 30% of a thousand records and of `--rows`, whose scores are made up.

Last, train starts and resumes on corpora of `--million-tokens`. `--only store` runs that alone.
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import random
import shutil
import tempfile
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path

from scripts.bench.inputs import count, make_parser, write_jsonl
from scripts.bench.markdown import machine, paragraph, progress, table
from scripts.bench.processes import Usage, run_command, run_seqtool, set_threads
from scripts.bench.token_store import measure_store

TEXT = (
    "the a of to and in is it that for on with as river market engine winter garden letter number "
    "city music stone paper light water question answer small early quickly finds makes explains"
)
WORDS = TEXT.split()
COMMANDS = ("eval-ppl", "score-logprobs")
KINDS = ("plain", "growth", "tables", "select", "store")
WINDOW = 16  # at stride 1, each token costs a forward pass over a whole window

Input = tuple[Path, list[str]]  # a file, and the settings to read it with


def sentences() -> Iterator[str]:
    rng = random.Random(0)
    while True:
        yield " ".join(rng.choices(WORDS, k=rng.randint(5, 15))) + "."


def save_tiny_model(folder: Path) -> None:
    import torch
    from tokenizers import ByteLevelBPETokenizer
    from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast
    from transformers.utils.logging import disable_progress_bar

    disable_progress_bar()
    folder.mkdir()
    trained = ByteLevelBPETokenizer()
    trained.train_from_iterator([TEXT] * 2, 512, special_tokens=["<s>"], show_progress=False)
    file = str(folder / "tokenizer.json")
    trained.save(file)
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


def write_group(folder: Path, words: int, completions: int) -> Path:
    prompt = " ".join(random.Random(0).choices(WORDS, k=words))
    record = {"prompt": prompt, "completions": [f" {s}" for s in islice(sentences(), completions)]}
    return write_jsonl(folder / f"group-{words}-{completions}.jsonl", [record])


def write_parquet(path: Path, rows: int) -> None:
    """An unused column has the same 1 MB in every row, which the file stores once."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    unused = pa.DictionaryArray.from_arrays(pa.array([0] * rows, pa.int32()), ["x" * 10**6])
    cells = pa.table({"text": list(islice(sentences(), rows)), "unused": unused})
    # Without Arrow's own schema the column reads back as plain strings, as other writers' do.
    pq.write_table(cells, path, compression="zstd", store_schema=False)


def growth_inputs(folder: Path, times: int) -> dict[str, Input]:
    stride = ["protocol.stride=1", f"protocol.window={WINDOW}"]
    text = write_document(folder, 271 * times / 1000)
    inputs = {f"{271 * times:,} KB at stride 1, window {WINDOW}": (text, stride)}
    for words, completions in sorted({(20_000 * times, 1000), (20_000, 1000 * times)}):
        label = f"a {words:,}-word prompt with {completions:,} completions"
        inputs[label] = write_group(folder, words, completions), []
    rows = 2000 * times
    path = folder / f"{rows}.parquet"
    apart(write_parquet, path, rows)
    return inputs | {f"{rows:,} Parquet rows with an unused 1 MB cell": (path, [])}


def table_inputs(folder: Path, rows: int) -> dict[str, Input]:
    """A record has about ten words, so a tenth of the records gives as many rows of words."""
    records, fewer = write_rows(folder, rows), write_rows(folder, max(rows // 10, 1))
    return {
        f"{rows:,} records, as CSV": (records, ["output.table=csv", "output.keep=[text]"]),
        f"the tokens of {rows // 10:,}, as Parquet": (
            fewer,
            ["output.table=parquet", "output.unit=token"],
        ),
        f"the words of {rows // 10:,}, as CSV": (fewer, ["output.table=csv", "output.unit=word"]),
    }


def apart(function: Callable[..., None], *arguments: object) -> None:
    """In a process of its own: a library in this one would count into every command's peak RSS."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        pool.apply(function, arguments)


def measure(command: str, data: Path, model: Path, *settings: str) -> tuple[Usage, int]:
    """With the count of tokens that the command says it scored."""
    progress(f"{command}, {data.name}")
    output = data.parent / "run"
    usage = run_seqtool(command, data, output, f"model={model}", "device=cpu", *settings)
    file, key = ("results.json", "overall") if command == "eval-ppl" else ("run.json", "summary")
    tokens = json.loads((output / file).read_text())[key]["tokens"]
    shutil.rmtree(output)
    return usage, tokens


def write_scored_run(data: Path, run: Path, rows: int) -> None:
    """Make a run of one record into one of `rows`, with random scores. Scoring would take long."""
    from seqtool.config import DataConfig
    from seqtool.data.readers import fingerprint
    from seqtool.runtime.files import checksums, read_json, write_json

    record = read_json(run / "run.json")
    line = json.loads((run / "scores.jsonl").read_text().splitlines()[0])
    rng = random.Random(0)
    lines = (line | {"index": index, "logprob": -100 * rng.random()} for index in range(rows))
    scores = write_jsonl(run / "scores.jsonl", lines)
    provenance = record["provenance"]
    (name,) = record["datasets"]
    record["datasets"][name]["records"] = rows
    record["config"]["data"]["path"] = str(data)
    provenance["data"][name]["fingerprint"] = fingerprint(DataConfig(path=str(data)))
    provenance["checksums"] = checksums(run, [scores])
    write_json(run / "run.json", record)


def measure_select(sizes: list[int]) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder, model, run = Path(name), Path(name, "model"), Path(name, "run")
        apart(save_tiny_model, model)
        run_seqtool("score-logprobs", write_rows(folder, 1), run, f"model={model}", "device=cpu")
        rows = []
        for size in sorted({1000, *sizes}):
            progress(f"select, {size:,} records")
            apart(write_scored_run, write_rows(folder, size), run, size)
            output = folder / f"best-{size}.jsonl"
            rule = ["--by", "loss", "--lowest", "30%", "--output", str(output)]
            usage = run_command("select", str(run), *rule)
            with output.open("rb") as file:
                written = sum(1 for _ in file)
            figures = [f"{written:,}", f"{usage.seconds:.1f}", f"{1000 * usage.peak_gb:.0f}"]
            rows.append([f"{size:,} records", *figures])
        table(["select", "Written", "Whole command, s", "Peak RSS, MB"], rows)


def main() -> None:
    parser = make_parser(__doc__, data=False)
    parser.add_argument("--commands", nargs="+", choices=COMMANDS, default=COMMANDS)
    parser.add_argument("--rows", type=count, nargs="*", default=[100_000, 1_000_000])
    parser.add_argument("--megabytes", type=float, nargs="*", default=[1, 10])
    parser.add_argument("--times", type=count, nargs="*", default=[1, 10], help="growth's sizes")
    parser.add_argument("--only", choices=KINDS, help="one kind of input")
    parser.add_argument("--million-tokens", type=count, nargs="+", default=[20, 200])
    arguments = parser.parse_args()
    set_threads(arguments.threads)
    paragraph(f"{machine(arguments.threads)}; random one-layer models; one run each.")
    if arguments.only not in ("select", "store"):
        measure_scoring(arguments)
    if arguments.only in (None, "select"):
        measure_select(arguments.rows)
    if arguments.only in (None, "store"):
        with tempfile.TemporaryDirectory() as name:
            measure_store(Path(name), arguments.million_tokens)


def measure_scoring(arguments: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder, model = Path(name), Path(name, "model")
        apart(save_tiny_model, model)
        inputs: dict[str, Input] = {}
        kinds = [arguments.only] if arguments.only else ["plain", "growth"]
        if "plain" in kinds:
            inputs |= {f"{n:,} short rows": (write_rows(folder, n), []) for n in arguments.rows}
            for size in arguments.megabytes:
                inputs[f"one {size:g} MB document"] = write_document(folder, size), []
        for times in arguments.times if "growth" in kinds else ():
            inputs |= growth_inputs(folder, times)
        for size in arguments.rows if "tables" in kinds else ():
            inputs |= table_inputs(folder, size)
        for command in ["score-logprobs"] if "tables" in kinds else arguments.commands:
            start, tokens = measure(command, write_rows(folder, 1), model)
            rows = [["one row", tokens, f"{start.seconds:.1f}", "-", f"{start.peak_gb:.2f}"]]
            for label, (data, settings) in inputs.items():
                usage, tokens = measure(command, data, model, *settings)
                net = usage.seconds - start.seconds
                rate = f"{tokens / net:,.0f}" if net > 1 else "-"  # else start-up's noise rules
                rows.append(
                    [label, f"{tokens:,}", f"{usage.seconds:.1f}", rate, f"{usage.peak_gb:.2f}"]
                )
            header = ["Tokens", "Whole command, s", "Tokens/s after start-up", "Peak RSS, GB"]
            table([command, *header], rows)


if __name__ == "__main__":
    main()
