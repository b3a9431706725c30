"""The registry of figures: what each number in a result is called, how it reads, and what is good.

A figure's key is the one that result files use, and its 95% interval is stored under `<key>_ci`.
Tables, pages, sweeps, `compare` and `train.keep_best` all ask this module, so a new metric needs
only the code that computes it and a line in `FIGURES`. An objective adds figures of its own through
`Objective.figures`, and `TrainingFigures` joins those with the registry's for one run.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, NamedTuple, get_args

Better = Literal["higher", "lower", "neither"]

MISSING = "–"  # what stands in place of a value that does not exist


class Figure(NamedTuple):
    """A Figure says how a number is shown to people, and whether it should be high or low."""

    label: str
    format: str = ""  # as for Python's `format`. If it is empty, `format_number` is used
    better: Better | None = None  # None leaves it to the key's ending, as `direction` says
    chance: float | None = None  # what guessing scores, where the data does not decide that
    decimals: int = 4  # for `format_number`
    interval_decimals: int | None = None  # if an interval has fewer than the value
    signed: bool = False  # for `format_number`
    short_label: str | None = None  # for the head of a narrow column
    is_detail: bool = False  # a page shows it, and the terminal has no room for it
    is_familiar: bool = False  # everyone knows which way it should go, so no note says it
    sweeps: tuple[str, ...] = ()  # the scoring commands whose sweeps end with a column for it
    margin: str | None = None  # for a share of wins, the key of the mean margin that decides them

    @property
    def heading(self) -> str:
        return self.short_label or self.label

    @property
    def is_share(self) -> bool:
        return self.format.endswith("%")

    @property
    def is_count(self) -> bool:
        return self.format == ","

    def text(self, value: float | None) -> str:
        """Return a value as people read it."""
        if value is None or not self.format:
            return format_number(value, self.decimals, self.signed)
        text = format(value, self.format)
        if not re.search("[1-9]", text):
            # A tiny negative value would otherwise read "-0.0000".
            return format(abs(value), self.format)
        return text

    def interval(self, ends: Sequence[float] | None) -> str:
        """Return an interval as in "48.1 to 52.0%"."""
        if not ends:
            return MISSING
        figure = self._replace(decimals=self.interval_decimals or self.decimals)
        return f"{figure.text(ends[0]).removesuffix('%')} to {figure.text(ends[1])}"

    def change(self, difference: float | None) -> str:
        """Return a difference between two values, with its sign."""
        text = self.text(difference)
        if difference is not None and difference > 0 and not text.startswith("+"):
            return f"+{text}"
        return text

    def change_interval(self, ends: Sequence[float] | None) -> str:
        """Return the interval of a difference, as in "-1.2 to +3.4%"."""
        if not ends:
            return MISSING
        return f"{self.change(ends[0]).removesuffix('%')} to {self.change(ends[1])}"


def format_number(value: float | None, decimals: int = 4, signed: bool = False) -> str:
    """Write a number with `decimals` decimals, unless it is too large or too small for them."""
    if value is None:
        return MISSING
    sign = "+" if signed and value else ""
    if abs(value) >= 1e6 or 0 < abs(value) < 10**-decimals:
        return f"{value:{sign}.2e}"
    if abs(value) >= 1000:
        decimals = 0
    return f"{value:{sign},.{decimals}f}"


_familiar = partial(Figure, is_familiar=True)
_PPL = ("eval-ppl",)
_TASKS = ("eval-tasks",)
_SCORES = ("score-logprobs",)

# A table shows the figures that its result has, in this order. A key with slashes is a path into
# the result: "reference/kl" is `result["reference"]["kl"]`.
FIGURES: Mapping[str, Figure] = {
    # How much was scored.
    "records": Figure("records", ",", "neither"),
    "skipped": Figure("skipped", ",", "neither"),
    "documents": Figure("documents", ",", "neither"),
    "items": Figure("items", ",", "neither"),
    "tokens": Figure("tokens scored", ",", "neither", short_label="tokens"),
    # Benchmarks.
    "acc": _familiar("acc", ".1%", "higher", sweeps=_TASKS),
    "acc_norm": _familiar("acc_norm", ".1%", "higher", sweeps=_TASKS),
    "acc_bytes": _familiar("acc_bytes", ".1%", "higher"),
    "acc_mutual_info": _familiar("acc_mutual_info", ".1%", "higher"),
    "gold_bits_per_byte": Figure(
        "gold bits per byte",
        "",
        "lower",
        decimals=3,
        short_label="gold bits/byte",
        sweeps=_TASKS,
    ),
    # How likely the text is.
    "mean_logprob": _familiar("mean log-prob", ".4f", "higher"),
    "score_perplexity": _familiar("exp(-mean log-prob)", ".6g", "lower"),
    "mean_token_logprob": _familiar(
        "mean log-prob a token", ".4f", "higher", short_label="log-prob a token", sweeps=_SCORES
    ),
    "perplexity": _familiar(
        "perplexity", "", "lower", decimals=3, interval_decimals=2, sweeps=_PPL
    ),
    "loss": _familiar("loss", "", "lower", sweeps=_PPL),
    "bits_per_byte": _familiar("bits per byte", "", "lower", short_label="bits/byte", sweeps=_PPL),
    "word_perplexity": _familiar("word perplexity", "", "lower", decimals=3, is_detail=True),
    "greedy_rate": Figure("greedy rate", ".2%", "higher"),
    # How completions are ranked.
    "chosen_win_rate": _familiar("chosen wins", ".2%", "higher", chance=0.5, sweeps=_SCORES),
    "accuracy": _familiar("accuracy", ".2%", "higher", sweeps=_SCORES),
    "accuracy_normalised": _familiar("accuracy, length-normalised", ".2%", "higher"),
    "unranked": Figure("not ranked: a side is empty", ",", "neither"),
    # The means of score-logprobs' columns, and its figures against a reference or a sampler.
    "mean_entropy": Figure("mean entropy", ".4f", "neither"),
    "kl": _familiar("KL(reference || model)", ".4g", "lower", short_label="KL", sweeps=_SCORES),
    "top1_agreement": Figure("top-1 agreement", ".2%", "higher"),
    "loss_difference": _familiar("loss minus the reference's", "+.4g", "lower"),
    "dpo_margin": Figure("mean DPO margin", "+.4f", "higher"),
    "dpo_accuracy": Figure(
        "DPO margin above 0", ".2%", "higher", chance=0.5, margin="dpo_margin", sweeps=_SCORES
    ),
    "sampler_mean_gap": _familiar("mean gap to the sampler", ".3g", "lower", sweeps=_SCORES),
    "sampler_max_gap": _familiar("largest gap to the sampler", ".3g", "lower"),
    "sampler_kl": _familiar("KL(sampler || model)", ".3g", "lower"),
    "importance_ratio_range": Figure("importance ratio", ".5g", "neither"),
    # A copy against its original. A good copy's KL is near 0.001, so it needs more decimals.
    "reference/perplexity": Figure("reference's perplexity", "", "neither", decimals=3),
    "reference/perplexity_ratio": _familiar("perplexity ratio", "", "lower"),
    "reference/perplexity_difference": _familiar(
        "perplexity change", "", "lower", decimals=3, signed=True, is_detail=True
    ),
    "reference/loss_difference": _familiar("loss change", "", "lower", signed=True),
    "reference/loss_correlation": Figure(
        "correlation of token losses", "", "higher", is_detail=True
    ),
    "reference/kl": _familiar("KL, mean", "", "lower", decimals=6, short_label="KL", sweeps=_PPL),
    "reference/kl_percentiles/50": _familiar("KL, median", "", "lower", decimals=6),
    "reference/kl_percentiles/99": _familiar("KL, 99th percentile", "", "lower", decimals=6),
    "reference/kl_percentiles/max": _familiar("KL, maximum", "", "lower", decimals=6),
    "reference/probability_change": Figure("probability change, mean", "+.3%", "neither"),
    "reference/probability_change_rms": Figure("probability change, RMS", ".3%", "lower"),
    "reference/top1_agreement": Figure("same top token", ".2%", "higher"),
    # Training.
    "objective_loss": _familiar("objective's loss", "", "lower"),
    "router_loss": _familiar("router loss", "", "lower"),
    "busiest_expert_share": Figure("busiest expert's share", ".1%", "lower"),
    "grad_norm": Figure("gradient norm", "", "neither"),
    "lr": Figure("learning rate", "", "neither"),
}

# Only the training batches of a mixture of experts have these figures.
ROUTING_KEYS = ("router_loss", "busiest_expert_share")

_PREFERENCE_FIGURES = {
    "reward_margin": Figure("reward margin", "+.4f", "higher"),
    "reward_accuracy": Figure(
        "reward accuracy", ".0%", "higher", chance=0.5, margin="reward_margin"
    ),
}

# These are the built-in objectives' `figures`. They stand here so that a stored run can be shown by
# its objective's name alone.
OBJECTIVE_FIGURES: Mapping[str, Mapping[str, Figure]] = {
    "dpo": _PREFERENCE_FIGURES,
    "simpo": _PREFERENCE_FIGURES,
    "grpo": {
        "reward": Figure("reward", ".4g", "neither"),  # The data fixes it.
        "clip_share": Figure("clip share", ".1%", "neither"),
        "ratio": Figure("ratio", ".4f", "neither"),
        "kl": _familiar("KL", ".4g", "lower"),
        "weighted_logprob": Figure("advantage times log-prob", "+.4f", "higher"),
    },
    "distill": {
        "kl": _familiar("KL", ".4f", "lower"),
        "sft_loss": _familiar("SFT loss", ".4f", "lower"),
    },
}

# These endings of a key give the direction of a figure that declares none.
_LOWER_ENDINGS = ("loss", "perplexity", "bits_per_byte", "kl")
_HIGHER_ENDINGS = (
    "logprob",
    "acc",
    "acc_norm",
    "acc_bytes",
    "acc_mutual_info",
    "accuracy",
    "margin",
)

# A mean margin this small, with no pair won, is the rounding between a model and its own copy.
_LARGEST_TIED_MARGIN = 0.01


def figure_of(key: str, declared: Mapping[str, Figure] = FIGURES) -> Figure:
    """Return the figure of `key`, with its direction settled.

    An objective may log a figure without declaring it, and that one is named after its key.
    """
    figure = declared.get(key)
    if figure is None:
        style = ""
        if key.endswith(("accuracy", "share")):
            style = ".1%"
        elif key.endswith("margin"):
            style = "+.4f"
        figure = Figure(key.replace("_", " "), style)
    if figure.better is not None:
        return figure
    if key.endswith(_LOWER_ENDINGS):
        return figure._replace(better="lower")
    if key.endswith(_HIGHER_ENDINGS):
        return figure._replace(better="higher")
    return figure._replace(better="neither")


def figures_in(result: Mapping[str, Any], section: str = "") -> dict[str, Figure]:
    """Return the declared figures that `result` has, counts included, in the registry's order.

    With `section="reference"`, `result` is the object that a result has under that key. The keys
    that come back are then relative to it, as `value_of` takes them.
    """
    present = {}
    for path, figure in FIGURES.items():
        key = path
        if section:
            if not path.startswith(f"{section}/"):
                continue
            key = path.removeprefix(f"{section}/")
        elif "/" in path:
            continue
        if key.partition("/")[0] in result:
            present[key] = figure
    return present


def sweep_figures(command: str) -> dict[str, Figure]:
    """Return the figures for the table that ends a sweep of `command`, from the most telling."""
    figures = {key: figure for key, figure in FIGURES.items() if command in figure.sweeps}
    # A run has a reference only to be measured against it, so those figures go first.
    keys = sorted(figures, key=lambda key: not key.startswith("reference/"))
    return {key: figure_of(key) for key in keys}


def value_of(result: Mapping[str, Any], path: str) -> Any:
    """Return what `result` has at a key such as "loss_ci" or "reference/kl", or else None."""
    value: Any = result
    for key in path.split("/"):
        if value is None:
            return None
        value = value.get(key)
    return value


def is_all_ties(figure: Figure, value: float | None, result: Mapping[str, Any]) -> bool:
    """Say whether a share of wins is 0 only because every pair is tied, as it is before DPO.

    Such a value would make a later 50% look like learning, so it is not shown. `result` holds the
    other figures of the same data.
    """
    if figure.margin is None or value != 0 or result.get(figure.margin) is None:
        return False
    return bool(abs(result[figure.margin]) < _LARGEST_TIED_MARGIN)


def by_importance(keys: Iterable[str]) -> list[str]:
    """Sort a validation set's figures from the most telling to an objective's diagnostics."""

    def rank(key: str) -> int:
        if key.endswith("accuracy"):
            return 0
        if key.endswith("margin"):
            return 1
        if key.endswith("objective_loss"):
            return 2
        if key in ("loss", "bits_per_byte"):
            return 3
        return 4

    return sorted(keys, key=rank)


@dataclass(frozen=True)
class TrainingFigures:
    """TrainingFigures is the registry as one training run sees it, with its objective's figures."""

    objective: Mapping[str, Figure] = field(default_factory=dict)  # `Objective.figures`
    pair_sets: Collection[str] = ()  # the validation sets whose `loss` is the chosen sides'

    @classmethod
    def from_stored(
        cls, objective: str, declarations: Mapping[str, Any] | None, pair_sets: Collection[str] = ()
    ) -> TrainingFigures:
        """Return a stored run's figures, from its objective's name and train.json's `figures`.

        Malformed declarations raise AttributeError, KeyError, TypeError or ValueError.
        """
        if declarations is None:
            return cls(OBJECTIVE_FIGURES.get(objective, {}), pair_sets)
        figures = {}
        for key, fields in declarations.items():
            figures[key] = Figure(str(fields["label"]), fields["format"], fields["better"])
            check_figure(figures[key])
        return cls(figures, pair_sets)

    def declarations(self) -> dict[str, Any]:
        """Return train.json's `figures`, which lets a run be shown without its objective's code."""
        declarations = {}
        for key in self.objective:
            figure = figure_of(key, self.objective)
            declarations[key] = {
                "label": figure.label,
                "format": figure.format,
                "better": figure.better,
            }
        return declarations

    def of_batch(self) -> dict[str, Figure]:
        """Return the figures of a training batch: its loss, the objective's, and a mixture's."""
        figures = {"loss": FIGURES["loss"]}
        for key in self.objective:
            figures[key] = figure_of(key, self.objective)
        for key in ROUTING_KEYS:
            figures[key] = FIGURES[key]
        return figures

    def of_set(self, name: str) -> dict[str, Figure]:
        """Return the figures to show for the validation set `name`, from the most telling."""
        keys = dict.fromkeys([*self.objective, "objective_loss", "loss"])
        return {key: self.held_out(name, key) for key in by_importance(keys)}

    def held_out(self, name: str, key: str) -> Figure:
        """Return any figure of the validation set `name`. A task's figures are in `FIGURES`."""
        if key == "loss":  # This is the language model's loss, whatever the objective's is called.
            if name in self.pair_sets:
                return FIGURES["loss"]._replace(label="chosen side's loss")
            return FIGURES["loss"]
        figure = figure_of(key, {**FIGURES, **self.objective})
        if figure.format == ".0%":  # Whole percents suit a batch, and a set is larger.
            return figure._replace(format=".1%")
        return figure


def check_figure(figure: Figure) -> None:
    """Raise ValueError unless the figure has a valid direction, and its format fits a cell."""
    if figure.better not in (None, *get_args(Better)):
        raise ValueError(
            f"a Figure's better is 'higher', 'lower' or 'neither', not {figure.better!r}"
        )
    # The bound comes first, because a width in the billions would fill the memory.
    if re.search(r"\d{3}", figure.format) or not figure.format.isprintable():
        raise ValueError(f"the format {figure.format!r} does not fit a table")
    format(0.5, figure.format)
