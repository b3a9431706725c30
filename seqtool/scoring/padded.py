"""`Scorer.log_probs`: padded rows in, and their differentiable log-probs out."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from seqtool.batching.batches import build_batch
from seqtool.batching.plan import plan_batches
from seqtool.engine.engine import Engine
from seqtool.engine.head import LossInputs
from seqtool.engine.late_backward import prepared_for_late_backward
from seqtool.engine.precision import Precision
from seqtool.errors import ConfigError, DataError
from seqtool.types import Bools, Example, Ints, TokenizerInfo

_GROWTH = 16.0  # backward needs every batch's activations anyway, so a prefix is worth a large one
_log = logging.getLogger("seqtool")


class PaddedRows:
    """The caller's [B, T] tensors, checked, as an example for each row that has a target."""

    def __init__(
        self, input_ids: Any, attention_mask: Any, loss_mask: Any, vocabulary: TokenizerInfo
    ) -> None:
        ids = _array(input_ids, "input_ids")
        if ids.ndim != 2 or ids.dtype.kind not in "iu":
            raise DataError(
                f"input_ids must be integers [B, T], not {ids.dtype} {list(ids.shape)}."
            )
        real = _mask(attention_mask, "attention_mask", ids.shape)
        scored = real & _mask(loss_mask, "loss_mask", ids.shape) & (real.cumsum(1) > 1)
        for row, at in np.argwhere(real & ((ids < 0) | (ids >= vocabulary.size)))[:1]:
            raise DataError(
                f"input_ids[{row}, {at}] is {ids[row, at]}, outside the model's 0 to "
                f"{vocabulary.size - 1}. If it is padding, mark it in attention_mask."
            )
        self.shape: tuple[int, ...] = ids.shape
        self.examples: list[Example] = []
        self.places: list[Ints] = []  # of each example's targets, in the flattened [B, T]
        for row in np.flatnonzero(scored.any(1)):
            example = Example(ids[row, real[row]].astype(np.int64), scored[row, real[row]])
            fed = np.flatnonzero(example.targets)[-1]
            if vocabulary.context is not None and fed > vocabulary.context:
                raise DataError(
                    f"Row {row} has {fed:,} tokens before its last target, and the model takes "
                    f"{vocabulary.context:,}. log_probs cuts nothing."
                )
            self.examples.append(example)
            self.places.append(row * ids.shape[1] + np.flatnonzero(scored[row]))


def _array(values: Any, name: str) -> NDArray[Any]:
    try:
        tensor = torch.as_tensor(values).detach().cpu()
    except (TypeError, ValueError, RuntimeError) as error:
        raise DataError(f"{name} must be a tensor [B, T]: {error}") from None
    return (tensor.float() if tensor.is_floating_point() else tensor).numpy()


def _mask(values: Any, name: str, shape: tuple[int, ...]) -> Bools:
    if values is None:
        return np.ones(shape, np.bool_)
    mask = _array(values, name)
    if mask.shape != shape:
        raise DataError(
            f"{name} is {list(mask.shape)}, and input_ids {list(shape)}. A mask has an entry for "
            "each token, the prompt's too, and is not shifted."
        )
    for row, at in np.argwhere((mask != 0) & (mask != 1))[:1]:
        raise DataError(f"{name}[{row}, {at}] is {mask[row, at]}, and a mask holds only 0 and 1.")
    return mask.astype(np.bool_)


class PaddedScorer:
    """Runs PaddedRows in the caller's own mode: with its dropout, autocast and gradients."""

    def __init__(
        self,
        engine: Engine,
        engine_for: Callable[[Precision], Engine],
        ddp: DistributedDataParallel | None,
    ) -> None:
        self._model, self._own = engine.backbone.model, engine.backbone.precision
        self._device, self._engine_for, self._ddp = engine.backbone.device, engine_for, ddp
        self._engines = {self._own: engine}
        self._proved: dict[Precision, set[str]] = {}  # the weights whose gradients were checked

    def outputs(self, rows: PaddedRows, wanted: LossInputs) -> dict[str, Tensor]:
        """[B, T] each."""
        precision, kind = self._own, self._device.type
        if torch.is_autocast_enabled(kind):
            dtype = torch.get_autocast_dtype(kind)
            name = f"amp_{Precision.of_weights(dtype).name}"
            precision = Precision(name, precision.weights, dtype)
        # The engine puts autocast around the model alone, so that logits stay in fp32.
        with torch.autocast(kind, enabled=False):
            engine = self._proved_engine(precision)
            if self._ddp is None or not torch.is_grad_enabled():
                return _outputs(engine, rows, wanted)
            # DDP's forward must run exactly once, however many batches this rank makes.
            self._ddp.module = engine.backbone.root
            try:
                found: dict[str, Tensor] = self._ddp(lambda: _outputs(engine, rows, wanted))
            finally:
                self._ddp.module = self._model
            return found

    def _proved_engine(self, precision: Precision) -> Engine:
        weights = dict(self._model.named_parameters())
        if any(hasattr(w, "to_local") or hasattr(w, "_fsdp_flattened") for w in weights.values()):
            raise ConfigError(
                "log_probs cannot run a model whose weights are sharded. Use DDP, or "
                "`seqtool train parallel=fsdp` with objective._target_."
            )
        if precision not in self._engines:
            self._engines[precision] = self._engine_for(precision)
        engine, proved = self._engines[precision], self._proved.setdefault(precision, set())
        learning = {name for name, weight in weights.items() if weight.requires_grad}
        if torch.is_grad_enabled() and learning - proved:
            known = set(engine.switched_off)
            with _stand_in_weights(self._model):
                engine.prove_gradients()
            for name in engine.switched_off.keys() - known:
                why = engine.switched_off[name]
                _log.warning("The fast path %s is off for this model: %s.", name, why)
            if self._ddp is None and dist.is_initialized() and dist.get_world_size() > 1:
                _log.warning(
                    "log_probs leaves each rank with its own gradients. For DDP to average them, "
                    "make the Scorer from the DistributedDataParallel wrapper."
                )
            proved |= learning
        return engine


def _outputs(engine: Engine, rows: PaddedRows, wanted: LossInputs) -> dict[str, Tensor]:
    batching = replace(engine.batching, most_carried=0)
    if batching.growth and torch.is_grad_enabled():
        batching = replace(batching, growth=_GROWTH)
    plans = [plan.members for plan in plan_batches(rows.examples, batching)]
    batches = [build_batch([rows.examples[at] for at in plan], batching) for plan in plans]
    pieces = []
    # Without any target, backward must still reach every weight, or DDP's other ranks would wait.
    for batch in batches or [engine.filler()]:
        with prepared_for_late_backward(engine.backbone, batch) as work:
            pieces.append(work.loss_inputs(wanted))
    order = np.concatenate([np.empty(0, np.int64), *(rows.places[at] for p in plans for at in p)])
    places, found = engine.backbone.to_device(torch.from_numpy(order)), {}
    for name in pieces[0]:
        values = torch.cat([piece[name] for piece in pieces])[: len(order)]
        flat = values.new_zeros(rows.shape).flatten()
        found[name] = flat.index_copy(0, places, values).view(rows.shape)
    return found


@contextmanager
def _stand_in_weights(model: nn.Module) -> Iterator[None]:
    """Other parameters on the same memory, so that a probe's backward leaves no trace.

    The caller's own may hold gradients already, and DDP or an optimiser may have hooks on them.
    """
    stand_ins = {w: nn.Parameter(w.detach()) for w in model.parameters() if w.requires_grad}
    with ExitStack() as stack:
        for module in model.modules():
            own = module._parameters
            stack.callback(own.update, dict(own))
            own |= {name: stand_ins[weight] for name, weight in own.items() if weight in stand_ins}
        yield
