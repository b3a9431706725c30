"""A mixture of experts' balancing loss, taken over a whole step, and the load on its experts.

The loss multiplies how often each expert is chosen by its mean probability, and only the latter
has a gradient. Once the whole step's choices are known, each micro-batch can thus add its own part.

The loss covers each example's tokens but the last, targets or not, and a shared prefix counts once
for each example. Without the loss, the load that is logged leaves out what training skips: the
tokens after an example's last target, and usually the last layer.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from seqtool.data.tokenize.vocabulary import load_config
from seqtool.engine.engine import Engine
from seqtool.engine.experts import Mixture, RoutingRecorder, RoutingSums, balancing_loss
from seqtool.engine.loading import empty_model
from seqtool.engine.model_info import ModelInfo, outputs_router_logits
from seqtool.engine.probes import Probes
from seqtool.engine.shortcuts import last_mlp
from seqtool.errors import ConfigError
from seqtool.models.source import ModelSource
from seqtool.runtime.world import World
from seqtool.types import Batch, Example

_FP32_TOLERANCE = 1e-5
_TOLERANCE_IN_16_BITS = 0.02  # transformers may round the probabilities, and seqtool does not.


def router_loss_weight(source: ModelSource, setting: float | None) -> float:
    """Resolve `train.router_loss` by the model's config. Refuse it if there is no such loss."""
    if setting == 0:
        return 0.0
    if setting is None and not source.is_random:
        with source.config.loading():
            if not outputs_router_logits(load_config(source)):
                return 0.0
    model_info = ModelInfo(empty_model(source))
    mixture = Mixture(model_info)
    if mixture.has_balancing_loss:
        return setting or mixture.configured_weight
    if setting is None:
        return 0.0
    why = "is not a mixture of experts"
    if mixture.routers or model_info.has_experts:
        why = (
            "has no balancing loss in transformers. Such a mixture usually balances its experts "
            "by a bias"
        )
    raise ConfigError(f"train.router_loss={setting:g}: {source.settings.path} {why}. Leave it out.")


def check_balancing_loss(engine: Engine, world: World) -> None:
    """Refuse a model whose own balancing loss is not the one that `Balancer` computes."""
    backbone = engine.backbone
    mixture = Mixture(backbone.model_info)
    ids = torch.from_numpy(Probes(backbone, None).rows).to(backbone.device)
    mask = torch.ones_like(ids).tril(ids.shape[1] - len(ids))  # The rows' lengths differ.
    recorder = RoutingRecorder(mask.flatten(), mixture.top_k)

    def run() -> Tensor:
        with backbone.precision.context(backbone.device):
            outputs = backbone.model(
                input_ids=ids, attention_mask=mask, output_router_logits=True, use_cache=False
            )
        loss: Tensor = outputs.aux_loss
        return loss

    tolerance = _FP32_TOLERANCE
    if backbone.precision.compute != torch.float32:
        tolerance = _TOLERANCE_IN_16_BITS
    why = None
    try:
        with engine.evaluating(), recorder.watching(mixture.routers, []):
            expected = float(backbone.root(run))
        sums = recorder.finish()
        computed = float(balancing_loss(sums.chosen, sums.probabilities, mixture.top_k))
        if not math.isclose(computed, expected, rel_tol=tolerance):
            why = f"it is {expected:.6g} on a few tokens, where the usual one is {computed:.6g}"
    except (AttributeError, RuntimeError, TypeError) as error:
        why = f"a trial on a few tokens failed with {type(error).__name__}: {error}"
    reasons = list(filter(None, world.gather(why)))
    if reasons:
        raise ConfigError(
            f"This model's balancing loss cannot be taken over a whole step: {reasons[0]}. "
            "To train without it, set train.router_loss=0."
        )


class Balancer:
    """The balancer follows the routing of a rank's micro-batches. A dense model's does nothing.

    With a `weight`, a rank gives all its micro-batches but the first to `count_choices`. The ranks
    then pool their choices between the first one's forward pass and its backward pass.
    """

    def __init__(self, engine: Engine, weight: float, world: World) -> None:
        self.weight = weight
        self._backbone = engine.backbone
        self._world = world
        mixture = Mixture(engine.backbone.model_info)
        self._top_k = mixture.top_k if weight else 0
        self._routers = mixture.routers if weight else {}
        self._experts = mixture.experts
        mlp = last_mlp(engine.backbone.model_info)
        if not weight and mlp is not None and engine.backbone.paths.trimmed_last_layer:
            # Which positions this layer skips depends on the micro-batch, and no figure may.
            trimmed = set(mlp.modules())
            self._experts = [module for module in self._experts if module not in trimmed]
        self.start_attempt()

    def start_attempt(self) -> None:
        self._counted = RoutingSums()  # this rank's choices, until they are pooled
        self._chosen: Tensor | None = None  # [E] the whole step's, once they are
        self.sums = RoutingSums()  # of this rank's passes with gradients

    @contextmanager
    def recording(self, built: Batch, examples: Sequence[Example]) -> Iterator[RoutingRecorder]:
        """Record the routing of a micro-batch. Its forward and backward passes belong inside."""
        counts = torch.zeros(0)
        if self._routers or self._experts:
            counts = self._backbone.to_device(self._position_counts(built, examples))
        recorder = RoutingRecorder(counts, self._top_k)
        with recorder.watching(self._routers, self._experts):
            yield recorder

    def _position_counts(self, built: Batch, examples: Sequence[Example]) -> Tensor:
        """Count the examples that each of this rank's positions belongs to. A filler has none."""
        counts = np.zeros(built.input_ids.numel(), np.int64)
        for example, path in zip(examples, built.paths, strict=False):
            counts[path[: len(example.tokens) - 1]] += 1  # One with images is fed its last token.
        group = self._backbone.group
        if group is not None:
            counts = counts.reshape(group.size(), -1)[group.rank()]
        return torch.from_numpy(counts)

    def count_choices(self, built: Batch, examples: Sequence[Example]) -> None:
        """Run a micro-batch without gradients and without the head, only to learn its choices."""
        with (
            torch.no_grad(),
            self.recording(built, examples) as recorder,
            self._backbone.prepared(built, whole=True) as work,
        ):
            self._backbone.root(work.logits)
        self._counted.add(recorder.finish())

    def pool(self) -> None:
        """Add up the ranks' choices, unless this attempt has done so."""
        if not self.weight or self._chosen is not None:
            return
        chosen = torch.zeros((), dtype=torch.int64)
        for rank_chosen in self._world.gather(self._counted.chosen.cpu()):
            chosen = chosen + rank_chosen
        self._chosen = self._backbone.to_device(chosen)

    def loss_of(self, recorder: RoutingRecorder) -> Tensor | float:
        """End a forward pass with gradients, and return its part of the step's weighted loss.

        The attempt's first such pass needs no `count_choices`: it is counted and pooled here.
        """
        sums = recorder.finish()
        self.sums.add(sums)
        if not self.weight:
            return 0.0
        if self._chosen is None:
            self._counted.add(sums)
            self.pool()
        assert self._chosen is not None
        return self.weight * balancing_loss(self._chosen, sums.probabilities, self._top_k)

    def with_figures(
        self, figures: dict[str, float], of_ranks: Sequence[RoutingSums]
    ) -> dict[str, float]:
        """Return a step's figures with the balancing loss in "loss", and with the routing's own."""
        step = RoutingSums()
        for sums in of_ranks:
            step.add(sums)
        figures = dict(figures)
        if self.weight:
            loss = float(balancing_loss(step.chosen, step.probabilities, self._top_k))
            figures["loss"] += self.weight * loss
            figures["router_loss"] = loss
        shares = [int(load.max()) / int(load.sum()) for load in step.loads.values() if load.any()]
        if shares:
            figures["busiest_expert_share"] = max(shares)
        return figures
