"""A model for lm-eval that scores with seqtool's engine. It needs the extra `seqtool[lm-eval]`.

    python -m seqtool.lm_eval --model seqtool --model_args pretrained=gpt2 --tasks piqa

lm-eval builds the requests and the metrics. Requests are tokenised and cut as by its `hf` model,
and those for generation are handed to that model, on the same weights.

Under torchrun, lm-eval is told of one rank, and the requests are divided here. If it divided the
documents itself, each would get other shots than on one rank, and the figures would move.
"""

from __future__ import annotations

import hashlib
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from inspect import signature
from typing import Any, TypeVar

import lm_eval.models  # noqa: F401  Else only this model would be in lm-eval's registry.
import torch
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.huggingface import HFLM
from lm_eval.models.utils import resolve_max_length
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window, simple_parse_args_string

from seqtool.data.tokenizer import TextTokenizer
from seqtool.engine.precision import use_ieee_fp32
from seqtool.errors import ConfigError, DataError, did_you_mean
from seqtool.messages import warn
from seqtool.runtime.world import World, join_world, leave_world
from seqtool.scoring.scorer import Scorer

Answer = TypeVar("Answer")

# A request is a key for lm-eval's cache, the ids of a context, and those of its continuation.
_Request = tuple[Any, list[int], list[int]]

_PRECISIONS = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}
# The ranks meet only after each has fetched its tasks' data, and that may take hours.
_TIMEOUT_SECONDS = 24 * 3600
_LONGEST_TURN = 32  # the most requests that a rank is dealt in a row


@register_model("seqtool")
class SeqtoolLM(TemplateLM):  # type: ignore[misc]
    """This lm-eval model scores with seqtool's engine, and generates with lm-eval's `hf` model."""

    def __init__(
        self,
        pretrained: str | Scorer,
        max_length: int | None = None,
        dtype: str | None = None,
        add_bos_token: bool | None = None,
        batch_size: int | str | None = None,
        max_batch_size: int | None = None,
        **options: Any,
    ) -> None:
        """Load the model, with the `options` of `Scorer.from_pretrained`.

        The batch sizes are for generation alone, as seqtool sizes its own batches.
        """
        super().__init__()
        if dtype is not None:
            options["precision"] = _PRECISIONS.get(dtype, dtype)
        self.scorer = _scorer(pretrained, options)
        self.tokenizer = self.scorer.tokenizer
        self._start_ids = _start_ids(self.tokenizer, add_bos_token)
        context = resolve_max_length(self.scorer.model.config, self.tokenizer)
        self.max_length = max_length or self.scorer.trained_window or context
        self._window: int | None = None
        if self.scorer.trained_window:
            # The scorer would otherwise hold a larger `max_length` to the trained window.
            self._window = min(self.max_length, context)
        self._batch_sizes = {"batch_size": batch_size or 1, "max_batch_size": max_batch_size or 64}
        # A program may make a model on one of its ranks alone, so only lm-eval's own join them.
        self._world = World()

    @classmethod
    def create_from_arg_obj(
        cls, arg_dict: dict[str, Any], additional_config: dict[str, Any] | None = None
    ) -> SeqtoolLM:
        """Make the model that lm-eval was asked for by name, on each rank that torchrun started."""
        world = join_world(_TIMEOUT_SECONDS)
        options = dict(additional_config or {})
        # This is lm-eval's default, and it would put every rank on the first GPU.
        if world.size > 1 and options.get("device") == "cuda:0":
            options["device"] = "cuda"
        model: SeqtoolLM = super().create_from_arg_obj(arg_dict, options)
        model._world = world
        return model

    @classmethod
    def create_from_arg_string(
        cls, arg_string: str, additional_config: dict[str, Any] | None = None
    ) -> SeqtoolLM:
        return cls.create_from_arg_obj(simple_parse_args_string(arg_string), additional_config)

    def set_cache_hook(self, cache_hook: Any) -> None:
        """Take the cache of `--use_cache`. Each rank has a file, and all must hold the same."""
        super().set_cache_hook(cache_hook)
        if self._world.size > 1 and cache_hook.dbdict is not None:
            stored = dict(cache_hook.dbdict.items())
            for answers in self._world.gather(stored):
                cache_hook.dbdict.update({key: answers[key] for key in answers.keys() - stored})

    @property
    def device(self) -> Any:
        return self.scorer.model.device

    @property
    def eot_token_id(self) -> int:
        return int(self.tokenizer.eos_token_id)

    @property
    def prefix_token_id(self) -> int:
        if self.tokenizer.bos_token_id is None:
            return self.eot_token_id
        return int(self.tokenizer.bos_token_id)

    @property
    def tokenizer_name(self) -> str:
        return str(self.tokenizer.name_or_path).replace("/", "__")

    def get_model_info(self) -> dict[str, Any]:
        """Return what lm-eval stores with its results, so that they show what `auto` chose."""
        return {"model_dtype": str(self.scorer.model.dtype)}

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> list[int]:
        if add_special_tokens is None:  # A chat template may have written BOS already.
            add_special_tokens = not string.startswith(self.tokenizer.decode(self.prefix_token_id))
        ids = list(self.tokenizer.encode(string, add_special_tokens=False))
        if add_special_tokens:
            return self._start_ids + ids
        return ids

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        text = self.tokenizer.apply_chat_template(
            chat_history,
            tokenize=False,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=not add_generation_prompt,
        )
        return str(text)

    def loglikelihood(
        self, requests: list[Any], disable_tqdm: bool = False
    ) -> list[tuple[float, bool]]:
        return _on_all_ranks(self._world, super().loglikelihood, requests)

    # lm-eval declares this method abstract, so after a rename no instance could be made.
    def _loglikelihood_tokens(
        self, requests: Sequence[_Request], **_: Any
    ) -> list[tuple[float, bool]]:
        """Return each continuation's log-prob, and whether greedy decoding would give it."""
        for key, context, scored in requests:
            if not (context and 0 < len(scored) <= self.max_length):
                raise DataError(
                    f"A request needs a context, and 1 to {self.max_length:,} tokens to score. "
                    f"This one has {len(context):,} and {len(scored):,}: {str(key)[-200:]}"
                )
        # Sorting brings the requests that share a prefix into one block.
        contexts = [context for _, context, _ in requests]
        order = sorted(range(len(requests)), key=lambda index: contexts[index])
        records = (self._record(requests[index]) for index in order)
        lines = self.scorer.score(records, window=self._window)
        answers = [(0.0, False)] * len(requests)
        for index, line in zip(order, lines, strict=True):
            answers[index] = (line["logprob"], line["greedy"])
            key = requests[index][0]
            if key is not None:
                self.cache_hook.add_partial("loglikelihood", key, answers[index])
        return answers

    def _record(self, request: _Request) -> dict[str, list[int]]:
        """Make a request's record. Its context is cut on the left, to what fits `max_length`."""
        _, context, scored = request
        room = self.max_length + 1 - len(scored)  # The last token is only a target, and is not fed.
        return {"prompt_ids": context[-room:], "completion_ids": scored}

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        """Return each text's log-prob, summed over lm-eval's own disjoint windows."""
        return _on_all_ranks(self._world, self._rolling_sums, requests)

    def _rolling_sums(self, requests: list[Any]) -> list[float]:
        windows: list[_Request] = []
        owners = []  # the index of each window's request
        for index, request in enumerate(requests):
            tokens = self.tok_encode(request.args[0])
            for pair in get_rolling_token_windows(tokens, self.prefix_token_id, self.max_length, 1):
                context, scored = make_disjoint_window(pair)
                windows.append((None, context, scored))
                owners.append(index)
        sums = [0.0] * len(requests)
        for index, (logprob, _) in zip(owners, self._loglikelihood_tokens(windows), strict=True):
            sums[index] += logprob
        for request, logprob in zip(requests, sums, strict=True):
            self.cache_hook.add_partial("loglikelihood_rolling", request.args, logprob)
        return sums

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        """Return the text that lm-eval's `hf` model generates for each request."""
        if self._world.size > 1:
            # lm-eval seeds all ranks alike, so they would sample the same text for a repeat.
            torch.manual_seed(int(torch.randint(2**31, ())) + self._world.rank)
        generator = _Generator(self, **self._batch_sizes)
        generator.set_cache_hook(self.cache_hook)
        disable_tqdm = disable_tqdm or not self._world.is_main
        with _without_dropout(self.scorer.model):
            return _on_all_ranks(
                self._world, lambda share: generator.generate_until(share, disable_tqdm), requests
            )


class _Generator(HFLM):  # type: ignore[misc]
    """This is lm-eval's `hf` model on a back end's weights, with the back end's tokens."""

    def __init__(self, back_end: SeqtoolLM, **batch_sizes: Any) -> None:
        self._encode = back_end.tok_encode
        # It would warn that a loaded model cannot run on several ranks.
        logger = logging.getLogger(HFLM.__module__)
        level = logger.level
        logger.setLevel(logging.ERROR)
        try:
            super().__init__(
                _LentModel(back_end.scorer.model),
                backend="causal",
                tokenizer=deepcopy(back_end.tokenizer),  # It may be given a pad token.
                max_length=back_end.max_length,
                mixed_precision_dtype=back_end.scorer.autocast_dtype,
                **batch_sizes,
            )
        finally:
            logger.setLevel(level)

    def tok_batch_encode(
        self, strings: Sequence[str], left_truncate_len: int, **_: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the prompts' ids and attention mask, both [B, T] and padded on the left."""
        rows = []
        for string in strings:
            ids = self._encode(string) or [self.prefix_token_id]
            if len(ids) > left_truncate_len:
                warn(f"A prompt of {len(ids):,} tokens is cut to its last {left_truncate_len:,}.")
            rows.append(ids[-left_truncate_len:])
        padded = self.tokenizer.pad(
            {"input_ids": rows},
            padding_side="left",
            return_attention_mask=True,
            return_tensors="pt",
        )
        return padded["input_ids"], padded["attention_mask"]


class _LentModel:
    """This hides a model's class from the `hf` model, which would tie a module's weights.

    That would replace the head of a model whose config says that it is tied when it is not.
    """

    def __init__(self, model: Any) -> None:
        self._model = model
        self.config = model.config
        self.device = model.device
        self.generate = model.generate

    def __call__(self, *inputs: Any) -> Any:
        return self._model(*inputs)


@contextmanager
def _without_dropout(model: torch.nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, is_training in modes.items():
            module.training = is_training


def _on_all_ranks(
    world: World, answer: Callable[[list[Any]], list[Answer]], requests: list[Any]
) -> list[Answer]:
    """Let each rank answer its share of the requests, and give every rank all the answers."""
    if world.size == 1:
        return answer(requests)
    digest = hashlib.sha256()
    for request in requests:
        digest.update(ascii(request.args).encode())
    if len(set(world.gather(digest.digest()))) > 1:
        raise ConfigError("The ranks have built different requests. Give lm-eval a --seed.")

    # In sorted order, neighbours share a prefix, so a rank is dealt several of them at a time.
    order = sorted(range(len(requests)), key=lambda index: requests[index].args[0])
    turn = min(_LONGEST_TURN, 1 + len(requests) // (8 * world.size))
    share = []
    for place, index in enumerate(order):
        if place // turn % world.size == world.rank:
            share.append(index)

    def answer_share() -> dict[int, Answer]:
        if not share:
            return {}
        return dict(zip(share, answer([requests[index] for index in share]), strict=True))

    answers: dict[int, Answer] = {}
    for rank_answers in world.on_each(answer_share):
        answers |= rank_answers
    return [answers[index] for index in range(len(requests))]


def _scorer(pretrained: str | Scorer, options: dict[str, Any]) -> Scorer:
    """Load the scorer that lm-eval's `--model_args` describe, or take one that is loaded."""
    known = list(signature(Scorer.from_pretrained).parameters)
    known.remove("path")
    for name in options:
        if name not in known:
            raise ConfigError(f"The seqtool model takes no '{name}'.{did_you_mean(name, known)}")
    if not isinstance(pretrained, Scorer):
        return Scorer.from_pretrained(pretrained, **options)
    if options:
        raise ConfigError(f"A Scorer is loaded already, and takes no {', '.join(options)}.")
    return pretrained


def _start_ids(tokenizer: Any, add_bos_token: bool | None) -> list[int]:
    """Return the ids that go before each text: by default, those that the tokenizer puts there.

    What it puts after a text is left out, as an EOS would part a context from its continuation.
    """
    if add_bos_token is False:
        return []
    start_ids = TextTokenizer(tokenizer).head
    bos = tokenizer.bos_token_id
    if add_bos_token and bos is not None and bos not in start_ids:
        return [bos, *start_ids]
    return start_ids


def _main() -> None:
    from lm_eval.__main__ import cli_evaluate

    use_ieee_fp32()
    world = join_world(_TIMEOUT_SECONDS)  # This also chooses the rank's GPU.
    if world.size > 1:
        # lm-eval lets LOCAL_RANK 0 write the results, and every node has one of those.
        os.environ["LOCAL_RANK"] = str(world.rank)
    cli_evaluate()
    leave_world()


if __name__ == "__main__":
    _main()
