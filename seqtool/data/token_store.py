"""Tokenised rows on disk, which one job of a sweep leaves for the next.

A record is found by a hash of its row and of all that tokenised it, so none can be stale. The file
has no name: it goes when the process ends, however that happens. Each rank keeps its own share.
"""

from __future__ import annotations

import io
import pickle
import shutil
import tempfile
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

import orjson
import xxhash

from seqtool.data.parcels import Parcel
from seqtool.types import EncodedRecord, Row, TokenizerInfo

Encode = Callable[[Sequence[Row]], list[EncodedRecord]]

_ROWS_A_SHELF = 1024
_TOKENIZER_FILES = ("*token*", "vocab*", "merges*", "*.model", "tekken.json", "*.py")
# Copies of one tokenizer differ in how they were loaded, and in how their last call cut and padded.
_IDLE_OPTIONS = (
    *("name_or_path", "is_local", "local_files_only", "_commit_hash", "max_length", "stride"),
    *("truncation_side", "truncation_strategy", "padding_side", "pad_to_multiple_of"),
    "pad_token_type_id",
)


class TokenStore:
    """A temporary file of tokenised blocks. Only their offsets stay in memory."""

    def __init__(self, folder: Path | None) -> None:
        """The file goes into `folder` if that exists, as the temporary folder may be in memory."""
        self._folder = folder
        self._file: IO[bytes] | None = None
        self._closed = False
        # Jobs may cut their blocks differently, so blocks are shelved by the rows that they hold.
        self._offsets: dict[tuple[str, int], list[int]] = defaultdict(list)
        self._lock = threading.Lock()  # a pass that failed may leave its reader running

    def find(self, key: str, rows: Sequence[Row]) -> dict[bytes, EncodedRecord]:
        """Records near `rows`, by their rows' digests. Each has a placeholder for its row."""
        found: dict[bytes, EncodedRecord] = {}
        with self._lock, suppress(OSError):  # what cannot be read is tokenised again
            for offset in {at for shelf in _shelves(key, rows) for at in self._offsets[shelf]}:
                assert self._file is not None
                self._file.seek(offset)
                first, last = pickle.load(self._file)
                if first <= rows[-1].index and rows[0].index <= last:
                    digests, parcel = pickle.load(self._file)  # no other process can reach it
                    found |= zip(digests, parcel.opened([rows[0]] * len(digests)), strict=True)
        return found

    def add(self, key: str, digests: list[bytes], records: list[EncodedRecord]) -> None:
        rows = [record.row for record in records]
        parts = (rows[0].index, rows[-1].index), (digests, Parcel.of(records))
        content = b"".join(map(pickle.dumps, parts))
        try:
            with self._lock:
                if (offset := self._append(content)) is not None:
                    for shelf in _shelves(key, rows):
                        self._offsets[shelf].append(offset)
        except OSError:  # on a full disk, the results need the room more
            self.close()

    def _append(self, content: bytes) -> int | None:
        """The content's offset, or None once the file would take half of the free space."""
        if self._closed:
            return None
        folder = self._folder if self._folder and self._folder.is_dir() else tempfile.gettempdir()
        if self._file is None:
            self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        offset = self._file.seek(0, io.SEEK_END)
        if offset + 2 * len(content) > shutil.disk_usage(folder).free:
            return None
        self._file.write(content)
        self._file.flush()
        return offset

    def close(self) -> None:
        with self._lock, suppress(OSError):
            self._closed = True
            self._offsets.clear()
            if self._file is not None:
                self._file.close()


class SweepTokens:
    """SweepTokens is one job's access to the store of its sweep."""

    def __init__(self, store: TokenStore, adds: bool) -> None:
        self._store = store
        self._adds = adds
        self._vocabulary_key = ""  # It is slow to make, and a job has only one tokenizer.

    def stored(self, vocabulary: TokenizerInfo, *settings: object) -> StoredTokens:
        """Return the tokens that `vocabulary` makes under `settings`."""
        if not self._vocabulary_key:
            self._vocabulary_key = vocabulary_key(vocabulary)
        key = repr((self._vocabulary_key, settings))
        return StoredTokens(self._store, key, self._adds, vocabulary.processor is not None)


@dataclass(frozen=True)
class StoredTokens:
    """One loader's use of a store."""

    store: TokenStore
    key: str  # equal only for encoders that make the same records
    adds: bool  # whether a later job may want what this one tokenises
    has_processor: bool

    def encode(self, rows: Sequence[Row], encode: Encode) -> list[EncodedRecord]:
        """What `encode` gives. It is called only for the rows that are not stored."""
        digests = list(map(_digest, rows))
        found = self.store.find(self.key, rows)
        lacking = [at for at, digest in enumerate(digests) if digest not in found]
        fresh = dict(
            zip(lacking, encode([rows[at] for at in lacking]) if lacking else (), strict=True)
        )
        kept = [at for at in lacking if self.adds and self._is_worth_keeping(fresh[at])]
        if kept:
            self.store.add(self.key, [digests[at] for at in kept], [fresh[at] for at in kept])
        return [
            fresh[at] if at in fresh else replace(found[digests[at]], row=row)
            for at, row in enumerate(rows)
        ]

    def _is_worth_keeping(self, record: EncodedRecord) -> bool:
        """Token rows are cheap to read again, and an image's file may change without its row."""
        if record.error is not None or record.shape == "tokens":
            return False
        return not (self.has_processor and any(example.images for example in record.examples()))


def vocabulary_key(vocabulary: TokenizerInfo) -> str:
    """Equal only for models that tokenise alike."""
    processor = vocabulary.processor
    described = [
        *(vocabulary.size, vocabulary.context, vocabulary.trained_window),
        _described(vocabulary.tokenizer),
        *(type(processor), getattr(processor, "chat_template", None)),
    ]
    return xxhash.xxh3_128_hexdigest(ascii(described).encode())


def _described(tokenizer: Any) -> object:
    """All that decides a tokenizer's ids: its vocabulary, merges, normaliser and added BOS."""
    if tokenizer is None:
        return None
    kind = type(tokenizer)
    options = {
        key: str(value)
        for key, value in tokenizer.init_kwargs.items()
        if value is not None and key not in _IDLE_OPTIONS and not key.endswith("_file")
    }
    shared = [kind.__name__, sorted(options.items()), tokenizer.special_tokens_map]
    shared.append(tokenizer.chat_template)
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is not None and kind.__module__.startswith("transformers."):
        state = orjson.loads(backend.to_str()) | {"padding": None, "truncation": None}
        return shared, xxhash.xxh3_128_hexdigest(orjson.dumps(state))
    # A tokenizer in Python cannot describe itself, so its files stand for it.
    folder = Path(tokenizer.name_or_path)
    files = sorted({file for name in _TOKENIZER_FILES for file in folder.glob(name)})
    hashes = [xxhash.xxh3_128_hexdigest(file.read_bytes()) for file in files if file.is_file()]
    return shared, hashes or (tokenizer.name_or_path, sorted(tokenizer.get_vocab().items()))


def _digest(row: Row) -> bytes:
    pickler = pickle.Pickler(buffer := io.BytesIO())
    pickler.fast = True  # or the bytes would depend on which equal values are one object
    own = [getattr(row, name) for name in row.__dataclass_fields__ if name != "folder"]
    pickler.dump(own)  # a task's row has its item and shots too
    return xxhash.xxh3_128_digest(buffer.getvalue())


def _shelves(key: str, rows: Sequence[Row]) -> set[tuple[str, int]]:
    return {(key, row.index // _ROWS_A_SHELF) for row in rows}
