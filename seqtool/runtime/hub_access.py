"""Ask the Hub once which commit a name stands for. If it does not answer, use the cache alone.

Left to themselves, the libraries ask again at each load, some of it with no time limit, and retry
for half a minute over each file that is not in the cache.
"""

from __future__ import annotations

import errno
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from traceback import walk_tb

from seqtool.errors import ConfigError, RunError, SeqtoolError

_failures: dict[str, Exception] = {}  # by repository: why its cached copy is being used


@cache
def hub_commit(repo: str, file: str, revision: str | None) -> str | None:
    """The commit that all loads in this process use. None if it has no such file."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import RemoteEntryNotFoundError, RevisionNotFoundError

    cached = try_to_load_from_cache(repo, file, revision=revision)
    depth = file.count("/")  # the cache names a snapshot's folder after its commit
    cached_commit = Path(cached).parents[depth].name if isinstance(cached, str) else None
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
    return Path(str(hf_hub_download(repo, file, revision=revision))).parents[depth].name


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
    hub_commit.cache_clear()
    _failures.clear()


def explain(path: str, error: BaseException, less_memory: str) -> SeqtoolError:
    causes = list(_causes(error))
    # By name, since the classes are spread over libraries that may not be imported yet.
    kinds = {kind.__name__ for cause in causes for kind in type(cause).__mro__}
    statuses = (getattr(getattr(cause, "response", None), "status_code", 0) for cause in causes)
    status = next(filter(None, statuses), 0)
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
