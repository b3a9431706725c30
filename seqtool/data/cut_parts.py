"""A part that holds its tokens once, and makes each window's arrays when they are read.

Held as arrays, the windows of `protocol.stride=1` would take a window's memory for every token, and
a group's examples a prompt's memory for every completion.
"""

from __future__ import annotations

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from numpy.typing import NDArray

from seqtool.types import Bools, Example, Floats, Ints, Part

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(slots=True, eq=False)
class Windows(Sequence[Example]):
    """W windows cover one sequence, whose tokens are `prompt` and then `tokens`."""

    prompt: Ints  # [p] context only; one array serves all the parts of a group
    tokens: Ints  # [n]
    scored: Bools  # [n] the targets of all windows
    head: Ints  # goes before each window that does not start the sequence
    bounds: array[int]  # [W * 3] each Window's start, first and end, from 0 to p + n
    images: dict[int, dict[str, Tensor] | None] = field(default_factory=dict)  # by window
    columns: dict[int, dict[str, Floats] | None] = field(default_factory=dict)  # by window

    def __len__(self) -> int:
        return len(self.bounds) // 3

    def __iter__(self) -> Iterator[Example]:
        return (_WindowExample(self, number) for number in range(len(self)))

    def __getitem__(self, index: Any) -> Any:
        numbers = range(len(self))[index]
        if isinstance(numbers, range):
            return [_WindowExample(self, number) for number in numbers]
        return _WindowExample(self, numbers)

    def as_arrays(self) -> list[Example]:
        """Make plain examples, which are quicker to read."""
        return [
            Example(
                self.tokens_of(number),
                self.targets_of(number),
                self.images.get(number),
                continues=self.continues(number),
                next_token=self.next_token(number),
            )
            for number in range(len(self))
        ]

    def bounds_of(self, number: int) -> array[int]:
        """Return a window's start, first target and end."""
        return self.bounds[3 * number : 3 * number + 3]

    def tokens_of(self, number: int) -> Ints:
        start, _, end = self.bounds_of(number)
        head = self.head if start else self.head[:0]
        rest = self._after_prompt(self.tokens, start, end)
        if len(head) or start < len(self.prompt):
            return np.concatenate([head, self.prompt[start:end], rest])
        return rest

    def targets_of(self, number: int) -> Bools:
        start, _, end = self.bounds_of(number)
        new = self.new_targets(number)
        targets = np.zeros(end - start + (len(self.head) if start else 0), np.bool_)
        targets[len(targets) - len(new) :] = new
        return targets

    def new_targets(self, number: int) -> Bools:
        """Return the end of a window's target mask. All that comes before it is context."""
        _, first, end = self.bounds_of(number)
        return self._after_prompt(self.scored, first, end)

    def continues(self, number: int) -> bool | None:
        """Give a window's `Example.continues`: True if it goes on with a run of targets."""
        if number == 0:
            return None
        _, first, _ = self.bounds_of(number)
        _, _, previous_end = self.bounds_of(number - 1)
        if first != previous_end:
            return None
        around_seam = self._after_prompt(self.scored, first - 1, first + 1)
        if around_seam.tolist() == [True, True]:
            return True
        return None

    def next_token(self, number: int) -> int | None:
        _, _, end = self.bounds_of(number)
        following = self._after_prompt(self.tokens, end, end + 1)
        if len(following):
            return int(following[0])
        return None

    def _after_prompt(self, values: NDArray[Any], start: int, end: int) -> NDArray[Any]:
        """Slice `values` [n] by positions in the whole sequence, less those in the prompt."""
        shift = len(self.prompt)
        return values[max(start - shift, 0) : max(end - shift, 0)]


class _WindowExample(Example):
    """A window example stands for one window, and equals every other that stands for it."""

    __slots__ = ("_number", "_windows")
    is_word_end = None

    def __init__(self, windows: Windows, number: int) -> None:
        self._windows = windows
        self._number = number

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _WindowExample):
            return False
        return other._windows is self._windows and other._number == self._number

    def __hash__(self) -> int:
        return hash((self._windows, self._number))

    def __reduce__(self) -> tuple[Any, ...]:
        return _WindowExample, (self._windows, self._number)

    @property
    def tokens(self) -> Ints:  # type: ignore[override]
        return self._windows.tokens_of(self._number)

    @property
    def targets(self) -> Bools:  # type: ignore[override]
        targets = self._windows.targets_of(self._number)
        targets.flags.writeable = False  # a change would be lost with this copy
        return targets

    @property
    def images(self) -> dict[str, Tensor] | None:  # type: ignore[override]
        return self._windows.images.get(self._number)

    @property
    def continues(self) -> bool | None:  # type: ignore[override]
        return self._windows.continues(self._number)

    @property
    def next_token(self) -> int | None:  # type: ignore[override]
        return self._windows.next_token(self._number)

    @property
    def columns(self) -> dict[str, Floats] | None:
        return self._windows.columns.get(self._number)

    @columns.setter
    def columns(self, columns: dict[str, Floats] | None) -> None:
        self._windows.columns[self._number] = columns

    @property
    def num_targets(self) -> int:
        return int(np.count_nonzero(self._windows.new_targets(self._number)))


class CutPart(Part):
    """The examples of a cut part can be read like a list, but not added to."""

    __slots__ = ()

    def __init__(self, windows: Windows) -> None:
        super().__init__(cast(list[Example], windows))

    @property
    def num_targets(self) -> int:
        return int(np.count_nonzero(cast(Windows, self.examples).scored))

    def target_ids(self) -> Ints:
        windows = cast(Windows, self.examples)
        return windows.tokens[windows.scored]


class JoinedPart(CutPart):
    """A joined part has the tokens of a long joined text in a file. Its scores go to files too."""

    __slots__ = ()
