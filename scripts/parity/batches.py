"""`seqtool.check_batches` on real trainers' batches: sound set-ups pass, and each fault is named.

`python -m scripts.parity.batches` runs it alone. It needs no data.
"""

from __future__ import annotations

import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from scripts.bench.inputs import fetch_model
from scripts.bench.markdown import progress, table
from scripts.bench.processes import Worker
from scripts.parity.checks import Check, print_checks

Row = dict[str, Any]

VOCABULARY = "HuggingFaceTB/SmolLM2-135M-Instruct"
_CHATS = 16
_CUT_CHATS = 7
_WORDS = "the harbour was quiet that morning and boats lay still while rain came over"


class Family(NamedTuple):
    """A family has a template of TRL's stock, and its models' special tokens."""

    template: str
    bos: str | None
    eos: str
    end_of_turn: str
    controls: list[str]


FAMILIES = {
    "ChatML": Family("qwen2_5", None, "<|im_end|>", "<|im_end|>", []),
    "Llama 3": Family(
        "llama3",
        "<|begin_of_text|>",
        "<|eot_id|>",
        "<|eot_id|>",
        ["<|start_header_id|>", "<|end_header_id|>"],
    ),
    "Gemma": Family(
        "gemma", "<bos>", "<eos>", "<end_of_turn>", ["<start_of_turn>", "<end_of_turn>"]
    ),
    "Mistral": Family("mistral", "<s>", "</s>", "</s>", []),  # Its [INST] is plain text.
}


class Case(NamedTuple):
    """A case is a trainer with its data and settings, and the rules that its batches break."""

    name: str
    trainer: str  # one of TRL's, or the collator of transformers' Trainer
    rows: list[Row]
    settings: Row
    rules: str = ""


def trainer_batches(_data: Path, _scratch: Path) -> list[Check]:
    chats = _chats()
    found: dict[str, dict[str, str]] = {}
    checks = []
    with Worker("trl-batches", vocabulary=str(fetch_model(VOCABULARY))) as peer:
        for name, family in FAMILIES.items():
            progress(name)
            peer.call(
                "use",
                template=family.template,
                bos=family.bos,
                eos=family.eos,
                controls=family.controls,
            )
            lengths, _ = peer.call("lengths", chats=chats)
            limit = sorted(lengths)[-_CUT_CHATS - 1]
            cases = list(_cases(chats, family, limit))
            reports = {case.name: _report(peer, case) for case in cases}
            for case in cases:
                found.setdefault(case.name, {})[name] = _rules(reports[case.name]) or "passes"
            checks += _family_checks(name, cases, reports)

            findings = reports["SFT on messages, cut"]["findings"]
            named = sum(found["count"] for found in findings if found["rule"] == "missing-eos")
            cut = sum(length > limit for length in lengths)
            checks.append(Check(f"{name}: rows that are cut before their end token", named, cut))
        peer.finish()  # A worker that is killed would leave its temporary folder behind.
    rows = []
    for case_name, by_family in found.items():
        rows.append([case_name, *(by_family.get(name, "") for name in FAMILIES)])
    table(["Set-up", *FAMILIES], rows)
    return checks


def _family_checks(name: str, cases: list[Case], reports: dict[str, Row]) -> list[Check]:
    """A report is right only if it has the case's rules and no other, and the verdict to match."""
    checks = []
    for what, is_sound in (("sound set-ups pass", True), ("faulty ones fail, by name", False)):
        outcomes = []
        for case in cases:
            report = reports[case.name]
            if is_sound == (not case.rules):
                outcomes.append((_rules(report), report["passed"]) == (case.rules, is_sound))
        checks.append(Check(f"{name}: {what}", sum(outcomes), len(outcomes)))
    return checks


def _report(peer: Worker, case: Case) -> Row:
    report: Row
    if case.trainer in ("SFT", "DPO", "KTO"):
        report, _ = peer.call("trl", trainer=case.trainer, rows=case.rows, settings=case.settings)
    else:
        report, _ = peer.call(
            "trainer", collator=case.trainer, rows=case.rows, settings=case.settings
        )
    return report


def _rules(report: Row) -> str:
    return " ".join(sorted(finding["rule"] for finding in report["findings"]))


def _chats() -> list[list[Row]]:
    """Make chats of one or two exchanges. Their last replies are so long that a cut lands there."""
    chance = random.Random(0)

    def turn(role: str, words: int) -> Row:
        return {"role": role, "content": " ".join(chance.choices(_WORDS.split(), k=words)) + "."}

    chats = []
    for index in range(_CHATS):
        earlier = [turn("user", 4), turn("assistant", 3)] if index % 2 else []
        chats.append([*earlier, turn("user", 6), turn("assistant", 10 + 4 * index)])
    return chats


def _cases(chats: list[list[Row]], family: Family, limit: int) -> Iterator[Case]:
    """`limit` is a length at which some chats lose the end of their last reply."""
    messages = [{"messages": chat} for chat in chats]
    completions = [{"prompt": chat[:-1], "completion": chat[-1:]} for chat in chats]
    verdicts = [row | {"label": index % 2 == 0} for index, row in enumerate(completions)]
    refusal = [{"role": "assistant", "content": "No."}]
    pairs = [{"prompt": chat[:-1], "chosen": chat[-1:], "rejected": refusal} for chat in chats]
    texts = [{"text": chat[-1]["content"]} for chat in chats]
    plain = [{"prompt": "Go on, please:", "completion": f" {row['text']}"} for row in texts]
    replies = {"assistant_only_loss": True}
    packed = {"packing": True, "max_length": 256}
    wrapped = packed | {"packing_strategy": "wrapped"}
    padding_free = {"padding_free": True, "max_length": None}

    yield Case("SFT, assistant_only_loss", "SFT", messages, replies)
    yield Case("SFT on prompts and completions", "SFT", completions, {})
    yield Case("SFT on plain prompts and completions", "SFT", plain, {})
    yield Case("SFT, packed", "SFT", messages, replies | packed)
    yield Case("SFT, padding_free", "SFT", messages, replies | padding_free)
    yield Case("SFT on plain text, wrapped", "SFT", texts, wrapped | {"max_length": 32})
    yield Case("DPO", "DPO", pairs, {})
    yield Case("KTO", "KTO", verdicts, {})
    yield Case("Trainer, padded", "Seq2Seq", messages, {})
    yield Case("Trainer, flattened", "Flattening", messages, {})
    yield Case("Trainer on plain text", "LanguageModeling", texts, {})

    cut = {"max_length": limit}
    yield Case("SFT on messages", "SFT", messages, {}, "prompt-target")
    yield Case("SFT on messages, cut", "SFT", messages, cut, "missing-eos prompt-target")
    whole = {"completion_only_loss": False}
    yield Case("SFT, completion_only_loss=False", "SFT", completions, whole, "prompt-target")
    yield Case("SFT, assistant_only_loss, cut", "SFT", messages, replies | cut, "missing-eos")
    yield Case("SFT, wrapped", "SFT", messages, replies | wrapped, "cross-document missing-eos")
    if family.bos:
        rendered = [{"chat": chat} for chat in chats]
        formatted = {"formatting_func": True}
        yield Case("SFT, formatting_func", "SFT", rendered, formatted, "double-bos prompt-target")
    yield Case("DPO, cut", "DPO", pairs, cut, "missing-eos")
    yield Case(
        "Trainer, padded with the end of a turn",
        "LanguageModeling",
        messages,
        {"pad_token": family.end_of_turn},
        "missing-eos prompt-target",
    )
    eos_pads = {"pad_token": family.eos}
    yield Case(
        "Trainer on text, padded with EOS", "LanguageModeling", texts, eos_pads, "missing-eos"
    )
    unmarked = {"collator": {"return_position_ids": False}}
    yield Case(
        "Trainer, flattened, no positions", "Flattening", messages, unmarked, "cross-document"
    )
    yield Case("Trainer, labels shifted", "Seq2Seq", messages, {"shift": True}, "shifted-labels")
    yield Case("Trainer, cut in the prompt", "Seq2Seq", messages, {"max_length": 8}, "no-targets")


def main() -> None:
    checks = trainer_batches(Path(), Path())
    print_checks("Wanted", checks)
    if not all(check.holds for check in checks):
        raise SystemExit(1)


if __name__ == "__main__":
    main()
