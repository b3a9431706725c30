"""Ask the Hub once which commit a name stands for. If it does not answer, use the cache alone.

Left to themselves, the libraries ask again at each load, some of it with no time limit, and retry
for half a minute over each file that is not in the cache. A Hub that is only busy is waited for,
unless the cache has all that is needed.
"""

from __future__ import annotations

import errno
import json
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from traceback import walk_tb
from typing import NamedTuple, TypeVar

from seqtool.errors import ConfigError, RunError, SeqtoolError
from seqtool.messages import warn
from seqtool.runtime.world import World

T = TypeVar("T")

_BUSY = (408, 429, 500, 502, 503, 504)  # the statuses at which huggingface_hub tries again
_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_TOKENIZER_FILES = ("tokenizer.json", "vocab.json", "vocab.txt", "*.model")


class _Failure(NamedTuple):
    """Why a repository's cached copy is being used."""

    error: SeqtoolError
    lacks_tokenizer: bool


_commits: dict[tuple[str, str, str | None], str | None] = {}  # by repository, file and revision
_failures: dict[str, _Failure] = {}  # by repository


def hub_commit(repo: str, file: str, revision: str | None) -> str | None:
    """The commit that all loads in this process use. None if it has no such file."""
    if (repo, file, revision) not in _commits:
        _commits[repo, file, revision] = _find_commit(repo, file, revision)
    return _commits[repo, file, revision]


def main_rank_asks(world: World, check: Callable[[], object]) -> None:
    """Every rank runs `check`. Rank 0 goes first, and the others take the Hub's answers from it."""
    world.on_main(check)
    if world.size == 1:
        return
    commits, failures = world.from_main((_commits, _failures))
    _commits.update(commits)
    _failures.update(failures)

    def check_on_others() -> None:
        if world.is_main:
            return
        try:
            check()
        except SeqtoolError as error:
            # All ranks will raise it, so it must say whose node lacks what rank 0 has.
            raise type(error)(f"Rank {world.rank} cannot use the model. {error}") from error

    world.on_each(check_on_others)


def _find_commit(repo: str, file: str, revision: str | None) -> str | None:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import RemoteEntryNotFoundError, RevisionNotFoundError

    cached = try_to_load_from_cache(repo, file, revision=revision)
    depth = file.count("/")  # the cache names a snapshot's folder after its commit
    snapshot = Path(cached).parents[depth] if isinstance(cached, str) else None
    cached_commit = snapshot.name if snapshot else None
    # The cache also notes which files a repository lacks.
    can_do_without = cached is not None and (snapshot is None or _is_whole(snapshot, file))
    will_wait = not can_do_without and repo not in _failures
    try:
        commit = ask_commit(repo, file, revision, wait_if_busy=will_wait)
    except RemoteEntryNotFoundError:
        return None
    except Exception as error:
        if cached is None or isinstance(error, RevisionNotFoundError):
            raise
        lacks_tokenizer = snapshot is not None and not _has_tokenizer(snapshot)
        _failures.setdefault(repo, _Failure(explain(repo, error, ""), lacks_tokenizer))
        return cached_commit
    if commit == cached_commit:
        return commit
    # A download by the revision's name also notes its commit, for a later run with no network.
    return Path(str(hf_hub_download(repo, file, revision=revision))).parents[depth].name


def _is_whole(snapshot: Path, file: str) -> bool:
    """Whether a cached snapshot has the files that are loaded after `file`."""
    if file == "adapter_config.json":
        return any(snapshot.glob("adapter_model.*"))
    if file == "tokenizer_config.json":
        return _has_tokenizer(snapshot)
    if file == "config.json":
        return _has_tokenizer(snapshot) and _has_weights(snapshot)
    return True


def _has_tokenizer(snapshot: Path) -> bool:
    return any(any(snapshot.glob(pattern)) for pattern in _TOKENIZER_FILES)


def _has_weights(snapshot: Path) -> bool:
    for name in _WEIGHTS:
        index = snapshot / f"{name}.index.json"
        if index.is_file():
            shards = set(json.loads(index.read_bytes())["weight_map"].values())
            return all((snapshot / shard).is_file() for shard in shards)
    return any((snapshot / name).is_file() for name in _WEIGHTS)


def ask_commit(
    repo: str, file: str, revision: str | None, wait_if_busy: bool, repo_type: str = "model"
) -> str:
    """The commit at which the Hub serves `file`. A network that is down is never waited for."""
    from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url

    url = hf_hub_url(repo, file, repo_type=repo_type, revision=revision)
    timeout = constants.HF_HUB_ETAG_TIMEOUT
    try:
        metadata = get_hf_file_metadata(url, timeout=timeout)
    except Exception as error:
        if not (wait_if_busy and is_busy(error)):
            raise
        warn(f"The Hub is busy. Waiting for {repo}.")
        metadata = get_hf_file_metadata(url, timeout=timeout, retry_on_errors=True)
    if metadata.commit_hash is None:  # a proxy's or a login page
        raise ConnectionError(f"what answers at {constants.ENDPOINT} is not a Hub")
    return metadata.commit_hash


def patiently(work: Callable[[], T]) -> T:
    """Do `work` again once the Hub is less busy. A few of the libraries' requests never retry."""
    from huggingface_hub.errors import HfHubHTTPError
    from huggingface_hub.utils import http_backoff  # type: ignore[attr-defined]

    try:
        return work()
    except HfHubHTTPError as error:
        request = error.response.request
        if not is_busy(error) or request.method != "GET":
            raise
        http_backoff("GET", str(request.url), headers=request.headers)
    return work()


def is_busy(error: BaseException) -> bool:
    """Whether the Hub's answer behind `error` asks for another try."""
    return _status(error) in _BUSY


def _status(error: BaseException) -> int:
    """The HTTP status behind `error`, or 0 if there is none."""
    for cause in _causes(error):
        status = getattr(getattr(cause, "response", None), "status_code", 0)
        if status:
            return int(status)
    return 0


@contextmanager
def cache_only_if_unserved(repo: str) -> Iterator[None]:
    """Keep the libraries off the network while they load a repository that the Hub withheld."""
    failure = _failures.get(repo)
    if failure is None:
        yield
        return
    from huggingface_hub import constants

    # peft and the tokenizers make requests even under `local_files_only`.
    offline, constants.HF_HUB_OFFLINE = constants.HF_HUB_OFFLINE, True
    try:
        yield
    except OSError:  # the cache lacks a file, and `failure` says why
        raise failure.error from None
    except ValueError as error:  # without a tokenizer's files, transformers blames sentencepiece
        if failure.lacks_tokenizer and "tokenizer" in str(error):
            raise failure.error from None
        raise
    finally:
        constants.HF_HUB_OFFLINE = offline


@contextmanager
def explained(path: str, less_memory: str = "parallel=fsdp") -> Iterator[None]:
    """Wrap each load of `path`: it waits on no dead network, and fails with one helpful message.

    `less_memory` is what to advise if the weights do not fit.
    """
    try:
        with cache_only_if_unserved(path):
            yield
    except SeqtoolError:
        raise
    except Exception as error:
        raise explain(path, error, less_memory) from error


def forget_answers() -> None:
    _commits.clear()
    _failures.clear()


def explain(path: str, error: BaseException, less_memory: str) -> SeqtoolError:
    causes = list(_causes(error))
    # By name, since the classes are spread over libraries that may not be imported yet.
    kinds = {kind.__name__ for cause in causes for kind in type(cause).__mro__}
    status = _status(error)
    detail = " ".join(str(error).split())[:400]
    if "GatedRepoError" in kinds:
        return ConfigError(
            f"{path} is gated. Accept its terms on its Hub page, then run `hf auth login`."
        )
    if "RevisionNotFoundError" in kinds:
        return ConfigError(f"{path} has no such revision. Give a branch, tag or commit of it.")
    if status == 429 or status >= 500:
        return RunError(f"{path} cannot be downloaded: the Hub answered {status}. Try again later.")
    if status or "HFValidationError" in kinds:
        return ConfigError(
            f"{path} is not a folder here, and the Hub did not serve it. "
            "Check the spelling. For a private model, run `hf auth login`."
        )
    if kinds & {"OfflineModeIsEnabled", "TransportError", "ConnectionError"}:
        return _unreachable(path, offline="OfflineModeIsEnabled" in kinds, detail=detail)
    if any(getattr(cause, "errno", None) in (errno.ENOSPC, errno.EDQUOT) for cause in causes):
        return RunError(
            f"{path} cannot be downloaded: the disk is full. Free some space, or set HF_HOME."
        )
    if "trust_remote_code" in str(error):
        return ConfigError(
            f"{path} runs code of its own. If you trust it, add model.trust_remote_code=true "
            "(for a reference, reference.trust_remote_code=true)."
        )
    if kinds & {"MemoryError", "OutOfMemoryError"} or "can't allocate memory" in detail:
        return RunError(f"{path} does not fit in memory. Try {less_memory}.")
    if "SafetensorError" in kinds or _raised_in_torch_load(error):
        files = ", ".join(_damaged_files(Path(path))) or "a file of its weights"
        return ConfigError(
            f"{path} cannot be loaded: {files} is cut short, damaged or only a Git LFS pointer, "
            "or holds more than tensors. Copy or download it again."
        )
    if "automatic conversion of the weights" in detail:  # it refers to a report that is not shown
        return ConfigError(
            f"{path} cannot be loaded: tensors that transformers must join, such as a layer's "
            "experts, are missing or differ in shape. SEQTOOL_DEBUG=1 shows which."
        )
    return ConfigError(f"{path} cannot be loaded: {detail}")


def _raised_in_torch_load(error: BaseException) -> bool:
    """A damaged .bin file raises almost any kind of error, depending on where the damage is."""
    modules = (frame.f_globals.get("__name__") for frame, _ in walk_tb(error.__traceback__))
    unreadable = isinstance(error, FileNotFoundError | PermissionError)
    return "torch.serialization" in modules and not unreadable


def _damaged_files(folder: Path) -> Iterator[str]:
    from safetensors import SafetensorError, safe_open

    for file in sorted(folder.glob("*.safetensors")):
        try:
            safe_open(file, "numpy")
        except (SafetensorError, OSError):
            yield file.name
    yield from (file.name for file in folder.glob("*_model*.bin") if not zipfile.is_zipfile(file))


def _unreachable(path: str, offline: bool, detail: str) -> RunError:
    absent = f"{path} is neither a folder here nor whole in the cache"
    if offline:
        return RunError(f"{absent}, and HF_HUB_OFFLINE is set. Unset it to download the files.")
    return RunError(
        f"{absent}, and the Hub cannot be reached ({detail}). Check the network, or give a folder."
    )


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
