"""The tests that are marked `gpu`, with a finding for each as it ends."""

from __future__ import annotations

import os
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from scripts.gpu_check.findings import Finding, Findings, require
from scripts.gpu_check.settings import Settings


class Recorder:
    """A pytest plugin."""

    def __init__(self, findings: Findings, on_gpu: bool) -> None:
        self._findings, self._on_gpu = findings, on_gpu

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._findings.add(Finding(nodeid))

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.when == "call" or not report.passed:
            finding = Finding(report.nodeid, report.outcome, report.longreprtext[-2000:])
            if report.skipped and self._on_gpu:
                finding.status, finding.why = "failed", f"It was skipped: {finding.why}"
            elif report.skipped:
                finding.why = "it did not run, as it needs a CUDA device"
            self._findings.add(finding)

    def pytest_collectreport(self, report: Any) -> None:
        if not report.passed:
            self._findings.add(Finding(report.nodeid, "failed", report.longreprtext[-2000:]))


def run(settings: Settings, findings: Findings) -> None:
    with findings.checking("pytest"):
        missing = [name for name in ("pytest", "hypothesis") if not find_spec(name)]
        require(not missing, f"The tests need {' and '.join(missing)}, which this Python lacks.")
        import pytest

        # Other files may need the Hub as soon as they are imported.
        tests = sorted(Path("tests").rglob("test_*.py"))
        files = [str(path) for path in tests if "mark.gpu" in path.read_text("utf-8")]
        require(files, "No test is marked gpu.")
        options = ["-m", "gpu", "--tb=short", "--continue-on-collection-errors"]
        if settings.on_gpu and find_spec("xdist"):  # Most of their time goes to compiling.
            options += ["-n", str(min(4, os.cpu_count() or 1))]
        code = pytest.main([*options, *files], plugins=[Recorder(findings, settings.on_gpu)])
        require(code == 0, f"pytest ended with {code!r}. See tests.log.")
