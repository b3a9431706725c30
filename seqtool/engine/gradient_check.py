"""The self-check's probes for training: the fast paths' gradients against the plain backward's.

Each weight's gradient is folded into a short sketch with random signs as soon as it exists, and is
then freed. A sketch is linear and keeps norms on average, so two of them show how far the gradients
are apart. Weights are judged by kind, all layers together, which steadies the estimate of noise.

A kind passes within 8 times its own noise. The tolerance is at least 0.1% of its norm or 4 rounding
steps, and 30% for a mixture of experts in 16 bits.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import PreTrainedModel

from seqtool.engine.backbone import Backbone
from seqtool.engine.devices import local_shard
from seqtool.engine.probes import Probes
from seqtool.runtime.world import World
from seqtool.types import Example

_SKETCH = 1021  # a prime, so that no matrix folds onto its own columns
_NOISE_MULTIPLE = 8
_LEAST_TOLERANCE = 1e-3  # of the gradient's norm
_ROUTING_TOLERANCE = 0.3  # in 16 bits, rounding sends a few tokens to other experts
_CONTAINERS = (nn.ModuleDict, nn.ModuleList, nn.ParameterDict, nn.ParameterList)

Comparison = tuple[Tensor, Tensor]  # the measured and expected sketches, each [weights, _SKETCH]


class GradientCheck:
    """The check compares fast and plain gradients. Every rank makes one, in eval mode.

    `idle` names the trainable weights whose module does not run on text, such as a vision tower's.
    `cut_off` names those whose module runs, and which still get no gradient.
    """

    def __init__(self, backbone: Backbone, probes: Probes, world: World, sharded: bool) -> None:
        self._backbone = backbone
        self._probes = probes
        self._world = world
        self._sharded = sharded
        self._weights = {
            name: weight
            for name, weight in backbone.model.named_parameters()
            if weight.requires_grad
        }
        self._reached: set[str] = set()
        with _modules_called(backbone.model) as called:
            self._expected = self._sketches(self._plain_backward)
        # A multimodal wrapper always runs, but its own weights, as LLaVA-NeXT's, are for images.
        text_config = backbone.model_info.config
        for module in list(called):
            if isinstance(module, PreTrainedModel) and module.config is not text_config:
                called.remove(module)
        missed = [name for name in self._weights if name not in self._reached]
        self.cut_off = [name for name in missed if _owner(backbone.model, name) in called]
        self.idle = [name for name in missed if name not in self.cut_off]
        with probes.nudged():
            self._noise = self._distances((self._sketches(self._plain_backward), self._expected))
        rounding = torch.finfo(backbone.precision.compute).eps
        self._least_tolerance = max(_LEAST_TOLERANCE, 4 * rounding)
        if backbone.model_info.has_experts and backbone.precision.compute != torch.float32:
            self._least_tolerance = _ROUTING_TOLERANCE

    def measure(self) -> list[Comparison]:
        """Run backward on the backbone's paths. It raises whatever they raise."""
        probes = self._probes
        comparisons = [(self._fast_sketches(probes.examples()), self._expected)]
        if self._backbone.paths.fused_attention:
            fused = self._fast_sketches(probes.long_examples())
            with probes.unfused():
                comparisons.append((fused, self._fast_sketches(probes.long_examples())))
        return comparisons

    def disagreement(self, comparisons: list[Comparison]) -> str | None:
        """Say how the gradients disagree, if they do. Every rank passes its result of `measure`."""
        # Under FSDP each of these is a collective, so all are taken before any early return.
        all_distances = [self._distances(comparison) for comparison in comparisons]
        for distances in all_distances:
            for kind, (error, norm) in distances.items():
                noise, plain_norm = self._noise[kind]
                if not np.isfinite(noise + plain_norm) or not plain_norm:
                    # There is nothing to compare: fp16 overflowed, or this is LoRA's A, whose
                    # gradient is 0 while B is 0.
                    continue
                tolerance = max(_NOISE_MULTIPLE * noise / plain_norm, self._least_tolerance)
                if not error <= tolerance * norm:
                    return (
                        f"the gradient of {kind} differs by {error / (norm or 1):.1e} of its norm, "
                        f"over {tolerance:.1e}"
                    )
        return None

    def _plain_backward(self) -> None:
        _backward(self._probes.at_targets(self._probes.plain()), 0)

    def _fast_sketches(self, examples: list[Example]) -> Tensor:
        """Return the sketches of the gradients of `examples`, on the backbone's paths."""
        backbone = self._backbone
        group = backbone.group

        def run() -> None:
            first = 0
            for batch in self._probes.batches(examples):
                with backbone.log_probs(batch) as logprobs:
                    _backward(logprobs, first)
                first += len(logprobs)

        sketches = self._sketches(run)
        # Peers each have a part of the gradient. FSDP has added them, as it adds all ranks' shares.
        if group is not None and self._sharded:
            sketches *= group.size()
        elif group is not None:
            dist.all_reduce(sketches, group=group)
        return sketches

    def _sketches(self, backward: Callable[[], None]) -> Tensor:
        """Run `backward`, and return [weights, _SKETCH] of this rank's gradients or its shards."""
        sketches = torch.zeros(len(self._weights), _SKETCH, device=self._backbone.device)

        def fold(row: int, name: str, weight: Tensor) -> None:
            assert weight.grad is not None
            sketches[row] += _sketch(weight.grad)
            weight.grad = None
            self._reached.add(name)

        with ExitStack() as stack, torch.enable_grad():
            for row, (name, weight) in enumerate(self._weights.items()):
                hook = partial(fold, row, name)
                stack.enter_context(weight.register_post_accumulate_grad_hook(hook))
            backward()
        return sketches.cpu()

    def _distances(self, comparison: Comparison) -> dict[str, tuple[float, float]]:
        """Return the norms of the difference and of the expected gradient, by kind of weight."""
        measured, expected = (sketches.double() for sketches in comparison)
        squares = torch.stack([measured - expected, expected], 1).square().sum(2).numpy()
        if self._sharded:
            squares = np.sum(self._world.gather(squares), 0)
        by_kind: dict[str, np.ndarray] = {}
        for name, weight_squares in zip(self._weights, squares, strict=True):
            kind = re.sub(r"\.\d+\.", ".*.", name)
            by_kind[kind] = by_kind.get(kind, 0) + weight_squares
        return {kind: (error**0.5, norm**0.5) for kind, (error, norm) in by_kind.items()}


def _backward(logprobs: Tensor, first: int) -> None:
    """Run backward with unequal factors for the targets, so that swapping two shows."""
    if logprobs.requires_grad:
        factors = torch.arange(first, first + len(logprobs), device=logprobs.device) % 3 + 1
        (logprobs * factors / 64).sum().backward()


def _sketch(gradient: Tensor) -> Tensor:
    """Cut a gradient into rows of _SKETCH numbers, and add them up with fixed random signs."""
    values = local_shard(gradient).flatten().float()
    rows, rest = divmod(len(values), _SKETCH)
    signs = torch.from_numpy(np.random.default_rng(0).choice([-1, 1], rows))
    sketch = signs.to(values) @ values[rest:].view(rows, _SKETCH)
    sketch[:rest] += values[:rest]
    return sketch


@contextmanager
def _modules_called(model: nn.Module) -> Iterator[set[nn.Module]]:
    """Yield a set that collects each of the model's modules that is called inside the block."""
    called: set[nn.Module] = set()

    def note(module: nn.Module, arguments: object) -> None:
        called.add(module)

    with ExitStack() as stack:
        for module in model.modules():
            stack.enter_context(module.register_forward_pre_hook(note))
        yield called


def _owner(model: nn.Module, weight: str) -> nn.Module:
    """Return the module whose forward uses a weight. A container has no forward."""
    name = weight.rpartition(".")[0]
    module = model.get_submodule(name)
    if isinstance(module, _CONTAINERS):
        return _owner(model, name)
    return module
