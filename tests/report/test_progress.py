import io
import re
from types import SimpleNamespace

import pytest
from rich.cells import cell_len
from rich.console import Console

from seqtool.figures import TrainingFigures
from seqtool.messages import say
from seqtool.metrics.steps import StepLog
from seqtool.report.console import messages_on_stderr
from seqtool.report.progress import Bar, Status, TrainingProgress
from seqtool.training.loop import Monitor
from seqtool.training.objectives.dpo import DPO
from seqtool.training.objectives.grpo import GRPO
from tests.report.steps import step, validation


def terminal(width):
    return Console(
        file=io.StringIO(), width=width, force_terminal=True, force_interactive=True, markup=False
    )


def plain_lines(text):
    return re.split(r"[\r\n]+", re.sub(r"\x1b\[[0-9;?]*[a-zA-Z]", "", text))


@pytest.mark.parametrize("width", [40, 80, 200])
@pytest.mark.parametrize("name", ["wiki", "[red]reference on 日本語" * 9])
def test_a_bar_keeps_every_figure_and_its_time_left(width, name):
    bar, console = Bar(name), terminal(width)
    figures = ["1,234,567,890 tokens", "123,456 tokens/s", "ppl 12345.67"]
    bar.status = Status(0.5, figures, (), "12:34:56 left")
    console.print(bar)
    lines = plain_lines(console.file.getvalue())
    assert lines[0].startswith(name[:4]) and lines[0].endswith("12:34:56 left")
    assert all(any(each in line for line in lines) for each in ["50%", *figures])
    assert max(map(cell_len, lines)) <= width


@pytest.fixture
def eighty_columns(monkeypatch):
    settings = {"COLUMNS": "80", "TTY_COMPATIBLE": "1", "TTY_INTERACTIVE": "1", "TERM": "xterm"}
    for name, value in settings.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def tracked():
    """The values that the trackers were sent, by step."""
    return {}


@pytest.fixture
def progress_lines(eighty_columns, tracked, capsys):
    """Shows lines of metrics.jsonl as train does, and returns what the terminal got."""
    trackers = SimpleNamespace(log=lambda values, step: tracked.update({step: values}))

    def show(objective, lines):
        figures = TrainingFigures(objective.figures)
        with messages_on_stderr(), TrainingProgress(10**5, figures) as progress:
            for line in lines:
                Monitor(trackers, progress).show(StepLog.from_line(line))
        return plain_lines(capsys.readouterr().err)

    return show


def test_grpos_progress_fits_80_columns(progress_lines, tracked):
    batch = {"reward": 0.1234, "clip_share": 0.125, "ratio": 1.0, "kl": 1.234e-5}
    initial = {"step": 0, **validation(loss=3.0, objective_loss=-0.5, **batch)}
    lines = progress_lines(GRPO, [initial, step(1, **batch)])
    assert list(tracked) == [0, 1] and max(map(len, lines)) <= 80
    assert (tracked[0]["valid/held/loss"], tracked[1]["reward"]) == (3.0, 0.1234)
    notes = [line for line in lines if line.startswith("step 0: ")]
    assert "KL 1.234e-05" in notes[-1] and all(n.endswith("held") for n in notes)
    at = next(n for n, line in enumerate(lines) if re.match("train .*step 1/100,000.* left$", line))
    assert "".join(lines[at + 1 : at + 3]).split("  ")[1:] == [
        "batch: loss 0.1000",
        "reward 0.1234",
        "clip share 12.5%",
        "ratio 1.0000",
        "KL 1.234e-05",
    ]


def test_a_long_message_breaks_only_between_sentences(eighty_columns, capsys):
    command = f"To finish it: wandb sync {'folder/' * 12}"
    with messages_on_stderr():
        say(f"It failed. It timed out. {command}")
    assert capsys.readouterr().err == f"It failed. It timed out.\n{command}\n"


def test_ties_are_not_said_to_be_an_accuracy(progress_lines):
    initial = {"step": 0, **validation(loss=3.0, reward_accuracy=0.0, reward_margin=0.0)}
    assert "step 0: reward margin +0.0000, loss 3.0000 on held" in progress_lines(DPO, [initial])
