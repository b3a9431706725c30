"""`Scorer.log_probs`: padded rows in, and their differentiable log-probs out."""

from __future__ import annotations

from collections.abc import Iterator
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
from seqtool.config import CollatorConfig
from seqtool.engine.compiling import TRAINING_FACTOR
from seqtool.engine.engine import Engine
from seqtool.engine.head import LossInputs
from seqtool.engine.late_backward import prepared_for_late_backward
from seqtool.engine.precision import Precision
from seqtool.engine.trial import engine_as_it_is
from seqtool.errors import ConfigError, DataError
from seqtool.messages import warn
from seqtool.private_api.torch import is_flattened_by_fsdp1, parameter_slots
from seqtool.types import Bools, Example, Ints, TokenizerInfo

# Backward needs every batch's activations anyway, so sharing a prefix is worth a large batch.
_GROWTH = 16.0


class PaddedRows:
    """PaddedRows checks the caller's [B, T] tensors. Each row with a target becomes an example."""

    def __init__(
        self, input_ids: Any, attention_mask: Any, loss_mask: Any, vocabulary: TokenizerInfo
    ) -> None:
        ids = _array(input_ids, "input_ids")
        if ids.ndim != 2 or ids.dtype.kind not in "iu":
            raise DataError(
                f"input_ids must be integers [B, T], not {ids.dtype} {list(ids.shape)}."
            )
        real = _mask(attention_mask, "attention_mask", ids.shape)
        # A row's first token has no context, so it is never a target.
        scored = real & _mask(loss_mask, "loss_mask", ids.shape) & (real.cumsum(1) > 1)
        out_of_range = real & ((ids < 0) | (ids >= vocabulary.size))
        if out_of_range.any():
            row, column = np.argwhere(out_of_range)[0]
            raise DataError(
                f"input_ids[{row}, {column}] is {ids[row, column]}, outside the model's 0 to "
                f"{vocabulary.size - 1}. If it is padding, mark it in attention_mask."
            )
        self.shape: tuple[int, ...] = ids.shape
        self.examples: list[Example] = []
        self.places: list[Ints] = []  # of each example's targets, in the flattened [B, T]
        for row in np.flatnonzero(scored.any(1)):
            example = Example(ids[row, real[row]].astype(np.int64), scored[row, real[row]])
            context_length = np.flatnonzero(example.targets)[-1]
            if vocabulary.context is not None and context_length > vocabulary.context:
                raise DataError(
                    f"Row {row} has {context_length:,} tokens before its last target, and the "
                    f"model takes {vocabulary.context:,}. log_probs cuts nothing."
                )
            self.examples.append(example)
            self.places.append(row * ids.shape[1] + np.flatnonzero(scored[row]))


def _array(values: Any, name: str) -> NDArray[Any]:
    try:
        tensor = torch.as_tensor(values).detach().cpu()
    except (TypeError, ValueError, RuntimeError) as error:
        raise DataError(f"{name} must be a tensor [B, T]: {error}") from None
    if tensor.is_floating_point():
        tensor = tensor.float()  # numpy has no bfloat16.
    return tensor.numpy()


def _mask(values: Any, name: str, shape: tuple[int, ...]) -> Bools:
    if values is None:
        return np.ones(shape, np.bool_)
    mask = _array(values, name)
    if mask.shape != shape:
        raise DataError(
            f"{name} is {list(mask.shape)}, and input_ids {list(shape)}. A mask has an entry for "
            "each token, the prompt's too, and is not shifted."
        )
    invalid = (mask != 0) & (mask != 1)
    if invalid.any():
        row, column = np.argwhere(invalid)[0]
        raise DataError(
            f"{name}[{row}, {column}] is {mask[row, column]}, and a mask holds only 0 and 1."
        )
    return mask.astype(np.bool_)


class PaddedScorer:
    """The scorer runs PaddedRows in the caller's mode: with its dropout, autocast and gradients."""

    def __init__(
        self,
        engine: Engine,
        collator: CollatorConfig,
        chunk_size: int | None,
        ddp: DistributedDataParallel | None,
    ) -> None:
        self._model = engine.backbone.model
        self._precision = engine.backbone.precision
        self._device = engine.backbone.device
        self._collator = collator
        self._chunk_size = chunk_size
        self._ddp = ddp
        self._engines = {self._precision: engine}
        # For each precision, the weights whose gradients were checked, and on which paths.
        self._proved_weights: dict[Precision, set[str]] = {}
        self._proved_paths: dict[Precision, set[str]] = {}

    def outputs(self, rows: PaddedRows, wanted: LossInputs) -> dict[str, Tensor]:
        """Return the `wanted` outputs, each [B, T] and 0 wherever there is no target."""
        precision = self._precision
        device_type = self._device.type
        if torch.is_autocast_enabled(device_type):
            dtype = torch.get_autocast_dtype(device_type)
            name = f"amp_{Precision.of_weights(dtype).name}"
            precision = Precision(name, precision.weights, dtype)
        # The engine puts autocast around the model alone, so that logits stay in fp32.
        with torch.autocast(device_type, enabled=False):
            engine = self._proved_engine(precision, rows)
            if self._ddp is None or not torch.is_grad_enabled():
                return _outputs(engine, rows, wanted)
            # DDP's forward must run exactly once, however many batches this rank makes.
            self._ddp.module = engine.backbone.root
            try:
                outputs: dict[str, Tensor] = self._ddp(lambda: _outputs(engine, rows, wanted))
            finally:
                self._ddp.module = self._model
            return outputs

    def _proved_engine(self, precision: Precision, rows: PaddedRows) -> Engine:
        """Return the engine for `rows`, with every trained weight's gradient checked."""
        weights = dict(self._model.named_parameters())
        if any(_is_sharded(weight) for weight in weights.values()):
            raise ConfigError(
                "log_probs cannot run a model whose weights are sharded. Use DDP, or "
                "`seqtool train parallel=fsdp` with objective._target_."
            )
        if precision not in self._engines:
            self._engines[precision] = engine_as_it_is(
                self._model, precision, self._collator, self._chunk_size
            )
        engine = self._engines[precision]
        trained = {name for name, weight in weights.items() if weight.requires_grad}
        is_training = torch.is_grad_enabled() and bool(trained)
        positions = sum(len(example.tokens) for example in rows.examples)
        engine.add_work(positions * TRAINING_FACTOR if is_training else positions)

        proved_weights = self._proved_weights.setdefault(precision, set())
        new_paths = set(engine.fast_paths) - self._proved_paths.get(precision, set())
        if is_training and (trained - proved_weights or new_paths):
            self._prove_gradients(engine)
            proved_weights |= trained
            self._proved_paths[precision] = set(engine.fast_paths)
        return engine

    def _prove_gradients(self, engine: Engine) -> None:
        """Check the fast paths' gradients, and warn of what the caller may not expect."""
        already_off = set(engine.switched_off)
        with _stand_in_weights(self._model):
            engine.prove_gradients()
        engine.warn_if_off(engine.switched_off.keys() - already_off)
        if self._ddp is None and dist.is_initialized() and dist.get_world_size() > 1:
            warn(
                "log_probs leaves each rank with its own gradients. For DDP to average them, "
                "make the Scorer from the DistributedDataParallel wrapper."
            )


def _is_sharded(weight: Tensor) -> bool:
    """Say whether FSDP holds the weight. FSDP2's weights are DTensors, which have `to_local`."""
    return hasattr(weight, "to_local") or is_flattened_by_fsdp1(weight)


def _outputs(engine: Engine, rows: PaddedRows, wanted: LossInputs) -> dict[str, Tensor]:
    """Run the rows in batches, and put each output's values back in their [B, T] places."""
    batching = replace(engine.batching, most_carried=0)
    if batching.growth and torch.is_grad_enabled():
        batching = replace(batching, growth=_GROWTH)
    plans = [plan.members for plan in plan_batches(rows.examples, batching)]
    batches = []
    target_places: list[Ints] = [np.empty(0, np.int64)]  # np.concatenate needs at least one.
    for members in plans:
        batches.append(build_batch([rows.examples[index] for index in members], batching))
        target_places += [rows.places[index] for index in members]
    pieces = []
    # Without any target, backward must still reach every weight, or DDP's other ranks would wait.
    for batch in batches or [engine.filler()]:
        with prepared_for_late_backward(engine.backbone, batch) as work:
            pieces.append(work.loss_inputs(wanted))
    order = np.concatenate(target_places)
    places = engine.backbone.to_device(torch.from_numpy(order))
    outputs = {}
    for name in pieces[0]:
        # The slice drops a filler's targets, which have no place.
        values = torch.cat([piece[name] for piece in pieces])[: len(order)]
        flat = values.new_zeros(rows.shape).flatten()
        outputs[name] = flat.index_copy(0, places, values).view(rows.shape)
    return outputs


@contextmanager
def _stand_in_weights(model: nn.Module) -> Iterator[None]:
    """Swap in other parameters on the same memory, so that a probe's backward leaves no trace.

    The caller's own may hold gradients already, and DDP or an optimiser may have hooks on them.
    """
    stand_ins = {
        weight: nn.Parameter(weight.detach())
        for weight in model.parameters()
        if weight.requires_grad
    }
    with ExitStack() as stack:
        for module in model.modules():
            parameters = parameter_slots(module)
            originals = dict(parameters)
            stack.callback(parameters.update, originals)
            for name, weight in originals.items():
                if weight in stand_ins:
                    parameters[name] = stand_ins[weight]
        yield
