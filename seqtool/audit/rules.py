"""Each of collate-check's rules has a severity, and a hint on how to fix what it finds."""

from __future__ import annotations

from dataclasses import replace
from typing import Literal, NamedTuple

from seqtool.config import CheckConfig
from seqtool.data.records.trainer_batches import ONLY_AUDITED
from seqtool.errors import ConfigError, did_you_mean
from seqtool.types import EncodedRecord

Severity = Literal["error", "warning"]


class Rule(NamedTuple):
    severity: Severity
    hint: str
    # Training would learn something else than the data means. The fault is seldom one row's, so
    # `data.on_error=skip` does not get past it.
    stops_training: bool = False
    # The row's own masks ask for this, so train only warns. An audit fails, as it is seldom meant.
    fails_audit: bool = False


class Fault(NamedTuple):
    """A fault names a rule that a batch breaks."""

    rule: str
    detail: str
    member: int | None = None  # None blames the whole batch.


_COLLATE = "Fix the collate function. If it is seqtool's own, please report this."
_EXPORT = "Export these rows again with score-logprobs score.hidden_states=true."
_PROMPT_TARGET = (
    "The model learns to write the prompts too. In TRL, set assistant_only_loss=True for messages, "
    "or completion_only_loss=True for a prompt and its completion. Elsewhere, label the prompts "
    "-100, and avoid DataCollatorForLanguageModeling, which replaces the labels."
)
_CROSS_DOCUMENT = (
    "Later documents attend to earlier ones. In TRL, use packing_strategy='bfd' in place of "
    "'wrapped'. Elsewhere, pass position_ids that restart at each document and no attention_mask, "
    "as DataCollatorWithFlattening does with return_position_ids=True."
)

RULES = {
    "bad-record": Rule("error", "Fix or remove these rows."),
    "no-targets": Rule(
        "error",
        "Nothing in these rows is scored. Remove them or, if a cut took their targets, raise "
        "data.max_length or set data.truncate=left.",
    ),
    "bad-grouping": Rule("error", "train refuses these rollouts as they are grouped."),
    "id-out-of-range": Rule(
        "error", "The model has no such token. Set model= to the one that these ids are meant for."
    ),
    "shifted-labels": Rule(
        "error",
        "A transformers model shifts the labels itself, so it would learn the token after next. "
        "Remove the shift from the collator or the preprocessing: each label is its own token's "
        "id, or -100.",
    ),
    "image-mismatch": Rule(
        "error", "Give each image one placeholder, and use the processor that the model came with."
    ),
    "feature-length": Rule("error", _EXPORT),
    "feature-width": Rule("error", "Export the whole folder from one model and one set of layers."),
    "feature-nan": Rule("error", "Export these rows again with precision=bf16 or precision=fp32."),
    "collate-error": Rule("error", _COLLATE),
    "batch-shape": Rule("error", _COLLATE),
    "batch-width": Rule(
        "error", "Round each batch's width up to a multiple of parallel.sp_degree."
    ),
    "padding-target": Rule("error", "Pad labels with -100, and loss masks with 0."),
    "batch-mismatch": Rule(
        "error",
        "Make masks from lengths, never by comparing ids with the pad, and shift no labels.",
    ),
    "prompt-target": Rule(
        "warning",
        f"{_PROMPT_TARGET} If that is meant, add 'check.ignore=[prompt-target]'.",
        fails_audit=True,
    ),
    "cross-document": Rule(
        "warning",
        f"{_CROSS_DOCUMENT} If that is meant, add 'check.ignore=[cross-document]'.",
        fails_audit=True,
    ),
    "truncated": Rule(
        "warning",
        "Raise data.max_length, or set data.truncate=left, which keeps every target.",
    ),
    "missing-eos": Rule(
        "warning",
        "A model learns to stop only from a scored end token. Keep data.append_eos on for text, "
        "end rows of token ids with EOS, and raise data.max_length if a cut took it.",
    ),
    "double-bos": Rule("warning", "Remove the start token from the text, as it is added for you."),
    "boundary-merge": Rule(
        "warning",
        "One token spans prompt and completion, and is scored. End the prompt at a word's end, and "
        "start the completion with the space.",
    ),
    "identical-pair": Rule("warning", "A pair with equal sides teaches nothing. Remove it."),
    "empty-side": Rule("warning", "Fill the empty side in, or remove the pair."),
    "special-token": Rule(
        "warning",
        "This text becomes a control token, not plain text. Remove it if that is not meant.",
    ),
    "role-order": Rule("warning", "Let user and assistant take turns, after any system message."),
    "dropped-tools": Rule(
        "warning", "Tools need messages, and a model.chat_template that has a place for them."
    ),
    "dropped-content": Rule(
        "warning",
        "The model never sees this text. Put it in the prompt, or in messages that the template "
        "renders.",
    ),
    "lost-reasoning": Rule(
        "warning",
        "The template drops a reply's reasoning once later turns follow, so the model never learns "
        "it. Remove data.turns=all, so that each reply is rendered as the model saw it.",
    ),
    "unknown-key": Rule(
        "warning",
        "This key of a message, content part, tool call or chat_template_kwargs has no effect. If "
        "it is meant to change what is scored, rename it; otherwise remove it.",
    ),
    "unread-column": Rule(
        "warning",
        "This column looks meant to change what is scored, and does not. Name a mask with "
        "data.columns.loss_mask, a weight with data.columns.weight, or a verdict with "
        "data.columns.label. Text that the model should see belongs in the prompt. To train "
        "without it, add 'check.ignore=[unread-column]'.",
        stops_training=True,
    ),
    "extra-column": Rule(
        "warning", "This column has no effect. It does not look like a mask, a bound or a verdict."
    ),
    "masked-rollout": Rule(
        "warning",
        "Nothing is learnt from this completion, but its reward counts in its group's advantages.",
    ),
    "missing-logprob": Rule(
        "warning",
        "GRPO gives such a token a ratio of 1, and the gap to the sampler leaves it out.",
    ),
    "empty-reply": Rule(
        "warning", "A model learns to say nothing from it. Fill it in, or remove it."
    ),
    "undesirable": Rule(
        "warning",
        "train leaves out a row that is labelled false or has a weight of 0, and eval-ppl one that "
        "is labelled false. If the column means something else here, set data.columns.label=none "
        "or data.columns.weight=none.",
    ),
    "missing-space": Rule(
        "warning",
        "The completion runs into the prompt's last word. If it is meant to be a new word, set "
        "data.add_space=true.",
    ),
    "literal-messages": Rule(
        "warning",
        "This is scored as plain text. Write messages as JSON, or save the data as JSONL. To train "
        "on it as text, add 'check.ignore=[literal-messages]'.",
        stops_training=True,
    ),
    "duplicate": Rule("warning", "A repeated row counts more than once. Remove the repeats."),
    "duplicate-choice": Rule("warning", "Of equal choices only the first can win. Reword one."),
    "merged-choice": Rule(
        "warning",
        "As in lm-eval, what that token holds of the choice is not scored. Set task.delimiter to a "
        "space.",
    ),
    "box-outside": Rule(
        "warning",
        "Boxes are [x, y, width, height] in pixels of the upright image. Check or clip them.",
    ),
    "empty-box": Rule("warning", "Give each box a width and a height above 0."),
    "missing-box": Rule("warning", "A caption without a box is left out. Give it one."),
    "missing-caption": Rule("warning", "A box without a caption is left out. Give it one."),
    "dropped-regions": Rule("warning", "Set collator.regions=pad, which loses no region."),
}
# For another trainer's batches these replace the hints above, which name seqtool's settings.
TRAINER_HINTS = {
    "prompt-target": _PROMPT_TARGET,
    "cross-document": _CROSS_DOCUMENT,
    "missing-eos": "A model learns to stop only from a scored end token. If replies are cut, raise "
    "max_length or leave the long rows out. If the token is masked, give the tokenizer a pad_token "
    "of its own, since DataCollatorForLanguageModeling masks every token that equals it.",
    "double-bos": "Tokenise a rendered chat with add_special_tokens=False. Give TRL the messages, "
    "rather than their render as a text column or from a formatting_func.",
    "padding-target": "Tokenise without padding='max_length' and let the collator pad, or label "
    "the padding -100.",
    "no-targets": "Nothing is learnt from these rows. Raise max_length, or leave out the rows "
    "whose prompt fills it.",
}
# The collate function is at fault, whichever rows its batch holds.
OF_BATCHES = ("collate-error", "batch-shape", "batch-width", "padding-target", "batch-mismatch")
# These say why a record is unusable more exactly than `bad-record` does.
_CAUSES = ("id-out-of-range", "shifted-labels", "image-mismatch", "feature-length", "feature-width")
_EMPTY_CHOSEN = {"empty-side", "no-targets"}
# These say nothing about why a record has no targets, or the same as `empty-side` does.
_OF_THE_ROW = {
    "unknown-key",
    "unread-column",
    "extra-column",
    "dropped-content",
    "literal-messages",
    "empty-reply",
}


def record_faults(record: EncodedRecord) -> dict[str, str]:
    """Return the rules that one record breaks by itself, each with its detail."""
    if record.error is not None:
        causes = {rule: record.flags[rule] for rule in _CAUSES if rule in record.flags}
        return causes or {"bad-record": record.error}
    chosen_alone = record.shape == "pair" and len(record.parts) == 1
    if chosen_alone and record.flags.keys() - _OF_THE_ROW == _EMPTY_CHOSEN:
        # An empty side is a warning in evaluation too.
        return {rule: detail for rule, detail in record.flags.items() if rule != "no-targets"}
    return record.flags


class RuleSet:
    """A rule set holds the rules as `check.ignore` and `check.fatal` leave them.

    A `strict` one gives an audit's verdict. Any other decides which records train leaves out.
    """

    def __init__(self, config: CheckConfig, strict: bool = False) -> None:
        for key, names in (("check.ignore", config.ignore), ("check.fatal", config.fatal)):
            for name in names:
                if name not in RULES:
                    hint = did_you_mean(name, RULES) or f" The rules are {', '.join(RULES)}."
                    raise ConfigError(f"{key}: there is no rule '{name}'.{hint}")
                if name in config.ignore and name in config.fatal:
                    raise ConfigError(f"'{name}' is in both check.ignore and check.fatal.")
        self._config = config
        self._strict = strict

    def severity(self, rule: str) -> Severity | None:
        """Return the rule's severity, or None where it is switched off."""
        if rule in self._config.ignore:
            return None
        if rule in self._config.fatal or self._stops_training(rule):
            return "error"
        if self._strict and RULES[rule].fails_audit:
            return "error"
        return RULES[rule].severity

    def for_validation(self) -> RuleSet:
        return RuleSet(replace(self._config, purpose="eval"))

    def errors(self, record: EncodedRecord) -> list[str]:
        """Return place, cause and fix for each error that leaving `record` out mends."""
        return [
            _message(record, rule, detail)
            for rule, detail in record_faults(record).items()
            if self.severity(rule) == "error" and not self._stops_training(rule)
        ]

    def stops(self, record: EncodedRecord) -> list[str]:
        """Return a message for each error that stops training even if rows may be skipped."""
        if record.shape == "batch":  # Its rows may be the rejected sides of pairs.
            return [f"{record.row.place}: {ONLY_AUDITED}"]
        return [
            _message(record, rule, detail)
            for rule, detail in record_faults(record).items()
            if self._stops_training(rule)
        ]

    def _stops_training(self, rule: str) -> bool:
        """Tell whether breaking the rule stops this run, whatever `data.on_error` says.

        A rule that the user lists is ignored, or is an error like any other, as they ask.
        """
        config = self._config
        is_listed = rule in config.ignore or rule in config.fatal
        return RULES[rule].stops_training and config.purpose == "train" and not is_listed


def _message(record: EncodedRecord, rule: str, detail: str) -> str:
    return f"{record.row.place}: {rule}: {detail.rstrip('.')}. {RULES[rule].hint}"
