"""collate-check's report. Every list on its page has a limit, so the page's size has one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

from seqtool.audit.tally import Summary
from seqtool.errors import counted
from seqtool.report.formats import image_note_advice, label
from seqtool.report.set_shares import set_shares_table
from seqtool.report.views import (
    Card,
    Cell,
    Facts,
    Grid,
    Heading,
    Histogram,
    Masks,
    Medium,
    Note,
    Report,
    Row,
    Stack,
    Verdict,
    View,
)

if TYPE_CHECKING:
    from seqtool.audit.clean import Cleaned

_MOST_COLUMNS = 20
_MOST_MASKS = 10  # of a data set, on the page
_MOST_PRINTED_CASES = 3  # of a finding
_MOST_ROWS: dict[Medium, int] = {"terminal": 12, "page": 50}  # of a finding
_OWN_MASKS = (
    "The tokens and masks that the collate function got were seqtool's own. To audit those that "
    "your trainer makes, pass its data loader to seqtool.check_batches."
)


def check_report(
    summaries: Sequence[Summary],
    tokenizer: Any,
    setup: Mapping[str, str],
    files: Sequence[Path],
    sets: Mapping[str, Mapping[str, float]] | None = None,
) -> Report:
    """Return the report on the checked data sets. `setup` has "model" and "batches".

    It also has "masks" if the user's own collate function was audited. `sets` has what each data
    set would contribute to a training run.

    The verdict and the findings stand where the eye lands: at the top of the page, and at the end
    of the terminal's long output.
    """
    verdict: list[View] = [_verdict(summaries)]
    if "masks" in setup:
        verdict.append(Note(_OWN_MASKS, "plain"))
    views: list[View] = [Stack(verdict, only="page")]
    for summary in summaries:
        findings = [_finding_card(finding) for finding in summary.findings]
        figures = _figures_grid(summary.stats)
        masks = _masks(summary, tokenizer)
        views.append(Stack([Heading(summary.name), *findings, figures, *masks], only="page"))
        if len(summaries) > 1:
            views.append(Heading(f"Data set {summary.name}", only="terminal"))
        views.append(Stack([*masks, figures, *findings], only="terminal"))
    if sets and (len(sets) > 1 or any(entry["epochs"] != 1 for entry in sets.values())):
        views.append(Stack([Heading("The training run"), set_shares_table(sets)]))
    views.append(Stack([*verdict, *_closing_notes(summaries, files)], only="terminal"))

    page_setup = {key: setup[key] for key in ("model", "batches")}
    return Report("collate-check", "collate-check", ("collate-check", "", ""), views, page_setup)


def batches_views(
    summary: Summary, tokenizer: Any, limit: int | None, knows_turns: bool
) -> list[View]:
    """Return what `check_batches` prints. Its verdict says what was not checked."""
    views = [*_masks(summary, tokenizer), _figures_grid(summary.stats)]
    views += [_finding_card(finding) for finding in summary.findings]
    views.append(_verdict([summary]))
    if summary.stats["batches"] == limit:
        views.append(Note(f"Any batches after limit={limit} were not read.", "plain"))
    if not knows_turns:
        unchecked = "No chat template marks the turns, so targets in prompts were not looked for."
        views.append(Note(unchecked, "plain"))
    return views


def _verdict(summaries: Sequence[Summary]) -> Verdict:
    errors = sum(summary.count("error") for summary in summaries)
    warnings = sum(summary.count("warning") for summary in summaries)
    records = counted(sum(summary.stats["records"] for summary in summaries), "record")
    if errors:
        findings = f"{counted(errors, 'error')} and {counted(warnings, 'warning')}"
        return Verdict(f"Failed: {findings} in {records}.", "error")
    if warnings:
        return Verdict(f"Passed, with {counted(warnings, 'warning')} in {records}.", "warning")
    return Verdict(f"Passed: nothing found in {records}.", "good")


def _closing_notes(summaries: Sequence[Summary], files: Sequence[Path]) -> list[View]:
    findings = []
    shows_a_whole_row = False
    for summary in summaries:
        findings += summary.findings
        shows_a_whole_row |= any(shown.whole for shown in summary.shown)
    notes: list[View] = []
    if findings and not shows_a_whole_row:
        row = findings[0]["rows"][0]
        notes.append(Note(f"To see a row in full, add 'check.rows=[{row}]'.", "plain"))
    notes.append(Note(f"Wrote {' and '.join(map(str, files))}", "plain", has_path=True))
    return notes


def _masks(summary: Summary, tokenizer: Any) -> list[View]:
    views: list[View] = []
    for number, shown in enumerate(summary.shown):
        only: Medium | None = None if number < _MOST_MASKS else "terminal"
        views.append(Masks(shown.title, shown.lines, tokenizer, shown.whole, only=only))
    if len(views) > _MOST_MASKS:
        views.append(Note(f"The terminal shows {len(views) - _MOST_MASKS} more.", only="page"))
    return views


# Findings


def _finding_card(finding: Mapping[str, Any]) -> Card:
    rows = []
    if finding["count"] > 1:
        for medium, most in _MOST_ROWS.items():
            rows.append(Row(["rows", _listed(finding["rows"], most)], only=medium))
    for number, case in enumerate(_distinct_cases(finding)):
        place = f"({case['place']})" if case["place"] else ""
        only: Medium | None = None if number < _MOST_PRINTED_CASES else "page"
        rows.append(Row([f"row {case['row']}", Cell(case["detail"], aside=place)], only=only))
    rows.append(Row(["fix", finding["hint"]]))

    severity = finding["severity"]  # It is "error" or "warning", and those are tones too.
    heading = Heading(severity, f"{finding['rule']}: {counted(finding['count'], 'row')}", severity)
    return Card([heading, Facts(rows)], severity)


def _distinct_cases(finding: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Return the finding's examples, less those that repeat an earlier one's detail."""
    cases: dict[str, dict[str, Any]] = {}
    for case in finding["examples"]:
        cases.setdefault(case["detail"], case)
    return list(cases.values())


def _listed(names: Sequence[int | str], most: int) -> str:
    text = ", ".join(map(str, names[:most]))
    if len(names) > most:
        text += f" and {len(names) - most:,} more"
    return text


# Statistics


def _figures_grid(stats: Mapping[str, Any]) -> Grid:
    facts = Facts([Row([name, phrase]) for name, phrase in stats_phrases(stats).items()])
    cards: list[View] = [Card([Heading("Figures", only="page"), facts])]
    if stats["lengths"]:
        counts = {}
        for bar in stats["lengths"]["histogram"]:
            counts[_span(f"{bar['from']:,}", f"{bar['to']:,}", "–")] = bar["count"]
        cards.append(Card([Heading("Sequences by length in tokens"), Histogram(counts)]))
    return Grid(cards)


def stats_phrases(stats: Mapping[str, Any]) -> dict[str, str]:
    """Return a data set's statistics as phrases, by their labels."""
    phrases = {"Records": _records_phrase(stats)}
    for title, key in (("Read", "read"), ("Not read", "unread")):
        columns = [label(name, 40) for name in stats["columns"][key]]
        if columns:
            phrases[title] = _listed(columns, _MOST_COLUMNS)
    if not stats["tokens"]:
        return phrases

    phrases["Targets"] = _targets_phrase(stats)
    if stats["weights"]:
        phrases["Weights"] = weights_phrase(stats["weights"])
    phrases["Padding"] = _padding_phrase(stats["padding_waste"])
    sharing = stats["prefix_sharing"]
    if sharing:
        saved = f"{counted(sharing['tokens'], 'position')} ({sharing['share']:.1%})"
        phrases["Sharing"] = f"computing each prefix once saves {saved} when packed"
    if "regions" in stats:
        lost = stats["regions_lost_under_min"]
        phrases["Regions"] = f"{stats['regions']:,}, of which collator.regions=min loses {lost:,}"
    lengths = "{min:,} to {max:,} tokens; median {median:,}, 95th percentile {p95:,}"
    phrases["Lengths"] = lengths.format(**stats["lengths"])
    return phrases


def _records_phrase(stats: Mapping[str, Any]) -> str:
    phrase = f"{stats['records']:,}"
    if stats["bad_records"]:
        phrase += f" ({stats['bad_records']:,} unusable)"
    unused = stats["unused_sequences"]
    batches = "1 batch" if stats["batches"] == 1 else f"{stats['batches']:,} batches"
    phrase += f", as {counted(stats['sequences'] - unused, 'sequence')} in {batches}"
    if unused:
        phrase += f", and {unused:,} not trained on"
    return phrase


def _targets_phrase(stats: Mapping[str, Any]) -> str:
    targets = stats["target_tokens"]
    phrase = f"{targets:,} of {stats['tokens']:,} tokens ({stats['target_share']:.1%})"
    if stats["unused_sequences"]:
        phrase += f", of which {targets - stats['unused_target_tokens']:,} are trained on"
    return phrase


def _padding_phrase(waste_by_collator: Mapping[str, float]) -> str:
    """Say how much each collator pads. Neighbours that pad alike are named together."""
    phrases = []
    for waste, collators in groupby(waste_by_collator, key=waste_by_collator.__getitem__):
        phrases.append(f"{waste:.1%} under {', '.join(collators)}")
    return "; ".join(phrases)


def weights_phrase(weights: Mapping[str, Any]) -> str:
    """Give the weights' range, and say how to ignore a column that is no weight for the loss."""
    span = _span(f"{weights['min']:,g}", f"{weights['max']:,g}", " to ")
    return (
        f"{span} in {counted(weights['records'], 'record')}; "
        "data.columns.weight=none ignores the records' weight column"
    )


def _span(lowest: str, highest: str, joint: str) -> str:
    return lowest if lowest == highest else lowest + joint + highest


# The clean file


def cleaned_views(cleaned: Cleaned) -> list[View]:
    """Return what there is to know of a clean file, and last what was written."""
    files = cleaned.files
    notes: list[View] = []
    for caveat in _clean_file_caveats(cleaned):
        notes.append(Note(caveat, "warning", has_path=True))
    written = (
        f"Wrote {files.clean} ({counted(cleaned.kept, 'record')}) and "
        f"{files.left_out} ({counted(cleaned.left_out, 'record')})"
    )
    return [*notes, Note(written, "plain", has_path=True)]


def _clean_file_caveats(cleaned: Cleaned) -> list[str]:
    data = cleaned.data
    files = cleaned.files
    caveats = []
    if cleaned.kept + cleaned.left_out == data.limit:
        caveats.append(f"Any records after data.limit={data.limit} are in neither file.")
    if cleaned.not_copied:
        caveats.append(
            f"{files.left_out} has only the place of {counted(cleaned.not_copied, 'record')}, "
            "which could not be copied."
        )

    unfit_settings = []
    if data.format not in ("auto", "json", "jsonl", "harmony"):
        unfit_settings.append("data.format")
    if data.encoding:
        unfit_settings.append("data.encoding")
    if unfit_settings:
        settings = " or ".join(unfit_settings)
        caveats.append(f"{files.clean} is JSONL in UTF-8. Read it without {settings}.")

    if len(cleaned.image_folders) > 1:
        caveats.append(
            f"The records come from several folders, so relative image paths do not hold in "
            f"{files.clean}. If it has any, clean each folder's files as a data set of their own."
        )
    elif files.images.exists():
        caveats.append(image_note_advice(files.clean, min(cleaned.image_folders)))
    return caveats
