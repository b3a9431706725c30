"""Prove each fast path on the user's own model, and switch off those that fail.

A few dozen tokens go through the plain forward and through the fast paths. They must agree within
a multiple of the model's own noise, which is how far its scores move when the embeddings are
nudged by one rounding step. Leaks are probed apart, since one can hide in bf16's noise: with the
shapes unchanged, other tokens in a neighbour must not move a score at all.
"""

from __future__ import annotations

from dataclasses import asdict, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from seqtool.collate.batches import build_batch
from seqtool.collate.plan import Batching, Layout
from seqtool.engine import shortcuts
from seqtool.engine.attention import cause_of
from seqtool.engine.backbone import Backbone, Paths
from seqtool.engine.head import Request, score_targets
from seqtool.engine.streams import can_stream, state_written
from seqtool.errors import ConfigError, RunError
from seqtool.runtime.world import World
from seqtool.types import Example

_NOISE_MULTIPLE = 5
_LEAST_TOLERANCE = 1e-5
_LEAK_TOLERANCE = 1e-6
_LENGTH = 16
_FUSED_LENGTH = 300  # spans several of the fused kernel's blocks
_NEED_PACKING = ("shared_prefixes", "fused_attention", "two_streams")


class SelfCheck:
    """Construct it and call its methods on every rank, under `torch.no_grad` and in eval mode."""

    def __init__(self, backbone: Backbone, world: World, context: int | None) -> None:
        self.backbone, self.world = backbone, world
        self.switched_off = backbone.switched_off
        self._random = np.random.default_rng(0)
        size = backbone.anatomy.config.vocab_size
        length = min(_LENGTH, context or _LENGTH)
        # Special and image tokens lie at the two ends of a vocabulary.
        low = min(size // 4, 300)
        ids = np.arange(low, min(max(size * 3 // 4, low + 1), 3000))
        offsets = np.arange(5)[:, None] * max(1, len(ids) // 5)  # so that rows differ everywhere
        self._rows = ids[(self._random.integers(len(ids), size=length) + offsets) % len(ids)]
        # Row 0 is a stranger, and rows 1 and 2 start alike. Rows 3 and 4 stand in for 0 and 1.
        self._shared = length // 3
        self._rows[[2, 4], : self._shared] = self._rows[1, : self._shared]
        self._lengths = [length - length // 4, length - length // 8, length]
        self._ids, self._long = ids, min(_FUSED_LENGTH, context or _FUSED_LENGTH)
        self._measure_plain()

    def choose_paths(self, layout: Layout) -> None:
        """Set the backbone's paths to all that hold, for batches laid out as `layout` if it can."""
        backbone = self.backbone
        wanted = self._candidates(layout)
        if self._failure(Paths(**dict.fromkeys(wanted, True))) is None:
            return
        proven = Paths()
        while wanted:
            name = wanted.pop(0)
            if name in _NEED_PACKING and not proven.packed:
                continue
            trial = replace(proven, **{name: True})
            if (failure := self._failure(trial)) is None:
                proven = trial
                continue
            self.switched_off[name] = failure
            if name in ("packed", "left_padding"):
                wanted.insert(0, "right_padding")
        backbone.paths = proven

    def why_not_sequence_parallel(self) -> str | None:
        """Call this once the backbone has its group."""
        if not self.backbone.paths.packed:
            return self.switched_off.get("packed", "only packed batches can be split")
        return self._failure(self.backbone.paths)

    def _candidates(self, layout: Layout) -> list[str]:
        backbone = self.backbone
        names = []
        if (failure := self._find_tail()) is None:
            names.append("tiled_head")
        else:
            self.switched_off["tiled_head"] = failure
        # Left padding too moves a token from its place in the row.
        if layout != "right" and (failure := backbone.anatomy.why_not_packed()):
            self.switched_off["packed" if layout == "packed" else "left_padding"] = failure
            layout = "right"
        names += ["packed", "shared_prefixes"] if layout == "packed" else [f"{layout}_padding"]
        if layout == "packed" and backbone.device.type == "cuda":
            names.append("fused_attention")
        if backbone.unfused_activations:
            names.append("fused_activations")
        if shortcuts.last_mlp(backbone.anatomy) is not None:
            names.append("trimmed_last_layer")
        # Ranks must try the same paths, and are streams of a kind already.
        if layout == "packed" and self.world.size == 1 and can_stream(backbone):
            names.append("two_streams")
        return names

    def _plain(self, rows: Tensor) -> Tensor:
        """[B, T - 1] log-probs from the model's own logits."""
        rows = rows.to(self.backbone.device)
        logits = self.backbone.root(lambda: self.backbone.call(input_ids=rows))
        if logits.shape[:-1] != rows.shape:
            raise ConfigError(
                f"This model turns {list(rows.shape)} tokens into {list(logits.shape)} logits, "
                "so they cannot be matched to their targets."
            )
        picked: Tensor = logits[:, :-1].float().log_softmax(-1).gather(2, rows[:, 1:, None])
        return picked[..., 0].cpu()

    def _measure_plain(self) -> None:
        rows = torch.from_numpy(self._rows[:3])
        step = torch.finfo(self.backbone.precision.compute).eps

        def nudge(module: nn.Module, arguments: Any, embeddings: Tensor) -> Tensor:
            signs = torch.from_numpy(self._random.choice([-1.0, 1.0], tuple(embeddings.shape)))
            return embeddings + embeddings * (signs * step).to(embeddings.dtype).to(
                embeddings.device
            )

        plain = self._plain(rows)
        if not plain.isfinite().all():
            raise RunError(
                f"The model's own forward pass gives NaN or infinity in "
                f"{self.backbone.precision.name}. Try precision=fp32, and check its weights."
            )
        with self.backbone.anatomy.inner.get_input_embeddings().register_forward_hook(nudge):
            noise = _size(self._plain(rows) - plain)
        # Rounding the logits is noise too, though a nudge may be too small to show it.
        noise = max(noise, step * _size(plain) / 16)
        self.tolerance = max(_NOISE_MULTIPLE * noise, _LEAST_TOLERANCE)
        if self.backbone.anatomy.adapter_sets("alora_invocation_tokens"):  # no probe holds them
            raise ConfigError(
                "An activated LoRA is not causal: a later invocation changes earlier predictions."
            )
        shared = slice(self._shared - 1)
        if _size(plain[1, shared] - plain[2, shared]) > self.tolerance:
            raise ConfigError("This model is not causal: later tokens change earlier predictions.")
        examples = self._examples([0, 1, 2])
        self._expected = torch.cat(
            [
                row[: len(e.tokens) - 1][e.targets[1:]]
                for row, e in zip(plain, examples, strict=True)
            ]
        )

    def _examples(self, rows: list[int]) -> list[Example]:
        return [
            Example(self._rows[row, :length], np.arange(length) >= max(1, length // 4))
            for row, length in zip(rows, self._lengths, strict=True)
        ]

    def _find_tail(self) -> str | None:
        """Replace the head's output by a wide ramp, and see what the model makes of it.

        Ordinary logits can be too small to show a soft cap.
        """
        backbone, head = self.backbone, self.backbone.head
        if not isinstance(head, nn.Linear) or type(head).forward is not nn.Linear.forward:
            return f"its head is a {type(head).__name__}, not a plain linear layer"
        ramp = torch.linspace(-200, 200, head.out_features)

        def plant(module: nn.Module, arguments: Any, logits: Tensor) -> Tensor:
            return ramp.to(logits).expand_as(logits).clone()

        ids = torch.from_numpy(self._rows[:1, :2]).to(backbone.device)
        with head.register_forward_hook(plant):
            seen = backbone.root(lambda: backbone.call(input_ids=ids))[0, 0].float().cpu()
        slack = 8 * torch.finfo(backbone.precision.compute).eps
        if seen.shape == ramp.shape:
            errors = {
                tail: _size(tail.apply_(ramp.clone()) - seen) / _size(seen)
                for tail in backbone.anatomy.possible_tails()
            }
            backbone.tail = min(errors, key=lambda tail: errors[tail])
            if errors[backbone.tail] <= slack:
                return None
        return "it changes its logits in an unknown way"

    def _failure(self, paths: Paths) -> str | None:
        """Why these paths cannot be used, agreed between the ranks. They are left switched on."""
        self.backbone.paths = paths
        try:
            failure = self._disagreement()
        except Exception as error:  # a model may fail in any way on input that it never expected
            failure = cause_of(error)
            if hasattr(self.backbone.root, "reset_iter_state"):
                self.backbone.root.reset_iter_state()  # type: ignore[operator]
        return next(filter(None, self.world.gather(failure)), None)

    def _disagreement(self) -> str | None:
        examples = self._examples([0, 1, 2])
        scores: list[Tensor] = []

        def probe() -> None:
            scores.extend(map(self._fast, [examples, self._examples([3, 4, 2])]))

        if self.backbone.paths.two_streams:
            # A race shows only by luck, and may wreck the model. What it needs is written state.
            with self.backbone.shared_by_threads():
                if changed := state_written(self.backbone.model, probe):
                    return f"its forward pass changes {changed}"
        else:
            probe()
        ours, among_others = scores
        own = slice(-examples[2].num_targets, None)
        leak = _size(ours[own] - among_others[own])
        # Experts batch their tokens by routing, so there a neighbour does change the rounding.
        if not leak <= (self.tolerance if self.backbone.anatomy.has_experts else _LEAK_TOLERANCE):
            return f"one example moves another's scores by {leak:.1e}"
        error = _size(ours - self._expected)
        if not error <= self.tolerance:
            return f"scores are {error:.1e} from the plain forward's, over {self.tolerance:.1e}"
        return self._fused_disagreement() if self.backbone.paths.fused_attention else None

    def _fused_disagreement(self) -> str | None:
        """Short rows lie in one block, so they cannot show a block wrongly skipped or unmasked."""
        rows = np.random.default_rng(0).choice(self._ids, (3, self._long))
        rows[2, : self._long // 2] = rows[1, : self._long // 2]
        examples = [Example(row, np.arange(self._long) > 0) for row in rows]
        paths, fused = self.backbone.paths, self._fast(examples)
        self.backbone.paths = replace(paths, fused_attention=False)
        error = _size(fused - self._fast(examples))
        self.backbone.paths = paths
        if not error <= self.tolerance:
            return f"on long rows it is {error:.1e} from unfused attention"
        return None

    def _fast(self, examples: list[Example]) -> Tensor:
        backbone = self.backbone
        batching = restricted(Batching(), backbone.paths)
        batching = replace(batching, multiple=backbone.group.size() if backbone.group else 1)
        scores = []
        for members in [[e] for e in examples] if batching.alone_above == 0 else [examples]:
            with backbone.prepared(build_batch(members, batching)) as work:
                found = backbone.root(lambda: score_targets(work.logits(), work.targets, Request()))
                scores.append(work.by_target(found["logprobs"]).cpu())
        return torch.cat(scores)


def restricted(batching: Batching, paths: Paths) -> Batching:
    """`batching` in the layout that `paths` has proved."""
    if paths.packed:
        return replace(batching, layout="packed", share_prefixes=paths.shared_prefixes)
    if paths.left_padding or paths.right_padding:
        return replace(batching, layout="left" if paths.left_padding else "right")
    return replace(batching, layout="right", alone_above=0, multiple=1)


def in_use(paths: Paths) -> list[str]:
    return [name for name, used in asdict(paths).items() if used]


def _size(values: Tensor) -> float:
    """The root mean square, which is steadier than the maximum over so few tokens."""
    return float(values.double().square().mean().sqrt()) if values.numel() else 0.0
