"""The held-out prompts of `train.samples`, which are read before any weights load."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from seqtool.config import ProtocolConfig, TrainConfig
from seqtool.data.records import ChatRecord
from seqtool.data.records.shapes import RecordReader
from seqtool.errors import ConfigError, counted
from seqtool.messages import warn
from seqtool.prepare.inputs import DataSet
from seqtool.prepare.setup import Setup
from seqtool.types import EncodedRecord, Example, Row

if TYPE_CHECKING:
    from torch import Tensor

_OPENING_TOKENS = 32  # Of a plain text, the model is given at most this many to go on from.
# A reply may be twice as long as the held-out one, within these bounds.
_LEAST_ROOM = 64
_MOST_ROOM = 512


@dataclass(frozen=True)
class Prompt:
    """A prompt is the start of one held-out record, in the tokens that validation scores."""

    dataset: str
    index: int  # of its record
    ids: list[int]
    images: dict[str, Tensor]  # the processor's tensors, of the whole record
    room: int  # the most tokens that a reply may have
    last_message: str | None  # of a chat, before the reply


def check_samples(train: TrainConfig) -> None:
    if train.samples and not train.valid:
        raise ConfigError(
            "train.samples takes its prompts from held-out data. Name some, as in "
            "train.valid.dev=dev.jsonl."
        )


def read_prompts(valid_sets: Sequence[DataSet], setup: Setup) -> list[Prompt]:
    """On rank 0: return the first `train.samples` different prompts, from each set in turn."""
    wanted = setup.config.train.samples
    prompts: list[Prompt] = []
    readers = [_distinct_prompts(data_set, setup) for data_set in valid_sets]
    while readers and len(prompts) < wanted:
        reader = readers.pop(0)
        prompt = next(reader, None)
        if prompt is not None:
            prompts.append(prompt)
            readers.append(reader)
    if len(prompts) < wanted:
        warn(
            f"Warning: train.samples={wanted}, but train.valid has only "
            f"{counted(len(prompts), 'prompt')} that the model can answer."
        )
    return prompts


def _distinct_prompts(data_set: DataSet, setup: Setup) -> Iterator[Prompt]:
    from seqtool.data.tokenize.encoder import Encoder

    # A prompt is neither joined to others nor cut to the length that training has room for.
    data = replace(data_set.data, max_length=None, truncate=None)
    protocol = ProtocolConfig(bos=setup.config.protocol.bos)
    vocabulary = replace(setup.vocabulary, trained_window=None)
    encoder = Encoder(vocabulary, data, protocol, "eval")
    reader = RecordReader(data)
    seen = set()
    for row in data_set.rows():
        (record,) = encoder.encode([row])
        prompt = _prompt_of(record, data_set.name, vocabulary.context)
        if prompt is None:
            continue
        # One question may be asked of many images.
        if tuple(prompt.ids) in seen and not prompt.images:
            continue
        seen.add(tuple(prompt.ids))
        yield replace(prompt, last_message=_last_message(reader, row))


def _prompt_of(record: EncodedRecord, dataset: str, context: int | None) -> Prompt | None:
    """Return what comes before a record's last reply, or the opening of a plain text."""
    example = _example_of(record)
    if example is None:
        return None
    targets = example.targets
    if record.shape == "text" or (record.shape == "tokens" and targets[1:].all()):
        length = min(_OPENING_TOKENS, (len(targets) + 1) // 2)
        room = _LEAST_ROOM
    elif "truncated" in record.flags:  # The model's context has no room for all of the prompt.
        return None
    else:
        (starts,) = np.nonzero(targets[1:] & ~targets[:-1])
        length = int(starts[-1]) + 1
        room = min(max(2 * int(targets[length:].sum()), _LEAST_ROOM), _MOST_ROOM)
    if context is not None:
        room = max(min(room, context - length), 1)
    ids = example.tokens[:length].tolist()
    return Prompt(dataset, record.row.index, ids, example.images or {}, room, None)


def _example_of(record: EncodedRecord) -> Example | None:
    if record.error is not None or not record.parts:
        return None
    part = record.parts[0]
    examples = (example for example in part.examples if example.num_targets)
    if part.by_reply:  # Each example ends with one of the chat's replies.
        examples = (example for example in reversed(part.examples) if example.num_targets)
    return next(examples, None)


def _last_message(reader: RecordReader, row: Row) -> str | None:
    """Return the text that a chat's last reply answers, which reads better than its template."""
    record = reader.read(row)
    if not isinstance(record, ChatRecord):
        return None
    messages = list(record.sides[0].messages)
    while messages and messages[-1]["role"] != "assistant":
        messages.pop()
    # A reply that is not scored leaves an earlier one to be answered.
    if len(messages) < 2 or messages[-2]["role"] != "user" or messages[-1].get("weight") == 0:
        return None
    content: Any = messages[-2]["content"]
    if isinstance(content, str):
        return content
    return " ".join(part.get("text", "[image]") for part in content)
