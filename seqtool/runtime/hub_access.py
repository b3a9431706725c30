"""Ask the Hub once which commit a name stands for. If it does not answer, use the cache alone.

Left to themselves, the libraries ask again at each load, some of it with no time limit, and retry
for half a minute over each file that is not in the cache.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

_failures: dict[str, Exception] = {}  # by repository: why its cached copy is being used


@cache
def hub_commit(repo: str, file: str, revision: str | None) -> str | None:
    """The commit that all loads in this process use. None if it has no such file."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import RemoteEntryNotFoundError, RevisionNotFoundError

    cached = try_to_load_from_cache(repo, file, revision=revision)
    # The cache names a snapshot's folder after its commit.
    cached_commit = Path(cached).parent.name if isinstance(cached, str) else None
    try:
        commit = _ask(repo, file, revision)
    except RemoteEntryNotFoundError:
        return None
    except Exception as error:
        if cached is None or isinstance(error, RevisionNotFoundError):
            raise
        _failures[repo] = error
        return cached_commit
    if commit == cached_commit:
        return commit
    # A download by the revision's name also notes its commit, for a later run with no network.
    return Path(str(hf_hub_download(repo, file, revision=revision))).parent.name


def _ask(repo: str, file: str, revision: str | None) -> str:
    from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url

    url = hf_hub_url(repo, file, revision=revision)
    commit = get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT).commit_hash
    if commit is None:  # a proxy's or a login page
        raise ConnectionError(f"what answers at {constants.ENDPOINT} is not a Hub")
    return commit


@contextmanager
def cache_only_if_unserved(repo: str) -> Iterator[None]:
    """Keep the libraries off the network while they load a repository that the Hub withheld."""
    if (failure := _failures.get(repo)) is None:
        yield
        return
    from huggingface_hub import constants

    # peft and the tokenizers make requests even under `local_files_only`.
    offline, constants.HF_HUB_OFFLINE = constants.HF_HUB_OFFLINE, True
    try:
        yield
    except OSError:  # the cache lacks a file, and `failure` says why
        raise failure from None
    finally:
        constants.HF_HUB_OFFLINE = offline


def forget_answers() -> None:
    hub_commit.cache_clear()
    _failures.clear()
