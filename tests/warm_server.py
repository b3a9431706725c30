"""What the server of `tests.ranks` does once, so that no rank which it forks has to."""

# ruff: noqa: E402
import gc
import os
from importlib import import_module
from pathlib import Path
from pkgutil import walk_packages
from tempfile import TemporaryDirectory
from unittest.mock import patch

gc.disable()  # Collections among the imports would take a second, and find almost nothing.

import torch
import transformers

import seqtool
from tests import cli
from tests.training import plain

LIBRARIES = [
    "peft",
    "pytest",
    "torch.distributed.fsdp",
    "transformers.models.gpt2.modeling_gpt2",
    "transformers.models.gpt_oss.modeling_gpt_oss",
]
PROGRAMS = ("seqtool.__main__", "seqtool.lm_eval")


def run_each_command(folder):
    """A first run takes twice as long as later ones. This one must leave no threads behind."""
    model = plain.save_model(folder / "model")
    data = cli.write_jsonl(folder / "pairs.jsonl", plain.pairs())
    for name in ("score-logprobs", "eval-ppl", "train"):
        cli.command_line(name, f"model={model}", f"data={data}", f"output.dir={folder / name}")
    # An adapter makes peft import bitsandbytes, which takes longer than a run.
    cli.seqtool(*plain.arguments(model, data, folder / "lora", "train.lora.rank=2"))


own = [module.name for module in walk_packages(seqtool.__path__, "seqtool.")]
for name in [*LIBRARIES, *(name for name in own if name not in PROGRAMS)]:
    import_module(name)
gc.freeze()
gc.enable()
# As the command line would, had it come before the import.
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

if not torch.cuda.device_count():  # CUDA cannot be used after a fork, once it has started
    torch.set_num_threads(1)
    with (
        TemporaryDirectory() as scratch,
        patch.dict(os.environ, TOKENIZERS_PARALLELISM="false"),
        patch("seqtool.cli.job.reuse_freed_memory"),  # some ranks measure their memory
    ):
        run_each_command(Path(scratch))

gc.freeze()  # or each collection in a rank would walk, and so copy, all of this
