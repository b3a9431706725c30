"""Make the objective that the `objective` settings name, whether built in or the user's own."""

from __future__ import annotations

import hashlib
import inspect
import json
import pkgutil
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any, get_args

from seqtool.config import ObjectiveConfig
from seqtool.errors import ConfigError, did_you_mean, either
from seqtool.figures import Figure, check_figure
from seqtool.training import objectives
from seqtool.training.objectives import BuiltIn, Objective, Reference
from seqtool.types import Shape
from seqtool.users_code import loading_target


def load_objective(config: ObjectiveConfig) -> Objective:
    if config._target_ is not None:
        return _users_objective(config._target_, config.args)
    known = [module.name for module in pkgutil.iter_modules(objectives.__path__)]
    if config.name not in known:
        hint = did_you_mean(config.name, known)
        raise ConfigError(
            f"objective.name is one of {', '.join(known)}, not '{config.name}'.{hint}"
        )
    objective: Objective = import_module(f"{objectives.__name__}.{config.name}").OBJECTIVE(config)
    return objective


def _users_objective(target: str, arguments: dict[str, Any]) -> Objective:
    with loading_target("objective._target_", target, "Class") as users_class:
        if not (inspect.isclass(users_class) and issubclass(users_class, Objective)):
            raise TypeError("it is not a subclass of seqtool.Objective")
        objective: Objective = users_class(**arguments)
        _check_attributes(objective)
    return objective


def _check_attributes(objective: Objective) -> None:
    """Raise TypeError or ValueError if a user's objective breaks the contract."""
    _check_choice("unit", objective.unit, ("example", "part", "record"))
    _check_choice("reference", objective.reference, (None, *get_args(Reference)))
    if objective.shapes:
        for shape in objective.shapes:
            _check_choice("shapes", shape, get_args(Shape))
    if isinstance(objective.reads, str):
        raise TypeError(f"its reads is a list of keys, such as [{objective.reads!r}]")
    if not all(isinstance(figure, Figure) for figure in objective.figures.values()):
        raise TypeError("its figures maps each key to a seqtool.Figure")
    for figure in objective.figures.values():
        check_figure(figure)
    if not min(objective.temperature, objective.kl_temperature) > 0:
        raise ValueError("its temperatures must be above 0")
    pairs_alone = objective.unit == "record" and set(objective.shapes or ()) == {"pair"}
    if objective.reference == "pair sums" and (objective.chosen_only or not pairs_alone):
        raise ValueError("'pair sums' needs shapes=['pair'], unit='record', chosen_only=False")


def _check_choice(name: str, value: Any, allowed: Sequence[Any]) -> None:
    if value not in allowed:
        choices = either([repr(choice) for choice in allowed])
        raise ValueError(f"its {name} takes {choices}, not {value!r}")


def objective_name(config: ObjectiveConfig) -> str:
    return config._target_ or config.name


def item_noun(objective: Objective) -> str:
    """Return the word for what `train.batch_size` counts."""
    if isinstance(objective, BuiltIn):
        return objective.noun
    return "example" if objective.unit == "example" else "record"


def objective_settings(config: ObjectiveConfig, objective: Objective) -> dict[str, Any]:
    """Return the settings that the objective uses, which a resumed run must repeat."""
    if isinstance(objective, BuiltIn):
        return {f"objective.{key}": value for key, value in objective.settings().items()}
    # Without the hash, a rerun after an edit would print the old loss's result.
    source = Path(inspect.getfile(type(objective))).read_bytes()
    return {
        "objective.args": json.loads(json.dumps(config.args)),
        "the objective's source file": hashlib.sha256(source).hexdigest()[:16],
    }
