"""`seqtool.check_batches`: collate-check for another trainer's batches, called from Python."""

from __future__ import annotations

import copy
import random
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from typing import Any

import numpy as np
import torch

from seqtool.audit.batches import TrainerAudit
from seqtool.errors import ConfigError
from seqtool.messages import warn
from seqtool.report.collate_check import batches_views
from seqtool.report.console.render import print_views


def check_batches(
    dataloader: Iterable[Any], tokenizer: Any, *, limit: int | None = 1000, show: int = 1
) -> dict[str, Any]:
    """Audit what a trainer's batches teach, and return `passed`, `findings` and `stats`.

    It reads the first `limit` batches, or with None all. It prints the masks of the first `show`
    and then the findings, or with 0 nothing. Raises DataError for a batch that it cannot read.
    """
    if limit is not None and limit < 1:
        raise ConfigError(f"limit must be at least 1 batch, or None for all, not {limit}.")
    tokenizer = _text_tokenizer(tokenizer)
    if isinstance(dataloader, Mapping):  # This is one batch by itself.
        dataloader = [dataloader]

    audit = TrainerAudit(tokenizer, int(show))
    if tokenizer.chat_template and not audit.token_rules.knows_turns and not show:
        warn("The chat template gives its turns no headers, so prompt-target cannot be checked.")
    with _shuffling_kept(dataloader):
        for batch in islice(dataloader, limit):
            audit.add(batch)
    summary = audit.summary()

    if show:
        print_views(batches_views(summary, tokenizer, limit, audit.token_rules.knows_turns))
    passed = not summary.count("error")
    return {"passed": passed, "findings": summary.findings, "stats": summary.stats}


@contextmanager
def _shuffling_kept(dataloader: Any) -> Iterator[None]:
    """Put back what a pass over the loader advances, so that training goes as it would have."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    generators = [torch.default_generator, *_generators(dataloader)]
    states = [generator.get_state() for generator in generators]
    # accelerate's loaders count their passes, and seed the shuffle with that count.
    epoch = getattr(dataloader, "iteration", None)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)
        if isinstance(epoch, int) and hasattr(dataloader, "set_epoch"):
            dataloader.set_epoch(epoch)


def _generators(owner: Any) -> Iterator[torch.Generator]:
    """Yield the generators of a loader or sampler, and of the samplers inside it."""
    generator = getattr(owner, "generator", None)
    if isinstance(generator, torch.Generator):
        yield generator
    for name in ("sampler", "batch_sampler"):
        if getattr(owner, name, None) is not None:
            yield from _generators(getattr(owner, name))


def _text_tokenizer(processor: Any) -> Any:
    """Return a tokenizer as it is, or a processor's own with the processor's chat template."""
    if hasattr(processor, "all_special_ids"):
        return processor
    if not hasattr(getattr(processor, "tokenizer", None), "all_special_ids"):
        raise ConfigError(
            f"check_batches needs the trainer's tokenizer, not a {type(processor).__name__}."
        )
    tokenizer = copy.copy(processor.tokenizer)
    tokenizer.chat_template = getattr(processor, "chat_template", None) or tokenizer.chat_template
    return tokenizer
