"""Check seqtool on this machine's GPU, and write one report.

It needs seqtool's dependencies, pytest and hypothesis, but no network and no install step.
Parts that are run apart with the same --output add up to one report.

Log-probs are compared token by token, and gradients weight by weight. The RMS error and the largest
error may each be 3 times those of plain transformers in bf16. Every path is compiled, and one that
gets switched off is a failure. The part `ranks` needs two GPUs.
"""

from __future__ import annotations

import argparse
import signal
import sys
import tempfile
from pathlib import Path

from scripts.bench.inputs import count
from scripts.gpu_check.clone import stage
from scripts.gpu_check.report import write_report
from scripts.gpu_check.settings import PARTS, Settings
from scripts.gpu_check.supervisor import supervise


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m scripts.gpu_check", description=__doc__)
    add = parser.add_argument
    add("--parts", nargs="+", choices=PARTS, default=PARTS, help="default: all")
    add("--device", choices=["cuda", "cpu"], default="cuda", help="cpu runs tiny models")
    add("--output", type=Path, default="outputs/gpu-check", help="default: %(default)s")
    add("--limit", type=count, default=470, help="seconds for each part; default: %(default)s")
    add("--scale", type=float, default=1, help="times the records of the benchmark's workloads")
    arguments = parser.parse_args()
    output = arguments.output.resolve()
    output.mkdir(parents=True, exist_ok=True)
    # A scheduler's signal then ends the running part, as Ctrl-C does.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))

    with tempfile.TemporaryDirectory(prefix="gpu-check-") as folder:
        stage(Path(folder))
        for part in dict.fromkeys(arguments.parts):
            settings = Settings(part, arguments.device, str(output), arguments.scale)
            command = [sys.executable, "-m", "scripts.gpu_check.part", settings.as_json()]
            supervise(part, command, Path(folder), output, arguments.limit)
    failures = write_report(output)
    print(*failures, f"Failures: {len(failures)}. Report: {output / 'report.md'}", sep="\n")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
