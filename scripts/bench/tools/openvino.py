"""OpenVINO's CPU plugin on length-sorted, right-padded batches. convert.py makes its graph."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import openvino

from scripts.bench.records import Record, Request, length, requests_of, sorted_batches


class Tool:
    def __init__(self, model: str, threads: int, streams: int) -> None:
        """The streams share the threads, and each stream runs one batch at a time."""
        settings = {
            "INFERENCE_PRECISION_HINT": "f32",  # The default is bf16 where the CPU has it.
            "EXECUTION_MODE_HINT": "ACCURACY",
            "INFERENCE_NUM_THREADS": str(threads),
            "NUM_STREAMS": str(streams),
            "ENABLE_HYPER_THREADING": "YES",  # Otherwise it may leave some of the threads idle.
        }
        compiled = openvino.Core().compile_model(Path(model, "model.xml"), "CPU", settings)
        self._queue = openvino.AsyncInferQueue(compiled, streams)

    def score(self, records: list[Record], batch_size: int) -> list[float]:
        requests = requests_of(records)
        sums = [0.0] * len(requests)

        def collect(finished: openvino.InferRequest, batch: list[int]) -> None:
            log_probs = finished.get_output_tensor().data
            start = 0
            for index in batch:
                end = start + len(requests[index][1])
                sums[index] = float(log_probs[start:end].sum(dtype=np.float64))
                start = end

        self._queue.set_callback(collect)
        for batch in sorted_batches(requests, batch_size):
            self._queue.start_async(_inputs([requests[index] for index in batch]), batch)
        self._queue.wait_all()
        return sums


def _inputs(batch: list[Request]) -> list[np.ndarray]:
    """The graph's ids [B, T], and its positions and targets [N]. No last token is fed."""
    width = max(map(length, batch)) - 1
    ids = np.zeros((len(batch), width), dtype=np.int64)
    positions: list[int] = []
    all_targets: list[int] = []
    for row, (context, targets) in enumerate(batch):
        fed = (context + targets)[:-1]
        ids[row, : len(fed)] = fed
        positions.extend(range(row * width + len(context) - 1, row * width + len(fed)))
        all_targets.extend(targets)
    return [ids, np.array(positions, dtype=np.int64), np.array(all_targets, dtype=np.int64)]
