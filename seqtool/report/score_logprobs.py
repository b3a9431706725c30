"""score-logprobs' report. Every list on its page has a limit, so the page's size has one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from seqtool.errors import counted
from seqtool.figures import FIGURES, Figure, figures_in, format_number, is_all_ties
from seqtool.report.formats import capitalised, label
from seqtool.report.reference import reference_tiles, reference_views
from seqtool.report.sampler import sampler_views
from seqtool.report.tables import (
    INTERVAL,
    SHOWN_GROUPS,
    TIED,
    Result,
    directions,
    figure_tile,
    largest,
    measures_in,
    model_report,
    page_note,
)
from seqtool.report.views import (
    Card,
    Column,
    Grid,
    Heading,
    Medium,
    Note,
    Report,
    Row,
    ShadedText,
    ShadingKey,
    Stack,
    Table,
    Tile,
    Tiles,
    View,
)
from seqtool.scoring.passages import Passage, Passages

_MOST_SETS = 12  # on the page
_MOST_TILES = 4  # in a row, before their labels wrap
_SHORT_ANSWER = 4  # tokens
_GROUP_KEYS = (
    "records",
    "tokens",
    "mean_token_logprob",
    "perplexity",
    "chosen_win_rate",
    "accuracy",
)
_SAMPLER_KEYS = ("sampler_mean_gap", "sampler_max_gap", "sampler_kl")
_RANKING_KEYS = ("dpo_accuracy", "chosen_win_rate", "accuracy")


def score_report(
    result: Result,
    setup: Mapping[str, str],
    page: Path | None,
    products: Sequence[Path],
    passages: Passages | None = None,
) -> Report:
    """Return the report of the content of run.json. `products` are the files with the scores.

    `setup` says what ran, for people, and has at least "model" and "data". Only a run that has just
    scored has the `passages` for the page. run.json keeps those that the terminal shows.
    """
    summary = result["summary"]
    datasets = result["datasets"]
    on_page = dict(list(datasets.items())[:_MOST_SETS])

    views: list[View] = [_tiles(summary)]
    views += _printed_passages([Passage.from_json(stored) for stored in result.get("passages", [])])
    if "sampler_cause" in summary:
        views += sampler_views(result)
    figures: list[View] = [_summary_card(datasets)]
    for name, data_set in datasets.items():
        if "groups" in data_set:
            figures.append(_groups_table(name, data_set, None if name in on_page else "terminal"))
    comparison: list[View] = []
    if "reference" in summary:
        # The summary has the main figures of the comparison, which are enough for the terminal.
        comparison.append(Stack(reference_views(summary["reference"], on_page), only="page"))
    if _judges_a_copy(summary):
        views += [*comparison, Heading("All figures", only="page"), *figures]
    else:
        views += figures + comparison
    if passages is not None:
        views += _page_passages(passages)

    files = " and ".join(map(str, products))
    views.append(Note(f"Scores are in {files}", "plain", has_path=True, only="terminal"))
    if page is not None:
        views.append(page_note(page))
    return model_report("score-logprobs", "Log-probs", setup, "data", views)


def _judges_a_copy(summary: Result) -> bool:
    """Say whether the run is for the comparison with its reference, not for pairs or rollouts."""
    return "reference" in summary and not any(
        key in summary for key in (*_SAMPLER_KEYS, *_RANKING_KEYS)
    )


def _tiles(summary: Result) -> Tiles:
    """Headline what the run was for: a sampler's log-probs, a ranking, a copy, or plain scores."""
    keys = [key for key in (*_SAMPLER_KEYS, *_RANKING_KEYS) if key in summary]
    tiles = [figure_tile(FIGURES[key], summary, key) for key in keys]
    if _judges_a_copy(summary):
        tiles += reference_tiles(summary["reference"])
    if not tiles:
        tiles.append(_captioned_tile(summary, "perplexity", "of all targets"))
    if len(tiles) < _MOST_TILES - 1:
        tiles.append(_captioned_tile(summary, "mean_token_logprob", "in nats"))
    records = counted(summary["records"] - summary["skipped"], "record")
    tiles.append(_captioned_tile(summary, "tokens", f"in {records}"))
    return Tiles(tiles)


def _captioned_tile(summary: Result, key: str, caption: str) -> Tile:
    figure = FIGURES[key]
    return Tile(capitalised(figure.label), figure.text(summary.get(key)), [caption])


# Tables


def _summary_card(datasets: Mapping[str, Result]) -> Card:
    """Return a table with a column for each data set, and a row for each figure that fits one."""
    table = Table([Column("", "name")], id="results")
    for number, name in enumerate(datasets):
        only: Medium | None = None if number < _MOST_SETS else "terminal"
        table.columns.append(Column(label(name, 30), verbatim=True, only=only))

    summaries = [_fitting(summary) for summary in datasets.values()]
    any_summary: dict[str, Any] = {}
    for summary in summaries:
        any_summary |= summary
    for key, figure in figures_in(any_summary).items():
        cells = [_cell(figure, summary, key) for summary in summaries]
        table.rows.append(Row([label(figure.label), *cells]))
        intervals = [_interval(figure, summary, key) for summary in summaries]
        if any(intervals):
            cells = [figure.interval(ends) for ends in intervals]
            table.rows.append(Row([INTERVAL, *cells], "muted", nested=True))
    for flag in sorted({flag for summary in summaries for flag in summary["flags"]}):
        cells = [FIGURES["records"].text(summary["flags"].get(flag)) for summary in summaries]
        table.rows.append(Row([f"flagged {flag}", *cells], "warning"))

    notes = directions(measures_in(summaries).values())
    if len(datasets) > _MOST_SETS:
        hidden = counted(len(datasets) - _MOST_SETS, "more data set")
        notes.append(Note(f"run.json has {hidden}.", only="page"))
    return Card([table, *notes])


def _fitting(summary: Result) -> dict[str, Any]:
    """Leave out the figures that would mislead on this data, or tell nothing. run.json has all."""
    shapes = set(summary["shapes"])
    has_texts = "text" in shapes
    are_ranked = "pair" in shapes or "group" in shapes
    are_answers = not are_ranked and not has_texts
    are_short = summary["tokens"] <= _SHORT_ANSWER * summary["scores"]
    fits = {
        "skipped": summary["skipped"] > 0,
        # Documents' sums mostly tell their lengths.
        "mean_logprob": not has_texts or summary["scores"] == 1,
        # Over right and wrong completions together, these would reward liking the wrong ones.
        "perplexity": not (are_ranked or (are_answers and are_short)),
        "bits_per_byte": not are_ranked,
        # These two are LAMBADA's perplexity and accuracy.
        "score_perplexity": are_answers and are_short,
        "greedy_rate": are_answers and (are_short or summary.get("greedy_rate")),
    }
    return {key: value for key, value in summary.items() if fits.get(key, True)}


def _cell(figure: Figure, summary: Result, key: str) -> str:
    value = summary.get(key)
    if isinstance(value, list):  # It is a range, such as the importance ratio's.
        return figure.interval(value)
    if is_all_ties(figure, value, summary):
        return TIED
    return figure.text(value)


def _interval(figure: Figure, summary: Result, key: str) -> list[float] | None:
    if key not in summary or is_all_ties(figure, summary[key], summary):
        return None
    return summary.get(f"{key}_ci")


def _groups_table(name: str, summary: Result, only: Medium | None) -> Table:
    fitting = _fitting(summary)
    keys = [key for key in _GROUP_KEYS if key in fitting]
    table = Table([Column(label(name), "name", verbatim=True)], only=only)
    table.columns += [Column(FIGURES[key].heading) for key in keys]
    groups = summary["groups"]
    for group in sorted(largest(groups, "tokens", SHOWN_GROUPS)):
        cells = [_cell(FIGURES[key], groups[group], key) for key in keys]
        table.rows.append(Row([label(group), *cells]))
    return table


# Passages


def _printed_passages(passages: Sequence[Passage]) -> list[View]:
    cards: list[View] = []
    for passage in passages:
        views: list[View] = []
        if len(passages) > 1:
            figures = f"log-prob {passage.logprob:.2f} on {counted(passage.tokens, 'token')}"
            views.append(Heading(f"{label(passage.name, 100)}:", figures))
        cards.append(Card([*views, _shaded_text(passage)], only="terminal"))
    return cards


def _page_passages(passages: Passages) -> list[View]:
    views: list[View] = []
    for number, (title, section) in enumerate(passages.sections().items()):
        views.append(Heading(title, only="page"))
        if number == 0:
            views.append(ShadingKey())
        views.append(Grid([_passage_card(passage) for passage in section], only="page"))
    return views


def _passage_card(passage: Passage) -> Card:
    figures = [
        f"log-prob {format_number(passage.logprob, 2)}",
        counted(passage.tokens, "token"),
        f"loss {format_number(-passage.logprob / passage.tokens, 3)}",
    ]
    return Card([Heading(label(passage.name, 80), " · ".join(figures)), _shaded_text(passage)])


def _shaded_text(passage: Passage) -> ShadedText:
    shown_targets = sum(piece.tokens for piece in passage.pieces if piece.logprob is not None)
    return ShadedText(passage.pieces, shown_targets < passage.tokens, passage.words)
