"""Plant a fault in the log-probs of transformers' `generate`, and see whether it is named."""

from __future__ import annotations

import json
import random
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from scripts.bench.inputs import MODELS, fetch_model, public_file, write_jsonl
from scripts.bench.markdown import table
from scripts.bench.processes import run_seqtool
from scripts.parity.checks import Check

Rollout = dict[str, list[Any]]

_SEED = 1
_PROMPT_TOKENS = 5
_NEW_TOKENS = 16
_FEW_ROLLOUTS = 4
_ROLLOUTS = 16
_HONEST_ROLLOUTS = 64  # A small bias of rounding could pass for a cause only in a large sample.
_TEMPERATURE_ERROR = 0.02


class Case(NamedTuple):
    """A case is a way to sample and to report log-probs, with the cause that should be named."""

    cause: str
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float | None = None
    repetition_penalty: float = 1.0
    raw: bool = False  # The log-probs are taken before those settings apply, as vLLM's are.
    shift: int = 0
    other_prompt: bool = False  # The prompt is saved without its first three tokens.

    @property
    def reported_temperature(self) -> float | None:
        if self.raw or self.temperature == 1:
            return None
        return self.temperature


CASES = {
    "honest": Case("rounding"),
    "honest, greedy": Case("rounding", top_k=1, raw=True),
    "temperature 0.6": Case("temperature", 0.6),
    "temperature 0.9": Case("temperature", 0.9),
    "temperature 1.3": Case("temperature", 1.3),
    "top-k 50": Case("truncated", top_k=50),
    "top-p 0.9": Case("truncated", top_p=0.9),
    "temperature 0.7, top-p 0.8": Case("truncated", 0.7, top_p=0.8),
    "temperature 1.2, top-p 0.9": Case("truncated", 1.2, top_p=0.9),
    "one token late": Case("shifted", shift=1),
    "one token early": Case("shifted", shift=-1),
    "another prompt": Case("unknown", other_prompt=True),
}


def sample(model: Any, prompts: Sequence[list[int]], case: Case, new_tokens: int) -> list[Rollout]:
    """Sample after prompts of one length, with torch's global generator."""
    ids = torch.tensor(prompts)
    output = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        do_sample=True,
        temperature=case.temperature,
        top_k=case.top_k,
        top_p=case.top_p,
        min_p=case.min_p,
        repetition_penalty=case.repetition_penalty,
        max_new_tokens=new_tokens,
        eos_token_id=None,
        pad_token_id=0,
        output_scores=True,
        output_logits=True,
        return_dict_in_generate=True,
    )
    tokens = output.sequences[:, ids.shape[1] :]
    logits = torch.stack(output.logits if case.raw else output.scores, 1)
    logprobs = logits.float().log_softmax(2).gather(2, tokens[..., None])[..., 0]
    logprobs = logprobs.roll(case.shift, 1)
    rollouts = []
    for prompt, completion, values in zip(prompts, tokens.tolist(), logprobs.tolist(), strict=True):
        saved = prompt[3:] if case.other_prompt else prompt
        rollouts.append({"prompt_token_ids": saved, "token_ids": completion, "logprobs": values})
    return rollouts


def temperature_error(case: Case, summary: Mapping[str, Any]) -> float:
    return abs(summary.get("sampler_temperature", 1.0) - (case.reported_temperature or 1.0))


class _Fp32Products(TorchFunctionMode):
    """Multiply bf16 layers in fp32 and round the result, as a GPU does.

    A CPU without bf16 instructions takes many times as long to get the same.
    """

    def __init__(self, model: Any) -> None:
        super().__init__()
        self._weights = {id(weight): weight.detach().float() for weight in model.parameters()}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in (torch.addmm, F.linear) or args[0].dtype != torch.bfloat16:
            return func(*args, **(kwargs or {}))
        operands = []
        for operand in args:
            if id(operand) in self._weights:
                operands.append(self._weights[id(operand)])
            elif operand is not None:
                operands.append(operand.float())
        return func(*operands).bfloat16()


class _Trial(NamedTuple):
    case: str
    precision: str
    rollouts: list[Rollout]


def _trials(data: Path, folder: Path) -> list[_Trial]:
    """Sample each case in fp32 and in bf16. Its rollouts make one large trial and four small."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    text = public_file(data, "wiki.test.raw").read_text(encoding="utf-8")
    ids = AutoTokenizer.from_pretrained(folder).encode(text[:100_000], verbose=False)
    places = random.Random(_SEED)
    torch.manual_seed(_SEED)
    trials = []
    for precision, dtype in (("fp32", torch.float32), ("bf16", torch.bfloat16)):
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
        products = _Fp32Products(model)
        for name, case in CASES.items():
            is_large = name == "honest" and precision == "bf16"
            count = _HONEST_ROLLOUTS if is_large else _ROLLOUTS
            starts = places.sample(range(len(ids) - _PROMPT_TOKENS), count)
            prompts = [ids[start : start + _PROMPT_TOKENS] for start in starts]
            with products:
                rollouts = sample(model, prompts, case, _NEW_TOKENS)
            trials.append(_Trial(name, precision, rollouts))
            for start in range(0, _ROLLOUTS, _FEW_ROLLOUTS):
                trials.append(_Trial(name, precision, rollouts[start : start + _FEW_ROLLOUTS]))
    return trials


def sampler_causes(data: Path, scratch: Path) -> list[Check]:
    model = fetch_model(MODELS["distilgpt2"])
    trials = _trials(data, model)
    settings = [f"model={model}", "precision=fp32"]
    for number, trial in enumerate(trials):
        file = write_jsonl(scratch / f"trial{number}.jsonl", trial.rollouts)
        settings.append(f"data.sets.trial{number}={file}")
    run_seqtool("score-logprobs", None, scratch / "scores", *settings)
    summaries = json.loads((scratch / "scores" / "run.json").read_text())["datasets"]

    named: dict[tuple[str, str], list[bool]] = {}
    errors: dict[str, list[float]] = {}  # of the temperatures that were planted, by case
    for number, trial in enumerate(trials):
        case = CASES[trial.case]
        summary = summaries[f"trial{number}"]
        is_named = summary["sampler_cause"] == case.cause
        named.setdefault((trial.case, trial.precision), []).append(is_named)
        if case.reported_temperature is not None:
            errors.setdefault(trial.case, []).append(temperature_error(case, summary))
    _print_cases(named, errors)

    planted: list[bool] = []
    honest: list[bool] = []
    for (name, _), outcomes in named.items():
        if CASES[name].cause == "rounding":
            honest += outcomes
        else:
            planted += outcomes
    close = [error <= _TEMPERATURE_ERROR for of_case in errors.values() for error in of_case]
    return [
        _share("planted causes named", planted),
        _share("temperatures within 0.02", close),
        _share("honest samplers put down to rounding", honest),
    ]


def _share(name: str, outcomes: list[bool]) -> Check:
    return Check(name, sum(outcomes), len(outcomes), 0.05, relative=True)


def _print_cases(
    named: Mapping[tuple[str, str], list[bool]], errors: Mapping[str, list[float]]
) -> None:
    rows = []
    for name in CASES:
        row = [name]
        for precision in ("fp32", "bf16"):
            row.append(f"{sum(named[name, precision])} of {len(named[name, precision])}")
        row.append(f"{max(errors[name]):.3f}" if name in errors else "")
        rows.append(row)
    table(["Sampler", "Named, fp32", "Named, bf16", "Largest error of the temperature"], rows)
