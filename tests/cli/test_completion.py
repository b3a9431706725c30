"""Tab completion: what is offered, and what a real shell makes of it."""

import os
import pty
import re
import select
import shutil
import subprocess
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

import pytest

from tests.cli import command_line


@pytest.fixture(autouse=True)
def in_a_users_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ["my rows.jsonl", "runs/é $(x)'s.txt", "conf/experiment/first.yaml", "conf/a.yaml"]:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()


def offered(line):
    return command_line("-sc", "query=fish", f"seqtool {line}").stdout.splitlines()


@pytest.mark.parametrize(
    "line, expected",
    [
        ("ev", "eval-ppl eval-tasks"),
        ("train --config-p", "--config-path"),
        ("train --cfg ", "all hydra job"),
        ("train prec", "precision. precision="),
        ("train precision=amp", "precision=amp_bf16 precision=amp_fp16"),
        ("train train.lo", "train.lora."),
        ("train train.lora.r", "train.lora.rank="),
        ("eval-ppl train", ""),
        ("train data.truncate=", "data.truncate=error data.truncate=left data.truncate=right"),
        ("train data.sets.a.format=t", "data.sets.a.format=text data.sets.a.format=tsv"),
        ("train data.append_eos=t", "data.append_eos=true"),
        ("train -m reference=gpt2,d", "reference=gpt2,distilgpt2"),
        ("eval-tasks 'task=[piqa,co", "task=[piqa,conf/ task=[piqa,copa"),
        ("train output.dir=", "output.dir=conf/ output.dir=runs/"),
        ("train data.text=", ""),
        ("train -cp ", "conf/ runs/"),
        ("train -cp conf -cn ", "a"),
        ("train -cd conf +exp", "+experiment="),
        ("train -cd conf +experiment=", "+experiment=first"),
        ("compare r", "runs/"),
        ("select r", "runs/"),
        ("select runs --by loss_", "loss_difference"),
    ],
)
def test_what_is_offered(line, expected):
    assert offered(line) == expected.split()


@pytest.mark.parametrize("command", ["compare", "select"])
def test_the_flags_are_those_of_the_help(command):
    listed = re.findall(r"^  (?:-\w, )?(--[\w-]+)", command_line(command, "--help").stdout, re.M)
    assert offered(f"{command} --") == sorted(listed)


def test_it_imports_neither_torch_nor_hydra():
    command = [
        sys.executable,
        "-X",
        "importtime",
        "-m",
        "seqtool",
        "-sc",
        "query=zsh",
        "seqtool tr",
    ]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stdout == "train\n" and not re.search(r" (torch|hydra)$", done.stderr, re.M)


SHELLS = {
    "bash": (["--norc", "-i"], 'eval "$(seqtool -sc install=bash)"'),
    "zsh": (["-f", "-i"], 'eval "$(seqtool -sc install=zsh)"'),
    "fish": (["--no-config", "-i"], "seqtool -sc install=fish | source"),
}


@pytest.mark.parametrize("shell", [shell for shell in SHELLS if shutil.which(shell)])
def test_tab_in_a_real_shell(shell, tmp_path):
    """The program on PATH is seqtool for completion, and else notes the arguments that it got."""
    program = tmp_path / "bin/seqtool"
    program.parent.mkdir()
    real = f'[ "$1" = -sc ] && exec "{sys.executable}" -m seqtool "$@"'
    program.write_text(f'#!/bin/sh\n{real}\nprintf "%s\\n" "$@" >got\n')
    program.chmod(0o755)
    flags, install = SHELLS[shell]
    keys = f"{install}\nseqtool train precision=bf\t+data=my\tdata.sets.a=ru\t\tseed=1\nexit\n"
    environment = {"PATH": f"{program.parent}:{os.environ['PATH']}", "HOME": str(tmp_path)}
    environment |= {"TERM": "xterm", "LANG": "C.UTF-8"}
    terminal, its_end = pty.openpty()
    log_in = partial(os.login_tty, its_end)
    process = subprocess.Popen([shell, *flags], env=environment, preexec_fn=log_in)
    os.close(its_end)
    screen = os.read(terminal, 1)  # the prompt: the shell now reads keys one by one
    os.write(terminal, keys.encode())
    with suppress(OSError):  # the shell has left
        while select.select([terminal], [], [], 120)[0] and (more := os.read(terminal, 4096)):
            screen += more
    process.kill(), process.wait(), os.close(terminal)
    assert Path("got").exists(), screen
    assert Path("got").read_text().splitlines() == [
        "train", "precision=bf16", "+data=my rows.jsonl", "data.sets.a=runs/é $(x)'s.txt", "seed=1",
    ]  # fmt: skip
