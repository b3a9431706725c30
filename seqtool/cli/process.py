"""Process-wide settings. The command line owns its process; the Python API sets none of these."""

from __future__ import annotations

import ctypes
import gc
import io
import os
import sys
import warnings

from seqtool.cli.failures import DEBUG

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3


def prepare_process() -> None:
    """Call this before importing torch or transformers."""
    reuse_freed_memory()
    # Full collections find nothing among what torch imports, and cost start-up a second.
    # Most of a block's objects live as long as it does, so frequent young ones find nothing either.
    gc.set_threshold(20_000, 10, 200)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # users' text may not fit the terminal's encoding
            stream.reconfigure(errors="backslashreplace")
    # Else loading a model that has only .bin weights asks the Hub to convert it.
    os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")
    # NVIDIA's libraries obey this over any setting of torch's, so that fp32 keeps all its bits.
    os.environ["NVIDIA_TF32_OVERRIDE"] = "0"
    if os.environ.get(DEBUG):
        return
    warnings.simplefilter("ignore")
    os.environ.setdefault("TQDM_DELAY", "2")  # the libraries' bars show only in a real wait
    for library in ("TRANSFORMERS", "DATASETS", "HF_HUB"):
        os.environ.setdefault(f"{library}_VERBOSITY", "error")
    if not sys.stderr.isatty() or os.environ.get("RANK", "0") != "0":
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
        os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")


def reuse_freed_memory(thrifty: bool = False, sharded: bool = False) -> None:
    """glibc returns a freed activation to the kernel, and the next layer faults it in again.

    Keeping them is faster, but leaves holes in the heap. `thrifty` keeps only the small ones.
    `sharded` keeps almost none, as the holes left by whole weights would add up to the whole model.
    """
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None) if sys.platform == "linux" else None
    if mallopt is not None:
        mallopt(_M_MMAP_THRESHOLD, 2**16 if sharded else 2**21 if thrifty else 2**25)
        mallopt(_M_TRIM_THRESHOLD, 256 * 2**20)
        # The heaps of other threads are trimmed by this setting alone.
        mallopt(_M_TOP_PAD, 2**17 if thrifty or sharded else 64 * 2**20)
