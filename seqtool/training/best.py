"""`train.keep_best`: which validation figure is meant, and whether a step has bettered it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from seqtool.errors import ConfigError, did_you_mean, either

_LOWER = ("loss", "perplexity", "bits_per_byte", "kl")  # how the names of such figures end
_HIGHER = ("logprob", "acc", "acc_norm", "acc_bytes", "acc_mutual_info", "accuracy", "margin")
_DEFAULTS = ("objective_loss", "weighted_logprob", "loss", "acc")


def is_on(setting: str | None) -> bool:
    return setting is not None and setting.lower() != "false"


def chosen_figure(setting: str, line: Mapping[str, Any]) -> tuple[str, int]:
    """Its key in a validated step's `line`, and 1 if more is better or -1 if less is.

    A figure that names no set is that of the first set that has it.
    """
    direction, _, name = setting.partition(":")
    if direction not in ("min", "max"):
        direction, name = "", setting
    keys = [key for key in line if key.startswith("valid/") and not key.endswith("_95")]
    names = _DEFAULTS if name.lower() == "true" else [name]
    found = [key for key in (name, f"valid/{name}") if key in keys]
    found += [key for each in names for key in keys if key.split("/", 2)[2] == each]
    if not found:
        known = [key.removeprefix("valid/") for key in keys if key.endswith(_LOWER + _HIGHER)]
        hint = did_you_mean(name, known) or f" Choose from {either(known[:12])}."
        raise ConfigError(f"train.keep_best: validation has no figure '{name}'.{hint}")
    if not direction and not found[0].endswith(_LOWER + _HIGHER):
        raise ConfigError(
            f"train.keep_best: is more of '{name}' better? Write max:{name} or min:{name}."
        )
    lower = direction == "min" if direction else found[0].endswith(_LOWER)
    return found[0], -1 if lower else 1


def bettered(
    setting: str,
    best: Mapping[str, Any] | None,
    line: Mapping[str, Any],
    fingerprints: Mapping[str, str],
) -> dict[str, Any] | None:
    """The new best, if `line` is that. Of equal steps the first stays.

    `fingerprints` are the sets', by `valid/<name>`: a figure on other data cannot be compared.
    """
    key, sign = chosen_figure(setting, line)
    data = next(value for name, value in fingerprints.items() if key.startswith(f"{name}/"))
    is_comparable = best is not None and (best["figure"], best.get("data")) == (key, data)
    if best is not None and is_comparable and not sign * line[key] > sign * best["value"]:
        return None
    return {"figure": key, "step": line["step"], "value": line[key], "data": data}
