"""A model with recurrent layers on a prefix tree, against plain separate rows."""

from __future__ import annotations

import cProfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from scripts.bench.records import Ids, Request
from scripts.bench.workloads import RandomText
from scripts.gpu_check.agreement import Figures, PlainGradients, PlainScores, judge_paths
from scripts.gpu_check.findings import Findings, require
from scripts.gpu_check.models import make_config, random_model
from scripts.gpu_check.settings import Settings
from seqtool import Scorer

# For each part, the packages in which transformers looks for its kernels.
_KERNELS = {"deltanet": ("causal_conv1d", "fla"), "mamba2": ("causal_conv1d", "mamba_ssm")}
# Branches of up to 64 tokens are computed in closed form, and longer ones by the model's own scan.
_BRANCHES = (2, 3, 5, 30, 70, 90)
_HEADER = 150  # long enough to be carried
_SMALL_BUDGET = 128  # The header then needs a batch of its own.


def run(settings: Settings, findings: Findings) -> None:
    checks = HybridChecks(settings)
    for check in (checks.packed, checks.shared, checks.carried, checks.gradients):
        with findings.checking(check.__name__) as figures:
            check(figures)


class HybridChecks:
    """Every token is a target, so that a fault shows wherever it is."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        config = make_config(settings.part, tiny=settings.tiny)
        self._model = random_model(config, settings.device)
        self._scorer = Scorer(self._model)
        self._small_batches = Scorer(self._model, max_tokens=_SMALL_BUDGET)
        # The first call proves the gradients, on rows that must not count among those fed later.
        self._scorer.log_probs(torch.tensor([[2, 3, 4]], device=settings.device)).sum().backward()

        text = RandomText(config.vocab_size)
        self._strangers = [text.take(length) for length in (*_BRANCHES, 300)]
        header = text.take(_HEADER)
        self._family = []
        for prompt in (header + text.take(10), header + text.take(70)):
            self._family += [prompt + text.take(length) for length in _BRANCHES]

    def packed(self, figures: Figures) -> None:
        batches = self._judge_scores(self._scorer, self._strangers, figures)
        require(len(batches) < len(self._strangers), "Each row had a batch of its own.")

    def shared(self, figures: Figures) -> None:
        _require_sharing(self._judge_scores(self._scorer, self._family, figures), self._family)

    def carried(self, figures: Figures) -> None:
        batches = self._judge_scores(self._small_batches, self._family, figures)
        require(len(batches) > 2, "There were too few batches to carry a prefix between them.")
        _require_sharing(batches, self._family)

    def gradients(self, figures: Figures) -> None:
        rows = self._strangers + self._family
        ids = pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_value=-1)
        ids = ids.to(self._model.device)
        is_token = ids >= 0
        weights = dict(self._model.named_parameters())
        with self._watching(figures) as batches:
            log_probs = self._scorer.log_probs(ids.clamp(min=0), is_token)
            loss = _loss([log_probs[:, 1:][is_token[:, 1:]]])
            gradients = torch.autograd.grad(loss, list(weights.values()))
        expected = PlainGradients(self._model, _requests(rows), _loss)
        expected.judge(dict(zip(weights, gradients, strict=True)), figures)
        judge_paths(self._scorer.fast_paths, [], self._settings.on_gpu, figures)
        _require_sharing(batches, rows)

    def _judge_scores(self, scorer: Scorer, rows: list[Ids], figures: Figures) -> list[int]:
        """Return the number of positions in each batch."""
        with self._watching(figures) as batches:
            lines = list(scorer.score({"input_ids": row} for row in rows))
        expected = PlainScores(self._model, _requests(rows))
        expected.judge_tokens([line["token_logprobs"] for line in lines], figures)
        judge_paths(scorer.fast_paths, [], self._settings.on_gpu, figures)
        return batches

    @contextmanager
    def _watching(self, figures: Figures) -> Iterator[list[int]]:
        """Give the positions of each batch, and note which kernel packages are called.

        transformers passes over a package that fails to import, so being installed shows nothing.
        """
        batches: list[int] = []
        embedding = self._model.get_input_embeddings()
        with (
            embedding.register_forward_pre_hook(lambda _, ids: batches.append(ids[0].numel())),
            cProfile.Profile() as profile,
        ):
            yield batches
        folders: set[str] = set()
        for function in profile.getstats():
            if not isinstance(function.code, str):  # A built-in function has only a name.
                folders.update(Path(function.code.co_filename).parts)
        states = []
        for package in _KERNELS[self._settings.part]:
            if find_spec(package) is None:
                states.append(f"{package}: not installed")
            elif package in folders:
                states.append(f"{package}: ran")
            else:
                states.append(f"{package}: installed, but not called")
        figures["Positions fed"] = str(sum(batches))
        figures["Kernel packages"] = "; ".join(states)


def _requests(rows: list[Ids]) -> list[Request]:
    return [(row[:1], row[1:]) for row in rows]


def _loss(log_probs: list[Tensor]) -> Tensor:
    return -torch.cat(log_probs).mean()


def _require_sharing(batches: list[int], rows: list[Ids]) -> None:
    """Right numbers from separate rows would say nothing about the tree."""
    separate = sum(map(len, rows))
    require(
        sum(batches) < 0.6 * separate,
        f"The model was fed {sum(batches)} positions, where separate rows have {separate}.",
    )
