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
from seqtool.types import IGNORE_INDEX, Batch, Example, Row, TokenizerInfo
from seqtool.users_code import loading_target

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
Blame = tuple[Fault, Sequence[Member]]  # `fault.member` counts within these members.
Collated = tuple[Sequence[Member], Grid]  # a collator's batch, and the members in it


class Collation:
    """A collation is one collate function, with the convention in which it takes its samples."""

    def __init__(
        self,
        config: CollatorConfig,
        vocabulary: TokenizerInfo,
        sp_degree: int,
        read_sample: ReadSample | None = None,
    ) -> None:
        self.name = config.name
        self.is_users = config._target_ is not None
        self.sp_degree = sp_degree
        self.vocabulary_size = vocabulary.size
        self.read_sample = read_sample
        self.collate: Callable[[list[Any]], Any]
        if config._target_ is None:
            self.collate = _PUBLIC[config.name](sp_degree=sp_degree)
        else:
            self.collate = _users_function(
                config._target_, config.args, vocabulary.tokenizer, sp_degree
            )

    def run(
        self, members: Sequence[Member], engine_batch: Batch
    ) -> tuple[list[Blame], Collated | None]:
        """Collate the members. Return the faults, and the batch to show if it can be read."""
        # The sides are keyed by the prefix that their fields have in the collated batch.
        sides: dict[str, Sequence[Member]]
        samples: list[dict[str, Any]]
        if self.name == "preference":
            chosen, rejected = _pair_up(members)
            sides = {"chosen_": chosen, "rejected_": rejected}
            samples = [
                {"chosen": self._sample(first), "rejected": self._sample(second)}
                for first, second in zip(chosen, rejected, strict=True)
            ]
        else:
            sides = {"": members}
            samples = [self._sample(member) for member in members]
        try:
            batch = self._collated(samples)
        except Exception as error:  # The user's code may raise anything.
            return [(Fault("collate-error", f"{type(error).__name__}: {error}"), members)], None

        blames: list[Blame] = []
        collated_sides: list[Collated | None] = []
        for prefix, side in sides.items():
            examples = [member.example for member in side]
            grid, faults = inspect_collated(
                batch,
                examples,
                self.sp_degree,
                self.vocabulary_size,
                prefix,
                needs_targets=self.name != "serving",
            )
            blames += [(fault, side) for fault in faults]
            collated_sides.append(None if grid is None else (side, grid))
        shown = collated_sides[0]
        if shown is not None:
            blames += [(fault, members) for fault in _image_faults(batch, engine_batch)]
        return blames, shown

    def _collated(self, samples: list[dict[str, Any]]) -> Any:
        try:
            # The function gets copies, so that the samples are intact for a second try.
            return self.collate([dict(sample) for sample in samples])
        except ValueError:
            if self.name == "auto":
                # transformers' collators make a tensor of every key, but pad only their own.
                bare = [_without_foreign_keys(sample) for sample in samples]
                with suppress(Exception):  # The first error says more.
                    return self.collate(bare)
            raise

    def _sample(self, member: Member) -> dict[str, Any]:
        if self.read_sample is not None:
            return self.read_sample(member.record.row)
        tokens = member.example.tokens
        targets = member.example.targets.astype(np.int64)
        values: dict[str, Any] = {
            "tokens": tokens,
            "input_ids": tokens,
            "masks": targets,
            "loss_mask": targets,
            "attention_mask": np.ones_like(tokens),
            "labels": np.where(targets, tokens, IGNORE_INDEX),
        }
        sample: dict[str, Any] = {}
        for key in _SAMPLE_KEYS.get(self.name, ("tokens", "masks")):
            # A user's function gets lists, as from a `datasets` data set.
            sample[key] = values[key].tolist() if self.is_users else values[key]
        return sample | (member.example.images or {})


def _without_foreign_keys(sample: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in sample.items() if key not in _FOREIGN}


def _pair_up(members: Sequence[Member]) -> tuple[list[Member], list[Member]]:
    """Return the chosen and the rejected side of each pair that has a side among `members`.

    The planner batches sides by length, so a member's other side may be in another batch.
    """
    pairs: dict[tuple[Example, Example], tuple[Member, Member]] = {}
    for member in members:
        example = member.example
        record = member.record
        window = next(
            part.examples.index(example) for part in record.parts if example in part.examples
        )
        # A side that is absent (an empty one, or rejected in evaluation) has its twin stand in.
        chosen = _first_with_tokens(record.parts[0].examples[window:], default=example)
        rejected = _first_with_tokens(record.parts[-1].examples[window:], default=example)
        by_example = {sibling.example: sibling for sibling in members_of(record, member.dataset)}
        pairs[chosen, rejected] = by_example[chosen], by_example[rejected]
    return [pair[0] for pair in pairs.values()], [pair[1] for pair in pairs.values()]


def _first_with_tokens(examples: Sequence[Example], default: Example) -> Example:
    for example in examples:
        if len(example.tokens):
            return example
    return default


def _image_faults(batch: Any, engine_batch: Batch) -> list[Fault]:
    faults: list[Fault] = []
    for name, expected in engine_batch.images.items():
        actual = batch.get(name)
        if not torch.is_tensor(actual) or not torch.equal(
            actual.cpu().to(expected.dtype), expected
        ):
            detail = f"{name} is missing, or differs from the engine's"
            faults.append(Fault("batch-mismatch", detail))
    return faults


def _users_function(
    target: str, args: dict[str, Any], tokenizer: Any, sp_degree: int
) -> Callable[[list[Any]], Any]:
    """Load a function as it is, or make a class with `args` and the settings that it asks for."""
    with loading_target("collator._target_", target, "function") as loaded:
        is_class = inspect.isclass(loaded)
        if is_class:
            offered = {"tokenizer": tokenizer, "pad_id": _pad_id(tokenizer), "sp_degree": sp_degree}
            wanted = inspect.signature(loaded).parameters
            keywords = {name: value for name, value in offered.items() if name in wanted}
            loaded = loaded(**keywords | args)
    if args and not is_class:
        raise ConfigError(f"collator.args are keywords for a class, and {target} is not one.")
    if not callable(loaded):
        raise ConfigError(f"collator._target_={target} is not a function or a class to call.")
    function: Callable[[list[Any]], Any] = loaded
    return function


def _pad_id(tokenizer: Any) -> Any:
    for name in ("pad_token_id", "eos_token_id"):
        token_id = getattr(tokenizer, name, None)
        if token_id is not None:
            return token_id
    return 0
