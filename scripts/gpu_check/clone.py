"""A copy of this clone that runs without being installed, whatever other seqtool is."""

from __future__ import annotations

import os
import shutil
import tomllib
from pathlib import Path

from scripts.bench.processes import ROOT


def stage(folder: Path) -> None:
    """Lay the code out as pip would, with conf/ inside the package and a version to read."""
    copies = {name: name for name in ("seqtool", "scripts", "tests", "conf")}
    for target, source in (copies | {"seqtool/conf": "conf"}).items():
        shutil.copytree(ROOT / source, folder / target, dirs_exist_ok=True)
    shutil.copy(ROOT / "pyproject.toml", folder)
    version = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["version"]
    metadata = folder / f"seqtool-{version}.dist-info" / "METADATA"
    metadata.parent.mkdir()
    metadata.write_text(f"Metadata-Version: 2.1\nName: seqtool\nVersion: {version}\n")


def environment(folder: Path) -> dict[str, str]:
    """For a process that runs the copy in `folder`. Nothing may leave the machine."""
    inherited = [path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    return {
        **os.environ,
        "PYTHONPATH": os.pathsep.join([str(folder), *map(os.path.abspath, inherited)]),
        "PYTHONUNBUFFERED": "1",
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_NO_USAGE_STATS": "1",
        "SEQTOOL_DEBUG": "1",
        "SEQTOOL_COMPILE": "all",  # The checks are far too short to repay it.
    }
