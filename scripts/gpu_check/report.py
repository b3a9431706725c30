"""report.md, from the findings of every part that has run with this output folder."""

from __future__ import annotations

from collections import Counter
from pathlib import Path

from scripts.bench.markdown import table_text
from scripts.gpu_check.findings import MACHINE, PROCESS, Finding, Findings
from scripts.gpu_check.settings import PARTS

_LEGEND = (
    "Weights are random, in bf16. *Error* is the distance from plain transformers in fp32, as a "
    "share of the tolerance: above 1 fails. *Weakest control* is the same for the planted fault "
    "that shows least: at 1 or below the check is blind, and fails. Peak memory includes weights."
)


def write_report(output: Path) -> list[str]:
    """Returns a line for each failure. What never finished counts as one."""
    parts = {part: Findings(output, part).read() for part in PARTS}
    failures = {
        f"{part}, {finding.name}": finding.why.strip() or finding.status
        for part, findings in parts.items()
        for finding in findings.values()
        if finding.status in ("failed", "unfinished")
    }
    summary = [_summary(part, findings) for part, findings in parts.items()]
    blocks = [
        "# seqtool's GPU check",
        f"Failures: {len(failures)}.",
        table_text(["Part", "Checks", "Seconds"], summary),
        *_machines(parts),
        _LEGEND,
    ]
    for part, findings in parts.items():
        checks = _checks(findings)
        if checks:
            blocks += [f"## {part}", _table(checks)]
    if failures:
        blocks.append("## Failures")
        blocks += [f"### {name}\n\n````\n{why}\n````" for name, why in failures.items()]
    (output / "report.md").write_text("\n\n".join(blocks) + "\n", encoding="utf-8")
    return [f"{name}: {why.splitlines()[0]}" for name, why in failures.items()]


def _checks(findings: dict[str, Finding]) -> list[Finding]:
    """A part's own checks, and its set-up if that went wrong."""
    return [
        finding
        for name, finding in findings.items()
        if name not in (MACHINE, PROCESS) or finding.status != "passed"
    ]


def _summary(part: str, findings: dict[str, Finding]) -> list[str]:
    if not findings:
        return [part, "not run", ""]
    counts = Counter(finding.status for finding in _checks(findings))
    outcome = ", ".join(f"{count} {status}" for status, count in counts.items())
    return [part, outcome, findings[PROCESS].figures.get("Seconds", "")]


def _machines(parts: dict[str, dict[str, Finding]]) -> list[str]:
    """Parts that were run apart may have had different cards or versions."""
    users: dict[str, list[str]] = {}
    for part, findings in parts.items():
        if MACHINE in findings and findings[MACHINE].figures:
            figures = findings[MACHINE].figures
            users.setdefault(table_text(["Item", "Value"], figures.items()), []).append(part)
    return [f"## Machine\n\nFor {', '.join(names)}.\n\n{table}" for table, names in users.items()]


def _table(checks: list[Finding]) -> str:
    columns = list(dict.fromkeys(column for check in checks for column in check.figures))
    rows = [
        [
            check.name,
            f"skipped: {check.why}" if check.status == "skipped" else check.status,
            *(check.figures.get(column, "") for column in columns),
        ]
        for check in checks
    ]
    cells = [[" ".join(cell.replace("|", "\\|").split()) for cell in row] for row in rows]
    return table_text(["Check", "Result", *columns], cells)
