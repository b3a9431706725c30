"""What the server of `tests.ranks` does once, so that no rank which it forks has to.

It runs no model: a fork would inherit neither that run's threads nor a working CUDA context.
"""

import gc
from importlib import import_module
from pkgutil import walk_packages

import seqtool
from tests import cli, quick_hydra

LIBRARIES = [
    "peft",
    "pytest",
    "torch._dynamo",
    "torch.distributed.checkpoint.state_dict",
    "torch.distributed.fsdp",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.gpt2.modeling_gpt2",
    "transformers.models.gpt_oss.modeling_gpt_oss",
    "transformers.models.llama.modeling_llama",
]
PROGRAMS = ("seqtool.__main__", "seqtool.lm_eval")

gc.disable()
own = [module.name for module in walk_packages(seqtool.__path__, "seqtool.")]
for name in [*LIBRARIES, *(name for name in own if name not in PROGRAMS)]:
    import_module(name)

# These fill the libraries' caches.
import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping("llama")
quick_hydra.install()
cli.seqtool("train", "seed=1", "--cfg", "job")

gc.freeze()  # or each collection in a rank would walk, and so copy, all of this
gc.enable()
