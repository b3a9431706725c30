"""`train.samples`: the model's greedy replies to held-out prompts, before and after training."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from seqtool.engine.engine import Engine
from seqtool.engine.model_info import outputs_router_logits
from seqtool.errors import RunError, counted
from seqtool.messages import say, warn
from seqtool.runtime.stop import StopFlag
from seqtool.runtime.world import LostRanks, World
from seqtool.training.model_files import base_of, eos_ids
from seqtool.training.prompts import Prompt
from seqtool.training.saved_model import ordinary_words


class Samples:
    """Samples has the model answer the prompts, and keeps its replies. Every rank has one."""

    def __init__(
        self,
        prompts: Sequence[Prompt],
        engine: Engine,
        tokenizer: Any,
        stop_ids: Collection[int],
        world: World,
    ) -> None:
        """`stop_ids` are the tokens that the training data's replies end with."""
        self._prompts = prompts
        self._engine = engine
        self._tokenizer = tokenizer
        self._world = world
        self._replies: dict[str, list[list[int]]] = {}  # under "before" and "after"
        # Both replies end where the saved model will stop.
        learnt = sorted(map(int, stop_ids))
        ordinary = ordinary_words(learnt, tokenizer)
        generation = getattr(base_of(engine.backbone.model), "generation_config", None)
        self._end_ids = eos_ids(generation) + [token for token in learnt if token not in ordinary]

    def answer(self, when: str, stop: StopFlag) -> None:
        """Answer all the prompts. `when` is "before" or "after". Every rank calls this."""
        world = self._world
        if not self._prompts:
            return
        if world.is_main:
            say(f"Answering {counted(len(self._prompts), 'prompt')} {when} training.")
        replies = []
        try:
            for prompt in self._prompts:
                if self._engine.sharded:  # Each layer is gathered from all the ranks.
                    replies.append(self._reply(prompt))
                else:
                    replies.append(world.on_main(partial(self._reply, prompt)))
                stop.raise_if_stopped(world)
        except LostRanks:
            raise
        except RunError as error:  # The training is worth more than its samples.
            if world.is_main:
                warn(f"Warning: the run goes on without train.samples. {error}")
            self._prompts = []
        self._replies[when] = replies

    def _reply(self, prompt: Prompt) -> list[int]:
        """Return the tokens that the model writes after a prompt, with any that ends them."""
        engine = self._engine
        backbone = engine.backbone
        ids = torch.tensor([prompt.ids])
        tensors = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        for name, values in prompt.images.items():
            if name.endswith("token_type_ids"):  # These have an entry for each token of the record.
                values = values.flatten()[None, : len(prompt.ids)]
            tensors[name] = values
        inputs: dict[str, Any] = {name: backbone.to_device(tensors[name]) for name in tensors}
        if outputs_router_logits(backbone.model_info.inner.config):
            inputs["output_router_logits"] = False

        generate = partial(backbone.model.generate, **inputs, synced_gpus=engine.sharded)
        try:
            with (
                engine.evaluating(),
                backbone.precision.context(backbone.device),
                _greedy(base_of(backbone.model), prompt.room, self._end_ids),
            ):
                # FSDP gathers the embeddings and the head for the length of the root's forward.
                sequence = backbone.root(generate)[0]
        except Exception as error:  # Some architectures fail in `generate`, in any way at all.
            if engine.sharded:
                from seqtool.engine.sharding import abandon_pass

                abandon_pass(backbone.root)
            cause = f"{type(error).__name__}: {error}".splitlines()[0]
            raise RunError(f"transformers cannot generate with this model. {cause}") from error
        reply: list[int] = sequence[len(prompt.ids) :].tolist()
        return reply

    def result(self) -> list[dict[str, Any]]:
        """Return train.json's `result.samples`, once the prompts have been answered twice."""
        samples = []
        for number, prompt in enumerate(self._prompts):
            sample: dict[str, Any] = {"dataset": prompt.dataset, "index": prompt.index}
            sample["prompt"] = self._text(prompt.ids)
            if prompt.last_message is not None:
                sample["last_message"] = prompt.last_message
            for when, replies in self._replies.items():
                sample[when] = self._describe(prompt, replies[number])
            samples.append(sample)
        return samples

    def _describe(self, prompt: Prompt, reply: list[int]) -> dict[str, Any]:
        stopped = reply[-1] in self._end_ids
        if stopped:
            reply = reply[:-1]
        # Decoded alone, a reply would lose its leading space under some tokenizers.
        opening = self._text(prompt.ids)
        whole = self._text(prompt.ids + reply)
        text = whole[len(opening) :] if whole.startswith(opening) else self._text(reply)
        return {"text": text, "tokens": len(reply), "stopped": stopped}

    def _text(self, ids: list[int]) -> str:
        if self._tokenizer is None:
            return " ".join(map(str, ids))
        return str(self._tokenizer.decode(ids, clean_up_tokenization_spaces=False))


@contextmanager
def _greedy(model: Any, room: int, end_ids: list[int]) -> Iterator[None]:
    """Replace the model's generation settings within the block.

    `generate` fills whatever its arguments leave open from those, such as a repetition penalty.
    """
    from transformers import GenerationConfig

    settings = model.generation_config
    model.generation_config = GenerationConfig(
        do_sample=False,
        max_new_tokens=room,
        eos_token_id=end_ids or None,
        pad_token_id=end_ids[0] if end_ids else None,
    )
    try:
        yield
    finally:
        model.generation_config = settings
