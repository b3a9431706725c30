"""Plain transformers, a request at a time: the right answer, and wrong ones made on purpose."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch import Tensor

from scripts.bench.records import Request
from scripts.gpu_check.models import random_model

Pass = Callable[[Any, Request], Tensor]  # a model's log-prob for each of a request's targets


def log_probs(model: Any, request: Request, jump: int = 0) -> Tensor:
    """`jump` is added to the positions of the row's second half."""
    context, targets = request
    ids = torch.tensor(context + targets, device=model.device)
    fed = ids[None, :-1]
    positions = torch.arange(fed.shape[1], device=model.device)
    positions[len(positions) // 2 :] += jump
    # Without a mask, transformers would take a jump for the start of another row.
    mask = torch.ones_like(fed)
    output = model(fed, attention_mask=mask, position_ids=positions[None], use_cache=False)
    logits: Tensor = output.logits[0, len(context) - 1 :].float()
    return logits.log_softmax(1).gather(1, ids[len(context) :, None])[:, 0]


@torch.no_grad()
def mean_loss(model: Any, requests: list[Request]) -> float:
    return -torch.cat([log_probs(model, request) for request in requests]).mean().item()


def leaked(model: Any, request: Request) -> Tensor:
    """The row also sees 32 tokens of a neighbour."""
    return log_probs(model, ([*range(100, 132), *request[0]], request[1]))


def recurrent_layers(model: Any) -> list[torch.nn.Module]:
    return [module for module in model.modules() if hasattr(module, "A_log")]


def forgetful(model: Any, request: Request) -> Tensor:
    """The recurrent layers start afresh in the middle of the row."""

    def in_halves(layer: Any, _: object, keywords: dict[str, Any], output: Tensor) -> Tensor:
        halves = keywords["hidden_states"].chunk(2, 1)
        return torch.cat([layer.forward(half) for half in halves], 1)

    with ExitStack() as hooks:
        for layer in recurrent_layers(model):
            hooks.enter_context(layer.register_forward_hook(in_halves, with_kwargs=True))
        return log_probs(model, request)


def controls(model: Any) -> dict[str, Pass]:
    """The faults that a fast path could have on this model."""
    if recurrent_layers(model):
        return {"leak": leaked, "lost state": forgetful}
    faults: dict[str, Pass] = {"leak": leaked, "shifted positions": partial(log_probs, jump=1)}
    if getattr(model.config, "sliding_window", None):
        faults["no window"] = _altered(model, sliding_window=model.config.max_position_embeddings)
    if getattr(model.config, "attn_logit_softcapping", None):
        faults["no soft cap"] = _altered(model, attn_logit_softcapping=None)
    return faults


def _altered(model: Any, **settings: Any) -> Pass:
    config = deepcopy(model.config)
    config.update(settings)
    other = random_model(config, model.device)
    other.load_state_dict(model.state_dict())
    return lambda _, request: log_probs(other, request)


def fp32_copy(model: Any) -> Any:
    """A hybrid's copy is on the CPU, where the kernel packages under test cannot run."""
    copy = deepcopy(model).float()
    return copy.cpu() if recurrent_layers(model) else copy


@contextmanager
def in_fp32(model: Any) -> Iterator[None]:
    """Widen each module's weights only while it runs, so that 8B needs no second copy."""

    def cast(dtype: torch.dtype, module: torch.nn.Module, *_: object) -> None:
        for weight in module.parameters(recurse=False):
            weight.data = weight.data.to(dtype)

    widen, narrow = partial(cast, torch.float32), partial(cast, model.dtype)
    with ExitStack() as hooks:
        for module in model.modules():
            hooks.enter_context(module.register_forward_pre_hook(widen))
            hooks.enter_context(module.register_forward_hook(narrow, always_call=True))
        yield
