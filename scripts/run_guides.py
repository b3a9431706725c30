"""Runs the manual's guides as written, and checks the output that they show.

A guide's `sh` and `python` blocks run in order, in a new folder. Each line of a `text` block must
be among the lines printed so far, apart from spacing; "..." stands for what is left out.
The figures are from one machine and Python 3.11, so elsewhere some of them may differ.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)
INTERPRETERS = {"sh": ["bash", "-e", "-o", "pipefail", "-c"], "python": [sys.executable, "-c"]}


def missing_lines(shown: str, printed: str) -> list[str]:
    """Returns the lines of a `text` block that were not printed."""
    known = {tuple(line.split()) for line in printed.splitlines()} | {(), ("...",)}
    return [line for line in shown.splitlines() if tuple(line.split()) not in known]


def run_guide(page: Path, folder: Path) -> list[str]:
    """Runs a guide in a new `folder`, keeps its output there, and returns what went wrong."""
    folder.mkdir(parents=True)
    (folder / "conf").symlink_to(ROOT / "conf")  # A reader works in a clone, beside the samples.
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = {**os.environ, "PATH": path}
    log = folder / "printed.txt"
    faults = []
    with log.open("w") as output:
        for language, block in BLOCK.findall(page.read_text("utf-8")):
            if language == "text":
                for line in missing_lines(block, log.read_text("utf-8")):
                    faults.append(f"not printed: {line}")
            elif language in INTERPRETERS:
                command = [*INTERPRETERS[language], block]
                code = subprocess.call(
                    command, cwd=folder, env=environment, stdout=output, stderr=output
                )
                if code != 0:
                    return [*faults, f"exit code {code} from:\n{block}"]
    return faults


def main() -> int:
    pages = {page.stem.removeprefix("guide-"): page for page in ROOT.glob("docs/guide-*.md")}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--guides", nargs="+", choices=sorted(pages), default=sorted(pages))
    parser.add_argument("--folder", type=Path, help="where to work; by default, a temporary folder")
    arguments = parser.parse_args()
    folder = arguments.folder or Path(tempfile.mkdtemp(prefix="seqtool-guides-"))
    failed = False
    for name in arguments.guides:
        faults = run_guide(pages[name], folder / name)
        print(f"{name}: {'failed' if faults else 'passed'}, in {folder / name}", flush=True)
        for fault in faults:
            print(f"  {fault}")
            failed = True
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
