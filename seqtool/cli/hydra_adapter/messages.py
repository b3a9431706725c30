"""Hydra's and OmegaConf's exceptions as messages of one or two lines."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import yaml
from hydra.errors import HydraException
from omegaconf.errors import OmegaConfBaseException

from seqtool.cli.overrides import KEYS
from seqtool.errors import ConfigError, did_you_mean


@contextmanager
def config_errors(*others: type[Exception]) -> Iterator[None]:
    """Turn what Hydra and OmegaConf raise for a bad config into a short ConfigError."""
    caught: Any = (HydraException, OmegaConfBaseException, yaml.YAMLError, *others)
    try:
        yield
    except ConfigError:
        raise
    except caught as error:
        raise ConfigError(short_message(error)) from error


def short_message(error: BaseException) -> str:
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, OmegaConfBaseException):
        cause = cause.__cause__ or cause.__context__
    key = getattr(cause, "full_key", None)
    if cause is None or not key:
        return str(error).split("Config search path:")[0].strip()
    if isinstance(cause, AttributeError | KeyError) and "Interpolation" not in str(cause):
        return f"There is no setting '{key}'.{did_you_mean(key, KEYS)}"
    return f"{key}: {str(cause).splitlines()[0]}"
