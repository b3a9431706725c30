"""The manual's own code for `Scorer.log_probs` in TRL's DPOTrainer, against the stock trainer."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from scripts.bench.inputs import MODELS, fetch_model, read_jsonl
from scripts.bench.processes import ROOT
from scripts.parity.checks import Check

STEPS = 3


def manual_trainer() -> Any:
    """Run the code block of docs/python.md, and return the class that it defines."""
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL)
    (block,) = [block for block in blocks if "DPOTrainer" in block]
    names: dict[str, Any] = {"__name__": __name__}
    exec(block, names)
    return names["PackedDPOTrainer"]


def trained(kind: Any, model: str, folder: Path, lora: bool = False, **settings: Any) -> Any:
    """Take steps of two micro-batches on the same four pairs, and return the trainer."""
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import PrinterCallback, set_seed
    from trl import DPOConfig

    set_seed(0)
    config = DPOConfig(
        str(folder),
        precompute_ref_log_probs=True,
        use_cpu=True,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        max_steps=STEPS,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **settings,
    )
    pairs = Dataset.from_list(read_jsonl(ROOT / "conf/samples/sample-pairs.jsonl")[:4])
    adapter = LoraConfig(task_type="CAUSAL_LM") if lora else None
    trainer = kind(model, args=config, train_dataset=pairs, peft_config=adapter)
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    return trainer


def recipe_losses(data: Path, scratch: Path) -> list[Check]:
    from trl import DPOTrainer

    model = str(fetch_model(MODELS["SmolLM2-135M"]))
    settings = {"bf16": False, "learning_rate": 2e-6, "model_init_kwargs": {"dtype": "float32"}}
    logs = []
    for kind in (manual_trainer(), DPOTrainer):
        logs.append(trained(kind, model, scratch, **settings).state.log_history[:STEPS])
    checks = []
    for step, (ours, stock) in enumerate(zip(*logs, strict=True), 1):
        checks.append(Check(f"step {step}, loss", ours["loss"], stock["loss"], 1e-4))
        norms = (ours["grad_norm"], stock["grad_norm"])
        checks.append(Check(f"step {step}, gradient norm", *norms, 1e-3, relative=True))
    return checks
