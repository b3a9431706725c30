"""Every causal architecture of the installed transformers, tiny, through whole commands.

`python -m scripts.parity.architectures [model types]` runs this part of `make parity` alone. Each
model goes through eval-ppl, a LoRA step of train, and eval-ppl with the saved adapter. Each loss is
held to a plain forward pass. A refusal in words passes, and a traceback or another loss does not.
"""

from __future__ import annotations

import argparse
import io
import json
import multiprocessing
import resource
import tempfile
import time
import traceback
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np

from scripts.bench.markdown import paragraph, progress, table
from scripts.parity.checks import Check, print_checks
from seqtool.cli.main import run
from seqtool.cli.process import prepare_process

_ALLOWED = 1e-4  # between two losses, in nats for each token
_PREFIX = 140  # A prefix is carried from 128 tokens on.
_BUDGET = 192  # so that the rows with the prefix need several batches
_MOST_BYTES = 4 * 2**30
_MOST_SECONDS = 300

RUNS, REFUSED, NOT_BUILT, FAILS = "runs", "refused", "not built", "fails"


@dataclass(frozen=True)
class Outcome:
    kind: str
    detail: str = ""
    fast_paths: tuple[str, ...] = ()  # those that eval-ppl took


class _Refusal(Exception):
    """A command ended with a message and an exit code."""


def every_architecture(data: Path | None, scratch: Path, names: Any = None) -> list[Check]:
    """Print what does not simply run. `names` are model types, by default all of them."""
    import torch
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    torch.set_num_threads(1)  # A pool of threads would not survive the forks.
    started = time.monotonic()
    # This one run imports all that the commands need, so that each fork starts warm.
    first = try_architecture("llama", scratch / "warm")
    if first.kind != RUNS:
        raise SystemExit(f"Not even llama runs: {first.detail}")
    outcomes = {}
    for name in names or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        outcome = outcomes[name] = _in_fork(name, scratch / name)
        progress(f"{name}: {outcome.kind} {outcome.detail}")

    kinds = [outcome.kind for outcome in outcomes.values()]
    counts = [f"{kind}: {kinds.count(kind)}" for kind in (RUNS, REFUSED, NOT_BUILT, FAILS)]
    carried = sum("carried_prefixes" in outcome.fast_paths for outcome in outcomes.values())
    paragraph(
        f"{len(outcomes)} architectures in {time.monotonic() - started:.0f} s; "
        f"{', '.join(counts)}. {carried} carried a prefix between batches."
    )
    rows = []
    for name, outcome in outcomes.items():
        if outcome.kind != RUNS:
            rows.append([name, outcome.kind, outcome.detail])
    table(["Architecture", "Outcome", "Why"], rows)
    return [Check("Architectures with a traceback or a wrong loss", kinds.count(FAILS), 0)]


def _in_fork(name: str, folder: Path) -> Outcome:
    """`try_architecture` in a process with limits on its memory and time."""

    def work(sender: Connection) -> None:
        resource.setrlimit(resource.RLIMIT_DATA, (_MOST_BYTES, _MOST_BYTES))
        sender.send(try_architecture(name, folder))

    receiver, sender = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("fork").Process(target=work, args=(sender,))
    child.start()
    sender.close()
    try:
        if receiver.poll(_MOST_SECONDS):
            outcome: Outcome = receiver.recv()
            return outcome
        return Outcome(FAILS, f"it took over {_MOST_SECONDS} s")
    except EOFError:
        return Outcome(FAILS, "its process died")
    finally:
        child.kill()
        child.join()


def try_architecture(name: str, folder: Path) -> Outcome:
    """Build a tiny model of this type in `folder`, and run the commands on it."""
    from scripts.parity.tiny_models import save_tiny_model

    try:
        save_tiny_model(name, folder / "model")
    except Exception as error:  # Each architecture has checks of its own.
        return Outcome(NOT_BUILT, _described(error))
    try:
        return _run_commands(folder)
    except _Refusal as refusal:
        return Outcome(REFUSED, str(refusal))
    except Exception as error:
        return Outcome(FAILS, _described(error))


def _run_commands(folder: Path) -> Outcome:
    from peft import PeftModel

    from scripts.parity.tiny_models import load_plainly

    rows, data, base = _rows(), folder / "rows.jsonl", folder / "model"
    data.write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows))
    common = [f"+data={data}", "precision=fp32", "device=cpu", f"collator.max_tokens={_BUDGET}"]
    _seqtool("eval-ppl", folder / "eval", f"model={base}", *common)
    model = load_plainly(base)
    before = _plain_losses(model, rows)
    _compare("eval-ppl's loss", _document_losses(folder / "eval"), before)

    step = ["train.lora.rank=2", "train.steps=1", "train.lr=0.01", f"train.batch_size={len(rows)}"]
    _seqtool("train", folder / "train", f"model={base}", *common, *step)
    try:
        _seqtool("eval-ppl", folder / "tuned", f"model={folder / 'train/model'}", *common)
    except _Refusal as refusal:  # It comes too late: the training is lost.
        return Outcome(FAILS, f"the saved adapter is refused by {refusal}")

    step_loss = json.loads((folder / "train/metrics.jsonl").read_text().splitlines()[0])["loss"]
    _compare("train's loss", step_loss, np.average(before, weights=[len(row) - 1 for row in rows]))
    after = _plain_losses(PeftModel.from_pretrained(model, folder / "train/model"), rows)
    _compare("the adapter's loss", _document_losses(folder / "tuned"), after)
    if np.array_equal(before, after):
        return Outcome(FAILS, "the step changed nothing")
    results = json.loads((folder / "eval/results.json").read_text())
    return Outcome(RUNS, fast_paths=tuple(results["provenance"]["fast_paths"]))


def _compare(what: str, ours: Any, plain: Any) -> None:
    gap = np.abs(ours - plain).max()
    if not gap <= _ALLOWED:
        raise AssertionError(f"{what} is {gap:.1e} from the plain forward's")


def _rows() -> list[list[int]]:
    """Three short rows of token ids, and three that share a long prefix."""
    random = np.random.default_rng(0)

    def ids(count: int) -> list[int]:
        return [int(token) for token in random.integers(3, 100, count)]

    prefix = ids(_PREFIX)
    return [ids(5), ids(33), ids(60), prefix + ids(9), prefix + ids(40), prefix + ids(45)]


def _seqtool(command: str, output: Path, *settings: str) -> None:
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()) as messages:
        code = run([command, f"output.dir={output}", *settings])
    if code:
        message = messages.getvalue().partition("Error: ")[2].replace(f"{output.parent}/", "")
        raise _Refusal(f"{command}: {' '.join(message.split())}")


def _plain_losses(model: Any, rows: list[list[int]]) -> Any:
    """[rows] the mean loss of each row, from a forward pass of its own."""
    import torch

    losses = []
    for row in rows:
        ids = torch.tensor([row])
        with torch.no_grad():
            logits = model.eval()(input_ids=ids[:, :-1], use_cache=False).logits[0]
        losses.append(torch.nn.functional.cross_entropy(logits.double(), ids[0, 1:]).item())
    return np.array(losses)


def _document_losses(output: Path) -> Any:
    documents = map(json.loads, (output / "documents.jsonl").read_text().splitlines())
    return np.array([document["nll"] / document["tokens"] for document in documents])


def _described(error: Exception) -> str:
    place = traceback.extract_tb(error.__traceback__)[-1]
    message = " ".join(str(error).split())[:200]
    return f"{type(error).__name__} in {Path(place.filename).name}:{place.lineno}: {message}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="model types, such as llama; by default all")
    names = parser.parse_args().names
    prepare_process()
    with tempfile.TemporaryDirectory() as scratch:
        checks = every_architecture(None, Path(scratch), names)
    print_checks("Wanted", checks)
    if not all(check.holds for check in checks):
        raise SystemExit(1)


if __name__ == "__main__":
    main()
