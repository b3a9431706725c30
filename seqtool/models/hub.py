"""Ask the Hub once which commit a name stands for. If it does not answer, use the cache alone.

Left to themselves, the libraries ask again at each load, some of it with no time limit, and retry
for half a minute over each file that is not in the cache. A Hub that is only busy is waited for,
unless the cache has all that is needed.
"""

from __future__ import annotations

import errno
import json
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from traceback import walk_tb
from typing import Any

from seqtool.errors import ConfigError, RunError, SeqtoolError
from seqtool.messages import warn

CONFIG_FILE = "config.json"
ADAPTER_CONFIG_FILE = "adapter_config.json"
TOKENIZER_CONFIG_FILE = "tokenizer_config.json"
GENERATION_CONFIG_FILE = "generation_config.json"

_BUSY = (408, 429, 500, 502, 503, 504)  # huggingface_hub tries again at these statuses.
_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_TOKENIZER_FILES = ("tokenizer.json", "vocab.json", "vocab.txt", "*.model")


@dataclass(frozen=True)
class Outage:
    """An outage is the reason why a repository's cached copy is being used."""

    error: SeqtoolError  # This is raised if the cache turns out to lack a file.
    lacks_tokenizer: bool  # The cached copy has no tokenizer files.


@dataclass(frozen=True)
class Location:
    """A location is a folder, a file, or a Hub repository at one commit."""

    path: str
    commit: str | None = None  # Passing it spares the libraries their own requests.
    outage: Outage | None = None

    @property
    def is_local(self) -> bool:
        return Path(self.path).exists()

    def cached_file(self, name: str) -> Path | None:
        """Return a repository's file from the Hub's cache, or None if it is not there."""
        from huggingface_hub import try_to_load_from_cache

        cached = try_to_load_from_cache(self.path, name, revision=self.commit)
        if isinstance(cached, str):
            return Path(cached)
        return None

    def read_config(self, trust_remote_code: bool) -> Any:
        """Return the transformers config that lies here."""
        from transformers import AutoConfig

        with self.loading():
            return AutoConfig.from_pretrained(
                self.path, revision=self.commit, trust_remote_code=trust_remote_code
            )

    @contextmanager
    def loading(self, less_memory: str = "parallel=fsdp") -> Iterator[None]:
        """Wrap a load from here, so that it waits on no dead network and fails with one message.

        `less_memory` is what to advise if the weights do not fit.
        """
        with explained(self.path, less_memory), _cache_only(self.outage):
            yield


class Hub:
    """A Hub object remembers its answers, so all who share one get the same commits."""

    def __init__(self) -> None:
        # A key is a repository, a file and a revision. None means that there is no such file.
        self._commits: dict[tuple[str, str, str | None], str | None] = {}
        self._outages: dict[str, Outage] = {}

    def locate(self, place: str, file: str, revision: str | None = None) -> Location:
        """Locate a folder or a repository. A repository without `file` gets no commit."""
        if Path(place).exists():
            return Location(place)
        question = (place, file, revision)
        if question not in self._commits:
            with explained(place), _cache_only(self._outages.get(place)):
                self._commits[question] = self._find_commit(place, file, revision)
        return Location(place, self._commits[question], self._outages.get(place))

    def holds(self, place: str, file: str, revision: str | None = None) -> bool:
        """Return whether a folder or a repository has `file`. No answer raises an error."""
        return Path(place, file).is_file() or self.locate(place, file, revision).commit is not None

    def is_known_to_hold(self, place: str, file: str, revision: str | None = None) -> bool:
        """Return whether a folder or a repository has `file`. No answer counts as no."""
        try:
            return self.holds(place, file, revision)
        except SeqtoolError:
            return False

    def take_answers(self, other: Hub) -> None:
        """Remember what `other`, such as rank 0's Hub object, was told."""
        self._commits.update(other._commits)
        self._outages.update(other._outages)

    def _find_commit(self, repo: str, file: str, revision: str | None) -> str | None:
        """Return the commit at which `repo` has `file`: the Hub's, or else the cached one."""
        from huggingface_hub import hf_hub_download, try_to_load_from_cache
        from huggingface_hub.errors import RemoteEntryNotFoundError, RevisionNotFoundError

        # This is a path, or a mark that the repository lacks the file, or None if neither is known.
        cached = try_to_load_from_cache(repo, file, revision=revision)
        snapshot = None
        cached_commit = None
        cache_suffices = cached is not None
        if isinstance(cached, str):
            snapshot = _snapshot_of(cached, file)
            cached_commit = snapshot.name
            cache_suffices = _is_whole(snapshot, file)

        will_wait = not cache_suffices and repo not in self._outages
        try:
            commit = ask_commit(repo, file, revision, wait_if_busy=will_wait)
        except RemoteEntryNotFoundError:
            return None
        except Exception as error:
            if cached is None or isinstance(error, RevisionNotFoundError):
                raise
            lacks_tokenizer = snapshot is not None and not _has_tokenizer(snapshot)
            self._outages.setdefault(repo, Outage(_explain(repo, error, ""), lacks_tokenizer))
            return cached_commit
        if commit == cached_commit:
            return commit
        # A download by the revision's name also notes its commit, for a later run with no network.
        downloaded = hf_hub_download(repo, file, revision=revision)
        return _snapshot_of(str(downloaded), file).name


def _snapshot_of(cached_path: str, file: str) -> Path:
    """Return the cache's folder that holds a repository's `file`. It is named after the commit."""
    return Path(cached_path).parents[file.count("/")]


def _is_whole(snapshot: Path, file: str) -> bool:
    """Return whether a cached snapshot has the files that are loaded after `file`."""
    if file == ADAPTER_CONFIG_FILE:
        return any(snapshot.glob("adapter_model.*"))
    if file == TOKENIZER_CONFIG_FILE:
        return _has_tokenizer(snapshot)
    if file == CONFIG_FILE:
        return _has_tokenizer(snapshot) and _has_weights(snapshot)
    return True


def _has_tokenizer(snapshot: Path) -> bool:
    return has_any_file(snapshot, _TOKENIZER_FILES)


def has_any_file(folder: Path, patterns: tuple[str, ...]) -> bool:
    """Return whether anything in `folder` matches one of the glob `patterns`."""
    return any(any(folder.glob(pattern)) for pattern in patterns)


def _has_weights(snapshot: Path) -> bool:
    """Return whether a cached snapshot has its weights, with every shard that its index lists."""
    for name in _WEIGHTS:
        index = snapshot / f"{name}.index.json"
        if index.is_file():
            shards = set(json.loads(index.read_bytes())["weight_map"].values())
            return all((snapshot / shard).is_file() for shard in shards)
    return any((snapshot / name).is_file() for name in _WEIGHTS)


def ask_commit(
    repo: str, file: str, revision: str | None, wait_if_busy: bool, repo_type: str = "model"
) -> str:
    """Return the commit at which the Hub serves `file`. A dead network is never waited for."""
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
    if metadata.commit_hash is None:  # A proxy or a login page has answered.
        raise ConnectionError(f"what answers at {constants.ENDPOINT} is not a Hub")
    return metadata.commit_hash


def wait_until_served(error: Exception) -> bool:
    """Repeat the request behind `error` until a busy Hub serves it, and return True then.

    A few of the libraries' requests never retry. Any other error returns False at once.
    """
    from huggingface_hub.errors import HfHubHTTPError
    from huggingface_hub.utils import http_backoff  # type: ignore[attr-defined]

    if not isinstance(error, HfHubHTTPError) or not is_busy(error):
        return False
    request = error.response.request
    if request.method != "GET":
        return False
    http_backoff("GET", str(request.url), headers=request.headers)
    return True


def is_busy(error: BaseException) -> bool:
    """Return whether the Hub's answer behind `error` asks for another try."""
    return _status(error) in _BUSY


def _status(error: BaseException) -> int:
    """Return the HTTP status behind `error`, or 0 if there is none."""
    for cause in _causes(error):
        status = getattr(getattr(cause, "response", None), "status_code", 0)
        if status:
            return int(status)
    return 0


@contextmanager
def _cache_only(outage: Outage | None) -> Iterator[None]:
    """Keep the libraries off the network while they load a repository that the Hub withheld."""
    if outage is None:
        yield
        return
    from huggingface_hub import constants

    # peft and the tokenizers make requests even under `local_files_only`.
    was_offline = constants.HF_HUB_OFFLINE
    constants.HF_HUB_OFFLINE = True
    try:
        yield
    except OSError:  # The cache lacks a file, and the outage says why.
        raise outage.error from None
    except ValueError as error:  # Without a tokenizer's files, transformers blames sentencepiece.
        if outage.lacks_tokenizer and "tokenizer" in str(error):
            raise outage.error from None
        raise
    finally:
        constants.HF_HUB_OFFLINE = was_offline


@contextmanager
def explained(path: str, less_memory: str = "parallel=fsdp") -> Iterator[None]:
    """Turn whatever a library raises while it reads `path` into one helpful message."""
    try:
        yield
    except SeqtoolError:
        raise
    except Exception as error:
        raise _explain(path, error, less_memory) from error


def _explain(path: str, error: BaseException, less_memory: str) -> SeqtoolError:
    """Return the error to show for a library's `error`, with what the user can do about it."""
    explanation = _explain_download(path, error)
    if explanation is None:
        return _explain_load(path, error, less_memory)
    return explanation


def _explain_download(path: str, error: BaseException) -> SeqtoolError | None:
    """Explain why the files did not arrive. Return None if `error` is about something else."""
    class_names = _class_names(error)
    status = _status(error)
    if "GatedRepoError" in class_names:
        return ConfigError(
            f"{path} is gated. Accept its terms on its Hub page, then run `hf auth login`."
        )
    if "RevisionNotFoundError" in class_names:
        return ConfigError(f"{path} has no such revision. Give a branch, tag or commit of it.")
    if status == 429 or status >= 500:
        return RunError(f"{path} cannot be downloaded: the Hub answered {status}. Try again later.")
    if status or "HFValidationError" in class_names:
        return ConfigError(
            f"{path} is not a folder here, and the Hub did not serve it. "
            "Check the spelling. For a private model, run `hf auth login`."
        )

    absent = f"{path} is neither a folder here nor whole in the cache"
    if "OfflineModeIsEnabled" in class_names:
        return RunError(f"{absent}, and HF_HUB_OFFLINE is set. Unset it to download the files.")
    if "TransportError" in class_names or "ConnectionError" in class_names:
        return RunError(
            f"{absent}, and the Hub cannot be reached ({in_one_line(error)}). "
            "Check the network, or give a folder."
        )
    for cause in _causes(error):
        if getattr(cause, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
            return RunError(
                f"{path} cannot be downloaded: the disk is full. Free some space, or set HF_HOME."
            )
    return None


def _explain_load(path: str, error: BaseException, less_memory: str) -> SeqtoolError:
    """Explain why files that are here cannot be loaded."""
    class_names = _class_names(error)
    detail = in_one_line(error)
    if "trust_remote_code" in str(error):
        return ConfigError(
            f"{path} runs code of its own. If you trust it, add model.trust_remote_code=true "
            "(for a reference, reference.trust_remote_code=true)."
        )
    if class_names & {"MemoryError", "OutOfMemoryError"} or "can't allocate memory" in detail:
        return RunError(f"{path} does not fit in memory. Try {less_memory}.")
    if "SafetensorError" in class_names or _raised_in_torch_load(error):
        files = ", ".join(_damaged_files(Path(path))) or "a file of its weights"
        return ConfigError(
            f"{path} cannot be loaded: {files} is cut short, damaged or only a Git LFS pointer, "
            "or holds more than tensors. Copy or download it again."
        )
    if "automatic conversion of the weights" in detail:  # It refers to a report that is not shown.
        return ConfigError(
            f"{path} cannot be loaded: tensors that transformers must join, such as a layer's "
            "experts, are missing or differ in shape. SEQTOOL_DEBUG=1 shows which."
        )
    return ConfigError(f"{path} cannot be loaded: {detail}")


def in_one_line(error: BaseException) -> str:
    """Return a library's message as a part of one of seqtool's. Some run over many lines."""
    return " ".join(str(error).split())[:400]


def _class_names(error: BaseException) -> set[str]:
    """Return the names of all classes of `error` and its causes.

    Errors are told by name, since their classes are in libraries that may not be imported yet.
    """
    names = set()
    for cause in _causes(error):
        for error_class in type(cause).__mro__:
            names.add(error_class.__name__)
    return names


def _raised_in_torch_load(error: BaseException) -> bool:
    """Return whether torch failed on what a .bin file holds. It may raise any kind of error."""
    if isinstance(error, FileNotFoundError | PermissionError):  # Then the content was never read.
        return False
    for frame, _ in walk_tb(error.__traceback__):
        if frame.f_globals.get("__name__") == "torch.serialization":
            return True
    return False


def _damaged_files(folder: Path) -> Iterator[str]:
    """Yield the names of the weights' files that cannot be opened, as the libraries name none."""
    from safetensors import SafetensorError, safe_open

    for file in sorted(folder.glob("*.safetensors")):
        try:
            safe_open(file, "numpy")
        except (SafetensorError, OSError):
            yield file.name
    for file in folder.glob("*_model*.bin"):
        if not zipfile.is_zipfile(file):
            yield file.name


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield `error` and the errors behind it, as its traceback would show them."""
    while error is not None:
        yield error
        if error.__cause__ is not None or error.__suppress_context__:
            error = error.__cause__
        else:
            error = error.__context__
