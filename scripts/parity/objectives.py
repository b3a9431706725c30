"""A step of GRPO, IPO, SimPO and distillation against the real TRL trainers' on the same batch."""

from __future__ import annotations

from pathlib import Path

from scripts.bench.inputs import fetch_model
from scripts.bench.markdown import progress
from scripts.bench.processes import Worker
from scripts.parity.checks import Check
from scripts.parity.objective_batches import batch_of
from scripts.parity.objective_cases import CASES, Case

TOLERANCE = 1e-4


def objectives(data: Path, scratch: Path) -> list[Check]:
    for model in {name for case in CASES for name in (case.model, case.reference) if name}:
        fetch_model(model)
    checks = []
    with Worker("seqtool-step") as seqtool, Worker("trl-step") as trl:
        for case in CASES:
            progress(case.name)
            records, rows = batch_of(case, data)
            models = {"model": case.model, "reference": case.reference}
            settings = {key: name for key, name in models.items() if name}
            settings["objective"] = case.objective
            settings |= {f"objective.{key}": value for key, value in case.ours.items()}
            our_step, _ = seqtool.call("step", rows=records, settings=settings)
            peer_step, _ = trl.call(case.objective, **models, rows=rows, settings=case.theirs)
            checks += compare(case, our_step, peer_step)
        # A worker that is killed would leave its temporary folder behind.
        trl.finish()
    return checks


def compare(case: Case, our_step: dict[str, float], peer_step: dict[str, float]) -> list[Check]:
    def check(name: str, key: str, their_key: str = "", relative: bool = False) -> Check:
        expected = peer_step[their_key or key]
        return Check(f"{case.name}: {name}", our_step[key], expected, TOLERANCE, relative)

    checks = [check("loss", "loss"), check("gradient norm", "grad_norm", relative=True)]
    if case.off_policy:
        if not (peer_step["clip_ratio/low_mean"] and peer_step["clip_ratio/high_mean"]):
            raise SystemExit(f"{case.name}: the batch is not clipped on both sides.")
        # With sequence ratios TRL logs a share of rollouts, where seqtool logs one of tokens.
        if case.ours.get("ratio") != "sequence":
            checks.append(check("clip share", "clip_share", "clip_ratio/region_mean"))
    if case.objective == "grpo" and case.reference:
        checks.append(check("KL", "kl", relative=True))
    return checks
