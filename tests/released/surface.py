"""What programs can depend on, as plain data. It is found as a user would find it."""

import inspect
import json
from itertools import zip_longest
from pathlib import Path

import yaml

import seqtool as api
from tests.cli import read_jsonl, seqtool

RELEASES = sorted(Path(__file__).parent.glob("v*"))
REQUIRED = "required"

_TOKENS = {"tokens": [5, 6], "masks": [0, 1]}
_PADDED = {"input_ids": [5, 6], "attention_mask": [1, 1], "loss_mask": [0, 1]}
_SAMPLES = {
    "TrainingCollator": _TOKENS,
    "PackedCollator": _TOKENS,
    "ServingCollator": _TOKENS,
    "PreferenceCollator": {"chosen": _TOKENS, "rejected": _TOKENS},
    "PaddedCollator": _PADDED,
    "VisionCollator": _PADDED,
    "RegionCollator": {"input_ids": [[5, 6]], "attention_mask": [[1, 1]]},
}


def succeed(*arguments):
    outcome = seqtool(*arguments)
    assert outcome.code == 0, f"{arguments}\n{outcome.stderr}"
    return outcome.stdout


def read(path):
    return read_jsonl(path) if path.suffix == ".jsonl" else json.loads(path.read_bytes())


def results(run):
    return sorted(path for path in run.iterdir() if path.suffix in (".json", ".jsonl"))


def names(model):
    """Each public name and member, with its signature where it can be called."""
    # Some attributes exist only on an instance.
    instances = {name: getattr(api, name)() for name in _SAMPLES}
    instances["Scorer"] = api.Scorer.from_pretrained(str(model), device="cpu")
    found = {}
    for name in api.__all__:
        value = getattr(api, name)
        found[name] = _signature(value) if name in instances or not inspect.isclass(value) else None
        if inspect.isclass(value):
            for member in sorted({*dir(instances.get(name, value))} - {*dir(Exception)}):
                if member == "__call__" or not member.startswith("_"):
                    method = getattr(value, member, None)
                    found[f"{name}.{member}"] = _signature(method) if callable(method) else None
    return found


def _signature(function):
    """The parameters that can be given by position, and the defaults of those given by name."""
    positional, named = [], {}
    for name, each in inspect.signature(function).parameters.items():
        if each.kind is each.VAR_POSITIONAL:
            named["*"] = "()"
        elif each.kind is each.VAR_KEYWORD:
            named["**"] = "{}"
        elif name != "self":
            if each.kind is not each.KEYWORD_ONLY:
                positional.append(name)
            if each.kind is not each.POSITIONAL_ONLY:
                named[name] = REQUIRED if each.default is each.empty else repr(each.default)
    return {"positional": positional, "named": named}


def bases():
    """The public and built-in classes that each class derives from, as `except` sees them."""
    classes = {name: each for name in api.__all__ if inspect.isclass(each := getattr(api, name))}
    known = classes | {each.__name__: each for each in (Exception, ValueError)}
    return {
        name: [base for base in known if known[base] in each.__mro__[1:]]
        for name, each in classes.items()
    }


def config(*arguments):
    """The settings under their dotted keys."""

    def flat(section, prefix):
        for key, value in section.items():
            if isinstance(value, dict) and value:
                yield from flat(value, f"{prefix}{key}.")
            else:
                yield prefix + key, value

    return dict(flat(yaml.safe_load(succeed("train", "--cfg", "job", *arguments)), ""))


def options(groups):
    """The settings that each option gives to its group. Composing is slow, so groups share it."""
    found = {group: {} for group in groups}
    for row in zip_longest(*groups.values()):
        chosen = {group: option for group, option in zip(groups, row, strict=True) if option}
        settings = config(*(f"{group}={option}" for group, option in chosen.items()))
        for group, option in chosen.items():
            found[group][option] = {k: v for k, v in settings.items() if k.startswith(f"{group}.")}
    return found


def launcher():
    settings = config("hydra/launcher=slurm", "--cfg", "hydra", "--package", "hydra.launcher")
    return {key: value for key, value in settings.items() if key not in ("_target_", "setup")}


def output_keys(folder):
    """For each object in the runs' files, in compare's JSON and in a batch: its place and keys."""
    runs = folder / "finished"
    outputs = [(path.name, read(path)) for run in runs.iterdir() for path in results(run)]
    compared = succeed("compare", runs / "eval", runs / "eval-tuned", "--json")
    outputs.append(("compare", json.loads(compared)))
    outputs += [(name, getattr(api, name)()([sample])) for name, sample in _SAMPLES.items()]
    found = {}

    def visit(place, value):
        if isinstance(value, list):
            for item in value:
                visit(place, item)
        elif isinstance(value, dict):
            found.setdefault(place, set()).update(value)
            # The config's keys are listed apart, and which fast paths exist is no promise.
            for key in value.keys() - {"config", "fast_paths", "switched_off"}:
                visit(f"{place}/{key}", value[key])

    for name, content in outputs:
        visit(name, content)
    return {place: sorted(keys) for place, keys in sorted(found.items())}
