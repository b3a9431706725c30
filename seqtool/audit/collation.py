"""Run the chosen public collator, or the user's own function, on a planned batch."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from seqtool.audit.invariants import inspect_collated
from seqtool.audit.rules import Fault
from seqtool.audit.view import Grid, Member, members_of
from seqtool.collate import collators
from seqtool.config import CollatorConfig
from seqtool.errors import ConfigError
from seqtool.runtime.users_code import loading_target
from seqtool.types import IGNORE_INDEX, Batch, Example, Row, TokenizerInfo

_PUBLIC = {
    "packed": collators.PackedCollator,
    "training": collators.TrainingCollator,
    "preference": collators.PreferenceCollator,
    "serving": collators.ServingCollator,
    "padded": collators.PaddedCollator,
    "vlm": collators.VisionCollator,
}
_PADDED_KEYS = ("input_ids", "attention_mask", "loss_mask")
_FOREIGN = ("tokens", "masks", "loss_mask")
_SAMPLE_KEYS = {
    "auto": ("tokens", "masks", *_PADDED_KEYS, "labels"),
    "padded": _PADDED_KEYS,
    "vlm": _PADDED_KEYS,
}

ReadSample = Callable[[Row], dict[str, Any]]  # for data that holds more than tokens and images
Blame = tuple[Fault, Sequence[Member]]  # `fault.member` counts within these members


class Collation:
    """One collate function, with the convention in which it takes its samples."""

    def __init__(
        self,
        config: CollatorConfig,
        vocabulary: TokenizerInfo,
        sp_degree: int,
        read_sample: ReadSample | None = None,
    ) -> None:
        self.name, self.own = config.name, config._target_ is not None
        self.sp_degree, self.vocabulary_size = sp_degree, vocabulary.size
        self.read_sample = read_sample
        self.collate: Callable[[list[Any]], Any]
        if config._target_ is None:
            self.collate = _PUBLIC[config.name](sp_degree=sp_degree)
        else:
            self.collate = _users_function(config._target_, vocabulary.tokenizer, sp_degree)

    def run(
        self, members: Sequence[Member], engines: Batch
    ) -> tuple[list[Blame], tuple[Sequence[Member], Grid] | None]:
        """The faults, and the batch to show if it can be read."""
        sides = _pair_up(members) if self.name == "preference" else {"": members}
        samples = [[self._sample(member) for member in side] for side in sides.values()]
        if self.name == "preference":
            samples[0] = [{"chosen": a, "rejected": b} for a, b in zip(*samples, strict=True)]
        try:
            batch = self._collated(samples[0])
        except Exception as error:  # the user's code may raise anything
            return [(Fault("collate-error", f"{type(error).__name__}: {error}"), members)], None

        blames: list[Blame] = []
        grids = []
        for prefix, side in sides.items():
            examples = [member.example for member in side]
            grid, faults = inspect_collated(
                batch,
                examples,
                self.sp_degree,
                self.vocabulary_size,
                prefix,
                self.name != "serving",
            )
            blames += [(fault, side) for fault in faults]
            grids.append((side, grid) if grid else None)
        if grids[0]:
            blames += [(fault, members) for fault in _image_faults(batch, engines)]
        return blames, grids[0]

    def _collated(self, samples: list[dict[str, Any]]) -> Any:
        try:
            return self.collate([dict(sample) for sample in samples])
        except ValueError:
            if self.name == "auto":
                # transformers' collators make a tensor of every key, but pad only their own.
                bare = [{k: v for k, v in s.items() if k not in _FOREIGN} for s in samples]
                with suppress(Exception):  # the first error says more
                    return self.collate(bare)
            raise

    def _sample(self, member: Member) -> dict[str, Any]:
        if self.read_sample is not None:
            return self.read_sample(member.record.row)
        tokens, targets = member.example.tokens, member.example.targets.astype(np.int64)
        values = {"tokens": tokens, "input_ids": tokens, "masks": targets, "loss_mask": targets}
        values |= {"attention_mask": np.ones_like(tokens)}
        values |= {"labels": np.where(targets, tokens, IGNORE_INDEX)}
        keys = _SAMPLE_KEYS.get(self.name, ("tokens", "masks"))
        # A user's function gets lists, as from a `datasets` data set.
        text = {key: values[key].tolist() if self.own else values[key] for key in keys}
        return text | (member.example.images or {})


def _pair_up(members: Sequence[Member]) -> dict[str, Sequence[Member]]:
    """The planner batches sides by length, so fetch each member's other side."""
    pairs: dict[tuple[Example, Example], tuple[Member, Member]] = {}
    for member in members:
        example, record = member.example, member.record
        window = next(p.examples.index(example) for p in record.parts if example in p.examples)
        # A side that is absent (an empty one, or rejected in evaluation) has its twin stand in.
        chosen, rejected = (
            next((other for other in part.examples[window:] if len(other.tokens)), example)
            for part in (record.parts[0], record.parts[-1])
        )
        named = {each.example: each for each in members_of(record, member.dataset)}
        pairs[chosen, rejected] = named[chosen], named[rejected]
    return dict(zip(("chosen_", "rejected_"), zip(*pairs.values(), strict=True), strict=True))


def _image_faults(batch: Any, engines: Batch) -> list[Fault]:
    return [
        Fault("batch-mismatch", f"{name} is missing, or differs from the engine's")
        for name, expected in engines.images.items()
        if not torch.is_tensor(batch.get(name))
        or not torch.equal(batch[name].cpu().to(expected.dtype), expected)
    ]


def _users_function(target: str, tokenizer: Any, sp_degree: int) -> Callable[[list[Any]], Any]:
    """A function as it is, or a class made with those of our settings that it asks for."""
    with loading_target("collator._target_", target, "function") as found:
        if inspect.isclass(found):
            pads = (getattr(tokenizer, f"{name}_token_id", None) for name in ("pad", "eos"))
            pad_id = next((pad for pad in pads if pad is not None), 0)
            offered = {"tokenizer": tokenizer, "pad_id": pad_id, "sp_degree": sp_degree}
            wanted = inspect.signature(found).parameters
            found = found(**{name: value for name, value in offered.items() if name in wanted})
    if not callable(found):
        raise ConfigError(f"collator._target_={target} is not a function or a class to call.")
    function: Callable[[list[Any]], Any] = found
    return function
