"""One part's process. Its argument is the settings, as JSON."""

from __future__ import annotations

import json
import platform
import shutil
import subprocess
import sys
from importlib import import_module
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import torch

from scripts.bench.markdown import processor
from scripts.gpu_check.findings import MACHINE, Findings, require
from scripts.gpu_check.settings import PARTS, Settings


def versions() -> dict[str, str]:
    installed = {"Python": platform.python_version(), "torch": torch.__version__}
    for name in ("triton", "transformers", "peft", "liger-kernel", "vllm", "seqtool"):
        try:
            installed[name] = version(name)
        except PackageNotFoundError:
            installed[name] = "not installed"
    return installed


def card() -> dict[str, str]:
    require(
        torch.cuda.is_available(),
        f"torch {torch.__version__} finds no CUDA device. To try without one, add --device cpu.",
    )
    gpu = torch.cuda.get_device_properties(0)
    query = ["nvidia-smi", "--id=0", "--query-gpu=driver_version", "--format=csv,noheader"]
    driver = shutil.which(query[0]) and subprocess.run(query, capture_output=True, text=True).stdout
    return {
        "Card": f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.total_memory / 1e9:.0f} GB",
        "Cards": str(torch.cuda.device_count()),
        "Driver": (driver or "unknown").strip(),
        "CUDA": str(torch.version.cuda),
    }


def main(settings: Settings) -> None:
    if settings.tiny:  # On tiny models, threads mostly wait for each other.
        torch.set_num_threads(1)
    findings = Findings(Path(settings.output), settings.part)
    with findings.checking(MACHINE) as figures:
        figures |= {"CPU": processor(), **versions()}
        figures |= card() if settings.on_gpu else {"Card": "none: tiny models ran on the CPU"}
    if findings.read()[MACHINE].status == "passed":
        import_module(f"scripts.gpu_check.{PARTS[settings.part]}").run(settings, findings)


if __name__ == "__main__":
    main(Settings(**json.loads(sys.argv[1])))
