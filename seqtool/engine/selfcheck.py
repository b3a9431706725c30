"""Prove each fast path on the user's own model, and switch off those that fail.

A few dozen tokens go through the plain forward and through the fast paths. They must agree within
a multiple of the model's own noise, which is how far its scores move when the embeddings are
nudged by one rounding step. Leaks are probed apart, since one can hide in bf16's noise: with the
shapes unchanged, other tokens in a neighbour must not move a score at all. For training, the
gradients must agree too (gradient_check.py).

The check runs at start-up, and again before a compiled path's first use. Its tests are these:

- Agreement. The RMS difference from the plain forward is within 5 times the noise, or within 1e-5.
  Noise counts only up to the limit at which a model keeps its scores (precision.py).
- Leaks. Other tokens in a neighbour move a score by at most 1e-6. A mixture of experts gets the
  agreement's tolerance instead, and in 16 bits must also meet 1e-6 with its experts muted.
- Trimmed last layer. NaN at the skipped positions reaches no score.
- CPU kernels. They take the probes' small products too. A row gets a spare position if the model's
  rows may, and the head scores odd targets by their odds (head/odds.py) and even ones as usual.
- Paired batches, carried prefixes and fused attention. Each leaves the scores within the
  agreement's tolerance of those without it. Fused attention is tried on rows of 300 tokens.
- Fused head. On the same hidden states it gives the tiled head's `greedy` exactly, and its other
  scores within 1e-4.
- Logit transform. The model scales and caps a ramp of known logits as its config suggests.

training/balancing.py checks a balancing loss in the same spirit. Some properties do not show on so
few tokens. Sliding windows are therefore read from the mask that each layer asks for, and the rest
from the config (model_info.py). scripts/parity/architectures.py tries longer rows.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from seqtool.batching.plan import Layout
from seqtool.engine import lanes, shortcuts
from seqtool.engine.accounting import some_tensors
from seqtool.engine.backbone import Backbone, FastPaths
from seqtool.engine.devices import is_out_of_memory, local_shard
from seqtool.engine.failures import Failure
from seqtool.engine.gradient_check import Comparison, GradientCheck
from seqtool.engine.precision import noise_limit, wider_precision
from seqtool.engine.probes import Probes
from seqtool.errors import ConfigError, RunError, SeqtoolError, either
from seqtool.runtime.world import World
from seqtool.types import Example

T = TypeVar("T")

_NOISE_MULTIPLE = 5
_LEAST_TOLERANCE = 1e-5
_LEAK_TOLERANCE = 1e-6
_HAS_MIXERS = "it has recurrent or convolutional layers"
# Each of these paths builds on another, and is tried only if that one has passed.
_NEEDS = {
    "shared_prefixes": "packed",
    "carried_prefixes": "shared_prefixes",
    "paired_batches": "packed",
}


class SelfCheck:
    """The self-check chooses the fast paths. Every rank runs it, in eval mode under `no_grad`."""

    def __init__(
        self, backbone: Backbone, world: World, context: int | None, sharded: bool
    ) -> None:
        self.backbone = backbone
        self.world = world
        self._sharded = sharded
        self.switched_off = backbone.switched_off
        self._probes = Probes(backbone, context)
        self._gradients: GradientCheck | None = None
        self._scores_failure: dict[tuple[FastPaths, Any], Failure | None] = {}  # by paths and group
        self._measure_plain()

    def cover_gradients(self) -> GradientCheck:
        """From now on, a path must also give the right gradients."""
        self._gradients = GradientCheck(self.backbone, self._probes, self.world, self._sharded)
        return self._gradients

    def choose_paths(self, layout: Layout) -> None:
        """Switch on every fast path that passes. `layout` is used if the model supports it."""
        backbone = self.backbone
        wanted = self._candidates(layout)
        if self._failure(FastPaths(**dict.fromkeys(wanted, True))) is None:
            return
        # They fail together, so they are added one at a time, to find those at fault.
        proven = FastPaths()
        while wanted:
            name = wanted.pop(0)
            if name in _NEEDS and not getattr(proven, _NEEDS[name]):
                continue
            trial = replace(proven, **{name: True})
            failure = self._failure(trial)
            if failure is None:
                proven = trial
                continue
            self.switched_off[name] = failure.reason(name)
            if name in ("packed", "left_padding"):
                wanted.insert(0, "right_padding")
        backbone.paths = proven

    def add_paths(self, names: list[str]) -> None:
        """Switch on those of `names` that pass beside the paths that are on, which all stay on."""
        proven = self.backbone.paths
        for name in names:
            trial = replace(proven, **{name: True})
            failure = self._failure(trial)
            if failure is None:
                proven = trial
            else:
                self.switched_off[name] = failure.reason(name)
        self.backbone.paths = proven

    def why_not_sequence_parallel(self) -> str | None:
        """Say why the model cannot run sequence-parallel, if so. Set the backbone's group first."""
        if self.backbone.model_info.mixers:
            return _HAS_MIXERS
        if not self.backbone.paths.packed:
            return self.switched_off.get("packed", "only packed batches can be split")
        failure = self._failure(self.backbone.paths)
        if failure is None:
            return None
        return failure.reason("sequence_parallel")

    def _candidates(self, layout: Layout) -> list[str]:
        """List the paths that compile nothing, each after any that it builds on."""
        backbone = self.backbone
        names = []
        failure = self._find_logit_transform()
        if failure is None:
            names.append("tiled_head")
        else:
            self.switched_off["tiled_head"] = failure
        # Left padding also moves tokens from their places in the row, so it has the same limits.
        if layout != "right":
            failure = backbone.model_info.why_not_packed()
            if layout == "left" and backbone.model_info.mixers:
                failure = _HAS_MIXERS
            if failure:
                self.switched_off["packed" if layout == "packed" else "left_padding"] = failure
                layout = "right"
        if layout == "packed":
            names += ["packed", "shared_prefixes", "carried_prefixes"]
        else:
            names.append(f"{layout}_padding")
        if backbone.unfused_activations:
            names.append("fused_activations")
        if shortcuts.last_mlp(backbone.model_info) is not None:
            names.append("trimmed_last_layer")
        # Ranks on other kinds of CPU must still run the same probes.
        if any(self.world.gather(backbone.kernels.names())):
            names.append("cpu_kernels")
        is_fp32_on_cpu = (
            backbone.device.type == "cpu" and backbone.precision.compute == torch.float32
        )
        if is_fp32_on_cpu and backbone.lean_layers.suit_model():
            names.append("lean_layers")
        # Several ranks share the cores in the same way already, and would wait for each pair.
        is_alone_on_cpu = backbone.device.type == "cpu" and self.world.size == 1
        if is_alone_on_cpu and layout == "packed" and lanes.suit_model(backbone.model_info):
            names.append("paired_batches")
        return names

    def _measure_plain(self) -> None:
        """Take the plain forward's scores and noise, against which the paths are judged."""
        plain = self._first_pass()
        self._refuse_non_finite(plain)
        # Ranks decide on a precision by the noise, so they must all see the same figure.
        self.noise: float = max(self.world.gather(self._local_noise(plain)))
        # Above the limit, a tolerance that followed the noise would let any fault pass. Yet no path
        # can come nearer to the plain forward than that comes to itself.
        trusted = min(self.noise, noise_limit(self.backbone.precision.compute))
        self.tolerance: float = max(_NOISE_MULTIPLE * trusted, self.noise, _LEAST_TOLERANCE)
        self._refuse_non_causal(plain)
        self._expected = self._probes.at_targets(plain)

    def _refuse_non_finite(self, plain: Tensor) -> None:
        """Stop every rank if the plain scores of any hold NaN or infinity."""
        if not any(self.world.gather(not plain.isfinite().all())):
            return
        precision = self.backbone.precision
        advice = self._first_on_any_rank(_describe_broken_weights(self.backbone)) or self._advice()
        raise RunError(
            f"The model's own forward pass gives NaN or infinity in {precision.name}. {advice}"
        )

    def _local_noise(self, plain: Tensor) -> float:
        """Measure how far a nudge moves the plain scores on this rank."""
        with self._probes.nudged():
            noise = _rms(self._probes.plain() - plain)
        # Rounding the logits is noise too, though a nudge may be too small to show it.
        step: float = torch.finfo(self.backbone.precision.compute).eps
        return max(noise, step * _rms(plain) / 16)

    def _refuse_non_causal(self, plain: Tensor) -> None:
        if self.backbone.model_info.adapter_sets("alora_invocation_tokens"):  # no probe holds them
            raise ConfigError(
                "An activated LoRA is not causal: a later invocation changes earlier predictions."
            )
        # Rows 1 and 2 share a prefix, so their scores on it must be the same.
        shared = slice(self._probes.shared - 1)
        if _rms(plain[1, shared] - plain[2, shared]) > self.tolerance:
            raise ConfigError("This model is not causal: later tokens change earlier predictions.")

    def _first_pass(self) -> Tensor:
        """Return the plain scores. Some models that load as causal need more than token ids."""
        try:
            return self._probes.plain()
        except Exception as error:  # a model may fail in any way on input that it never expected
            if isinstance(error, SeqtoolError) or is_out_of_memory(error):
                raise
            model = type(self.backbone.model_info.inner).__name__
            detail = " ".join(str(error).split())[:300]
            raise RunError(
                f"{model}'s own forward pass fails on plain token ids in "
                f"{self.backbone.precision.name}, with {type(error).__name__}: {detail}"
            ) from error

    def _advice(self) -> str:
        """Say what to try when the scores are not finite, though all the weights are."""
        wider = wider_precision(self.backbone.precision.compute, self.backbone.device)
        if wider:
            return f"Try {either(wider)}."
        return "Check the size of its weights, and its config."

    def _find_logit_transform(self) -> str | None:
        """Find the scale and cap that the model applies to its logits, or return why not.

        The head's output is replaced by a wide ramp, as ordinary logits can be too small to show a
        cap.
        """
        backbone = self.backbone
        head = backbone.head
        if not isinstance(head, nn.Linear) or type(head).forward is not nn.Linear.forward:
            return f"its head is a {type(head).__name__}, not a plain linear layer"
        ramp = torch.linspace(-200, 200, head.out_features)

        def plant(module: nn.Module, arguments: Any, logits: Tensor) -> Tensor:
            return ramp.to(logits).expand_as(logits).clone()

        ids = torch.from_numpy(self._probes.rows[:1, :2]).to(backbone.device)
        with head.register_forward_hook(plant):
            seen = backbone.root(lambda: backbone.call(input_ids=ids))[0, 0].float().cpu()
        slack = 8 * torch.finfo(backbone.precision.compute).eps
        if seen.shape == ramp.shape:
            errors = {
                transform: _rms(transform.apply_(ramp.clone()) - seen) / _rms(seen)
                for transform in backbone.model_info.possible_transforms()
            }
            backbone.transform = min(errors, key=lambda transform: errors[transform])
            if errors[backbone.transform] <= slack:
                return None
        return "it changes its logits in an unknown way"

    def _failure(self, paths: FastPaths) -> Failure | None:
        """Switch `paths` on, and say why they cannot be used, as agreed between the ranks."""
        self.backbone.paths = paths
        key = (paths, self.backbone.group)
        if key not in self._scores_failure:
            failure = self._failure_on_any_rank(self._disagreement)
            if paths.fused_head:
                failure = failure or self._failure_on_any_rank(self._head_disagreement)
            self._scores_failure[key] = failure
        failure = self._scores_failure[key]
        gradients = self._gradients
        if failure or gradients is None:
            return failure
        # The ranks agree that all could measure before they compare, which may take collectives.
        comparisons: list[Comparison] = []

        def measure() -> None:
            comparisons.extend(gradients.measure())

        failure = self._failure_on_any_rank(measure)
        return failure or self._failure_on_any_rank(lambda: gradients.disagreement(comparisons))

    def _failure_on_any_rank(self, probe: Callable[[], str | None]) -> Failure | None:
        """Return the first failure that `probe` returns or raises on any rank."""
        backbone = self.backbone
        try:
            cause = probe()
        except Exception as error:  # A model may fail in any way on input that it never expected.
            failure: Failure | None = Failure.of_exception(error)
            if self._sharded:
                from seqtool.engine.sharding import abandon_pass

                abandon_pass(backbone.root)
        else:
            # A failed kernel falls back on slower code, whose scores would pass.
            for why in backbone.failed_kernels().values():
                cause = cause or why
            failure = Failure(cause) if cause else None
        return self._first_on_any_rank(failure)

    def _first_on_any_rank(self, finding: T | None) -> T | None:
        """Every rank calls this, and gets the finding of the lowest rank that has one."""
        findings: list[T | None] = self.world.gather(finding)
        for gathered in findings:
            if gathered:
                return gathered
        return None

    def _disagreement(self) -> str | None:
        """Say how the scores on the paths that are on go wrong on this rank, if they do."""
        probes = self._probes
        examples = probes.examples()
        scores = probes.fast(examples)
        leak = self._leak(scores)
        if self.backbone.paths.trimmed_last_layer and scores.isnan().any():
            return "it mixes positions after its last MLP"
        # Experts batch their tokens by routing, so there a neighbour does change the rounding.
        if self.backbone.model_info.has_experts:
            leak_tolerance = self.tolerance
        else:
            leak_tolerance = _LEAK_TOLERANCE
        # In 16 bits that tolerance would hide a leak, so the rest of the model is probed alone.
        is_coarse = self.backbone.precision.compute != torch.float32
        if probes.experts and is_coarse and leak <= leak_tolerance:
            with probes.without_experts():
                leak = self._leak(probes.fast(examples))
            leak_tolerance = _LEAK_TOLERANCE
        if not leak <= leak_tolerance:  # Unlike `>`, this also catches NaN.
            return f"one example moves another's scores by {leak:.1e}"
        error = _rms(scores - self._expected)
        if not error <= self.tolerance:
            return f"scores are {error:.1e} from the plain forward's, over {self.tolerance:.1e}"
        if self.backbone.paths.paired_batches:
            error = _rms(probes.paired(examples) - scores)
            if not error <= self.tolerance:
                return f"a batch beside another moves scores by {error:.1e}"
        return self._carried_disagreement(examples, scores) or self._fused_disagreement()

    def _leak(self, scores: Tensor) -> float:
        """Measure how far the last example's `scores` move when its neighbours are replaced."""
        examples = self._probes.examples((3, 4, 2))
        last_example = slice(-examples[-1].num_targets, None)
        return _rms(scores[last_example] - self._probes.fast(examples)[last_example])

    def _head_disagreement(self) -> str | None:
        backbone = self.backbone
        with backbone.prepared(self._probes.batches(self._probes.examples())[0]) as work:
            why: str | None = backbone.root(lambda: backbone.fused_head.disagreement(work.logits()))
        return why

    def _carried_disagreement(self, examples: list[Example], expected: Tensor) -> str | None:
        if not self.backbone.paths.carried_prefixes:
            return None
        error = _rms(self._probes.carried(examples) - expected[-examples[-1].num_targets :])
        if not error <= self.tolerance:
            return f"a carried prefix moves scores by {error:.1e}"
        return None

    def _fused_disagreement(self) -> str | None:
        if not self.backbone.paths.fused_attention:
            return None
        examples = self._probes.long_examples()
        fused = self._probes.fast(examples)
        with self._probes.unfused():
            error = _rms(fused - self._probes.fast(examples))
        if not error <= self.tolerance:
            return f"on long rows it is {error:.1e} from unfused attention"
        return self._carried_disagreement(examples, fused)


def _describe_broken_weights(backbone: Backbone) -> str | None:
    """Describe the weights that hold NaN or infinity; under FSDP, in this rank's shards.

    It reads every weight, so it is for after a score has come out wrong.
    """
    broken = []
    has_nan = False
    for name, weight in backbone.model.named_parameters():
        values = local_shard(weight)
        if values.is_floating_point() and values.itemsize > 1 and not values.isfinite().all():
            broken.append(name)
            has_nan = has_nan or bool(values.isnan().any())
    if not broken:
        return None
    if not has_nan and backbone.precision.weights == torch.float16:  # loading may have overflowed
        wider = either(wider_precision(torch.float16, backbone.device))
        return f"Its weights are infinite in {some_tensors(broken)}. Try {wider}."
    return (
        f"Its weights hold NaN or infinity in {some_tensors(broken)}, in any precision. "
        "Use an earlier checkpoint, or another copy of the files."
    )


def _rms(values: Tensor) -> float:
    """Return the root mean square, which is steadier than the maximum over so few tokens."""
    if values.numel():
        return float(values.double().square().mean().sqrt())
    return 0.0
