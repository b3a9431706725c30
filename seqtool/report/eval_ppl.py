"""eval-ppl's report. Every list on its page has a limit, so the page's size has one."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from seqtool.data.tokenize.spelling import Speller
from seqtool.errors import counted
from seqtool.figures import FIGURES, format_number
from seqtool.metrics.evaluation import MAX_GROUPS
from seqtool.metrics.extremes import Excerpt, Extremes
from seqtool.metrics.intervals import MIN_UNITS
from seqtool.report.formats import capitalised, label
from seqtool.report.reference import reference_tiles, reference_views
from seqtool.report.tables import (
    INTERVAL,
    SHOWN_GROUPS,
    NamedResult,
    Result,
    add_figure,
    chart_grid,
    directions,
    figure_tile,
    flagged_records,
    limit_page_rows,
    measures_in,
    model_report,
    named_notes,
    page_note,
    results_table,
    rows_by_set,
    small_groups,
)
from seqtool.report.views import (
    Card,
    Dot,
    DotChart,
    Grid,
    Heading,
    LineChart,
    Note,
    Report,
    ShadedText,
    ShadingKey,
    Stack,
    Tile,
    Tiles,
    View,
)
from seqtool.runs.record_lines import OTHER_GROUPS
from seqtool.scoring.passages import Piece

_PLOTTED_GROUPS = 24
_LOSS = FIGURES["loss"]


def eval_ppl_report(
    results: Result,
    setup: Mapping[str, str],
    page: Path,
    extremes: Extremes | None = None,
    tokenizer: Any = None,
) -> Report:
    """Return the report of the content of results.json.

    `setup` says what ran, for people, and has at least "model" and "data". Only a run that has just
    scored has the `extremes`, which the page shows token by token.
    """
    overall = results["overall"]
    datasets = results["datasets"]
    rows = rows_by_set(datasets, "tokens")
    if len(datasets) > 1:
        rows.append(NamedResult("micro average", False, overall))
        rows.append(NamedResult("macro average", False, results["macro"]))

    views: list[View] = [_tiles(overall)]
    if "reference" in overall:
        # A run with a reference is for the comparison, so that comes first.
        views += reference_views(overall["reference"], datasets, rows)
        views.append(Heading("The model's own loss", only="page"))
    views.append(_results_card(rows, datasets))

    # In a single short text, the shaded tokens say more than a loss by position would.
    is_lone_text = overall["sequences"] == 1
    if not is_lone_text:
        views += chart_grid([_group_chart(datasets), _position_chart(datasets)])
    if extremes is not None:
        views += _documents(results, extremes, tokenizer, is_lone_text)
    views.append(page_note(page))
    return model_report("eval-ppl", "Perplexity", setup, "data", views)


def _tiles(overall: Result) -> Tiles:
    tiles = []
    if "reference" in overall:
        tiles += reference_tiles(overall["reference"])
    else:
        for key, figure in measures_in([overall]).items():
            if not figure.is_detail:
                remark = ", nats a token" if key == "loss" else ""
                tiles.append(figure_tile(figure, overall, key, remark))
    tokens = FIGURES["tokens"]
    documents = f"in {counted(overall['documents'], 'document')}"
    tiles.append(Tile(capitalised(tokens.label), tokens.text(overall["tokens"]), [documents]))
    return Tiles(tiles)


def _results_card(rows: list[NamedResult], datasets: Mapping[str, Result]) -> Card:
    table = results_table("data", rows)
    table.id = "results"
    measures = measures_in(row.result for row in rows)
    for key, figure in measures.items():
        # The terminal has room for one interval, and the others follow from it.
        add_figure(table, rows, key, figure, prints_interval=key == "perplexity")
    add_figure(table, rows, "tokens", FIGURES["tokens"])
    add_figure(table, rows, "documents", FIGURES["documents"])
    table.columns[-1].only = "page"

    notes = limit_page_rows(table)
    notes += directions(measures.values())
    notes += named_notes({name: caveats(result) for name, result in datasets.items()})
    return Card([table, *notes])


def caveats(result: Result) -> list[str]:
    """Return what a reader must know about one data set's figures, a sentence at a time."""
    sentences = [_interval_basis(result)]
    if result["perplexity"] is None:
        sentences.append("The perplexity is too large for a float.")
    for unit in ("sequences", "tokens"):
        ends = [result[f"loss_{unit}_lower_95"], result[f"loss_{unit}_upper_95"]]
        if None not in ends:
            sentences.append(f"Loss by a bootstrap over {unit}: {_LOSS.interval(ends)}.")
    channels = list(result.get("channels", {}).items())
    for name, channel in channels[:SHOWN_GROUPS]:
        tokens = counted(channel["tokens"], "token")
        sentences.append(f"Channel {label(name)}: loss {_LOSS.text(channel['loss'])} on {tokens}.")

    groups = result["groups"]
    sentences += small_groups(groups)
    if len(groups) > SHOWN_GROUPS:
        hidden = counted(len(groups) - SHOWN_GROUPS, "smaller group")
        sentences.append(f"results.json has {hidden} too.")
    if len(groups) > MAX_GROUPS:
        sentences.append(f"Groups after the first {MAX_GROUPS:,} are pooled as {OTHER_GROUPS}.")
    return sentences + flagged_records(result["flags"])


def _interval_basis(result: Result) -> str:
    basis = result["interval"]
    documents = counted(result["documents"], "document")
    if basis["unit"] == "document":
        return f"The interval is over {documents}."
    if basis["unit"] == "window":
        return f"The interval is over {basis['units']:,} windows of {documents}: {basis['reason']}."
    if result["sequences"] == 1:
        return f"No interval: it takes {MIN_UNITS} documents, and this is a single short one."
    return f"No interval: {basis['reason']}."


# Charts


def _group_chart(datasets: Mapping[str, Result]) -> DotChart:
    """Chart the largest groups' losses. Among several data sets, one without groups is a group."""
    are_several = len(datasets) > 1
    groups: list[tuple[str, Result]] = []
    for name, result in datasets.items():
        prefix = f"{name}: " if are_several else ""
        for group, group_result in result["groups"].items():
            groups.append((prefix + group, group_result))
        if are_several and not result["groups"]:
            groups.append((name, result))

    groups.sort(key=lambda group: -group[1]["tokens"])
    dots = []
    for name, result in groups[:_PLOTTED_GROUPS]:
        dots.append(Dot(name, result["loss"], result["loss_ci"]))
    dots.sort(key=lambda dot: dot.value)
    x_label = f"{_LOSS.label}, with its {INTERVAL}"
    if len(groups) > len(dots):
        x_label += f" (the {len(dots)} largest)"
    return DotChart(f"{capitalised(_LOSS.label)} by group", x_label, dots)


def _position_chart(datasets: Mapping[str, Result]) -> LineChart:
    chart = LineChart(
        f"{capitalised(_LOSS.label)} by position in the context",
        _LOSS.label,
        x_label="tokens of context, up to",
        log_x=True,
        names_lone_line=False,
    )
    for name, result in datasets.items():
        chart.lines[name] = [(span["last"], span["loss"]) for span in result["positions"]]
    return chart


# Documents


def _documents(
    results: Result, extremes: Extremes, tokenizer: Any, is_lone_text: bool
) -> list[View]:
    """Return the hardest documents beside the easiest, token by token."""
    overall = results["overall"]
    remark = ""
    if overall["sequences"] > overall["documents"]:
        remark = "Of a document with several windows, the hardest or easiest window is shown."
    names_data_set = len(results["datasets"]) > 1

    stacks: list[View] = []
    for extreme, excerpts in (("hardest", extremes.hardest()), ("easiest", extremes.easiest())):
        cards: list[View] = []
        for number, excerpt in enumerate(excerpts, 1):
            title = "" if is_lone_text else extreme.capitalize()
            if number > 1:
                title += f" #{number}"
            heading = Heading(title, _description(excerpt, names_data_set))
            cards.append(Card([heading, *_excerpt_views(excerpt, extreme, tokenizer)]))
        if cards:
            stacks.append(Stack(cards))
    heading = Heading("The text" if is_lone_text else "Documents", only="page")
    return [heading, ShadingKey(remark), Grid(stacks, only="page")]


def _description(excerpt: Excerpt, names_data_set: bool) -> str:
    loss = f"loss {format_number(excerpt.loss, 3)}"
    if excerpt.window:
        loss = f"document's {loss}"
    parts = [loss, counted(excerpt.tokens, "token")]
    if names_data_set:
        parts.append(label(excerpt.dataset))
    parts.append(label(excerpt.place.split("/")[-1], 40))
    return " · ".join(parts)


def _excerpt_views(excerpt: Excerpt, extreme: str, tokenizer: Any) -> list[View]:
    views: list[View] = []
    window = excerpt.window
    if window:
        views.append(
            Note(
                f"Its {extreme} window, {window.number:,} of {window.among:,}, has loss "
                f"{format_number(window.loss, 3)} on {counted(window.tokens, 'token')}:"
            )
        )
    shown_targets = len(excerpt.losses) - excerpt.losses.count(None)
    views.append(ShadedText(pieces(excerpt, tokenizer), is_cut=shown_targets < excerpt.tokens))
    return views


def pieces(excerpt: Excerpt, tokenizer: Any) -> list[Piece]:
    """Cut an excerpt's text between its tokens. Without a tokenizer, the ids stand for it."""
    if tokenizer is None:
        spelled = [(slice(place, place + 1), f"{id_} ") for place, id_ in enumerate(excerpt.ids)]
    else:
        spelled = list(Speller(tokenizer).pieces(excerpt.ids))
    cut = []
    for span, text in spelled:
        losses = [loss for loss in excerpt.losses[span] if loss is not None]
        cut.append(Piece(text, -sum(losses), len(losses)) if losses else Piece(text))
    return cut
