"""The token store: what it saves, and that nothing in it can change a run."""

import errno
import io
import os
import random
import shutil
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import fields
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from seqtool.config import DataConfig, ProtocolConfig
from seqtool.data import token_files
from seqtool.data.cut_parts import CutPart
from seqtool.data.readers import fingerprints
from seqtool.data.tokenize.encoder import Encoder
from seqtool.types import EncodedRecord, Example, Part, Row, TokenizerInfo
from tests import vision_models
from tests.cli import command_line, write_jsonl
from tests.scale import launch
from tests.training import plain
from tests.training.plain import metrics, record, train

ROWS = 35_000  # They make three portions.
SHORT = ["train.steps=3", "train.batch_size=64", "train.schedule=constant"]


def texts(count, most=6, seed=0):
    rng = random.Random(seed)
    words = [f"w{number}" for number in range(3, 97)]
    return [" ".join(rng.choices(words, k=rng.randint(4, most))) for _ in range(count)]


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    """Only its last portion has weights, and a row there repeats one of the first portion."""
    rows = [{"text": text} for text in texts(ROWS)]
    rows[-9] = rows[7]
    for row in rows[-2000:-10]:
        row["weight"] = 3
    return write_jsonl(tmp_path_factory.mktemp("corpus") / "corpus.jsonl", rows)


@pytest.fixture(scope="module")
def first_run(llama, corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("first")
    train(llama, corpus, folder, *SHORT)
    return folder


@pytest.fixture
def work(monkeypatch, tmp_path):
    """Return a function that gives the rows tokenised and parsed since, in any process."""
    log = tmp_path / "work.log"
    encode, read = Encoder.encode, fingerprints.CheckedRows.__call__

    def note(kind, count):
        with log.open("a") as file:
            print(kind, count, file=file)

    def encoding(self, rows):
        note("tokenised", len(rows))
        return encode(self, rows)

    def reading(self):
        rows = list(read(self))
        note("parsed", len(rows))
        yield from rows

    def since():
        counts = {"tokenised": 0, "parsed": 0}
        for line in log.read_text().splitlines() if log.exists() else ():
            counts[line.split()[0]] += int(line.split()[1])
        log.unlink(missing_ok=True)
        return counts["tokenised"], counts["parsed"]

    monkeypatch.setattr(Encoder, "encode", encoding)
    monkeypatch.setattr(fingerprints.CheckedRows, "__call__", reading)
    return since


def stored_files(cache):
    return sorted(path for path in cache.rglob("*.*") if path.is_file() and path.name != ".lock")


def assert_same_data(folder, other):
    assert metrics(folder) == metrics(other)
    one, two = record(folder), record(other)
    assert one["provenance"]["tokens_fingerprint"] == two["provenance"]["tokens_fingerprint"]
    assert one["datasets"] == two["datasets"]


def test_pieces_of_the_index_join_up_across_portions(first_run, corpus):
    assert len(list(first_run.glob("tokens/*/*/*.arrow"))) == 3
    rows = [row["text"].split() for row in plain.read_jsonl(corpus)]
    order = np.random.default_rng([0, 0]).permutation(ROWS)
    for step, line in enumerate(metrics(first_run)):
        assert line["tokens"] == sum(len(rows[row]) + 1 for row in order[64 * step :][:64])
    (finding,) = record(first_run)["datasets"]["corpus"]["findings"]
    seen = {}
    repeats = [n for n, row in enumerate(rows) if seen.setdefault(tuple(row), n) != n]
    assert (finding["rule"], finding["rows"]) == ("duplicate", repeats) and ROWS - 9 in repeats
    (weights,) = map(np.load, first_run.glob("tokens/*/*/*/column-0.npy"))
    expected = [3 if ROWS - 2000 <= n < ROWS - 10 else 1 for n in range(ROWS)]
    assert np.array_equal(weights, np.repeat(expected, [len(row) + 1 for row in rows]))


def test_two_ranks_build_the_same_store(llama, corpus, first_run, tmp_path):
    launch.succeeds(2, *plain.arguments(llama, corpus, tmp_path, *SHORT))
    files = [stored_files(folder / "tokens") for folder in (first_run, tmp_path)]
    for one, two in zip(*files, strict=True):
        assert (one.name, one.read_bytes()) == (two.name, two.read_bytes())
    for line, on_two in zip(metrics(first_run), metrics(tmp_path), strict=True):
        assert on_two == pytest.approx(line, rel=1e-4)


def test_a_later_job_parses_and_tokenises_nothing(llama, pairs, tmp_path, work):
    rows = [*plain.pairs(), plain.pairs()[0], {"prompt": "w4", "chosen": 5, "rejected": " w5"}]
    data = write_jsonl(tmp_path / "pairs.jsonl", rows)
    settings = ["objective=dpo", "train.schedule=constant"]
    plain.command("collate_check", llama, data, tmp_path / "run", *settings, code=1)
    assert work()[0] == len(rows)

    refused = train(llama, data, tmp_path / "run", *settings, code=2)
    assert "pairs.jsonl, line 9" in refused.stderr
    settings.append("data.on_error=skip")
    for steps in (1, 2):
        outcome = train(llama, data, tmp_path / "run", *settings, f"train.steps={steps}")
        assert "duplicate in 1 row" in outcome.stderr and "Left out 1 row" in outcome.stderr
    cache = f"data.cache={tmp_path / 'run/tokens'}"
    train(llama, data, tmp_path / "other", *settings, cache, "objective.beta=0.3", "seed=4")
    assert work() == (0, 0)
    train(llama, data, tmp_path / "fresh", *settings, "train.steps=2")
    assert_same_data(tmp_path / "run", tmp_path / "fresh")


def test_the_jobs_of_a_sweep_share_one_store(llama, pairs, tmp_path, work):
    outcome = command_line(*plain.arguments(llama, pairs, tmp_path / "sweep", "-m", "seed=1,2"))
    assert outcome.code == 0, outcome.stderr
    assert work() == (7, 14)  # One pass hashes the rows, and one tokenises them.
    assert [path.parent.name for path in tmp_path.rglob("tokens")] == ["sweep"]


def test_moved_data_and_other_rules_need_no_new_tokens(llama, pairs, tmp_path, work):
    cache = f"data.cache={tmp_path / 'cache'}"
    train(llama, pairs, tmp_path / "a", cache)
    work()
    moved = shutil.copy(pairs, tmp_path / "moved.jsonl")
    train(llama, moved, tmp_path / "b", cache, "check.fatal=[duplicate]")
    assert work()[0] == 0 and metrics(tmp_path / "a") == metrics(tmp_path / "b")


def edit_in_place(model, data):
    """The file keeps its size and its time of change."""
    before = data.stat()
    data.write_text(data.read_text().replace("w5 ", "w9 "))
    os.utime(data, ns=(before.st_atime_ns, before.st_mtime_ns))
    return []


def swap_two_tokens(model, data):
    file = model / "tokenizer.json"
    text = file.read_text().replace('"w5"', '"x"').replace('"w6"', '"w5"').replace('"x"', '"w6"')
    file.write_text(text)
    return []


@pytest.mark.parametrize(
    "change",
    [
        edit_in_place,
        swap_two_tokens,
        lambda *_: ["data.append_eos=false"],
        lambda *_: ["data.max_length=14"],
        lambda *_: ["data.limit=4"],
        lambda *_: ["data.columns.chosen=rejected", "data.columns.rejected=chosen"],
        lambda *_: ["objective=simpo"],
    ],
)
def test_a_stale_store_is_never_used(llama, pairs, tmp_path, change):
    model = Path(shutil.copytree(llama, tmp_path / "model"))
    data = Path(shutil.copy(pairs, tmp_path))
    cache = f"data.cache={tmp_path / 'cache'}"
    train(model, data, tmp_path / "before", cache)
    settings = change(model, data)
    train(model, data, tmp_path / "after", cache, *settings)
    train(model, data, tmp_path / "fresh", *settings)
    assert_same_data(tmp_path / "after", tmp_path / "fresh")
    assert metrics(tmp_path / "after") != metrics(tmp_path / "before")


@pytest.mark.parametrize("in_another_folder", [False, True])
def test_images_that_were_missing_are_found_by_a_later_run(
    tmp_path, monkeypatch, in_another_folder
):
    model = vision_models.save_tiny_qwen2_vl(tmp_path / "model")
    turns = [{"role": "user", "content": "<image>What?"}, {"role": "assistant", "content": "Snow."}]
    arguments = model, "chats.jsonl", tmp_path / "run"
    monkeypatch.chdir(tmp_path)
    write_jsonl(Path("chats.jsonl"), [{"messages": turns, "images": ["noise.png"]}])
    assert "noise.png" in train(*arguments, code=2).stderr
    if in_another_folder:
        Path("other").mkdir()
        shutil.copy("chats.jsonl", "other")
        monkeypatch.chdir("other")
    vision_models.noise(56, 56).save("noise.png")
    train(*arguments)


def test_text_that_ends_like_an_image_is_still_parsed_once(llama, tmp_path, work):
    rows = [{"text": "w5 a.png", "url": f"https://example.org/{n}.png"} for n in range(1100)]
    data = write_jsonl(tmp_path / "rows.jsonl", rows)
    train(llama, data, tmp_path / "run", *SHORT)
    work()
    train(llama, data, tmp_path / "run", *SHORT)
    assert work() == (0, 0)


def test_a_pipe_is_not_hashed_beyond_the_limit(llama, tmp_path):
    os.mkfifo(tmp_path / "pipe.jsonl")
    all_was_read = threading.Event()

    def write():
        with suppress(BrokenPipeError), open(tmp_path / "pipe.jsonl", "wb") as pipe:
            pipe.write(b'{"text": "w5 w6 w7"}\n' * 2**20)
            pipe.flush()
            all_was_read.set()

    threading.Thread(target=write, daemon=True).start()
    train(llama, tmp_path / "pipe.jsonl", tmp_path / "run", "data.limit=3")
    assert not all_was_read.is_set()


def test_a_users_columns_are_computed_by_every_run(llama, pairs, tmp_path, monkeypatch, work):
    (tmp_path / "scaled_by_file.py").write_text(
        "import os, seqtool\n"
        "class Scaled(seqtool.Objective):\n"
        "    def columns(self, part):\n"
        "        return {'scale': float(os.environ['SCALE'])}\n"
        "    def loss(self, targets):\n"
        "        return {'loss': -(targets.logprobs * targets.columns['scale']).sum()}\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    settings = [f"data.cache={tmp_path / 'cache'}", "objective._target_=scaled_by_file.Scaled"]
    for scale in "12":
        monkeypatch.setenv("SCALE", scale)
        train(llama, pairs, tmp_path / scale, *settings)
    assert metrics(tmp_path / "2")[0]["loss"] == 2 * metrics(tmp_path / "1")[0]["loss"]
    assert work()[0] == 7


def test_damage_at_seeded_places_changes_no_loss(llama, tmp_path):
    rows = [{"text": text, "weight": 1 + n % 2} for n, text in enumerate(texts(60, most=30))]
    data = write_jsonl(tmp_path / "rows.jsonl", [*rows, rows[0]])
    settings = [*SHORT, "protocol.window=16", f"data.cache={tmp_path / 'cache'}"]
    train(llama, data, tmp_path / "sound", *settings)
    files = stored_files(tmp_path / "cache")
    assert {file.suffix for file in files} == {".arrow", ".npy", ".json"}
    rng = random.Random(0)
    for trial, file in enumerate(files * 2):
        content = bytearray(file.read_bytes())
        place = rng.randrange(len(content))
        if trial < len(files):
            content[place] ^= 1 << rng.randrange(8)
        else:
            del content[place:]
        file.unlink()  # An earlier run in this process may still have it mapped.
        if trial < len(files) or trial % 2:
            file.write_bytes(content)
        train(llama, data, tmp_path / str(trial), *settings)
        assert_same_data(tmp_path / str(trial), tmp_path / "sound")


def test_a_run_resumes_after_its_store_is_deleted(llama, pairs, tmp_path):
    train(llama, pairs, tmp_path / "whole", *SHORT)
    train(llama, pairs, tmp_path / "run", *SHORT, "train.steps=1")
    shutil.rmtree(tmp_path / "run/tokens")
    assert "another release" not in train(llama, pairs, tmp_path / "run", *SHORT).stderr
    plain.assert_same_run(tmp_path / "run", tmp_path / "whole")


def signal_at_file_operation(number, signal_number):
    """A fault: send the signal at this rank's `number`th write or rename in the store."""
    rank, seen = os.getpid(), iter(range(1, sys.maxsize))

    def watch(event, arguments):
        writes = event == "os.rename" or (event == "open" and arguments[1] in ("w", "a", "r+"))
        in_store = writes and "seqtool-" in str(arguments[0]) and os.getpid() == rank
        if in_store and next(seen) == number:
            os.kill(rank, signal_number)

    sys.addaudithook(watch)


def test_a_build_that_is_killed_goes_on_where_it_stopped(llama, corpus, first_run, tmp_path, work):
    arguments = plain.arguments(llama, corpus, tmp_path / "run", *SHORT)
    rng = random.Random(0)
    # The first kill is before any token file is whole, and the last after one or more are.
    for number in (rng.randint(1, 6), rng.randint(8, 13)):
        fault = partial(signal_at_file_operation, number, signal.SIGKILL)
        assert launch.forked(1, *arguments, faults={0: fault})[0].code == -signal.SIGKILL
    assert list(tmp_path.glob("run/tokens/*/*/*.arrow"))
    train(llama, corpus, tmp_path / "run", *SHORT)
    assert work()[0] <= ROWS - 2**14
    assert_same_data(tmp_path / "run", first_run)


def test_a_stop_signal_ends_a_build_between_two_portions(llama, corpus, tmp_path):
    fault = partial(signal_at_file_operation, 7, signal.SIGTERM)
    arguments = plain.arguments(llama, corpus, tmp_path, *SHORT)
    (outcome,) = launch.forked(1, *arguments, faults={0: fault})
    assert outcome.code == 128 + signal.SIGTERM and "Progress is saved" in outcome.stderr
    assert len(list(tmp_path.glob("tokens/*/*/*.arrow"))) == 1


def log_tokenised_rows(folder):
    """A fault: say what is tokenised, but only once the other job has come to the store too."""
    from seqtool.runs import lock

    encode, say = Encoder.encode, lock.say

    def encoding(self, rows):
        launch.wait_for((folder / "waits").exists)
        print(f"<{len(rows)} rows>", file=sys.stderr)
        return encode(self, rows)

    Encoder.encode = encoding
    lock.say = lambda message: (say(message), (folder / "waits").touch())


def test_jobs_at_the_same_time_build_the_store_once(llama, pairs, tmp_path):
    def job(name):
        arguments = plain.arguments(llama, pairs, tmp_path / name, f"data.cache={tmp_path / 'c'}")
        return launch.succeeds(1, *arguments, faults={0: partial(log_tokenised_rows, tmp_path)})

    with ThreadPoolExecutor(2) as pool:
        said = "".join(outcome.stderr for outcome in pool.map(job, "ab"))
    assert said.count("<7 rows>") == said.count("Waiting for another job") == 1
    assert_same_data(tmp_path / "a", tmp_path / "b")


def test_a_stop_signal_ends_the_wait_for_another_job(tmp_path, monkeypatch):
    """On SLURM, signals are deferred from a job's start."""
    from seqtool.runs import lock
    from seqtool.runtime.stop import Stopped, deferred_stops

    def other_job():
        with lock.take_turn(tmp_path, ""):
            has_turn.set()
            is_over.wait(launch.PATIENCE)

    has_turn, is_over = threading.Event(), threading.Event()
    holder = threading.Thread(target=other_job)
    holder.start()
    has_turn.wait()
    monkeypatch.setattr(lock, "say", lambda _: signal.raise_signal(signal.SIGUSR2))
    with deferred_stops(), pytest.raises(Stopped, match="SIGUSR2"), lock.take_turn(tmp_path, ""):
        pass
    assert lock.in_use(tmp_path)
    is_over.set()
    holder.join()


def test_nodes_that_do_not_share_the_store_are_told_so(llama, corpus, tmp_path):
    for node in "01":
        (tmp_path / node).mkdir()
    faults = {rank: partial(os.chdir, tmp_path / str(rank)) for rank in range(2)}
    arguments = plain.arguments(llama, corpus, tmp_path / "run", "data.cache=cache")
    outcome, _ = launch.forked(2, *arguments, faults=faults)
    assert outcome.code == 1 and "All nodes must share that folder" in outcome.stderr


def test_a_worker_does_not_write_through_the_progress_bar(capfd):
    """The bar's thread may hold its lock at a fork, and the worker would then wait for ever."""
    from rich.console import Console
    from rich.live import Live

    from seqtool.runtime.forks import in_forks

    def uses_the_bar(task):
        print(f"<{task}>", file=sys.stderr)
        return sys.stderr is bar

    with Live(console=Console(file=io.StringIO(), force_terminal=True)):
        bar = sys.stderr
        assert list(in_forks(uses_the_bar, range(3), workers=2)) == [True, False, False]
    assert "<2>" in capfd.readouterr().err


def limit_file_size(size):
    """A fault: the system refuses to let a file grow, as on a full disk."""
    import resource

    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


@pytest.mark.parametrize("size", [2**17, 2**20])  # The first token file fails, or the index.
def test_a_full_disk_gets_a_clear_error(llama, corpus, tmp_path, size):
    arguments = plain.arguments(llama, corpus, tmp_path, *SHORT)
    (outcome,) = launch.forked(1, *arguments, faults={0: partial(limit_file_size, size)})
    assert outcome.code == 1 and "Traceback" not in outcome.stderr
    assert (
        f"cannot be written to {tmp_path / 'tokens'}: {os.strerror(errno.EFBIG)}" in outcome.stderr
    )
    assert "data.cache" in outcome.stderr and not list(tmp_path.rglob("*.partial"))


def test_a_store_among_the_data_is_not_read_as_data(llama, pairs, tmp_path):
    (tmp_path / "tokens").mkdir()
    shutil.copy(pairs, tmp_path / "tokens")
    train(llama, tmp_path / "tokens", tmp_path)
    assert "This run had finished" in train(llama, tmp_path / "tokens", tmp_path).stderr


@pytest.mark.parametrize(
    "protocol",
    [[], ["protocol.stride=5", "protocol.bos=always"], ["protocol.layout=chunks"]],
)
def test_a_joined_text_in_pieces_trains_as_it_does_whole(llama, tmp_path, protocol):
    rows = [{"text": text} for text in texts(1300, most=400)]
    rows[700] = {"text": 5}
    data = write_jsonl(tmp_path / "rows.jsonl", rows)
    settings = [*SHORT, 'protocol.join=" </s> "', "protocol.window=32", "data.on_error=skip"]
    settings += protocol
    train(llama, data, tmp_path / "pieces", *settings)
    joined = " </s> ".join(row["text"] for row in rows if row["text"] != 5)
    whole = write_jsonl(tmp_path / "whole.jsonl", [{"text": joined}])
    train(llama, whole, tmp_path / "whole", *(key for key in settings if "join" not in key))
    assert metrics(tmp_path / "pieces") == metrics(tmp_path / "whole")
    one, two = (record(tmp_path / name) for name in ("pieces", "whole"))
    assert one["provenance"]["tokens_fingerprint"] == two["provenance"]["tokens_fingerprint"]
    assert one["datasets"]["rows"]["skipped_rows"] == [700]


def test_collate_check_counts_a_joined_text_in_pieces_as_one_record(llama, tmp_path):
    rows = texts(1300, most=400)
    data = write_jsonl(tmp_path / "rows.jsonl", [{"text": text} for text in rows])
    settings = ['protocol.join=" "', "protocol.window=64", "train.batch_size=512"]
    plain.command("collate_check", llama, data, tmp_path, *settings)
    report = record(tmp_path, "check.json")
    targets = len(" ".join(rows).split()) + 1
    assert (report["stats"]["records"], report["stats"]["target_tokens"]) == (1, targets)
    assert report["stats"]["sequences"] == -(-targets // 64) and not report["findings"]


def test_a_window_of_a_joined_text_may_span_token_files():
    from seqtool.config import ObjectiveConfig
    from seqtool.data.tokenize.windows import slide
    from seqtool.training.examples import TrainingSet
    from seqtool.training.index import ITEM, index_windows
    from seqtool.training.objective_config import load_objective

    tokens = np.arange(10, 40, dtype=np.int32)
    stored = np.concatenate([~tokens[:1], tokens[1:]])
    windows = list(slide(0, 30, 9, 4, head=1))
    (index,) = index_windows(iter(windows), [1], 1, np.zeros((), ITEM))
    objective = load_objective(ObjectiveConfig())
    data = TrainingSet([], ObjectiveConfig(), objective, index, np.split(stored, [3, 3, 5, 17]))
    examples = data.batch(np.arange(len(windows))).examples
    for (start, first, end), example in zip(windows, examples, strict=True):
        assert example.tokens.tolist() == [1] * bool(start) + tokens[start:end].tolist()
        assert example.tokens[example.targets].tolist() == tokens[first:end].tolist()


def described(value):
    """Return a record, a part or an example as plain values, with every field's type."""
    if isinstance(value, EncodedRecord | Part | Example):
        return {field.name: described(getattr(value, field.name)) for field in fields(value)}
    if isinstance(value, np.ndarray):
        return str(value.dtype), repr(value.tolist())
    if hasattr(value, "as_arrays") or isinstance(value, list):
        return [described(item) for item in value]
    return value


def test_every_field_of_a_record_comes_back_from_its_file(llama, tmp_path):
    from transformers import AutoTokenizer

    example = Example(np.array([5, 0, 7]), np.array([False, True, True]), continues=True)
    example.next_token, example.is_word_end = 0, True
    floats = np.array([np.nan, -0.1], np.float32)
    part = Part([example], 3, 0, np.array([[0, 1], [1, 3]]), ["final", "x"], floats)
    part.kept, part.weights = np.array([True, False, True]), floats[::-1]
    part.by_reply, part.replies = True, [2]
    rows = [Row(n, "", {"text": " ".join(["w5 w6 w7"] * 9)}) for n in range(3)]
    full = EncodedRecord(rows[0], "group", [Part([]), part], 0, {"a": "\ud800"}, "bad", (2,), 0.5)
    full.prompt_ids = np.array([5])
    unset = [
        field.name
        for value in (full, part, example)
        for field in fields(value)
        if getattr(value, field.name) is None
    ]
    assert unset == ["images", "columns"], "A new field needs a value here."

    vocabulary = TokenizerInfo(AutoTokenizer.from_pretrained(llama), 97, 64)
    protocol = ProtocolConfig(window=8, stride=1, bos="always")
    (lazy,) = Encoder(vocabulary, DataConfig(), protocol, "eval").encode(rows[1:2])
    assert isinstance(lazy.parts[0], CutPart)
    records = [full, lazy, EncodedRecord(rows[2], error="unreadable")]
    blocks = [token_files.pack(records[2:]), token_files.pack(records)]
    token_files.write_token_file(tmp_path / "block", blocks)
    file = token_files.TokenFile.find(tmp_path / "block")
    assert described(file.records(1, rows)) == described(records)
    assert described(file.records(0, rows[2:])) == described(records[2:])
