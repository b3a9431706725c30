"""A model with its proven fast paths: batches in, token scores out."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from seqtool.batching.batches import build_batch
from seqtool.batching.plan import batching_for
from seqtool.config import CollatorConfig, Config, ParallelConfig
from seqtool.data.tokenize.vocabulary import vocabulary_of
from seqtool.engine import lanes
from seqtool.engine.backbone import Backbone, BatchForward, FastPaths
from seqtool.engine.budget import carry_budget, token_budget
from seqtool.engine.gradient_check import GradientCheck
from seqtool.engine.head import HEAD_INPUTS, LossInputs, Request
from seqtool.engine.head.logits import LinearLogits, Logits
from seqtool.engine.loading import load_model
from seqtool.engine.precision import Precision, TooNoisy, keeps_scores, lacks_bf16
from seqtool.engine.prefixes import Carry
from seqtool.engine.probes import restricted
from seqtool.engine.recurrent import missing_kernel_packages
from seqtool.engine.selfcheck import SelfCheck
from seqtool.engine.stored_head import StoredHead
from seqtool.errors import ConfigError
from seqtool.messages import say, warn
from seqtool.models.source import ModelSource
from seqtool.runtime.world import World
from seqtool.types import Batch, Example, lowest_limit


class Engine:
    """Scores batches with one model, on the fast paths that the self-check proves for it.

    Every rank makes one. To shard its weights, hand in a model that is still on the host.
    `fp32_modules` are those whose weights FSDP must not gather in 16 bits. If `precision` is on
    trial and the model does not keep its scores in it, every rank raises TooNoisy.
    """

    def __init__(
        self,
        model: Any,
        precision: Precision,
        device: torch.device,
        collator: CollatorConfig | None = None,
        chunk_size: int | None = None,
        parallel: ParallelConfig | None = None,
        world: World | None = None,
        fp32_modules: Collection[nn.Module] = (),
    ) -> None:
        collator = collator or CollatorConfig()
        parallel = parallel or ParallelConfig()
        self._world = world or World()
        self.sp_degree = parallel.sp_degree
        self.sharded = parallel.shard_weights and self._world.size > 1
        self.backbone = Backbone(model, precision, device, chunk_size)
        if precision.compute == torch.bfloat16 and lacks_bf16(device):
            warn("This card only emulates bf16, which is slow. Try precision=fp16.")
        if device.type == "cuda" and self._world.is_main:
            _name_missing_kernels(self.backbone)
        if self.sharded:
            from seqtool.engine.sharding import shard_weights

            shard_weights(self.backbone, fp32_modules)
        self.switched_off = self.backbone.switched_off
        self._earned = self.backbone.workload.paths()  # the compiled paths that the work repays
        self._must_pack = collator.name == "packed"
        self._has_fixed_budget = bool(collator.max_tokens)
        self._wanted = batching_for(
            collator, self.sp_degree, token_budget(self.backbone) * self.sp_degree
        )
        self._check = self._new_check()
        self.noise = self._check.noise
        self.tolerance = self._check.tolerance
        # This comes before the proof, which compiles kernels for the precision.
        if precision.on_trial and not keeps_scores(self.noise, precision):
            raise TooNoisy(self.noise)
        self._prove()

    @classmethod
    def load(
        cls,
        source: ModelSource,
        precision: Precision,
        device: torch.device,
        config: Config,
        world: World,
    ) -> Engine:
        """Load `source`, to run as the collator, chunk and parallel groups of `config` say."""
        sharded = config.parallel.shard_weights and world.size > 1
        model = load_model(source, precision.weights, device, False, world, sharded, config.seed)
        model.requires_grad_(False)  # FSDP takes two dtypes in one layer only if they are frozen.
        return cls(
            model, precision, device, config.collator, config.chunk.size, config.parallel, world
        )

    def _new_check(self) -> SelfCheck:
        """Make a self-check for the weights as they are now."""
        context = vocabulary_of(self.backbone.model.config, None).context
        with self.evaluating():
            return SelfCheck(self.backbone, self._world, context, self.sharded)

    def add_work(self, positions: float, still_to_come: float = 0) -> None:
        """Count positions that the ranks are about to compute, and compile what they repay.

        Every rank calls this with the same figures, between batches. A path that it adds is proved
        for scores only: `prove_gradients` must follow before any backward pass.
        """
        ranks = self._world.size
        self.backbone.workload.add(positions / ranks, still_to_come / ranks)
        self.warn_if_off(self._compile_for_the_work())

    def warn_if_off(self, paths: Iterable[str]) -> None:
        """On rank 0, say why each of these fast paths is switched off, if it is."""
        for name in paths:
            if name in self.switched_off and self._world.is_main:
                warn(f"The fast path {name} is off for this model: {self.switched_off[name]}.")

    def settle_work(self, positions: float) -> None:
        """State all the work beforehand, so that no later `add_work` brings in a path."""
        self.backbone.workload.settle(positions / self._world.size)
        self._compile_for_the_work()

    def _compile_for_the_work(self) -> list[str]:
        """Prove the paths that the work has come to repay, and return the names of those tried."""
        earned = self.backbone.workload.paths()
        if earned == self._earned:
            return []
        names = self._paths_to_compile()
        if names:
            if self._world.is_main:
                say(f"Compiling {', '.join(names)} for this much work.")
            self._check = self._new_check()  # A Scorer's model may have been trained meanwhile.
            with self._probing():
                self._check.add_paths(names)
        self._earned = earned
        return names

    def _paths_to_compile(self) -> list[str]:
        """List the compiled paths to prove. Ranks must run the same probes, on the same paths."""
        backbone = self.backbone
        earned = backbone.workload.paths()
        if not earned:
            return []
        # A kernel may have failed on one rank alone since the last proof.
        for switched_off in self._world.gather(dict(self.switched_off)):
            self.switched_off.update(switched_off)
        for name in earned:
            if name in self.switched_off:
                backbone.paths = replace(backbone.paths, **{name: False})
        return backbone.paths_to_compile()

    @contextmanager
    def _probing(self) -> Iterator[None]:
        """Run the self-check in this block. Provenance does not count what only its probes ran."""
        backbone = self.backbone
        head_ran = backbone.fused_head.ran
        paths = backbone.paths
        backbone.proven = False
        try:
            with self.evaluating():
                yield
        except BaseException:  # After Ctrl-C in a notebook, no path may stay on unproved.
            backbone.paths = paths
            raise
        finally:
            backbone.proven = True
            backbone.fused_head.ran = head_ran

    def prove_gradients(self) -> GradientCheck:
        """Keep only the fast paths whose gradients are right too. Call this before training."""
        if self._earned:  # Paths can come in late, and the weights may have changed since.
            self._check = self._new_check()
        with self.evaluating():
            check = self._check.cover_gradients()
        self._prove()
        return check

    def _prove(self) -> None:
        """Choose the fast paths by the self-check, and set `batching` to suit them."""
        backbone = self.backbone
        backbone.group = None
        rope_switch = backbone.model_info.rope_switch()
        with self._probing():
            self._check.choose_paths(self._wanted.layout)
            if self.sp_degree > 1:
                backbone.group = self._world.sequence_group(self.sp_degree)
                self._check_sequence_parallel(rope_switch)
            self._check.add_paths(self._paths_to_compile())
        if self._must_pack and not backbone.paths.packed:
            why = self.switched_off["packed"]
            raise ConfigError(f"This model cannot be packed: {why}. Use collator=auto.")
        alone_above = rope_switch or backbone.model_info.most_keys()
        most_carried = 0
        if backbone.paths.carried_prefixes:
            most_carried = carry_budget(backbone) * self.sp_degree
        wanted = replace(self._wanted, alone_above=alone_above, most_carried=most_carried)
        self.batching = restricted(wanted, backbone.paths)

    def _check_sequence_parallel(self, rope_switch: int | None) -> None:
        why: str | None = "its RoPE depends on the row's length"
        if not rope_switch:
            why = self._check.why_not_sequence_parallel()
        if why:
            raise ConfigError(
                f"This model cannot run sequence-parallel here: {why}. "
                "Use parallel=data or parallel=fsdp."
            )

    def keep_alone_above(self, length: int | None) -> None:
        """Give each example that is longer than `length` a batch of its own, for a reference."""
        alone_above = lowest_limit(self.batching.alone_above, length)
        self.batching = replace(self.batching, alone_above=alone_above)

    def pair_with(self, reference: Engine) -> None:
        """Narrow this engine's batches to those that `reference` can take too."""
        if self.batching.layout != reference.batching.layout:
            for engine in (self, reference):
                engine._wanted = replace(engine.batching, layout="right")
                engine._must_pack = False
                engine._prove()
        ours = self.batching
        references = reference.batching
        smaller = references if references.max_tokens < ours.max_tokens else ours
        self.batching = replace(
            smaller,
            share_prefixes=ours.share_prefixes and references.share_prefixes,
            # A carried prefix holds both models' keys and values.
            most_carried=min(ours.most_carried, references.most_carried) // 2,
            alone_above=lowest_limit(ours.alone_above, references.alone_above),
        )

    def with_inputs(self, batch: Batch, examples: Sequence[Example]) -> Batch:
        """Return the batch as it is. Unlike a StoredHead, a live reference needs only tokens."""
        return batch

    def logits_beside(self, work: BatchForward) -> Logits:
        """As a reference, run the batch of another model's `work`, and return its logits.

        FSDP leaves a frozen model's head gathered, so their tiles can be computed at any time.
        """
        with self.evaluating(), self.backbone.prepared(work.batch, carry=work.carry) as own_work:
            logits: Logits = self.backbone.root(own_work.logits)
        return logits

    @property
    def fast_paths(self) -> list[str]:
        """The fast paths that passed the self-check, and have not failed since."""
        return self.backbone.paths.names()

    @property
    def paths_taken(self) -> list[str]:
        """The fast paths that a batch really took on this rank, or on any after `pool_paths`."""
        ran = set(self.backbone.ran)
        if self.backbone.fused_head.ran:
            ran.add("fused_head")
        return FastPaths(**dict.fromkeys(ran, True)).names()

    def pool_paths(self) -> None:
        """Every rank calls this, and learns which paths the others took or had to give up."""
        for ran, switched_off in self._world.gather((set(self.paths_taken), self.switched_off)):
            self.backbone.ran |= ran
            self.switched_off.update(switched_off)

    def cpu_kernels(self) -> list[str]:
        """Every rank calls this, and gets the names of the CPU kernels that any of them uses."""
        local_names = self.backbone.kernels.names() if self.backbone.paths.cpu_kernels else []
        names: set[str] = set()
        for rank_names in self._world.gather(local_names):
            names.update(rank_names)
        return sorted(names)

    @property
    def in_lockstep(self) -> bool:
        """Whether a forward pass waits on other ranks."""
        return self.sharded or self.sp_degree > 1

    def filler(self) -> Batch:
        """Make a tiny batch for a rank with no work, so that it can join the collectives."""
        return build_batch([Example(np.zeros(2, np.int64), np.array([False, True]))], self.batching)

    def filler_logits(self) -> LinearLogits:
        """Return the logits of a tiny batch, which show the tiled head. Every rank calls this."""
        # FSDP leaves a frozen model's head gathered.
        with self.evaluating(), self.backbone.prepared(self.filler()) as work:
            logits = self.backbone.root(work.logits)
        assert isinstance(logits, LinearLogits)
        return logits

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Switch dropout, gradients and the caller's autocast off, for the length of the block."""
        training = [module for module in self.backbone.model.modules() if module.training]
        try:
            for module in training:
                module.training = False
            with torch.no_grad(), ExitStack() as stack:
                kind = self.backbone.device.type
                if torch.amp.is_autocast_available(kind):
                    stack.enter_context(torch.autocast(kind, enabled=False))
                yield
        finally:
            for module in training:
                module.training = True

    def score(
        self,
        batch: Batch,
        request: Request,
        reference: Reference | None = None,
        whole: bool = False,
        carry: Carry | None = None,
    ) -> dict[str, Tensor]:
        """Return TokenScores' fields for the batch's N targets, on the device."""
        with self.evaluating(), self.backbone.prepared(batch, whole, carry) as work:
            return self._score(request, reference, work)

    def _score(
        self, request: Request, reference: Reference | None, work: BatchForward
    ) -> dict[str, Tensor]:
        head = self.backbone.head_backend

        # The head runs inside the root's forward, where FSDP has gathered it.
        def run() -> dict[str, Tensor]:
            logits = work.logits()
            compared = None if reference is None else reference.logits_beside(work)
            columns = head.score(logits, work.targets, request, compared)
            if request.head_inputs:
                assert isinstance(logits, LinearLogits)
                columns[HEAD_INPUTS] = logits.hidden.view(torch.uint8)  # NumPy has no bf16.
            return columns

        scores = self.backbone.root(run)
        return {name: work.by_target(values, name) for name, values in scores.items()}

    def can_pair(self, first: int, second: int) -> bool:
        """Say whether `score_pair` may take two packed batches of so many positions."""
        paths = self.backbone.paths
        # Two batches would exceed a budget that the user has set, or hold their full logits.
        if not paths.paired_batches or self._has_fixed_budget or not paths.tiled_head:
            return False
        return lanes.suit_sizes(first, second) and lanes.are_open(self.backbone.model)

    def score_pair(
        self,
        batches: Sequence[Batch],
        carries: Sequence[Carry | None],
        request: Request,
        reference: Reference | None = None,
    ) -> list[dict[str, Tensor]]:
        """Return what `score` does for each of two batches, which run at the same time.

        Only a stored `reference` can serve both at once.
        """
        with self.evaluating():
            return self.backbone.side_by_side(
                batches, carries, partial(self._score, request, reference)
            )

    @contextmanager
    def loss_inputs(
        self,
        batch: Batch,
        wanted: LossInputs,
        teacher: Reference | None = None,
        whole: bool = False,
    ) -> Iterator[dict[str, Tensor]]:
        """Yield what a loss wants of the N targets, with gradients. Call `backward` inside.

        `whole` computes the last layer at all positions, not only where a target needs it.
        """
        with self.backbone.prepared(batch, whole) as work:
            teacher_logits = None if teacher is None else teacher.logits_beside(work)
            yield work.loss_inputs(wanted, teacher_logits)

    @contextmanager
    def recording(self, batch: Batch, layers: Sequence[int]) -> Iterator[list[Tensor]]:
        """Record the outputs of `layers`, then the head's input, in `score(batch, whole=True)`.

        The list is filled with their [B * T, H] when the block ends.
        """
        recorded: dict[nn.Module, Tensor] = {}

        def keep_output(module: nn.Module, arguments: Any, output: Any) -> None:
            recorded[module] = output[0] if isinstance(output, tuple) else output

        def keep_input(module: nn.Module, arguments: tuple[Tensor, ...]) -> None:
            recorded[module] = arguments[0]

        modules = [self.backbone.model_info.layers[index] for index in layers]
        states: list[Tensor] = []
        with ExitStack() as stack:
            for module in modules:
                stack.enter_context(module.register_forward_hook(keep_output))
            stack.enter_context(self.backbone.head.register_forward_pre_hook(keep_input))
            yield states
        with self.backbone.prepared(batch) as work:
            for module in (*modules, self.backbone.head):
                states.append(work.by_position(recorded[module]).cpu())


# A reference is a live model or a stored head. A batch goes through its `with_inputs` first, and
# `logits_beside` then gives its logits. `switched_off` lists the fast paths that it lacks.
Reference = Engine | StoredHead


def _name_missing_kernels(backbone: Backbone) -> None:
    packages = missing_kernel_packages(backbone.model_info)
    if packages:
        warn(
            "This model's recurrent or convolutional layers run without their GPU kernels. That "
            f"is slower. For those: pip install {' '.join(packages)}"
        )
