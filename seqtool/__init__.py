"""Check batches, measure perplexity, score log-probs and fine-tune causal language models.

The public API is `__all__`; submodules are private. A name is imported when it is first used.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from seqtool.collate.collators import Collator as Collator
    from seqtool.collate.collators import PackedCollator as PackedCollator
    from seqtool.collate.collators import PaddedCollator as PaddedCollator
    from seqtool.collate.collators import PreferenceCollator as PreferenceCollator
    from seqtool.collate.collators import ServingCollator as ServingCollator
    from seqtool.collate.collators import TrainingCollator as TrainingCollator
    from seqtool.collate.collators import VisionCollator as VisionCollator
    from seqtool.collate.dataloader import make_dataloader as make_dataloader
    from seqtool.collate.log_probs import action_log_probs as action_log_probs
    from seqtool.collate.log_probs import log_probs_from_logits as log_probs_from_logits
    from seqtool.collate.tensors import bind_batch as bind_batch
    from seqtool.collate.tensors import compress_masks as compress_masks
    from seqtool.collate.tensors import masked_mean as masked_mean
    from seqtool.collate.tensors import masked_sum as masked_sum
    from seqtool.collate.tensors import restore_masks as restore_masks
    from seqtool.collate.tensors import unbind_batch as unbind_batch
    from seqtool.collate.tensors import with_defaults as with_defaults
    from seqtool.commands.check_batches import check_batches as check_batches
    from seqtool.data.chat.harmony import parse_harmony as parse_harmony
    from seqtool.data.chat.harmony import split_harmony as split_harmony
    from seqtool.drafts import load_features as load_features
    from seqtool.engine.head.tiled import token_log_probs as token_log_probs
    from seqtool.errors import ConfigError as ConfigError
    from seqtool.errors import DataError as DataError
    from seqtool.errors import RunError as RunError
    from seqtool.errors import SeqtoolError as SeqtoolError
    from seqtool.figures import Figure as Figure
    from seqtool.regions.collator import RegionCollator as RegionCollator
    from seqtool.runtime.jsonl import append_jsonl as append_jsonl
    from seqtool.scoring.scorer import Scorer as Scorer
    from seqtool.training.objectives import Objective as Objective
    from seqtool.training.objectives import PartInfo as PartInfo
    from seqtool.training.objectives import Step as Step
    from seqtool.training.objectives import Targets as Targets

_MODULES = {
    "collate.collators": "Collator PackedCollator PaddedCollator PreferenceCollator "
    "ServingCollator TrainingCollator VisionCollator",
    "collate.dataloader": "make_dataloader",
    "collate.log_probs": "action_log_probs log_probs_from_logits",
    "collate.tensors": "bind_batch compress_masks masked_mean masked_sum restore_masks "
    "unbind_batch with_defaults",
    "commands.check_batches": "check_batches",
    "data.chat.harmony": "parse_harmony split_harmony",
    "drafts": "load_features",
    "engine.head.tiled": "token_log_probs",
    "errors": "ConfigError DataError RunError SeqtoolError",
    "figures": "Figure",
    "regions.collator": "RegionCollator",
    "runtime.jsonl": "append_jsonl",
    "scoring.scorer": "Scorer",
    "training.objectives": "Objective PartInfo Step Targets",
}
_HOME = {name: module for module, names in _MODULES.items() for name in names.split()}

__all__ = sorted(_HOME)


def __getattr__(name: str) -> Any:
    if name not in _HOME:
        raise AttributeError(f"module 'seqtool' has no attribute '{name}'")
    return getattr(import_module(f"seqtool.{_HOME[name]}"), name)


def __dir__() -> list[str]:
    return __all__
