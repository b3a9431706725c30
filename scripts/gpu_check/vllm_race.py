"""`Scorer` beside vLLM's prompt log-probs, on the same 0.5B weights, if vLLM is installed."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from tempfile import TemporaryDirectory
from typing import Any

from scripts.bench.markdown import spread
from scripts.bench.records import Request, length, requests_of
from scripts.bench.workloads import WORKLOADS, RandomText, build
from scripts.gpu_check.agreement import Figures, PlainScores
from scripts.gpu_check.benchmark import token_scores
from scripts.gpu_check.findings import Finding, Findings
from scripts.gpu_check.meter import measure
from scripts.gpu_check.models import make_config, random_model
from scripts.gpu_check.settings import Settings
from seqtool import Scorer

_SCALE = 16  # times the records of `make bench`
_REPEATS = 3
_JUDGED = 12  # requests of a workload, spread over it
_MEMORY_SHARE = 0.4  # of the card, for vLLM. seqtool's model and batches lie beside it.

Scores = list[list[float]]  # each request's token log-probs


def run(settings: Settings, findings: Findings) -> None:
    if not settings.on_gpu or find_spec("vllm") is None:
        findings.add(Finding("every workload", "skipped", "it needs a GPU, and vLLM installed"))
        return
    from vllm import LLM, SamplingParams

    config = make_config("bench-0.5b", tiny=False)
    workloads = {}
    for name in WORKLOADS:
        workloads[name] = build(name, RandomText(config.vocab_size), settings.scale * _SCALE)
        # vLLM must also have room for the one token that it generates.
        longest = max(map(length, requests_of(workloads[name]))) + 1
        config.max_position_embeddings = max(config.max_position_embeddings, longest)
    model = random_model(config, settings.device)
    sampling = SamplingParams(max_tokens=1, temperature=0, prompt_logprobs=0, detokenize=False)

    with TemporaryDirectory(dir=".") as folder:
        llm = None
        with findings.checking("start-up") as figures:
            model.save_pretrained(folder)
            options = {"skip_tokenizer_init": True, "gpu_memory_utilization": _MEMORY_SHARE}
            theirs = measure(partial(LLM, folder, dtype="bfloat16", **options), on_gpu=True)
            ours = measure(partial(Scorer, model), on_gpu=True)
            figures |= {"vLLM, s": f"{theirs.seconds:.1f}", "seqtool, s": f"{ours.seconds:.1f}"}
            llm, scorer = theirs.result, ours.result
        if llm is None:
            return
        for name, records in workloads.items():
            with findings.checking(name) as figures:
                requests = requests_of(records)
                tools = {
                    "vLLM": partial(prompt_scores, llm, sampling, requests),
                    "seqtool": partial(token_scores, scorer, records),
                }
                _race(tools, model, requests, figures)


def prompt_scores(llm: Any, sampling: Any, requests: list[Request]) -> Scores:
    """Score each request's targets by vLLM, which gives a log-prob at every place but the first."""
    prompts = [{"prompt_token_ids": [*context, *targets]} for context, targets in requests]
    outputs = llm.generate(prompts, sampling, use_tqdm=False)
    scores = []
    for (context, targets), output in zip(requests, outputs, strict=True):
        places = enumerate(targets, len(context))
        scores.append([output.prompt_logprobs[place][token].logprob for place, token in places])
    return scores


def _race(
    tools: dict[str, Callable[[], Scores]], model: Any, requests: list[Request], figures: Figures
) -> None:
    """Time both tools. Each must also agree with plain transformers, or its time means nothing."""
    figures["Tokens"] = f"{sum(map(length, requests)):,}"
    medians = {}
    scores = {}
    for tool, work in tools.items():
        scores[tool] = work()  # This also compiles the kernels.
        seconds = [measure(work, on_gpu=True).seconds for _ in range(_REPEATS)]
        medians[tool] = statistics.median(seconds)
        figures[f"{tool}, s"] = spread(seconds)
    figures["Speed-up"] = f"{medians['vLLM'] / medians['seqtool']:.2f}x"
    judged = slice(None, None, math.ceil(len(requests) / _JUDGED))
    plain = PlainScores(model, requests[judged])
    for tool in tools:
        agreement: Figures = {}
        try:
            plain.judge_tokens(scores[tool][judged], agreement)
        finally:  # After a failure, the figures show whose it is.
            figures[f"{tool}, error"] = agreement.get("Error", "")
