"""One model's races as Markdown."""

from __future__ import annotations

from scripts.bench.markdown import paragraph, progress, spread, table
from scripts.bench.race import Entry, Result
from scripts.bench.records import length


def print_races(model: str, results: dict[str, Result]) -> None:
    rates = [2 * rate / 1e9 for result in results.values() for rate in result.matmul_rates]
    paragraph(f"### {model}")
    paragraph(
        "Engine time in seconds: the median, with the fastest and slowest run. The matmul rate, "
        f"measured before each run, was {min(rates):,.0f} to {max(rates):,.0f} GFLOP/s."
    )
    header = ["Workload", "Tokens", "seqtool", "Share of the floor"]
    if any(result.peers for result in results.values()):
        header += ["Fastest peer", "Its time", "Speed-up"]
    table(header, [[name, *_headline(result)] for name, result in results.items()])
    rows = [[name, *_peer(peer)] for name, result in results.items() for peer in result.peers]
    if rows:
        header = ["Workload", "Peer", "Heats: projected time by batch size", "Measured time"]
        table([*header, "Largest score gap a token"], rows)


def report_progress(workload: str, result: Result) -> None:
    """Show a workload's row at once, as the model's table waits for the last workload."""
    progress(" | ".join([workload, *_headline(result)]))


def _headline(result: Result) -> list[str]:
    ours = result.seqtool
    tokens = sum(map(length, result.requests))
    cells = [f"{tokens:,}", spread(ours.seconds), f"{result.floor_share:.0%}"]
    peer = result.fastest_peer
    if peer:
        name = f"{peer.tool}, batch {peer.batch_size}"
        cells += [name, spread(peer.seconds), f"{peer.median / ours.median:.2f}x"]
    return cells


def _peer(peer: Entry) -> list[str]:
    heats = ", ".join(f"{size}: {seconds:.2f}" for size, seconds in peer.heats.items())
    measured = spread(peer.seconds) if peer.seconds else "-"
    return [peer.tool, heats, measured if peer.admitted else "not admitted", f"{peer.gap:.0e}"]
