"""Read a run's data once before it is scored, to size a stored reference or to check against it.

Both need the tokens, which the pass that hashes the rows does not make. Both must also be known
before any scoring, so that a run which cannot finish stops at once. A run that repeats the data and
the settings of its reference needs no check.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from seqtool.config.fields import Command
from seqtool.data.loader import Loader
from seqtool.errors import DataError
from seqtool.models.stored_reference import StoredReference
from seqtool.prepare.attempt import Attempt
from seqtool.prepare.provenance import settings_with_tokenizer
from seqtool.prepare.setup import Setup
from seqtool.report.progress import reading
from seqtool.runs.matching import stored_token_settings
from seqtool.runtime.world import World
from seqtool.types import EncodedRecord, Example

_TOKENISING_LIBRARIES = ("seqtool", "transformers", "tokenizers")


def scored_examples(loader: Loader, world: World) -> Iterator[tuple[EncodedRecord, Example]]:
    """Yield each example with targets in this rank's share of the data, with its record."""
    with reading(world, f"reading {loader.name}") as progress:
        for block in loader.own_blocks(world, progress):
            for record in block:
                if record.error is not None:
                    continue
                for example in record.examples():
                    if example.num_targets:
                        yield record, example


def check_data_is_stored(
    stored: StoredReference, attempt: Attempt, setup: Setup, loaders: Sequence[Loader]
) -> None:
    """Refuse data of which the reference lacks an example. Every rank calls this."""
    known_settings = _settings_known_to_be_stored(stored, attempt, setup)
    for loader in loaders:
        settings = settings_with_tokenizer(attempt.described_inputs, loader.name)
        if settings not in known_settings:
            setup.world.on_each(partial(_check_share, stored, loader, settings, setup.world))


def _settings_known_to_be_stored(
    stored: StoredReference, attempt: Attempt, setup: Setup
) -> list[dict[str, Any]]:
    """List the token settings under which this run would make just the reference's examples."""
    # Each command scores other parts of a record, and draft features leave some records out.
    if stored.command != str(attempt.folder.command) or stored.settings.get("score.hidden_states"):
        return []
    if setup.vocabulary.processor is not None:  # No setting says how it prepares an image.
        return []
    versions = attempt.described_inputs["versions"]
    if any(stored.versions[name] != versions[name] for name in _TOKENISING_LIBRARIES):
        return []
    return [stored_token_settings(stored.model, data) for data in stored.data.values()]


def _check_share(
    stored: StoredReference, loader: Loader, settings: dict[str, Any], world: World
) -> None:
    inputs = stored.open_inputs()
    for record, example in scored_examples(loader, world):
        if inputs.holds(example):
            continue
        if record.shape == "pair" and len(record.parts) > 1:
            check_has_both_sides(stored, record.row.place)
        raise stored.lacks(record.row.place, loader.name, settings, is_training=False)


def check_has_both_sides(stored: StoredReference, place: str) -> None:
    """Refuse a reference that cannot have both sides of the pair at `place`."""
    if stored.command == str(Command.EVAL_PPL):
        raise DataError(
            f"{place}: eval-ppl wrote the stored reference in {stored.folder}, so it has only a "
            "pair's chosen side. Write it with score-logprobs."
        )
