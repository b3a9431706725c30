"""One helpful message for whatever the libraries raise while they find or load a model."""

from __future__ import annotations

import errno
from collections.abc import Iterator

from seqtool.errors import ConfigError, RunError, SeqtoolError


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
    return ConfigError(f"{path} cannot be loaded: {detail}")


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
