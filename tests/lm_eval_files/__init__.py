"""Two runs that the real lm-eval wrote. `python -m tests.lm_eval_files` writes them again."""

from pathlib import Path

RUNS = Path(__file__).parent / "runs"
