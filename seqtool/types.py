"""What travels between the layers.

    file -> Row -> EncodedRecord (Parts of Examples) -> Batch -> TokenScores -> ScoredRecord

Targets are unshifted everywhere: `targets[i]` says that token i is scored, given the tokens
before it. The one shift happens where a Batch is built.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from torch import Tensor

IGNORE_INDEX = -100

Ints = NDArray[np.int64]
Bools = NDArray[np.bool_]
Floats = NDArray[np.float32]

# A "batch" is another trainer's, saved as one row. Only collate-check takes it.
Shape = Literal["text", "completion", "group", "pair", "chat", "tokens", "rollout", "item", "batch"]
# `eval` reads a pair's chosen side alone; `train` also ends text with EOS and cuts from the right.
Purpose = Literal["score", "eval", "train"]


class NotRead(Enum):
    """Stands for a cell of a Parquet or Arrow column that nothing uses, and that was skipped."""

    CELL = "not read"


class WordRow(NamedTuple):
    """One of the input rows that `data.join_by` has made a text of."""

    word: str  # as it stands in the text; "" for an empty cell
    cells: dict[str, Any]
    is_repeat: bool = False  # It is another row for the word before it, such as another reader's.


@dataclass(slots=True)
class Row:
    """One input record as its file has it, or the reason why it could not be read."""

    index: int  # from 0, across all the files of a data set
    place: str  # for messages, such as "chats.jsonl, line 12"
    fields: dict[str, Any]
    error: str | None = None
    folder: Path | None = None  # what relative image paths start from
    size: int = 0  # roughly its bytes, to bound the look-ahead
    words: list[WordRow] | None = field(default=None, kw_only=True)  # under `data.join_by`


@dataclass(slots=True)
class TokenizerInfo:
    """All that tokenising needs to know of a model. Loading it loads no weights."""

    tokenizer: Any  # None where only token ids can be scored
    size: int  # rows of the model's embedding: ids from here on are out of range
    context: int | None  # most positions the model takes; None where it states no limit
    processor: Any = None  # a vision-language model's processor
    trained_window: int | None = None  # the window that a model was pretrained at by `train`


@dataclass(slots=True, eq=False)
class TokenizedSequence:
    """All n tokens of one part, however many the model takes."""

    tokens: Ints  # [n]
    targets: Bools  # [n], False at 0
    text: str | None = None  # None for bare token ids
    size: tuple[int, int] | None = None  # bytes and words of the targets' text, if known yet
    added: int = 0  # how many tokens were put before those of `text`
    head: int = 0  # how many leading tokens (BOS) stay when the context after them is cut
    stops: tuple[int, ...] = ()  # positions of the scored tokens that end a reply or a document
    offsets: Ints | None = None  # [n, 2] into `text`
    channels: list[str] | None = None  # [n]
    sampler_logprobs: Floats | None = None  # [n]
    images: dict[str, Tensor] | None = None
    image_tokens: Bools | None = None  # [n]
    weights: Floats | None = None  # [n] in training, what each target counts for; None: all 1


class Continuation(TokenizedSequence):
    """`prompt` and then `rest`, joined only while they are read, so a group holds its prompt once.

    No token of `prompt` is a target. The offsets of both index the joined text.
    """

    __slots__ = ("prompt", "rest")

    def __init__(self, prompt: TokenizedSequence, rest: TokenizedSequence) -> None:
        self.prompt = prompt
        self.rest = rest
        self.size = rest.size
        self.added = prompt.added
        self.head = rest.head
        self.stops = tuple(len(prompt.tokens) + stop for stop in rest.stops)
        self.channels = self.images = self.image_tokens = self.weights = None

    @property
    def tokens(self) -> Ints:  # type: ignore[override]
        return self._joined("tokens")

    @property
    def targets(self) -> Bools:  # type: ignore[override]
        return self._joined("targets")

    @property
    def offsets(self) -> Ints | None:  # type: ignore[override]
        return None if self.rest.offsets is None else self._joined("offsets")

    @property
    def text(self) -> str | None:  # type: ignore[override]
        return None if self.rest.text is None else f"{self.prompt.text}{self.rest.text}"

    @property
    def sampler_logprobs(self) -> Floats | None:  # type: ignore[override]
        logprobs = self.rest.sampler_logprobs
        if logprobs is None:
            return None
        return np.pad(logprobs, (len(self.prompt.tokens), 0))

    def _joined(self, name: str) -> NDArray[Any]:
        joined = np.concatenate([getattr(self.prompt, name), getattr(self.rest, name)])
        joined.flags.writeable = False  # a change would be lost with this copy
        return joined


@dataclass(slots=True, eq=False)
class Example:
    """One sequence that fits the model. Its last token is only a target, and is never fed."""

    tokens: Ints  # [n]
    targets: Bools  # [n], False at 0
    # The processor's tensors. One named `*token_type_ids` is [n]; the rest are per image or patch.
    images: dict[str, Tensor] | None = None
    columns: dict[str, Floats] | None = None  # an objective's, each with a value for every target
    continues: bool | None = None  # its first target directly follows the example before's last
    next_token: int | None = None  # where it is cut from a longer sequence, what follows its end
    # It only asks the model whether a word has ended, so a stored reference does not hold it.
    is_word_end: bool | None = None

    @property
    def num_targets(self) -> int:
        return self.targets.tobytes().count(1)  # on a short row, numpy's call costs 3 times more


@dataclass(slots=True, eq=False)
class Part:
    """One thing that gets a score: a document, a chat, a completion or a side of a pair.

    It has several examples when it is cut into windows, packs documents, or is a chat rendered
    reply by reply. Their targets, in order, are the part's k targets. An example without targets
    may be kept for display; the engine never sees it.
    """

    examples: list[Example]
    num_bytes: int | None = None  # of the scored text; None for bare token ids
    num_words: int | None = None
    spans: Ints | None = None  # [k, 2] character spans, on request
    channels: list[str] | None = None  # [k] Harmony channel of each target
    sampler_logprobs: Floats | None = None  # [k] a rollout's own `action_log_probs`
    kept: Bools | None = None  # if a cut took targets: for each target before it, whether it stays
    weights: Floats | None = None  # [k] in training, its record's weight times its turn's; None: 1
    by_reply: bool | None = None  # its examples are one chat's replies, which share their history
    replies: list[int] | None = None  # if so, the reply that each example ends with, from 1

    @property
    def num_targets(self) -> int:
        if len(self.examples) == 1:
            return self.examples[0].num_targets
        return sum(example.num_targets for example in self.examples)

    def target_ids(self) -> Ints:
        """Return the ids [k] of the scored tokens."""
        if len(self.examples) == 1:
            return self.examples[0].tokens[self.examples[0].targets]
        ids = (example.tokens[example.targets] for example in self.examples)
        return np.concatenate([np.empty(0, np.int64), *ids])

    def tokens_hash(self) -> str:
        """Hash the tokens and which of them are targets. Files store this: never change it."""
        digest = hashlib.blake2b(digest_size=8)
        for example in self.examples:
            digest.update(len(example.tokens).to_bytes(8, "little"))
            digest.update(np.asarray(example.tokens, "<i8").tobytes())
            digest.update(example.targets.tobytes())
        return digest.hexdigest()


@dataclass(slots=True, eq=False)
class EncodedRecord:
    """A tokenised record, or with `error` set, the reason why there is none."""

    row: Row
    shape: Shape | None = None
    # A pair has two (chosen first; one under purpose `eval`), a group one for each completion.
    parts: list[Part] = field(default_factory=list)
    label: int | None = None  # a group's right completion
    flags: dict[str, str] = field(default_factory=dict)  # a collate-check rule's name -> detail
    error: str | None = None
    stop_ids: tuple[int, ...] = ()  # in training: the tokens that end its replies or documents
    weight: float | None = None  # in training: the row's own, which its parts' `weights` include
    prompt_ids: Ints | None = None  # the prompt, where a token row itself says where it ends

    def examples(self) -> Iterator[Example]:
        return (example for part in self.parts for example in part.examples)

    def tokens_hash(self) -> str:
        """Hash the tokens and targets of all parts. Files store this: never change it."""
        if len(self.parts) == 1:
            return self.parts[0].tokens_hash()
        hashes = "".join(part.tokens_hash() for part in self.parts)
        return hashlib.blake2b(hashes.encode(), digest_size=8).hexdigest()

    def placed_examples(self) -> Iterator[tuple[Example, int, int]]:
        """Yield each example, its part's index, and a number that `example_name` puts in words."""
        for index, part in enumerate(self.parts):
            first_number = 1 if len(part.examples) > 1 else 0
            for window, example in enumerate(part.examples, first_number):
                if part.replies:
                    yield example, index, -part.replies[window - 1]
                else:
                    yield example, index, window

    def part_name(self, part: int) -> str:
        """Return what follows a row's number to name one of its parts, such as ", rejected"."""
        if self.shape == "pair":
            side = ("chosen", "rejected")[part]
            return f", {side}"
        if len(self.parts) <= 1:
            return ""
        if self.shape == "item":
            mark = " (right)" if part == self.label else ""
            return f", choice {part}{mark}"
        if self.shape is None:  # Region captions have no shape.
            return f", region {part}"
        return f", completion {part}"


def lowest_limit(*limits: int | None) -> int | None:
    """Return the lowest of some limits on a length, among which None stands for no limit."""
    return min((limit for limit in limits if limit), default=None)


def example_name(number: int) -> str:
    """Return what follows a part's name to name one of its examples.

    Windows count up from 1 and replies down from -1. A lone example is 0, and needs no name.
    """
    if number > 0:
        return f", window {number}"
    if number < 0:
        return f", reply {-number}"
    return ""


@dataclass(slots=True, eq=False)
class Batch:
    """The engine's input: B rows of T positions, packed (B is 1) or padded.

    A packed row is a prefix tree laid out depth first, so position j is visible to position i
    exactly when `j <= i < visible_until[j]`.
    """

    input_ids: Tensor  # [B, T]
    position_ids: Tensor  # [B, T]
    # The head's work, already shifted: flat position `sources[u]` predicts `target_ids[u]`.
    sources: Tensor  # [U] ascending
    target_ids: Tensor  # [U]
    target_slots: Tensor  # [N] the examples' targets in order, as indices into the U above
    target_counts: list[int]  # how many of the N each example has
    paths: list[Ints]  # for each example, the flat position of each token that is fed
    visible_until: Ints | None = None  # [T], packed only
    attention_mask: Tensor | None = None  # [B, T], padded only
    images: dict[str, Tensor] = field(default_factory=dict)  # further inputs of the model
    reference_inputs: Tensor | None = None  # [U, H] what the head of a stored reference takes


@dataclass(slots=True, eq=False)
class GlobalBatch:
    """The P items of one step over all ranks, as E examples."""

    items: Ints  # [P] in the training set
    examples: list[Example]
    numbers: Ints  # [E] each example's number in the training set
    owners: Ints  # [E] which of the P items it belongs to, ascending
    sides: Ints  # [E] which part of that item it belongs to
    bundles: Ints  # [E] ascending, and equal for the examples that one term of the loss needs

    @property
    def num_targets(self) -> int:
        return sum(example.num_targets for example in self.examples)


def total(values: NDArray[Any]) -> float:
    """Sum the values in fp64."""
    return float(np.add.reduce(values, None, np.float64))


def all_true(hits: Bools) -> bool:
    """Say whether there are hits, all true. On a short array `all` is several times slower."""
    return len(hits) > 0 and 0 not in hits.tobytes()


@dataclass(frozen=True)
class ScoreColumn:
    """One array of TokenScores, and all that the journal, the lines and the summary need of it."""

    dtype: str  # in the journal
    line: dict[str, Callable[[NDArray[Any]], Any]]  # its keys in scores.jsonl, from a part's values
    top_k: bool = False  # [k, top_k] rather than [k]
    mean: str | None = None  # the key of its mean over all targets, in the summary and in FIGURES
    # Given the head's RowSummary of n targets and its Request: [n], or None if not asked for.
    # A column that needs more than that of each tile is made in the head's own loop.
    compute: Callable[[Any, Any], Tensor | None] | None = None
    table: str | None = None  # its column in a table of tokens

    @property
    def list_key(self) -> str | None:
        """The key under which scores.jsonl has the column's value for each target, if it does."""
        for key, to_json in self.line.items():
            if to_json is _listed:
                return key
        return None


_listed = np.ndarray.tolist
# The journal knows a column by its place here, so a new one goes at the end. If it needs whole
# tiles of logits, TiledHead computes it, and `FusedHead.score` must pass such requests on.
SCORE_COLUMNS = {
    "logprobs": ScoreColumn("<f4", {"logprob": total, "token_logprobs": _listed}, table="logprob"),
    "greedy": ScoreColumn("?", {"greedy": all_true, "token_greedy": _listed}, table="greedy"),
    "entropy": ScoreColumn(
        "<f4",
        {"token_entropy": _listed},
        mean="mean_entropy",
        table="entropy",
    ),
    "top_ids": ScoreColumn("<i8", {"top_ids": _listed}, top_k=True),
    "top_logprobs": ScoreColumn("<f4", {"top_logprobs": _listed}, top_k=True),
    "reference_logprobs": ScoreColumn(
        "<f4",
        {"reference_logprob": total, "reference_token_logprobs": _listed},
        table="reference_logprob",
    ),
    "kl": ScoreColumn(
        "<f4",
        {"token_kl": _listed},
        mean="kl",
        table="kl",
    ),
    "top1_agrees": ScoreColumn(
        "?",
        {"top1_agreement": lambda agrees: float(agrees.mean()), "token_top1_agrees": _listed},
        mean="top1_agreement",
        table="top1_agrees",
    ),
    # For word surprisal: the log of the mass on tokens that end a word, and on those with no space.
    "boundary_logprobs": ScoreColumn("<f4", {}),
    "unspaced_logprobs": ScoreColumn("<f4", {}),
}


class TokenScores:
    """What the engine says of k targets: an attribute for each of SCORE_COLUMNS.

    All but `logprobs` and `greedy` (the target is the argmax) are None unless they were asked for.
    """

    # Every record is asked for these, and `__getattr__` is slow.
    reference_logprobs: Any = None
    kl: Any = None

    def __init__(self, logprobs: Floats, greedy: Bools, **others: NDArray[Any]) -> None:
        self.logprobs = logprobs
        self.greedy = greedy
        if others:
            vars(self).update(others)

    def __getattr__(self, name: str) -> Any:
        if name not in SCORE_COLUMNS:
            raise AttributeError(name)
        return None

    def arrays(self) -> dict[str, NDArray[Any]]:
        """Return the columns that are filled, in the order of SCORE_COLUMNS."""
        columns = vars(self)
        if len(columns) == 2:  # Usually there are only `logprobs` and `greedy`, in that order.
            return dict(columns)
        return {name: columns[name] for name in SCORE_COLUMNS if columns.get(name) is not None}

    @classmethod
    def join(cls, pieces: list[TokenScores]) -> TokenScores:
        """Concatenate the pieces, which all have the same columns."""
        if not pieces:
            return cls(np.empty(0, np.float32), np.empty(0, np.bool_))
        if len(pieces) == 1:
            return pieces[0]
        columns = {}
        for name in pieces[0].arrays():
            columns[name] = np.concatenate([getattr(piece, name) for piece in pieces])
        return cls(**columns)


@dataclass(slots=True, eq=False)
class ScoredRecord:
    """A record with one TokenScores for each part; with none if `encoded.error` is set."""

    encoded: EncodedRecord
    scores: list[TokenScores]


@dataclass(slots=True)
class Timing:
    """Where one pass over a data set spent its time. Work restored from a save is left out."""

    data_seconds: float = 0.0  # that the model waited for reading, tokenising and planning
    total_seconds: float = 0.0
    batches: int = 0
    tokens: int = 0  # targets
    sequences: int = 0  # examples
    ranks: int = 1


class Progress:
    """A listener that is told how reading, scoring or training goes. This one shows nothing."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        pass

    def advance(self, done: Mapping[str, Any]) -> None:
        """Take the figures of the work done since the last call, such as "records" or "tokens"."""
