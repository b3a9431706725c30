"""Run a batch through the model, as far as the logits of its targets.

The model's own forward is always what runs. A hook takes the head's input and hands the head an
empty slice, so that whatever an architecture does before its head is kept.

The attention function, hooks and activations that a batch needs are put in for that batch, and
taken out after it. Only a model that seqtool loads itself is changed for good: by activation
checkpointing, FSDP, quantised layers, and the hooks that narrow experts' weights in training.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import copy_context
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from seqtool.engine import lanes, shortcuts
from seqtool.engine.attention import Fusion, PackedLayout, packed_attention
from seqtool.engine.attention.ulysses import join_shards
from seqtool.engine.attention.visibility import Visibility
from seqtool.engine.compiling import Workload
from seqtool.engine.devices import to_device
from seqtool.engine.failures import Unsupported
from seqtool.engine.fused_layers import FusedLayers
from seqtool.engine.head import HeadBackend, LossInputs
from seqtool.engine.head.fused import FusedHead
from seqtool.engine.head.logits import LinearLogits, Logits, LogitTransform, ReadyLogits
from seqtool.engine.lean_layers import LeanLayers
from seqtool.engine.linear_layers import cpu_kernels
from seqtool.engine.matmul import DEFAULT_KERNELS, CpuKernels, choose_kernels
from seqtool.engine.model_info import ModelInfo, outputs_router_logits
from seqtool.engine.precision import Precision
from seqtool.engine.prefixes import Carry
from seqtool.engine.recurrent import along_the_tree
from seqtool.engine.recurrent.layout import LONGEST_TWIG, LONGEST_TWIG_IN_PROBES, RecurrentLayout
from seqtool.messages import warn
from seqtool.types import Batch

T = TypeVar("T")

# The last layer is trimmed only if less than this share of the positions is scored.
_WORTH_TRIMMING = 0.9


@dataclass(frozen=True)
class FastPaths:
    """The fast paths in use. With none, each example goes alone through the plain forward."""

    tiled_head: bool = False
    fused_head: bool = False
    right_padding: bool = False
    left_padding: bool = False
    packed: bool = False
    shared_prefixes: bool = False
    carried_prefixes: bool = False
    fused_attention: bool = False
    fused_layers: bool = False
    fused_activations: bool = False
    trimmed_last_layer: bool = False
    cpu_kernels: bool = False
    lean_layers: bool = False
    paired_batches: bool = False

    def names(self) -> list[str]:
        return [name for name, on in asdict(self).items() if on]


class Root(nn.Module):
    """The module that FSDP wraps. Its forward runs both the model and the tiled head.

    FSDP gathers weights only for the length of a forward, and the head runs after the model's own.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, work: Callable[[], Any]) -> Any:
        return work()


class Backbone:
    """A model, and which fast paths are on for it. The self-check sets them."""

    def __init__(
        self, model: Any, precision: Precision, device: torch.device, chunk_size: int | None
    ) -> None:
        self.model = model
        self.precision = precision
        self.device = device
        self.model_info = ModelInfo(model)
        self.root = Root(model)
        self.kernels = choose_kernels(device, precision)
        self.paths = FastPaths()
        self.proven = False  # the self-check is over
        self.switched_off: dict[str, str] = {}  # a path's name -> why
        self.ran: set[str] = set()  # the paths that a batch has taken since the self-check
        self.fusion = Fusion()
        self.fused_head = FusedHead(chunk_size)
        self.fused_layers = FusedLayers(self.model_info)
        self.lean_layers = LeanLayers(self.model_info)
        self.workload = Workload(self.model_info, device)
        self.transform = LogitTransform()
        self.group: ProcessGroup | None = None  # the ranks that share each packed row
        # A reference's logits stop here, if it pads its vocabulary to another size than the model.
        self.shared_ids: int | None = None

    @cached_property
    def unfused_activations(self) -> list[tuple[nn.Module, str]]:
        return shortcuts.unfused_activations(self.model_info)

    @property
    def head(self) -> Any:
        return self.model_info.inner.get_output_embeddings()

    @property
    def head_backend(self) -> HeadBackend:
        if self.paths.fused_head:
            return self.fused_head
        return self.fused_head.tiled

    @property
    def kernels_in_use(self) -> CpuKernels:
        kernels = self.kernels if self.paths.cpu_kernels else DEFAULT_KERNELS
        return replace(kernels, every_size=not self.proven)

    def call(self, **inputs: Any) -> Tensor:
        """Run the model's own forward, and return its logits."""
        if outputs_router_logits(self.model_info.inner.config):
            # Nothing reads the model's own balancing loss, which fails on a trimmed last layer.
            inputs["output_router_logits"] = False
        with self.precision.context(self.device):
            logits: Tensor = self.model(**inputs, use_cache=False, return_dict=True).logits
        if self.model_info.adapter_sets("is_prompt_learning"):  # its virtual tokens come first
            return logits[:, -inputs["input_ids"].shape[1] :]
        return logits

    def paths_to_compile(self) -> list[str]:
        """List the compiled paths that the work repays and the model can take, if not yet tried."""
        names = []
        for name in self.workload.paths():
            if getattr(self.paths, name) or name in self.switched_off:
                continue
            if name == "fused_head":
                is_possible = self.paths.tiled_head
            elif name == "fused_attention":
                is_possible = self.paths.packed
            else:
                is_possible = self.fused_layers.has_parts()
            if is_possible:
                names.append(name)
        return names

    def failed_kernels(self) -> dict[str, str]:
        """Say why, for each path that is on although its kernel has failed."""
        failures = {
            "fused_attention": self.fusion.failure,
            "fused_head": self.fused_head.failure,
            "fused_layers": self.fused_layers.failure,
        }
        return {path: why for path, why in failures.items() if why and getattr(self.paths, path)}

    def switch_off_failed_paths(self) -> None:
        """Record each path whose kernel has failed, and has handed its work to a slower one."""
        if not self.proven:  # The self-check reports its own failures.
            return
        for path, why in self.failed_kernels().items():
            self.paths = replace(self.paths, **{path: False})
            self.switched_off[path] = why
            warn(f"{path} is off from here on: {why}.")

    def to_device(self, tensor: Tensor) -> Tensor:
        return to_device(tensor, self.device)

    @contextmanager
    def prepared(
        self, batch: Batch, whole: bool = False, carry: Carry | None = None
    ) -> Iterator[BatchForward]:
        """Switch the fast paths on. Backward belongs inside too, as it may run layers again.

        `whole` computes the last layer at all positions, not only where a target needs it. `carry`
        takes a prefix over from an earlier batch, and works only without gradients.
        """
        work = BatchForward(self, batch, whole, carry)
        with self.fast_paths_on(work):
            yield work

    @contextmanager
    def fast_paths_on(self, work: BatchForward) -> Iterator[None]:
        """Change the model for one batch, or for a layer that backward runs on it again."""
        with ExitStack() as stack:
            stack.enter_context(cpu_kernels(self.model, self.kernels_in_use))
            if work.fuses_layers:
                stack.enter_context(self.fused_layers.swapped_in())
            elif work.has_lean_layers:
                stack.enter_context(self.lean_layers.swapped_in())
            if work.layout is not None:
                stack.enter_context(packed_attention(self.model_info.config, work.layout))
            if work.recurrence is not None:
                stack.enter_context(along_the_tree(self.model_info, work.recurrence))
            if self.paths.fused_activations:
                stack.enter_context(shortcuts.fused_activations(self.unfused_activations))
            if work.trim is not None:
                mlp = shortcuts.last_mlp(self.model_info)
                if mlp is not None:
                    stack.enter_context(shortcuts.only_where_needed(mlp, work.trim))
            if self.paths.tiled_head:
                take = lanes.in_this_lane(lambda _, inputs: work.take(inputs[0]))
                stack.enter_context(self.head.register_forward_pre_hook(take))
            try:
                yield
            finally:
                self.switch_off_failed_paths()

    def side_by_side(
        self,
        batches: Sequence[Batch],
        carries: Sequence[Carry | None],
        score: Callable[[BatchForward], T],
    ) -> list[T]:
        """Call `score` on two batches at once, each in its lane and on the fast paths."""
        with ExitStack() as stack:
            both_lanes = []
            jobs = []
            for batch, carry in zip(batches, carries, strict=True):
                both_lanes.append(stack.enter_context(lanes.new_lane()))
                work = stack.enter_context(self.prepared(batch, carry=carry))
                # The copy keeps this batch's lane and layout, which the next batch's will hide.
                jobs.append(partial(copy_context().run, score, work))
            results = lanes.run_together(both_lanes, jobs)
        if self.proven:
            self.ran.add("paired_batches")
        return results

    @contextmanager
    def log_probs(self, batch: Batch) -> Iterator[Tensor]:
        """Yield the targets' log-probs [N], with gradients. Call `backward` inside the block.

        Sequence-parallel peers all get the N values, and each the gradient of its own slice.
        """
        with self.prepared(batch) as work:
            yield work.loss_inputs(LossInputs())["logprobs"]


class BatchForward:
    """This rank's share of one batch: all of it, or under sequence parallelism a slice."""

    def __init__(self, backbone: Backbone, batch: Batch, whole: bool, carry: Carry | None) -> None:
        self._backbone = backbone
        self.batch = batch
        self.carry = carry
        self._group = backbone.group

        # This rank feeds `size` positions from `_start`: its part of those that are not carried.
        carried = carry.length if carry else 0
        rank = 0
        degree = 1
        if self._group is not None:
            rank = self._group.rank()
            degree = self._group.size()
        self.size = (batch.input_ids.numel() - carried) // degree
        self._start = carried + rank * self.size

        # The first `_known` predictions are carried, and this rank makes those from `_first`.
        bounds = torch.tensor([carried, self._start, self._start + self.size])
        self._known, self._first, last = torch.searchsorted(batch.sources, bounds).tolist()
        self.predictions = slice(self._first, last)
        self.sources = batch.sources[self._first : last] - self._start
        self.targets = backbone.to_device(batch.target_ids[self._first : last])

        # The model is also fed this many copies of the row's last token, which nothing reads.
        self._spare = 0 if whole else self._spare_positions()

        self._taken: list[Tensor] = []
        self.trim = None if whole else self._choose_trim()
        self.layout = self._packed_layout(carried)
        self.recurrence = self._recurrent_layout()
        # These are fixed for the batch, as a layer that runs again must save the same tensors.
        is_large = not backbone.proven or backbone.workload.suits_fused_layers(self.size)
        self.fuses_layers = backbone.paths.fused_layers and is_large
        self.has_lean_layers = (
            backbone.paths.lean_layers and not backbone.lean_layers.would_skip_a_hook()
        )

    def _spare_positions(self) -> int:
        """Count the positions that bring a packed row to a height that suits the CPU's kernels."""
        backbone = self._backbone
        model_info = backbone.model_info
        is_whole_row = self.batch.visible_until is not None and self._group is None
        if not is_whole_row or torch.is_grad_enabled():
            return 0
        # In these models, further positions could change a state, a routing or a choice of keys.
        if model_info.mixers or model_info.has_experts or model_info.most_keys():
            return 0
        return backbone.kernels_in_use.spare_rows(self.size, model_info.width)

    def _choose_trim(self) -> shortcuts.Trim | None:
        """Return the positions to which the last layer is cut, or None to leave it whole."""
        if not self._backbone.paths.trimmed_last_layer:
            return None
        needed = self.sources.unique_consecutive()
        if not 0 < len(needed) < self.size * _WORTH_TRIMMING:
            return None
        # In the self-check, NaN at the skipped positions shows a model that reads them, as
        # Inkling's last convolution does. Backward would spread it to the weights of any model.
        is_probe = not self._backbone.proven and not torch.is_grad_enabled()
        return shortcuts.Trim(self._backbone.to_device(needed), torch.nan if is_probe else 0.0)

    def _packed_layout(self, carried: int) -> PackedLayout | None:
        """Return how a packed row is attended to, or None for a padded batch."""
        backbone, batch = self._backbone, self.batch
        if batch.visible_until is None:
            if self._group is not None:
                raise Unsupported("a padded batch cannot be split between ranks")
            return None
        visibility = Visibility(batch.visible_until, batch.position_ids[0].numpy(), carried=carried)
        if self._spare:
            visibility = visibility.continued(self._spare)
        fusion = backbone.fusion if backbone.paths.fused_attention else None
        return PackedLayout(visibility, backbone.device, fusion, self._group, self.carry)

    def _recurrent_layout(self) -> RecurrentLayout | None:
        """Return how a packed row passes a hybrid's mixers, or None if there is no need to."""
        backbone = self._backbone
        if self.layout is None or not backbone.model_info.mixers:
            return None
        longest_twig = LONGEST_TWIG if backbone.proven else LONGEST_TWIG_IN_PROBES
        return RecurrentLayout(self.layout.visibility, backbone.device, self.carry, longest_twig)

    def logits(self) -> Logits:
        """Run the model. The result has a row for each of `targets`."""
        backbone = self._backbone
        sources = backbone.to_device(self.sources)
        logits: Logits
        if backbone.paths.tiled_head:
            hidden = self._head_input().flatten(0, 1).index_select(0, sources)
            if hidden.is_cuda:
                hidden = hidden.to(backbone.precision.compute)
            logits = LinearLogits(
                hidden, backbone.head.weight, backbone.head.bias, backbone.transform
            )
        else:
            values = backbone.call(**self._inputs()).flatten(0, 1)
            logits = ReadyLogits(values.index_select(0, sources.to(values.device)))
        has_scanned = self.recurrence is not None and self.recurrence.scans  # as pure Mamba2 has
        if self.layout is not None and not self.layout.levels and not has_scanned:
            raise Unsupported("it does not use transformers' attention interface")
        if backbone.proven:
            backbone.ran.update(self._paths_taken().names())
            if backbone.shared_ids is not None:
                logits = logits.first_columns(backbone.shared_ids)
        return logits

    def loss_inputs(self, wanted: LossInputs, teacher: Logits | None = None) -> dict[str, Tensor]:
        """Run the model, and give the head's differentiable outputs for the batch's N targets.

        The log-probs of a batch's candidates are "top_logprobs" [N, k].
        """
        if teacher is not None:
            teacher = teacher.at_temperature(wanted.kl_temperature)
        outputs = self._backbone.root(partial(self._head_outputs, wanted, teacher))
        return {name: self.by_target(values) for name, values in outputs.items()}

    def _head_outputs(self, wanted: LossInputs, teacher: Logits | None) -> dict[str, Tensor]:
        """Run the model and the head, for `loss_inputs`. Each result has a row for each target."""
        head = self._backbone.head_backend
        targets = self.targets
        has_candidates = targets.ndim > 1
        logits = self.logits()

        # A teacher and candidates are compared at the KL's temperature, on the ids that both have.
        compares = teacher is not None or has_candidates
        temperature = wanted.kl_temperature if compares else wanted.temperature
        compared = logits.at_temperature(temperature)
        if teacher is not None and teacher.shape[1] < logits.shape[1]:
            compared = compared.first_columns(teacher.shape[1])
        outputs = head.loss_inputs(compared, targets, wanted, teacher)
        if has_candidates:
            targets = targets[:, 0]
            picked = outputs["logprobs"]
            outputs["logprobs"] = picked[:, 0]
            outputs["top_logprobs"] = picked[:, 1:]

        # The log-probs and the entropy are over all ids and at their own temperature.
        if temperature != wanted.temperature or compared.shape != logits.shape:
            outputs |= head.loss_inputs(logits.at_temperature(wanted.temperature), targets, wanted)
        return outputs

    def _paths_taken(self) -> FastPaths:
        """Return the paths that this batch really took, of those that are on."""
        paths = self._backbone.paths
        layout = self.layout
        levels = layout.levels.values() if layout else ()
        starts = {path[0] for path in self.batch.paths}
        return replace(
            paths,
            fused_head=False,  # only the head knows whether it served the request
            packed=layout is not None,
            shared_prefixes=len(starts) < len(self.batch.paths),
            carried_prefixes=bool(self.carry and self.carry.length),
            fused_attention=any(level is not None for level in levels),
            fused_layers=self.fuses_layers,
            lean_layers=self.has_lean_layers and not self.fuses_layers,
            trimmed_last_layer=self.trim is not None,
            paired_batches=False,  # only `side_by_side` knows
        )

    def by_target(self, values: Tensor, column: str = "logprobs") -> Tensor:
        """Turn a row for each of `targets` into [N, ...], the examples' targets in order."""
        if self._group is not None:
            first = self._first - self._known
            count = len(self.batch.sources) - self._known
            values = join_shards(self._group, values, first, count)
        if self.carry is not None:
            values = self.carry.whole_scores(column, values)
        return values.index_select(0, self._backbone.to_device(self.batch.target_slots))

    def by_position(self, states: Tensor) -> Tensor:
        """Join this rank's states [B, T / N, H] with its peers' into the batch's [B * T, H]."""
        flat = states.flatten(0, 1)
        if self._group is None:
            return flat
        return join_shards(self._group, flat, self._start, self.batch.input_ids.numel())

    def take(self, states: Tensor) -> Tensor:
        """Keep the head's input [B, T, H], and give the head none of it."""
        self._taken.append(states)
        return states[:, :0]

    def _head_input(self) -> Tensor:
        """Run the model, and return the states that `take` kept from its head."""
        self._backbone.call(**self._inputs())
        taken = self._taken
        self._taken = []
        if len(taken) != 1 or taken[0].shape[:-1].numel() != self.size + self._spare:
            raise Unsupported("its head does not run once on all positions")
        return taken[0]

    def _inputs(self) -> dict[str, Tensor]:
        batch, backbone = self.batch, self._backbone
        end = self._start + self.size
        columns: slice | Tensor = slice(self._start, end)
        if self._spare:
            columns = torch.arange(self._start, end + self._spare, device="cpu").clamp(max=end - 1)
        inputs = {"input_ids": batch.input_ids[:, columns], **batch.images}
        # Without a mask, transformers would look for packed sequences in the positions, and mask by
        # those.
        ones = torch.ones_like(inputs["input_ids"])
        inputs["attention_mask"] = ones if batch.attention_mask is None else batch.attention_mask
        # A model with images lays out its own positions: Qwen2-VL's have three axes.
        takes_positions = backbone.model_info.takes_positions and not batch.images
        is_padded = backbone.paths.right_padding or backbone.paths.left_padding
        if self.layout is not None or (takes_positions and is_padded):
            inputs["position_ids"] = batch.position_ids[:, columns]
        return {name: backbone.to_device(value) for name, value in inputs.items()}
