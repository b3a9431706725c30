"""open_lm's WebDataset shards: tar files with a list of token ids in each member."""

from __future__ import annotations

import gzip
import io
import re
import tarfile
import zlib
from collections.abc import Iterator
from itertools import groupby
from typing import IO, Any, Self

from seqtool.config import DataConfig
from seqtool.data.readers.json_records import DECODER, syntax_fault, too_deep
from seqtool.data.readers.pipes import DataFile
from seqtool.data.readers.streams import TOO_DEEP, ChunkFile, RawRow, too_large, unpacked
from seqtool.errors import BadRecord, DataError

# Not `._name`, which macOS adds, nor `__name__`, which WebDataset keeps for itself.
_MEMBER = re.compile(r"((?:.*/)?(?!\._|__)[^/]*)\.(txt|json)(\.gz)?", re.IGNORECASE)
_NOT_IDS = "the member is not a list of token ids"


def read_shard(path: DataFile, data: DataConfig) -> Iterator[RawRow]:
    for _, group in groupby(_members(path, data.max_record_bytes), key=lambda entry: entry[0]):
        # A sample may have a JSON object of metadata beside its tokens.
        metadata, has_tokens = None, False
        for _, name, content, size in group:
            if isinstance(content, dict):
                metadata = name
                continue
            has_tokens = True
            fields = content if isinstance(content, str) else {"input_ids": content}
            yield f"member {name}", fields, size
        if not has_tokens:
            yield f"member {metadata}", _NOT_IDS, 0


def _members(path: DataFile, limit: int) -> Iterator[tuple[str, str, Any, int]]:
    """Each member's sample, its name, its ids (or metadata, or fault) and its size."""
    last = None
    content = io.BufferedReader(ChunkFile(unpacked(path)))
    try:
        with tarfile.open(
            fileobj=content, mode="r|", tarinfo=_strict_headers(), ignore_zeros=True
        ) as archive:
            while member := archive.next():
                archive.members.clear()  # type: ignore[attr-defined]  # or memory grows
                last = member.name
                named = _MEMBER.fullmatch(member.name)
                if not named or member.isdir():
                    continue
                try:
                    if member.size > limit:
                        raise BadRecord(too_large(limit))
                    if not (member.isfile() and (file := archive.extractfile(member))):
                        raise BadRecord("the member is a link, not a file")
                    raw = _content(file, limit)
                    yield named[1], last, _parse(raw), len(raw)
                except BadRecord as error:
                    yield named[1], last, str(error), 0
    except tarfile.TarError as error:
        where = f"at or after member {last}" if last else "or no tar file"
        raise DataError(f"The shard {path} is torn {where}: {error}.") from error


def _content(file: IO[bytes], limit: int) -> bytes:
    raw = file.read()
    if raw.startswith(b"\x1f\x8b"):
        try:
            raw = gzip.GzipFile(fileobj=io.BytesIO(raw)).read(limit + 1)
        except (OSError, EOFError, zlib.error) as error:
            raise BadRecord(f"the member's gzip data is damaged: {error}") from error
    if len(raw) > limit:
        raise BadRecord(too_large(limit))
    return raw


def _parse(raw: bytes) -> list[int] | dict[str, Any]:
    if too_deep(raw):
        raise BadRecord(TOO_DEEP)
    text = raw.decode("utf-8-sig", "replace").strip()
    if text.endswith("]"):  # a list literal may have a last comma
        text = text[:-1].rstrip().removesuffix(",") + "]"
    try:
        value = DECODER.decode(text)
    except ValueError as error:
        raise BadRecord(f"{_NOT_IDS} ({syntax_fault(error)})") from error
    if isinstance(value, dict) or (isinstance(value, list) and set(map(type, value)) <= {int}):
        return value
    raise BadRecord(_NOT_IDS)


def _strict_headers() -> type[tarfile.TarInfo]:
    """tarfile takes a cut or damaged header for the archive's end, and says nothing."""
    after_zeros = False

    class StrictHeader(tarfile.TarInfo):
        @classmethod
        def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
            nonlocal after_zeros
            try:
                header = super().fromtarfile(archive)
            except tarfile.HeaderError as error:
                kind = type(error).__name__
                if kind == "EOFHeaderError":  # a block of zeros: the proper end
                    after_zeros = True
                elif kind == "InvalidHeaderError":
                    raise tarfile.ReadError("a header is damaged") from error
                elif not after_zeros:
                    raise tarfile.ReadError("it ends too early") from error
                raise
            after_zeros = False
            return header

    return StrictHeader
