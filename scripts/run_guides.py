"""Runs the manual's guides as written, and checks the output that they show.

A guide's `sh` and `python` blocks run in order, in a new folder. Each line of a `text` block must
be among the lines printed so far; "..." stands for what is left out. Words and whole numbers must
be the same, and decimals may differ by rounding. The data guide's figures need Python 3.11's texts.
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
NUMBER = re.compile(r"([-+]?\d+(?:\.\d+)?)")
# Another CPU or number of threads adds in another order, which moves a score by less than this.
SCORING_SHARE = 5e-4
SCORING_FLOOR = 1e-5
# Training magnifies that. The data guide's figures differ by 0.003 between one thread and two.
TRAINING_DRIFT = 0.01


def same_number(shown: str, printed: str, trained: bool) -> bool:
    """Says whether rounding on another machine can explain the gap between two numbers."""
    if "." not in shown + printed:
        return shown == printed
    decimals = max(len(number.partition(".")[2]) for number in (shown, printed))
    drift = max(SCORING_SHARE * abs(float(shown)), SCORING_FLOOR)
    if trained:
        drift = max(drift, TRAINING_DRIFT)
    # The smallest drift can tip the last digit. The half keeps float error out of the comparison.
    last_digit = 1.5 * 10**-decimals
    return abs(float(shown) - float(printed)) <= max(drift, last_digit)


def same_line(shown: str, printed: str, trained: bool) -> bool:
    """Says whether two lines differ only by their spacing and the rounding of their numbers."""
    # Splitting puts the text at the even places, and the numbers at the odd ones.
    shown_parts = NUMBER.split(" ".join(shown.split()))
    printed_parts = NUMBER.split(" ".join(printed.split()))
    if shown_parts[::2] != printed_parts[::2]:
        return False
    numbers = zip(shown_parts[1::2], printed_parts[1::2], strict=True)
    return all(same_number(left, right, trained) for left, right in numbers)


def missing_lines(shown: str, printed: str, trained: bool) -> list[str]:
    """Returns the lines of a `text` block that were not printed."""
    known = ["", "...", *printed.splitlines()]
    missing = []
    for line in shown.splitlines():
        if not any(same_line(line, known_line, trained) for known_line in known):
            missing.append(line)
    return missing


def run_guide(page: Path, folder: Path) -> list[str]:
    """Runs a guide in a new `folder`, keeps its output there, and returns what went wrong."""
    folder.mkdir(parents=True)
    (folder / "conf").symlink_to(ROOT / "conf")  # A reader works in a clone, beside the samples.
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = {**os.environ, "PATH": path}
    log = folder / "printed.txt"
    faults = []
    trained = False
    with log.open("w") as output:
        for language, block in BLOCK.findall(page.read_text("utf-8")):
            if language == "text":
                for line in missing_lines(block, log.read_text("utf-8"), trained):
                    faults.append(f"not printed: {line}")
            elif language in INTERPRETERS:
                trained = trained or "seqtool train" in block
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
