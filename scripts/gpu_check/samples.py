"""Records from the bundled samples, a tokenizer trained on them, and the tokens to expect."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import ByteLevelBPETokenizer
from transformers import PreTrainedTokenizerFast

from scripts.bench.inputs import read_jsonl, write_jsonl
from scripts.bench.processes import ROOT
from scripts.bench.records import Request

BATCH = 8  # of the chats and of the pairs, so that one training step takes them all
_TEXTS = 24  # eval-ppl has one figure for each, and fewer would measure the noise badly
_SAMPLES = ROOT / "conf" / "samples"
_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "<|{{ message.role }}|>{{ message.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


@dataclass(frozen=True)
class Data:
    path: Path
    requests: list[Request]

    @property
    def targets(self) -> int:
        return sum(len(targets) for _, targets in self.requests)


class Samples:
    """Rows span several attention blocks and Gemma's window, and some share a long prefix."""

    def __init__(self, folder: Path, *, tiny: bool) -> None:
        passages = [row["text"] for row in read_jsonl(_SAMPLES / "sample.jsonl")]
        self.tokenizer = _tokenizer(passages)
        self._folder = folder
        if tiny:
            passages = [" ".join(passage.split()[:6]) for passage in passages]
        texts = [" ".join(passages[start : start + 1 + start % 4]) for start in range(_TEXTS)]
        headers = [" ".join(passages[start % 3 : 2 * (start % 3) + 1]) for start in range(BATCH)]
        self.texts, self.pairs = self._texts(texts), self._pairs(headers)
        self.chats = self._chats(headers)

    def _texts(self, texts: list[str]) -> Data:
        start = self.tokenizer.bos_token
        requests = [self._request(start, start + text) for text in texts]
        return self._data("texts", [{"text": text} for text in texts], requests)

    def _pairs(self, headers: list[str]) -> Data:
        pairs, requests = read_jsonl(_SAMPLES / "sample-pairs.jsonl", BATCH), []
        for pair, header in zip(pairs, headers, strict=True):
            prompt = pair["prompt"] = f"{header}\n{pair['prompt']}"
            requests += [self._request(prompt, prompt + pair[s]) for s in ("chosen", "rejected")]
        return self._data("pairs", pairs, requests)

    def _chats(self, headers: list[str]) -> Data:
        chats, requests = read_jsonl(_SAMPLES / "sample-chat.jsonl", BATCH), []
        render = self.tokenizer.apply_chat_template
        for chat, header in zip(chats, headers, strict=True):
            system = {"role": "system", "content": header}
            messages = chat["messages"] = [system, *chat["messages"][-2:]]
            prompt = render(messages[:-1], tokenize=False, add_generation_prompt=True)
            requests.append(self._request(prompt, render(messages, tokenize=False)))
        return self._data("chats", chats, requests)

    def _request(self, prompt: str, whole: str) -> Request:
        context, ids = self.tokenizer([prompt, whole])["input_ids"]
        return context, ids[len(context) :]

    def _data(self, name: str, records: list[dict[str, Any]], requests: list[Request]) -> Data:
        return Data(write_jsonl(self._folder / f"{name}.jsonl", records), requests)


def _tokenizer(texts: list[str]) -> Any:
    special = ["<|start|>", "<|end|>", "<|system|>", "<|user|>", "<|assistant|>"]
    trained = ByteLevelBPETokenizer()
    trained.train_from_iterator(texts, vocab_size=512, special_tokens=special, show_progress=False)
    return PreTrainedTokenizerFast(
        tokenizer_object=trained._tokenizer,
        bos_token=special[0],
        eos_token=special[1],
        chat_template=_TEMPLATE,
    )
