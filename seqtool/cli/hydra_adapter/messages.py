"""Turn Hydra's and OmegaConf's exceptions into messages of one or two lines."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import yaml
from hydra.errors import HydraException
from omegaconf.errors import OmegaConfBaseException

from seqtool.cli.values import KEYS
from seqtool.errors import ConfigError, did_you_mean


@contextmanager
def config_errors(*others: type[Exception]) -> Iterator[None]:
    """Raise a short ConfigError for what the libraries raise on a bad config, and for `others`."""
    caught: Any = (HydraException, OmegaConfBaseException, yaml.YAMLError, *others)
    try:
        yield
    except ConfigError:
        raise
    except caught as error:
        raise ConfigError(short_message(error)) from error


def short_message(error: BaseException) -> str:
    # Hydra wraps OmegaConf's error, which alone knows the key.
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, OmegaConfBaseException):
        cause = cause.__cause__ or cause.__context__
    if cause is None or not cause.full_key:
        return str(error).split("Config search path:")[0].strip()
    key = cause.full_key
    if isinstance(cause, AttributeError | KeyError) and "Interpolation" not in str(cause):
        return f"There is no setting '{key}'.{did_you_mean(key, KEYS)}"
    return f"{key}: {str(cause).splitlines()[0]}"
