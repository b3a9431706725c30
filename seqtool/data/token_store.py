"""One job of a sweep leaves its tokenised rows on disk for the next.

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
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any, Protocol

import orjson
import xxhash

from seqtool.data.parcels import Parcel
from seqtool.types import EncodedRecord, Row, TokenizerInfo

_ROWS_PER_BUCKET = 1024
_TOKENIZER_FILES = ("*token*", "vocab*", "merges*", "*.model", "tekken.json", "*.py")
# Copies of one tokenizer differ in how they were loaded, and in how their last call cut and padded.
_IRRELEVANT_OPTIONS = (
    "name_or_path",
    "is_local",
    "local_files_only",
    "_commit_hash",
    "max_length",
    "stride",
    "truncation_side",
    "truncation_strategy",
    "padding_side",
    "pad_to_multiple_of",
    "pad_token_type_id",
)


class Encodes(Protocol):
    """The store needs only this of a loader's encoder."""

    def encode(self, rows: Sequence[Row]) -> list[EncodedRecord]: ...


class TokenStore:
    """The store is a temporary file of tokenised blocks. Only their offsets stay in memory."""

    def __init__(self, folder: Path | None) -> None:
        """The file goes into `folder` if that exists, as the temporary folder may be in memory."""
        self._folder = folder
        self._file: IO[bytes] | None = None
        self._closed = False
        # Jobs may cut their blocks differently, so a block is listed in the bucket of each row.
        self._offsets: dict[tuple[str, int], list[int]] = defaultdict(list)
        self._lock = threading.Lock()  # A pass that failed may leave its reader running.

    def find(self, key: str, rows: Sequence[Row]) -> dict[bytes, EncodedRecord]:
        """Return the records near `rows`, by their rows' digests. Their `row` is a placeholder."""
        records: dict[bytes, EncodedRecord] = {}
        with self._lock, suppress(OSError):  # What cannot be read is tokenised again.
            offsets: set[int] = set()
            for bucket in _buckets(key, rows):
                offsets.update(self._offsets[bucket])
            for offset in offsets:
                assert self._file is not None
                self._file.seek(offset)
                # Unpickling is safe, as no other process can reach the file.
                first_index, last_index = pickle.load(self._file)
                if first_index <= rows[-1].index and rows[0].index <= last_index:
                    digests, parcel = pickle.load(self._file)
                    placeholders = [rows[0]] * len(digests)
                    records.update(zip(digests, parcel.opened(placeholders), strict=True))
        return records

    def add(self, key: str, digests: list[bytes], records: list[EncodedRecord]) -> None:
        rows = [record.row for record in records]
        # The range of rows is a pickle of its own, so that `find` can pass over the rest.
        content = pickle.dumps((rows[0].index, rows[-1].index))
        content += pickle.dumps((digests, Parcel.of(records)))
        try:
            with self._lock:
                offset = self._append(content)
                if offset is not None:
                    for bucket in _buckets(key, rows):
                        self._offsets[bucket].append(offset)
        except OSError:  # On a full disk, the results need the room more.
            self.close()

    def _append(self, content: bytes) -> int | None:
        """Return the content's offset, or None once the file would take half of the free space."""
        if self._closed:
            return None
        folder = self._folder
        if folder is None or not folder.is_dir():
            folder = Path(tempfile.gettempdir())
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
    """StoredTokens is the part of a store that one loader uses."""

    store: TokenStore
    key: str  # equal only for encoders that make the same records
    adds: bool  # whether a later job may want what this one tokenises
    has_processor: bool

    def encode(self, rows: Sequence[Row], encoder: Encodes) -> list[EncodedRecord]:
        """Return the rows' records. Only the rows that are not stored go to `encoder`."""
        digests = [_digest(row) for row in rows]
        stored = self.store.find(self.key, rows)
        missing = [index for index, digest in enumerate(digests) if digest not in stored]
        fresh: dict[int, EncodedRecord] = {}
        if missing:
            encoded = encoder.encode([rows[index] for index in missing])
            fresh = dict(zip(missing, encoded, strict=True))
        if self.adds:
            kept = [index for index in missing if self._is_worth_keeping(fresh[index])]
            if kept:
                kept_digests = [digests[index] for index in kept]
                self.store.add(self.key, kept_digests, [fresh[index] for index in kept])
        records = []
        for index, row in enumerate(rows):
            if index in fresh:
                records.append(fresh[index])
            else:
                records.append(replace(stored[digests[index]], row=row))
        return records

    def _is_worth_keeping(self, record: EncodedRecord) -> bool:
        """Leave out token rows, which are cheap to read, and images, whose files may change."""
        if record.error is not None or record.shape == "tokens":
            return False
        return not (self.has_processor and any(example.images for example in record.examples()))


def vocabulary_key(vocabulary: TokenizerInfo) -> str:
    """Return a hash that is equal only for models that tokenise alike."""
    description = [
        vocabulary.size,
        vocabulary.context,
        vocabulary.trained_window,
        _describe(vocabulary.tokenizer),
        type(vocabulary.processor),
        getattr(vocabulary.processor, "chat_template", None),
    ]
    return xxhash.xxh3_128_hexdigest(ascii(description).encode())


def _describe(tokenizer: Any) -> object:
    """Return all that decides a tokenizer's ids: its vocabulary, merges, normaliser and BOS."""
    if tokenizer is None:
        return None
    options = []
    for name, value in sorted(tokenizer.init_kwargs.items()):
        if value is not None and name not in _IRRELEVANT_OPTIONS and not name.endswith("_file"):
            options.append((name, str(value)))
    kind = type(tokenizer)
    settings = [kind.__name__, options, tokenizer.special_tokens_map, tokenizer.chat_template]
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is not None and kind.__module__.startswith("transformers."):
        state = orjson.loads(backend.to_str()) | {"padding": None, "truncation": None}
        return settings, xxhash.xxh3_128_hexdigest(orjson.dumps(state))

    # A tokenizer in Python cannot describe itself, so its files stand for it.
    files: set[Path] = set()
    for pattern in _TOKENIZER_FILES:
        files.update(file for file in Path(tokenizer.name_or_path).glob(pattern) if file.is_file())
    if not files:  # It is from the Hub.
        return settings, tokenizer.name_or_path, sorted(tokenizer.get_vocab().items())
    return settings, [xxhash.xxh3_128_hexdigest(file.read_bytes()) for file in sorted(files)]


def _digest(row: Row) -> bytes:
    """Hash all of a row's fields but its folder. A task's row has its item and shots too."""
    buffer = io.BytesIO()
    pickler = pickle.Pickler(buffer)
    pickler.fast = True  # Otherwise the bytes would depend on which equal values are one object.
    pickler.dump([getattr(row, name) for name in row.__dataclass_fields__ if name != "folder"])
    return xxhash.xxh3_128_digest(buffer.getvalue())


def _buckets(key: str, rows: Sequence[Row]) -> set[tuple[str, int]]:
    return {(key, row.index // _ROWS_PER_BUCKET) for row in rows}
