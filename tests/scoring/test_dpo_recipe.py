"""The manual's recipe for TRL's DPOTrainer takes the stock trainer's steps."""

import pytest
from accelerate.state import AcceleratorState
from trl import DPOTrainer

from scripts.parity.dpo_recipe import STEPS, manual_trainer, trained
from tests import field


@pytest.fixture(autouse=True)
def no_state_is_left(monkeypatch):
    """accelerate keeps a process's precision in a class, and in the environment."""
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


# TRL's defaults are bf16 and activation checkpointing.
@pytest.mark.parametrize(("bf16", "lora", "allowed"), [(False, False, 1e-5), (True, True, 5e-3)])
def test_the_losses_are_the_stock_trainers(tmp_path, bf16, lora, allowed):
    model = str(field.models() / "base")
    ours, stock = (
        trained(kind, model, tmp_path, lora, bf16=bf16, learning_rate=1e-2)
        for kind in (manual_trainer(), DPOTrainer)
    )
    found, expected = (
        [line["loss"] for line in trainer.state.log_history[:STEPS]] for trainer in (ours, stock)
    )
    assert found == pytest.approx(expected, abs=allowed)
    assert expected[0] - expected[-1] > 4 * allowed
    assert {"packed", "shared_prefixes"} <= set(ours.scorer.fast_paths)
