"""The device: choosing it, copying to it, and telling when it is full."""

from __future__ import annotations

import os
import subprocess

import torch

from seqtool.errors import ConfigError
from seqtool.messages import warn


def choose_device(name: str, ranks: int = 1) -> torch.device:
    """Find the device and make it current, as libraries wait on the current one's streams."""
    device = find_device(name, ranks)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return device


def find_device(name: str, ranks: int = 1) -> torch.device:
    """Find the device of this name, and check that it works.

    `auto` is this rank's CUDA device, else Apple's GPU for a single process, else the CPU.
    """
    if name == "auto":
        name, why = _best_device(ranks)
        if why:
            warn(f"device=auto uses the CPU, not the GPU: {why}.")
    try:
        device = torch.device(name)
        _try_out(device)
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = ""
        if name.startswith("cuda"):
            why = _why_no_cuda() or _first_line(error)
            reason = f": {why}" if why else ""
        raise ConfigError(
            f"device={name} is not available here{reason}. "
            "Use auto, cpu, cuda, cuda:<index> or mps."
        ) from error
    if device.type == "cuda" and device.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return device


def card_name(device: torch.device) -> str:
    """Return the name of a CUDA device, or "" for any other."""
    if device.type != "cuda":
        return ""
    return torch.cuda.get_device_name(device)


def needs_cpu_check(device: torch.device) -> bool:
    """Say whether to check this device's scores on the CPU.

    Apple's back end has given wrong numbers without an error, in the plain forward too.
    """
    return device.type == "mps"


def _best_device(ranks: int) -> tuple[str, str | None]:
    """Return the best device's name, and the reason if a GPU is there but cannot be used."""
    if torch.backends.mps.is_available():
        if ranks == 1:
            return "mps", None
        return "cpu", "several ranks cannot share Apple's GPU"
    if not torch.cuda.is_available() and not _nvidia_card_present():
        return "cpu", None
    why = _why_no_cuda()
    if why:
        return "cpu", why
    return "cuda", why


def _why_no_cuda() -> str | None:
    if not torch.backends.cuda.is_built():
        return f"torch {torch.__version__} is built without CUDA"
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible in ("", "-1"):
        return f"CUDA_VISIBLE_DEVICES='{visible}' hides it"
    try:
        _try_out(torch.device("cuda"))
    except RuntimeError as error:  # torch names an old driver, or a card that its build lacks
        return _first_line(error)
    return None


def _try_out(device: torch.device) -> None:
    """Run a kernel. A card that is too old for torch's build can allocate, and fails only here."""
    torch.ones(1, device=device).add_(1).item()


def _nvidia_card_present() -> bool:
    try:
        listed = subprocess.run(["nvidia-smi", "-L"], capture_output=True, timeout=20)
    except (OSError, subprocess.TimeoutExpired):
        return False
    # After a driver's upgrade and before a reboot, it lists no card and names the mismatch.
    return b"GPU 0" in listed.stdout or b"version mismatch" in listed.stdout


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".")


def to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy through pinned memory, so that the host can go on while the GPU works."""
    if device.type != "cuda":
        return tensor.to(device)
    with torch.cuda.device(device):  # Pinning would open a context on this thread's current GPU.
        return tensor.pin_memory().to(device, non_blocking=True)


def local_shard(tensor: torch.Tensor) -> torch.Tensor:
    """Return this rank's part of a tensor that FSDP has sharded, and any other tensor as it is."""
    if hasattr(tensor, "to_local"):
        shard: torch.Tensor = tensor.to_local()
        return shard
    return tensor


def is_out_of_memory(error: BaseException) -> bool:
    message = str(error)
    if "out of resource" in message:  # a kernel's shared memory, which no smaller batch frees
        return False
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    # Only CUDA raises a class of its own for it, so other devices' errors are known by their text.
    return "out of memory" in message or "can't allocate memory" in message
