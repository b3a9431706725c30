"""Standard input and other pipes give what a file of the same bytes gives."""

import gzip
import io
import json
import os
import sys
import tempfile
import threading
from contextlib import suppress
from functools import partial
from importlib.resources import files

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from seqtool.config import DataConfig
from seqtool.data.readers import read_rows
from seqtool.data.readers.sources import Sources
from seqtool.errors import DataError
from seqtool.runtime.world import World
from tests.cli import seqtool
from tests.scale.launch import succeeds

TEXTS = [{"text": "One, two."}, {"text": "Café au lait"}]
JSONL = "".join(json.dumps(record) + "\n" for record in TEXTS).encode()


def feed(target, content, times=1):
    def write():
        with suppress(BrokenPipeError), open(target, "wb") as pipe:
            for _ in range(times):
                pipe.write(content)

    threading.Thread(target=write, daemon=True).start()


def pipe_of(content, times=1):
    reader, writer = os.pipe()
    feed(writer, content, times)
    return open(reader)


@pytest.fixture
def stdin(monkeypatch):
    pipes = []

    def pipe(content, times=1):
        pipes.append(pipe_of(content, times))
        monkeypatch.setattr(sys, "stdin", pipes[-1])

    yield pipe
    for each in pipes:
        each.close()


@pytest.fixture
def run(quick_model, tmp_path):
    def run(command, *settings, out="out"):
        return seqtool(command, *settings, f"model={quick_model}", f"output.dir={tmp_path / out}")

    return run


def read(**settings):
    return list(read_rows(Sources().open(DataConfig(path="-", **settings), World())))


def stored(folder, name="results.json"):
    return json.loads((folder / name).read_text())


def parquet():
    pq.write_table(pa.Table.from_pylist(TEXTS), file := io.BytesIO())
    return file.getvalue()


@pytest.mark.parametrize(
    "content",
    [
        JSONL,
        gzip.compress(JSONL),
        JSONL.decode().encode("utf-16"),
        json.dumps(TEXTS, indent=2).encode(),
        parquet(),
        gzip.compress(parquet()),
        'id,text\n1,"One, two."\n2,Café au lait\n'.encode(),
        "Report\n\nid;text\r\n1;One, two.\r\n2;Café au lait\r\n".encode(),
        "id\ttext\n1\tOne, two.\n2\tCafé au lait\n".encode(),
    ],
    ids=range(9),
)
def test_the_format_comes_from_the_content(stdin, content):
    stdin(content)
    assert [{"text": row.fields["text"]} for row in read()] == TEXTS


@pytest.mark.parametrize(
    "text",
    [
        "text",
        "[Music] Hello there",
        "[1] Smith, 2020",
        "{name} is here",
        "Roses are red, violets are blue\nSugar is sweet, and so are you\n",
        "Input\nA heading is no header.\n",
    ],
)
def test_what_is_nothing_else_is_one_text(stdin, text):
    stdin(text.encode())
    assert [row.fields for row in read()] == [{"text": text}]


def test_one_line_is_read_without_the_newline_that_echo_adds(stdin):
    stdin(b"A sentence.\n")
    assert [row.fields for row in read()] == [{"text": "A sentence."}]
    stdin(b"A sentence.\n")
    assert [row.fields for row in read(format="text")] == [{"text": "A sentence.\n"}]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "^standard input is empty"),
        (b"text\nOne\nTwo\n", "ambiguous.*data.format=csv or data.format=text"),
        (b"Loading...\n" + JSONL, "ambiguous.*data.format=jsonl or data.format=text"),
        (b"```json\n" + json.dumps(TEXTS, indent=2).encode(), "ambiguous.*data.format=jsonl"),
        (gzip.compress(JSONL)[:-12], "^standard input is truncated"),
        (parquet()[:-12], "^standard input is truncated, corrupt or not Parquet"),
    ],
    ids=range(6),
)
def test_a_fault_is_named(stdin, content, cause):
    stdin(content)
    with pytest.raises(DataError, match=cause):
        read()


def test_a_row_knows_its_place_and_finds_images_in_the_current_folder(stdin, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    stdin(b"text\nOne\n")
    [row] = read(format="csv")
    assert (row.place, row.folder) == ("standard input, line 2", tmp_path)


def test_a_terminal_is_not_waited_for(monkeypatch):
    near, far = os.openpty()
    with open(near), open(far) as terminal, pytest.raises(DataError, match="Nothing is piped"):
        monkeypatch.setattr(sys, "stdin", terminal)
        read()


def test_a_pipe_scores_as_its_file_and_binds_a_rerun(run, stdin, tmp_path, monkeypatch):
    (file := tmp_path / "stdin.txt").write_text("A sentence.")
    (scratch := tmp_path / "scratch").mkdir()
    assert run("eval-ppl", f"+data={file}", out="file").code == 0
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))

    stdin(b"A sentence.\n")
    outcome = run("eval-ppl", "+data=-")
    assert "standard input as one line, without its newline" in outcome.stderr
    piped, saved = (stored(tmp_path / name) for name in ("out", "file"))
    assert piped["datasets"]["stdin"]["loss"] == saved["datasets"]["stdin"]["loss"]
    assert piped["provenance"]["data"]["stdin"]["path"] == "standard input"
    assert not list(scratch.iterdir())

    stdin(b"A sentence.\n")
    assert "had finished" in run("eval-ppl", "+data=/dev/stdin").stderr
    stdin(b"Another.\n")
    assert "differs from this one" in run("eval-ppl", "+data=-").stderr


def test_an_endless_pipe_is_read_only_as_far_as_the_limit(run, stdin, tmp_path):
    stdin(JSONL * 100, times=sys.maxsize)
    assert run("collate-check", "+data=-", "data.limit=3").code == 0
    assert stored(tmp_path / "out", "check.json")["stats"]["records"] == 3


def test_each_job_of_a_sweep_gets_the_same_bytes(run, stdin, tmp_path):
    stdin(JSONL)
    assert run("score-logprobs", "-m", "+data=-", "collator.max_tokens=64,128").code == 0
    first, second = ((tmp_path / "out" / job / "scores.jsonl").read_text() for job in "01")
    assert first == second and first.count("\n") == 2


def test_train_reads_a_named_pipe_and_validates_on_a_descriptor(run, tmp_path):
    os.mkfifo(fifo := tmp_path / "texts.csv")
    feed(fifo, b"text\nOne two.\nThree four.\n")
    with pipe_of(JSONL) as held:
        valid = f"train.valid.held=/dev/fd/{held.fileno()}"
        outcome = run("train", f"+data={fifo}", valid, "train.steps=1")
    assert outcome.code == 0, outcome.stderr
    assert list(stored(tmp_path / "out", "train.json")["provenance"]["data"]) == ["texts"]


def test_a_task_reads_its_items_and_its_shots_from_pipes(run, stdin, tmp_path):
    quiz = next(f for f in (files("seqtool.conf") / "samples").iterdir() if "quiz" in f.name)
    task = "eval-tasks", "task=sample-quiz", "task.shots=1", "data.limit=3"
    (shots := tmp_path / quiz.name).write_bytes(quiz.read_bytes())
    assert run(*task, f"task.shot_data={shots}", out="file").code == 0
    stdin(quiz.read_bytes())
    with pipe_of(quiz.read_bytes()) as pipe:
        assert run(*task, "+data=-", f"task.shot_data=/dev/fd/{pipe.fileno()}").code == 0
    piped, saved = ((tmp_path / name / "items.jsonl").read_text() for name in ("out", "file"))
    assert piped == saved


def test_a_launcher_is_refused_before_it_submits(run, tmp_path):
    outcome = run("eval-ppl", "-m", "data.sets.a=-", "hydra/launcher=submitit_local")
    assert outcome.code == 2 and "standard input is a pipe, which the jobs" in outcome.stderr
    assert not list(tmp_path.rglob(".submitit"))


@pytest.mark.parametrize(
    ("variable", "path", "cause"),
    [
        ("TORCHELASTIC_RUN_ID", "/dev/fd/63", "torchrun does not pass on"),
        ("TORCHELASTIC_RESTART_COUNT", "-", "torchrun has restarted"),
    ],
)
def test_what_torchrun_cannot_give_is_refused(monkeypatch, variable, path, cause):
    monkeypatch.setenv(variable, "1")
    with pytest.raises(DataError, match=cause):
        Sources().open(DataConfig(path=path), World())


def give_stdin(content):
    sys.stdin = pipe_of(content)


def test_every_rank_gets_what_rank_0_reads(quick_model, tmp_path):
    faults = {0: partial(give_stdin, JSONL), 1: partial(give_stdin, b"not this")}
    settings = "+data=-", f"model={quick_model}", f"output.dir={tmp_path}"
    succeeds(2, "collate-check", *settings, faults=faults)
    assert stored(tmp_path, "check.json")["stats"]["records"] == 2
