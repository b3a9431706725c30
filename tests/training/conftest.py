import os
import signal

import pytest

from tests.cli import write_jsonl
from tests.training import plain


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return plain.save_model(tmp_path_factory.mktemp("llama"), tie_word_embeddings=True)


@pytest.fixture(scope="session")
def dropping(tmp_path_factory):
    """A GPT-2 with dropout everywhere."""
    return plain.save_model(tmp_path_factory.mktemp("gpt2"), "gpt2", resid_pdrop=0.2)


@pytest.fixture(scope="session")
def longrope(tmp_path_factory):
    return plain.save_model(tmp_path_factory.mktemp("phi3"), "phi3", **plain.LONGROPE)


@pytest.fixture(scope="session")
def pairs(tmp_path_factory):
    return write_jsonl(tmp_path_factory.mktemp("data") / "pairs.jsonl", plain.pairs())


@pytest.fixture
def sigterm_in_step(monkeypatch):
    """Call it with a step's number, and the process gets a real SIGTERM then, once."""
    from seqtool.training.schedule import Schedule

    steps, lr = set(), Schedule.lr

    def signalling(self, step):
        if step in steps:
            steps.remove(step)
            os.kill(os.getpid(), signal.SIGTERM)
        return lr(self, step)

    monkeypatch.setattr(Schedule, "lr", signalling)
    return steps.add


@pytest.fixture(scope="module")
def held(tmp_path_factory):
    """The last pair is a tie under any model."""
    rows = [*plain.pairs(23)[4:], {"prompt": "w4", "chosen": " w5 w9", "rejected": " w5 w9"}]
    return write_jsonl(tmp_path_factory.mktemp("held") / "held.jsonl", rows)
