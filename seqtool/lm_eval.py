"""A model for lm-eval that scores with seqtool's engine. It needs the extra `seqtool[lm-eval]`.

    python -m seqtool.lm_eval --model seqtool --model_args pretrained=gpt2 --tasks piqa

lm-eval builds the requests and the metrics. Requests are tokenised and cut as by its `hf` model.
"""

from __future__ import annotations

from collections.abc import Sequence
from inspect import signature
from typing import Any

import lm_eval.models  # noqa: F401  Else only this model would be in lm-eval's registry.
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import resolve_max_length
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from seqtool.engine.precision import use_ieee_fp32
from seqtool.errors import ConfigError, DataError, did_you_mean
from seqtool.scoring.scorer import Scorer

# A request is a key for lm-eval's cache, the ids of a context, and those of its continuation.
_Request = tuple[Any, list[int], list[int]]

_PRECISIONS = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}


@register_model("seqtool")
class SeqtoolLM(TemplateLM):  # type: ignore[misc]
    """This lm-eval model answers likelihood requests. It does not generate."""

    def __init__(
        self,
        pretrained: str | Scorer,
        max_length: int | None = None,
        dtype: str | None = None,
        add_bos_token: bool | None = None,
        batch_size: object = None,
        max_batch_size: object = None,
        **options: Any,
    ) -> None:
        """Load the model, with the `options` of `Scorer.from_pretrained`.

        The batch sizes that lm-eval passes are ignored, as seqtool sizes its own batches.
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
        tasks = ", ".join(sorted({str(request.task_name) for request in requests}))
        raise NotImplementedError(
            f"seqtool scores text and does not generate it. Run {tasks} with --model hf or vllm."
        )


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
    text_ids = tokenizer.encode("a", add_special_tokens=False)
    all_ids = list(tokenizer.encode("a"))
    start_ids = all_ids[: all_ids.index(text_ids[0])]
    bos = tokenizer.bos_token_id
    if add_bos_token and bos is not None and bos not in start_ids:
        return [bos, *start_ids]
    return start_ids


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    use_ieee_fp32()
    cli_evaluate()
