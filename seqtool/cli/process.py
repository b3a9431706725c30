"""The command line owns its process, and sets it up here. The Python API sets none of this."""

from __future__ import annotations

import ctypes
import gc
import io
import os
import sys
import warnings

from seqtool.errors import DEBUG

# These are the numbers of glibc's mallopt parameters.
_M_TRIM_THRESHOLD = -1
_M_TOP_PAD = -2
_M_MMAP_THRESHOLD = -3
_KIB = 2**10
_MIB = 2**20


def prepare_process() -> None:
    """Set up the process. Call this before importing torch or transformers."""
    reuse_freed_memory()
    # What is too large to keep, such as an embedding's gradient, is then faulted in 2 MB at a time.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    # Full collections find nothing among what torch imports, and cost start-up a second.
    # Most of a block's objects live as long as it does, so frequent young ones find nothing either.
    gc.set_threshold(20_000, 10, 200)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # Users' text may not fit its encoding.
            stream.reconfigure(errors="backslashreplace")
    # Otherwise loading a model that has only .bin weights asks the Hub to convert it.
    os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")
    # NVIDIA's libraries obey this over any setting of torch's, so that fp32 keeps all its bits.
    os.environ["NVIDIA_TF32_OVERRIDE"] = "0"
    if os.environ.get(DEBUG):
        return
    warnings.simplefilter("ignore")
    os.environ.setdefault("TQDM_DELAY", "2")  # The libraries' bars show only in a real wait.
    for library in ("TRANSFORMERS", "DATASETS", "HF_HUB"):
        os.environ.setdefault(f"{library}_VERBOSITY", "error")
    if not sys.stderr.isatty() or os.environ.get("RANK", "0") != "0":
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
        os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
        # Some bars, such as that of transformers' GGUF loader, obey only tqdm's own switch.
        os.environ.setdefault("TQDM_DISABLE", "1")


def reuse_freed_memory(thrifty: bool = False, sharded: bool = False) -> None:
    """Make glibc keep freed activations, which the next layer would otherwise fault in again.

    Keeping them is faster, but leaves holes in the heap. `thrifty` keeps only the small ones.
    `sharded` keeps almost none, as the holes left by whole weights would add up to the whole model.
    """
    if sys.platform != "linux":
        return
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt is None:  # The C library is not glibc.
        return
    if sharded:
        largest_kept = 64 * _KIB
    elif thrifty:
        largest_kept = 2 * _MIB
    else:
        largest_kept = 32 * _MIB
    mallopt(_M_MMAP_THRESHOLD, largest_kept)
    mallopt(_M_TRIM_THRESHOLD, 256 * _MIB)
    # The heaps of other threads are trimmed by this setting alone.
    mallopt(_M_TOP_PAD, 128 * _KIB if thrifty or sharded else 64 * _MIB)
