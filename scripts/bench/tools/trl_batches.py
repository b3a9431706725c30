"""`seqtool.check_batches` on the data loaders of real trainers. Nothing is trained."""

from __future__ import annotations

import copy
import tempfile
from pathlib import Path
from typing import Any

import datasets
import transformers
import trl
from tokenizers.processors import TemplateProcessing

import seqtool

Row = dict[str, Any]

_TEMPLATES = Path(trl.__file__).parent / "chat_templates"


class Tool:
    """A tool has one family's tokenizer at a time, and a tiny random model to go with it."""

    def __init__(self, vocabulary: str) -> None:
        datasets.disable_progress_bars()
        self._vocabulary = vocabulary
        self._folder = tempfile.TemporaryDirectory()

    def use(self, template: str, bos: str | None, eos: str, controls: list[str]) -> None:
        """Give the vocabulary a family's stock template and special tokens."""
        tokenizer = transformers.AutoTokenizer.from_pretrained(self._vocabulary)
        tokenizer.add_tokens(controls, special_tokens=True)
        tokenizer.add_special_tokens({"eos_token": eos, "pad_token": "<pad>"})
        tokenizer.bos_token = None
        if bos:
            tokenizer.add_special_tokens({"bos_token": bos})
            tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
                single=f"{bos} $A", special_tokens=[(bos, tokenizer.bos_token_id)]
            )
        tokenizer.chat_template = (_TEMPLATES / f"{template}.jinja").read_text("utf-8")
        self._tokenizer = tokenizer
        self._tagged_template = (_TEMPLATES / f"{template}_training.jinja").read_text("utf-8")
        config = transformers.LlamaConfig(
            vocab_size=len(tokenizer),
            hidden_size=8,
            intermediate_size=8,
            num_hidden_layers=1,
            num_attention_heads=1,
        )
        self._model = f"{self._folder.name}/{template}"
        transformers.LlamaForCausalLM(config).save_pretrained(self._model)

    def lengths(self, chats: list[list[Row]]) -> list[int]:
        """Count each chat's tokens, up to the end token of its last reply."""
        lengths = []
        for chat in chats:
            text = self._tokenizer.apply_chat_template(chat, tokenize=False).rstrip()
            lengths.append(len(self._tokenizer.encode(text, add_special_tokens=False)))
        return lengths

    def trl(self, trainer: str, rows: list[Row], settings: Row) -> Row:
        """Check `SFT`, `DPO` or `KTO` under its own `settings`."""
        keywords = {}
        if settings.pop("formatting_func", False):
            keywords["formatting_func"] = self._render
        made = getattr(trl, f"{trainer}Trainer")(
            self._model,
            args=getattr(trl, f"{trainer}Config")(**self._arguments(), **settings),
            train_dataset=datasets.Dataset.from_list(rows),
            processing_class=self._tokenizer,
            **keywords,
        )
        return seqtool.check_batches(made.get_train_dataloader(), self._tokenizer, show=0)

    def trainer(self, collator: str, rows: list[Row], settings: Row) -> Row:
        """Check transformers' Trainer on rows that are tokenised as its users do it."""
        tokenizer = copy.copy(self._tokenizer)
        if "pad_token" in settings:
            tokenizer = copy.deepcopy(tokenizer)
            tokenizer.pad_token = settings["pad_token"]
        if collator == "Flattening":
            collate = transformers.DataCollatorWithFlattening(**settings.get("collator", {}))
        elif collator == "Seq2Seq":
            collate = transformers.DataCollatorForSeq2Seq(tokenizer)
        else:
            collate = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
        samples = [self._sample(row, settings) for row in rows]
        if collator == "LanguageModeling":
            samples = [{"input_ids": sample["input_ids"]} for sample in samples]
        made = transformers.Trainer(
            transformers.AutoModelForCausalLM.from_pretrained(self._model),
            args=transformers.TrainingArguments(**self._arguments()),
            train_dataset=datasets.Dataset.from_list(samples),
            data_collator=collate,
        )
        return seqtool.check_batches(made.get_train_dataloader(), tokenizer, show=0)

    def _sample(self, row: Row, settings: Row) -> Row:
        if "text" in row:
            return {"input_ids": self._tokenizer.encode(row["text"] + self._tokenizer.eos_token)}
        encoded = self._tokenizer.apply_chat_template(
            row["messages"], chat_template=self._tagged_template, return_assistant_tokens_mask=True
        )
        ids = encoded["input_ids"][: settings.get("max_length")]
        labels = []
        for token, is_reply in zip(ids, encoded["assistant_masks"], strict=False):
            labels.append(token if is_reply else -100)
        if settings.get("shift"):
            return {"input_ids": ids[:-1], "labels": labels[1:]}
        return {"input_ids": ids, "labels": labels}

    def _render(self, row: Row) -> str:
        return str(self._tokenizer.apply_chat_template(row["chat"], tokenize=False))

    def _arguments(self) -> Row:
        return {
            "output_dir": self._folder.name,
            "use_cpu": True,
            "bf16": False,
            "per_device_train_batch_size": 4,
            "report_to": "none",
        }
