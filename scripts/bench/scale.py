"""What a second rank buys on CPU: python -m scripts.bench.scale [memory|speed]

memory: a rank's peak resident memory above the loaded model while it scores one long row, at sp1
and at sp2. The model has SmolLM2-135M's widths, but few layers and random weights: without
gradients a layer's activations are freed before the next, so depth would add only time. Linux only.

speed: eval-ppl with SmolLM2-135M, on one and on two data-parallel ranks of one thread each.
"""

from __future__ import annotations

import argparse
import ctypes
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from scripts.bench.markdown import machine, paragraph, progress, table

MODEL = "HuggingFaceTB/SmolLM2-135M"
ROOT = Path(__file__).resolve().parents[2]


def torchrun(ranks: int, module: str, *arguments: str) -> str:
    command = [sys.executable, "-m", "scripts.loopback_torchrun"]
    command += [f"--nproc-per-node={ranks}", "-m", module, *arguments]
    env = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    progress(f"{ranks} rank(s): {module} {arguments[0]}")
    done = subprocess.run(command, cwd=ROOT, env=env, text=True, capture_output=True, check=False)
    if done.returncode:
        raise SystemExit(done.stderr)
    return done.stdout


def resident_mb(key: str) -> float:
    status = Path("/proc/self/status").read_text()
    return int(re.findall(rf"{key}:\s*(\d+)", status)[0]) * 1024 / 1e6


def measure_rank(length: int) -> None:
    """Under torchrun. Prints the largest rank's activation memory, and the row's mean log-prob."""
    from seqtool.cli.process import prepare_process, reuse_freed_memory

    # The allocator as under parallel=sp2, at both degrees: holes in the heap would flatter sp2.
    prepare_process()
    reuse_freed_memory(thrifty=True)
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    from seqtool.batching.batches import build_batch
    from seqtool.config import ParallelConfig
    from seqtool.engine.engine import Engine
    from seqtool.engine.head import Request
    from seqtool.engine.precision import Precision
    from seqtool.runtime.world import join_world, leave_world
    from seqtool.types import Example

    world = join_world(timeout=600)
    torch.manual_seed(0)
    config = AutoConfig.from_pretrained(MODEL, num_hidden_layers=2)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    parallel = ParallelConfig(sp_degree=world.size)
    engine = Engine(
        model, Precision.of_weights(model.dtype), model.device, parallel=parallel, world=world
    )
    tokens = np.random.default_rng(0).integers(0, config.vocab_size, length + 1)
    batch = build_batch([Example(tokens, np.arange(length + 1) > 0)], engine.batching)

    # Freed memory goes back first, or the row could reuse it unseen. Then the peak starts anew.
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = resident_mb("VmRSS")
    mean = engine.score(batch, Request())["logprobs"].double().mean().item()
    peaks = world.gather(resident_mb("VmHWM") - before)
    if world.is_main:
        print(json.dumps([max(peaks), mean]))
    leave_world()


def memory(length: int) -> None:
    measurements = [
        json.loads(torchrun(degree, "scripts.bench.scale", "rank", f"--row={length}"))
        for degree in (1, 2)
    ]
    table(
        [f"A row of {length:,} tokens", "Activations of a rank (MB)", "Share", "Mean log-prob"],
        [
            [f"sp{degree}", f"{peak:.0f}", f"{peak / measurements[0][0]:.0%}", f"{mean:.6f}"]
            for degree, (peak, mean) in enumerate(measurements, 1)
        ],
    )


def speed(tokens: int) -> None:
    random, lengths = np.random.default_rng(0), []
    while sum(lengths) < tokens:  # mostly short documents, and a few long ones
        lengths.append(int(np.clip(random.lognormal(5, 1), 8, 2048)))
    lines = [json.dumps({"input_ids": random.integers(0, 49152, n).tolist()}) for n in lengths]
    runs = []
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "documents.jsonl")
        data.write_text("\n".join(lines))
        for ranks in (1, 2):
            out, started = Path(folder, str(ranks)), time.perf_counter()
            settings = [f"data={data}", f"model={MODEL}", "device=cpu", f"output.dir={out}"]
            torchrun(ranks, "seqtool", "eval-ppl", *settings)
            (result,) = json.loads((out / "results.json").read_text())["datasets"].values()
            runs.append(
                (result["tokens_per_second"], time.perf_counter() - started, result["loss"])
            )
    paragraph(f"{len(lengths)} documents of {sum(lengths):,} tokens in all, one run each.")
    table(
        ["Ranks", "Tokens/s while scoring", "Speed-up", "Whole command (s)", "Loss"],
        [
            [ranks, f"{rate:.0f}", f"{rate / runs[0][0]:.2f}x", f"{seconds:.0f}", f"{loss:.6f}"]
            for ranks, (rate, seconds, loss) in enumerate(runs, 1)
        ],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=["memory", "speed", "rank"])
    parser.add_argument("--row", type=int, default=8192, help="tokens in the long row")
    parser.add_argument("--tokens", type=int, default=8000, help="tokens in the timed documents")
    arguments = parser.parse_args()
    if arguments.part == "rank":
        measure_rank(arguments.row)
        return
    paragraph(machine(threads=1))
    if arguments.part != "speed":
        memory(arguments.row)
    if arguments.part != "memory":
        speed(arguments.tokens)


if __name__ == "__main__":
    main()
