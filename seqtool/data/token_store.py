"""The token store keeps tokenised rows on disk, in `data.cache`, for every rank and later job.

A file is found by a hash of its rows and of all that tokenised them, so none can be stale. One that
is missing or damaged is made again. Training keeps its index of these files beside them.

Scoring names its files by each rank's share of the rows. So a job with another number of ranks, or
with long rows and another `collator.max_tokens`, tokenises them again.
"""

from __future__ import annotations

import io
import os
import pickle
import platform
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from itertools import groupby
from pathlib import Path
from typing import Any, Protocol

import orjson
import xxhash

from seqtool.data.token_files import TokenFile, lazy_windows, pack, write_token_file
from seqtool.errors import ConfigError, RunError
from seqtool.runs.outputs import TOKEN_FILES, TOKEN_INDEXES
from seqtool.types import EncodedRecord, Row, TokenizerInfo

_ROWS_PER_FILE = 1024  # in scoring
_LIBRARIES = ("transformers", "tokenizers", "jinja2", "numpy", "pyarrow", "datasets", "orjson")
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
    def has_images(self, row: Row) -> bool: ...


@dataclass(frozen=True)
class TokenStore:
    """A token store is the folder `data.cache`. It is made when the first file is written."""

    folder: Path

    @property
    def files(self) -> Path:
        return self.folder / TOKEN_FILES

    @property
    def indexes(self) -> Path:
        return self.folder / TOKEN_INDEXES

    def refuse_files_in_the_way(self) -> None:
        for path in (self.folder, self.files, self.indexes):
            if os.path.lexists(path) and not path.is_dir():
                raise ConfigError(
                    f"{path} is in the way of a folder for the tokenised data. Move it, or name "
                    "another folder with data.cache."
                )

    def unwritable(self, error: OSError) -> RunError:
        return RunError(
            f"The tokenised data cannot be written to {self.folder}: {error.strerror or error}.\n"
            "It takes about 4 bytes a token. Make room there, or name another folder with "
            "data.cache. What is stored already is kept, and the same command goes on from it."
        )

    def unreadable(self) -> RunError:
        return RunError(
            f"The tokenised data in {self.folder} cannot be read back as it was just written. "
            "All nodes must share that folder. If they do not, name one that they do with "
            "data.cache."
        )


@dataclass
class StoredTokens:
    """StoredTokens is the part of a store that one loader uses."""

    store: TokenStore
    key: str  # equal only for encoders that make the same records
    _written: int = 0  # bytes, by `encode`

    @classmethod
    def of(cls, store: TokenStore, vocabulary_key: str, *settings: object) -> StoredTokens:
        """Return the tokens that a vocabulary makes under `settings`."""
        return cls(store, store_key(vocabulary_key, settings))

    def stem(self, blocks: Sequence[Sequence[Row]]) -> Path:
        """Return the path, less its checksum and suffix, of the file that holds these blocks."""
        digest = xxhash.xxh3_128(self.key.encode())
        for rows in blocks:
            digest.update(bytes_to_hash([_content_of(row) for row in rows]))
        name = digest.hexdigest()
        return self.store.files / name[:2] / name  # Large folders are slow to list.

    def encode(self, rows: Sequence[Row], encoder: Encodes) -> list[EncodedRecord]:
        """Return one block's records for scoring. Those that are not stored are stored now."""
        records = []
        # A job with larger batches has larger blocks, which these cuts divide as the others are.
        for _, group in groupby(rows, lambda row: row.index // _ROWS_PER_FILE):
            records += self._encode_file(list(group), encoder)
        return records

    def _encode_file(self, rows: Sequence[Row], encoder: Encodes) -> list[EncodedRecord]:
        """Read the records of one file's rows, or else encode and store them."""
        # Image files may change while the rows that name them stay the same.
        if any(map(encoder.has_images, rows)):
            return encoder.encode(rows)
        stem = self.stem([rows])
        file = TokenFile.find(stem)
        if file is not None:
            return file.records(0, rows)
        records = encoder.encode(rows)
        if _are_worth_storing(records):
            block = pack(records)
            with suppress(OSError):
                self.store.folder.mkdir(parents=True, exist_ok=True)
                size = block["tokens"].nbytes
                # Scoring can do without the store, so it leaves the results half of the space.
                if self._written + 2 * size < shutil.disk_usage(self.store.folder).free:
                    write_token_file(stem, [block])
                    self._written += size
        return records


def _are_worth_storing(records: Sequence[EncodedRecord]) -> bool:
    """Tell whether a file would repay its space.

    Token rows are cheap to read, and a group's long prompt would be stored with every part.
    """
    for record in records:
        for part in record.parts:
            windows = lazy_windows(part)
            if windows is not None and len(windows.prompt):
                return False
    return any(record.shape != "tokens" for record in records)


# Keys


def store_key(*described: object) -> str:
    """Hash a description of something stored, with the code that makes it."""
    return xxhash.xxh3_128_hexdigest(ascii((_code_version(), described)).encode())


@cache
def _code_version() -> object:
    """Describe seqtool by its source, since two commits may have one version number."""
    digest = xxhash.xxh3_128()
    for file in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(file.read_bytes())
    return digest.hexdigest(), platform.python_version(), [version(name) for name in _LIBRARIES]


def bytes_to_hash(value: object) -> bytes:
    """Serialise `value` by pickle, which is faster than JSON. The bytes are never loaded."""
    buffer = io.BytesIO()
    pickler = pickle.Pickler(buffer)
    pickler.fast = True  # Otherwise the bytes would depend on which equal values are one object.
    pickler.dump(value)
    return buffer.getvalue()


def _content_of(row: Row) -> list[object]:
    """Return all of a row but where it was read. A task's row has its item and shots too."""
    names = [name for name in row.__dataclass_fields__ if name not in ("place", "folder")]
    return [getattr(row, name) for name in names]


def vocabulary_key(vocabulary: TokenizerInfo) -> str:
    """Return a hash that is equal only for tokenizers that give the same ids and chats."""
    processor = vocabulary.processor
    template = getattr(processor, "chat_template", None)
    return store_key(_describe(vocabulary.tokenizer), type(processor), template)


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
