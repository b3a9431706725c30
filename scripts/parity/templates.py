"""seqtool's chat masks on every template in the trl package, against transformers' own renders.

`python -m scripts.parity.templates [folder]` runs it alone. The oracle shares no code with seqtool:
it has transformers' render, the mask of the template's twin with generation tags, and the end of
the generation prompt before each reply.

Each chat is rendered in every message format that some template expects. The check requires:

1. If transformers renders the chat without losing content, seqtool gives the same text. Otherwise
   seqtool flags or refuses the chat.
2. If a twin gives the same text, seqtool's targets equal the twin's. Otherwise each reply's targets
   start where its generation prompt ends.
3. The text of every reply is a target, and that of no other message is. Each turn ends in a stop
   token or is flagged `missing-eos`, and no flag is raised without cause.
"""

from __future__ import annotations

import argparse
import copy
import re
from collections import Counter
from datetime import date
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from scripts.bench.inputs import fetch_model
from scripts.bench.markdown import paragraph, table
from scripts.bench.processes import PEERS_PYTHON
from scripts.parity.checks import Check, print_checks
from scripts.parity.sample_chats import CHATS, THOUGHT, TOOLS, Message, forms_of, texts_of
from seqtool.config import DataConfig
from seqtool.data.chat import ChatEncoder, ChatTokens, Conversation, read_messages
from seqtool.data.records.token_rules import TokenRules
from seqtool.data.tokenizer import TextTokenizer
from seqtool.errors import BadRecord
from seqtool.types import TokenizerInfo

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
OUTCOMES = ("right", "flagged", "rightly refused", "wrongly refused", "false alarm", "wrong")
Span = tuple[int, int]

_THOUGHT = re.compile(rf"\s*(<think>)?\s*{THOUGHT}\s*</think>\s*")
_FAULTS = OUTCOMES[3:]
_GENERATION_TAG = re.compile(r"(\{%-?\s*)(end)?generation(\s*-?%\})")
_CONTROL_TOKEN = re.compile(
    r"<[|\uff5c][^<>\s'\"]+>|<\w+\|>|</?(?:think|tool_call|s)>|<\w+_of_\w+>|\[/?[A-Z_]{4,}\]"
)
_CLOSES_A_CALL = re.compile(r"(</\w*calls?>|calls?.end.>|call\|>(?<!<\|call\|>))$")


class Verdict(NamedTuple):
    outcome: str
    why: str = ""
    twin: bool = False  # a twin gave the same text, so the whole mask was compared


def stock_templates(_data: Path, _scratch: Path) -> list[Check]:
    return check_folder(_installed_trl())


def turns_from_tokens(_data: Path, _scratch: Path) -> list[Check]:
    """The rules that see only tokens must pass each chat's mask, and fail one that scores all."""
    sources = {}
    for path in sorted((_installed_trl() / "chat_templates").glob("*.jinja")):
        if not path.stem.endswith("_training"):
            sources[path.stem] = path.read_text("utf-8")
    tokenizer = _tokenizer(sources)
    text_tokenizer = TextTokenizer(tokenizer)
    chats = passed = found = 0
    for name, source in sources.items():
        stock = copy.copy(tokenizer)
        stock.chat_template = source
        vocabulary = TokenizerInfo(stock, len(stock), None)
        encoder = ChatEncoder(vocabulary, text_tokenizer, DataConfig(turns="all"), False, True)
        rules = TokenRules(stock, text_tokenizer)
        for label, chat in CHATS.items():
            tools = TOOLS if any("tool_calls" in message for message in chat) else None
            (encoded,) = encoder.encode([Conversation(read_messages(chat), tools=tools)])
            if isinstance(encoded, BadRecord):
                continue
            chats += 1
            # The encoder itself flags a template that ends no reply.
            alarms = rules.faults(encoded.tokens, encoded.targets).keys() - encoded.flags.keys()
            if alarms:
                paragraph(f"{name}, {label}: a false alarm of {', '.join(sorted(alarms))}.")
            passed += not alarms
            encoded.targets[1:] = True
            found += "prompt-target" in rules.faults(encoded.tokens, encoded.targets)
    paragraph(f"{len(sources)} templates.")
    return [Check("Right masks pass", passed, chats), Check("Scored prompts fail", found, chats)]


def check_folder(folder: Path) -> list[Check]:
    """Prints the counts for each chat, and each fault."""
    sources = {path.stem: path.read_text("utf-8") for path in sorted(folder.rglob("*.jinja"))}
    if not sources:
        raise SystemExit(f"{folder} has no .jinja files.")
    verdicts = judge_all(sources, _tokenizer(sources))
    twins = sum(name.endswith("_training") for name in sources)
    paragraph(f"{len(sources)} templates, of which {twins} are twins.")
    rows = []
    for chat in CHATS:
        chat_verdicts = [verdict for (_, name), verdict in verdicts.items() if name == chat]
        counts = Counter(verdict.outcome for verdict in chat_verdicts)
        rows.append([chat, *(counts[o] for o in OUTCOMES), sum(v.twin for v in chat_verdicts)])
    table(["Chat", *map(str.capitalize, OUTCOMES), "Held to a twin"], rows)
    faults = [[*case, *v[:2]] for case, v in verdicts.items() if v.outcome in _FAULTS]
    if faults:
        table(["Template", "Chat", "Outcome", "Why"], faults)
    return [Check(fault, sum(row[2] == fault for row in faults), 0) for fault in _FAULTS]


def judge_all(sources: dict[str, str], tokenizer: Any) -> dict[tuple[str, str], Verdict]:
    """A verdict for each template and chat. The twin of `name` is `name_training`."""
    verdicts = {}
    text_tokenizer = TextTokenizer(tokenizer)
    data = DataConfig(template_date=date.today().isoformat())
    for name, source in sources.items():
        # A block that always runs keeps the tag's whitespace control, and tells seqtool nothing.
        untagged = _GENERATION_TAG.sub(
            lambda m: m[1] + ("endif" if m[2] else "if 1") + m[3], source
        )
        stock, twin = copy.copy(tokenizer), copy.copy(tokenizer)
        stock.chat_template = untagged
        twin.chat_template = sources.get(f"{name}_training", source)
        vocabulary = TokenizerInfo(stock, len(stock), None)
        encoder = ChatEncoder(vocabulary, text_tokenizer, data, offsets=True)
        for label, chat in CHATS.items():
            tools = TOOLS if any("tool_calls" in message for message in chat) else None
            (encoded,) = encoder.encode([Conversation(read_messages(chat), tools=tools)])
            verdicts[name, label] = _Oracle(stock, twin, chat, tools).judge(encoded)
    return verdicts


class _Oracle:
    """What transformers makes of one chat under one template."""

    def __init__(self, stock: Any, twin: Any, chat: list[Message], tools: Any) -> None:
        self._stock, self._twin, self._chat, self._tools = stock, twin, chat, tools
        self._texts = [text for message in chat for text in texts_of(message)]
        self._whole: dict[str, list[Message]] = {}  # renders that lose nothing, and their forms
        for form in forms_of(chat):
            text = self._render(stock, form)
            # A template that does not know content parts can print them as data.
            if self._holds_all(text) and not re.search(r"""type['"]: ['"](text|thinking)""", text):
                self._whole.setdefault(text, form)

    def judge(self, encoded: ChatTokens | BadRecord) -> Verdict:
        if isinstance(encoded, BadRecord):
            return Verdict("wrongly refused" if self._whole else "rightly refused", str(encoded))
        text, form = encoded.text or "", self._whole.get(encoded.text or "")
        losses = {"dropped-content", "dropped-tools"} & encoded.flags.keys()
        if form is None and self._whole:
            return Verdict("wrong", "transformers renders it whole, and differently")
        if form is None and not losses:
            return Verdict("wrong", "transformers cannot render it whole, and nothing is flagged")
        assert encoded.offsets is not None
        runs = _runs(encoded.offsets, encoded.targets)
        expected = self._twin_runs(text)
        fault = self._role_fault(text, runs) or self._end_fault(encoded, text, runs)
        prompts = self._prompt_ends(text, form) if form else []
        if expected is not None:
            fault = fault or self._twin_fault(text, runs, expected, prompts)
        else:
            # Two replies make one run where no header parts them.
            joins = [
                int(encoded.offsets[s, 1])
                for s in encoded.stops
                if encoded.targets[s + 1 :][:1].any()
            ]
            fault = fault or self._start_fault(text, [a for a, _ in runs] + joins, prompts)
        if fault:
            return Verdict("wrong", fault)
        allowed = {"missing-eos", *(losses if form is None else ())}
        if self._tools and "The weather." not in text:
            allowed.add("dropped-tools")
        alarms = encoded.flags.keys() - allowed
        if alarms:
            return Verdict("false alarm", str({rule: encoded.flags[rule] for rule in alarms}))
        return Verdict("flagged" if encoded.flags else "right", twin=expected is not None)

    def _role_fault(self, text: str, runs: list[Span]) -> str | None:
        """The replies' texts are targets, and no other message's is."""
        for message in self._chat:
            for said in filter(text.__contains__, texts_of(message)):
                start, end = text.index(said), text.index(said) + len(said)
                covered = sum(max(min(end, b) - max(start, a), 0) for a, b in runs)
                if covered != len(said) * (message["role"] == "assistant"):
                    return f"{covered} characters of {said!r} are targets"
        return None

    def _end_fault(self, encoded: ChatTokens, text: str, runs: list[Span]) -> str | None:
        """Each run ends in a stop that is a tag and closes no call, or else it is flagged."""
        assert encoded.offsets is not None
        stops = {int(encoded.offsets[stop, 1]) for stop in encoded.stops}
        if ({end for _, end in runs} <= stops) == ("missing-eos" in encoded.flags):
            return "missing-eos does not agree with the stops"
        for end in stops:
            if text[end - 1] not in ">]" or _CLOSES_A_CALL.search(text[:end]):
                return f"{text[end - 20 : end]!r} passes for a stop"
        return None

    def _prompt_ends(self, text: str, form: list[Message]) -> list[int]:
        """For each reply, where its generation prompt ends, if the render has that prompt.

        A turn without reasoning can also follow the prompt that switches thinking off.
        """
        ends = []
        for index in (i for i, m in enumerate(self._chat) if m["role"] == "assistant"):
            before = texts_of(self._chat[index - 1])[-1]
            for mode in ({}, {"enable_thinking": False, "thinking": False}):
                prompt = self._render(self._stock, form[:index], add_generation_prompt=True, **mode)
                _, asked, lead = prompt.rpartition(before)
                if asked and before + lead in text:
                    ends.append(text.index(before + lead) + len(before + lead))
                    break
        return ends

    def _start_fault(self, text: str, starts: list[int], prompts: list[int]) -> str | None:
        for end in prompts:
            if not any(_meet(text, start, end) for start in starts):
                return f"no targets start after the prompt {text[end - 40 : end]!r}"
        return None

    def _twin_fault(
        self, text: str, runs: list[Span], expected: list[Span], prompts: list[int]
    ) -> str | None:
        def agree(ours: Span, twin: Span) -> bool:
            # Twins also tag what follows an end-of-turn token, which a model never writes.
            tail = text[ours[1] : twin[1]].strip()
            ends = _meet(text, ours[1], twin[1]) or (
                tail == self._stock.eos_token and text[ours[1] - 1] == ">"
            )
            # Some twins tag a part of the generation prompt, and then the prompt decides.
            prompted = twin[0] < ours[0] and any(_meet(text, ours[0], end) for end in prompts)
            # With thinking switched off, twins leave out reasoning that the chat does have.
            thought = _THOUGHT.fullmatch(text, ours[0], twin[0])
            return ends and bool(_meet(text, ours[0], twin[0]) or prompted or thought)

        if len(runs) == len(expected) and all(map(agree, runs, expected)):
            return None
        ours, twin = (
            [text[start:end] for start, end in stretches] for stretches in (runs, expected)
        )
        return f"{ours}, but the twin has {twin}"

    def _twin_runs(self, text: str) -> list[Span] | None:
        """The twin's targets, if it gives this very text."""
        if not _GENERATION_TAG.search(self._twin.chat_template):
            return None
        for form in forms_of(self._chat):
            if self._render(self._twin, form) == text:
                spans = self._run(self._twin, form, return_assistant_tokens_mask=True)[1][0]
                tagged = [any(a <= position < b for a, b in spans) for position in range(len(text))]
                return _runs([(position, position + 1) for position in range(len(text))], tagged)
        return None

    def _holds_all(self, text: str) -> bool:
        return all(said in text for said in self._texts)

    def _render(self, tokenizer: Any, form: list[Message], **options: bool) -> str:
        """Empty if the template refuses."""
        try:
            return str(self._run(tokenizer, form, **options)[0][0])
        except Exception:  # a template can fail in any way
            return ""

    def _run(self, tokenizer: Any, form: list[Message], **options: bool) -> Any:
        """transformers' renders and tagged spans. Unlike apply_chat_template, it keeps nulls."""
        from transformers.utils.chat_template_utils import render_jinja_template

        options |= tokenizer.special_tokens_map
        return render_jinja_template([form], self._tools, None, tokenizer.chat_template, **options)


def _runs(offsets: Any, targets: Any) -> list[Span]:
    """The characters that each run of targets spans."""
    groups = groupby(zip(offsets, targets, strict=True), key=lambda pair: bool(pair[1]))
    spans = [[span for span, _ in group] for is_target, group in groups if is_target]
    return [(int(run[0][0]), int(run[-1][1])) for run in spans]


def _meet(text: str, one: int, other: int) -> bool:
    """Whether only whitespace lies between two places. A token can join it with either side."""
    return not text[min(one, other) : max(one, other)].strip()


def _tokenizer(sources: dict[str, str]) -> Any:
    """A real vocabulary, with every template's control tokens."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(fetch_model(TOKENIZER))
    tokenizer.add_tokens(sorted(set(_CONTROL_TOKEN.findall("".join(sources.values())))))
    tokenizer.add_special_tokens({"bos_token": "<s>", "eos_token": "</s>"})
    return tokenizer


def _installed_trl() -> Path:
    folders = sorted(PEERS_PYTHON.parents[1].glob("lib/*/site-packages/trl"))
    if not folders:
        raise SystemExit("The templates come from the peers' environment. Run `make peers`.")
    return folders[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, help="of templates; by default trl's")
    checks = check_folder(parser.parse_args().folder or _installed_trl())
    print_checks("Wanted", checks)
    raise SystemExit(not all(check.holds for check in checks))


if __name__ == "__main__":
    main()
