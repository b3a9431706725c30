"""Run lm-eval's `hf` model on the sample tasks, and keep its files."""

import json
import shutil
import sys
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

from lm_eval.__main__ import cli_evaluate

from scripts.parity.sample_tasks import NAMES, write_tasks
from tests.lm_eval_files import RUNS

shutil.rmtree(RUNS, ignore_errors=True)
with TemporaryDirectory() as scratch, chdir(scratch):
    write_tasks(Path())
    for model in ("distilbert/distilgpt2", "openai-community/gpt2"):
        sys.argv = ["lm-eval", "--model", "hf", "--model_args", f"pretrained={model}"]
        sys.argv += ["--include_path", ".", "--tasks", ",".join(NAMES), "--limit", "10"]
        sys.argv += ["--device", "cpu", "--batch_size", "10"]
        sys.argv += ["--log_samples", "--output_path", str(RUNS)]
        cli_evaluate()

# Only what describes the machine is taken out.
for path in RUNS.rglob("results_*.json"):
    results = json.loads(path.read_text().replace(f"{scratch}/", ""))
    results["pretty_env_info"] = ""
    path.write_text(json.dumps(results, indent=2, ensure_ascii=False))
