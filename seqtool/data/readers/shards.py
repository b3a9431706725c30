"""Read open_lm's WebDataset shards: tar files with a list of token ids in each member."""

from __future__ import annotations

import gzip
import io
import re
import tarfile
import zlib
from collections.abc import Iterator
from itertools import groupby
from typing import Any, NamedTuple, Self

from seqtool.config import DataConfig
from seqtool.data.readers.json_records import DECODER, syntax_fault, too_deep
from seqtool.data.readers.pipes import DataFile
from seqtool.data.readers.streams import TOO_DEEP, ChunkFile, RawRow, too_large, unpacked
from seqtool.errors import BadRecord, DataError

# This leaves out `._name`, which macOS adds, and `__name__`, which WebDataset keeps for itself.
_MEMBER = re.compile(r"((?:.*/)?(?!\._|__)[^/]*)\.(txt|json)(\.gz)?", re.IGNORECASE)
_NOT_IDS = "the member is not a list of token ids"


class _Member(NamedTuple):
    sample: str  # the name without its extension, which the members of one sample share
    name: str
    content: list[int] | dict[str, Any] | str  # ids, metadata, or why it cannot be read
    size: int


def read_shard(path: DataFile, data: DataConfig) -> Iterator[RawRow]:
    members = _members(path, data.max_record_bytes)
    for _, sample in groupby(members, key=lambda member: member.sample):
        # A sample may have a JSON object of metadata beside its tokens.
        metadata_name = None
        has_tokens = False
        for _, name, content, size in sample:
            if isinstance(content, dict):
                metadata_name = name
                continue
            has_tokens = True
            if isinstance(content, str):
                yield f"member {name}", content, size
            else:
                yield f"member {name}", {"input_ids": content}, size
        if not has_tokens:
            yield f"member {metadata_name}", _NOT_IDS, 0


def _members(path: DataFile, limit: int) -> Iterator[_Member]:
    """Yield the shard's text and JSON members, in the order in which they are stored."""
    last_name = None
    content = io.BufferedReader(ChunkFile(unpacked(path)))
    try:
        with tarfile.open(
            fileobj=content, mode="r|", tarinfo=_strict_headers(), ignore_zeros=True
        ) as archive:
            while member := archive.next():
                # tarfile remembers every member, so memory would grow with the shard.
                archive.members.clear()  # type: ignore[attr-defined]
                last_name = member.name
                match = _MEMBER.fullmatch(member.name)
                if not match or member.isdir():
                    continue
                try:
                    raw = _content(archive, member, limit)
                    yield _Member(match[1], member.name, _parse(raw), len(raw))
                except BadRecord as error:
                    yield _Member(match[1], member.name, str(error), 0)
    except tarfile.TarError as error:
        if last_name:
            where = f"at or after member {last_name}"
        else:
            where = "or no tar file"
        raise DataError(f"The shard {path} is torn {where}: {error}.") from error


def _content(archive: tarfile.TarFile, member: tarfile.TarInfo, limit: int) -> bytes:
    """Return a member's bytes, unpacked if they are gzip. Raises BadRecord."""
    if member.size > limit:
        raise BadRecord(too_large(limit))
    file = archive.extractfile(member) if member.isfile() else None
    if file is None:
        raise BadRecord("the member is a link, not a file")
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
    if text.endswith("]"):  # A list literal may have a last comma.
        text = text[:-1].rstrip().removesuffix(",") + "]"
    try:
        value = DECODER.decode(text)
    except ValueError as error:
        raise BadRecord(f"{_NOT_IDS} ({syntax_fault(error)})") from error
    if isinstance(value, dict) or (isinstance(value, list) and set(map(type, value)) <= {int}):
        return value
    raise BadRecord(_NOT_IDS)


def _strict_headers() -> type[tarfile.TarInfo]:
    """Return a header class, for one archive, that raises where a header is cut or damaged.

    tarfile takes such a header for the archive's end, and says nothing.
    """
    after_zeros = False

    class StrictHeader(tarfile.TarInfo):
        @classmethod
        def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
            nonlocal after_zeros
            try:
                header = super().fromtarfile(archive)
            except tarfile.HeaderError as error:
                kind = type(error).__name__
                if kind == "EOFHeaderError":  # A block of zeros is the proper end.
                    after_zeros = True
                elif kind == "InvalidHeaderError":
                    raise tarfile.ReadError("a header is damaged") from error
                elif not after_zeros:
                    raise tarfile.ReadError("it ends too early") from error
                raise
            after_zeros = False
            return header

    return StrictHeader
