import gc
import json
import os
from contextlib import suppress

# Before the libraries load: tests run side by side, and nothing may leave the machine.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Where a test asks for more threads, an idle one would spin on a core that another test needs.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", GLOO_SOCKET_IFNAME="lo")
# On busy cores, gloo's thread wakes, pushes aside the thread whose lock it needs, and spins.
# Under this policy, which all ranks inherit, a thread that wakes waits for its turn.
if hasattr(os, "SCHED_BATCH"):
    with suppress(OSError):  # A sandbox may refuse, which only costs time.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

import hypothesis
import pytest

from tests import models

QUICK_FOLDERS = {"audit", "batching", "collate", "data", "metrics", "report"}
QUICK_TOKENS = 4096

gc.set_threshold(20_000, 10, 200)  # as the command line does
hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=40, database=None
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a tiny random Llama with SmolLM2-Instruct's tokenizer and chat template."""
    folder = tmp_path_factory.mktemp("tiny-model")
    tokenizer = models.tokenizer(models.SMOL_INSTRUCT)
    models.tiny("llama", vocab_size=len(tokenizer), hidden_size=16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def quick_model(tmp_path_factory):
    """Like `tiny_model`, but with only the first tokens, so that a command takes half the time.

    They keep their ids. Common words are whole, and rarer ones come in more pieces.
    """
    folder = tmp_path_factory.mktemp("quick-model")
    models.tiny("llama", vocab_size=QUICK_TOKENS, hidden_size=16).save_pretrained(folder)
    models.tokenizer(models.SMOL_INSTRUCT).save_pretrained(folder)
    rules = json.loads((folder / "tokenizer.json").read_bytes())
    bpe = rules["model"]
    bpe["vocab"] = {token: index for token, index in bpe["vocab"].items() if index < QUICK_TOKENS}
    bpe["merges"] = [pair for pair in bpe["merges"] if "".join(pair) in bpe["vocab"]]
    (folder / "tokenizer.json").write_text(json.dumps(rules))
    return folder


def pytest_collection_modifyitems(items):
    """The quick files go last, so that no worker is left to finish a long one alone."""
    items.sort(key=lambda item: not QUICK_FOLDERS.isdisjoint(item.nodeid.split("/")[1:2]))


def pytest_runtest_setup(item):
    # Training and sweeps collect garbage, and would each time walk all that has been imported.
    gc.collect(1)
    gc.freeze()
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")
