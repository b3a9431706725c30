import subprocess
import sys

COMMANDS = ("collate_check", "compare", "eval_ppl", "eval_tasks", "score_logprobs", "train")
COMMANDS += ("export", "select")
HEAVY = {"datasets", "peft", "pyarrow", "seqtool.engine", "torch", "transformers", "wandb"}


def test_no_command_imports_a_heavy_library_before_it_needs_it():
    modules = ", ".join(f"seqtool.commands.{name}" for name in COMMANDS)
    program = f"import sys, {modules}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert "seqtool.report.progress" in loaded and not HEAVY.intersection(loaded)
