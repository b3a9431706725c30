"""The Python API over the same pipeline as the commands. It needs no Hydra or process group."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, fields, replace
from functools import partial
from importlib.resources import files
from os import PathLike, fspath
from typing import Any, Literal, overload

import torch
import yaml
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from seqtool.config import (
    ChunkConfig,
    CollatorConfig,
    Columns,
    DataConfig,
    IntervalConfig,
    ModelConfig,
    ProtocolConfig,
    ScoreConfig,
)
from seqtool.config.fields import Binds, bound_settings, validate
from seqtool.data.loader import Loader
from seqtool.data.tokenize.encoder import Encoder
from seqtool.data.tokenize.spelling import Speller
from seqtool.data.tokenize.vocabulary import load_vocabulary, vocabulary_of
from seqtool.engine.budget import prime_allocator
from seqtool.engine.devices import find_device
from seqtool.engine.engine import Engine
from seqtool.engine.head import LossInputs, Request
from seqtool.engine.loading import load_model
from seqtool.engine.precision import Precision, choose_precision
from seqtool.engine.trial import PrecisionTrial, engine_as_it_is, load_on_sound_device
from seqtool.errors import ConfigError, DataError, did_you_mean
from seqtool.models.quantisation import check_quantisable
from seqtool.models.resolve import expand_home, resolve_model
from seqtool.models.source import ModelSource
from seqtool.scoring.evaluate import evaluate
from seqtool.scoring.lines import LineWriter
from seqtool.scoring.padded import PaddedRows, PaddedScorer
from seqtool.scoring.pipeline import Pipeline
from seqtool.scoring.runner import Runner
from seqtool.types import Purpose, Row

# The `data.*` keys that are not about reading files.
_RECORD_KEYS = ["columns", "on_error", *bound_settings(DataConfig(), Binds.TOKENS)]


class Scorer:
    """Scores records with a causal language model, which it leaves as it was.

    Fast paths are proved on the model when the scorer is made. The model runs on its own device
    and in its own dtype; `precision` may only add autocast to an fp32 model. `collator`,
    `max_tokens` and `chunk_size` change speed and memory, never a score.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any = None,
        *,
        processor: Any = None,
        precision: str | None = None,
        collator: str = "auto",
        max_tokens: int | None = None,
        chunk_size: int | None = None,
    ) -> None:
        if isinstance(model, str | PathLike) or isinstance(tokenizer, str | PathLike):
            raise ConfigError("Scorer takes loaded objects. For names, use Scorer.from_pretrained.")
        engine = None
        if isinstance(model, Engine):  # `from_pretrained` has run the self-check as it loaded.
            engine = model
            model = engine.backbone.model
        ddp = None
        if isinstance(model, DistributedDataParallel):
            ddp = model
            model = ddp.module
        if not hasattr(model, "get_output_embeddings") or model.get_output_embeddings() is None:
            raise ConfigError(
                f"A {type(model).__name__} has no language-model head. "
                "Pass a model from AutoModelForCausalLM, then its tokenizer."
            )
        self.model = model
        self.tokenizer = tokenizer
        self._collator = _collator_config(collator, max_tokens, chunk_size)
        adapters = getattr(model, "peft_config", {}).values()
        self._vocabulary = vocabulary_of(model.config, tokenizer, processor, adapters)
        if engine is None:
            chosen = _precision_for(model, precision)
            engine = engine_as_it_is(model, chosen, self._collator, chunk_size)
        if engine.backbone.device.type == "cpu":
            prime_allocator()
        self._engine = engine
        self._padded = PaddedScorer(engine, self._collator, chunk_size, ddp)
        self._proved_for = self._model_state()

    @classmethod
    def from_pretrained(
        cls,
        path: str | PathLike[str],
        *,
        revision: str | None = None,
        tokenizer: str | PathLike[str] | None = None,
        adapter: str | PathLike[str] | None = None,
        chat_template: str | PathLike[str] | None = None,
        trust_remote_code: bool = False,
        hub_kernels: bool = False,
        quantize: str | None = None,
        precision: str = "auto",
        device: str = "auto",
        collator: str = "auto",
        max_tokens: int | None = None,
        chunk_size: int | None = None,
    ) -> Scorer:
        """Load a Hub id, a folder or a checkpoint. Arguments mean what the config's keys do."""
        settings = ModelConfig(
            path=_as_text(path),
            revision=revision,
            tokenizer=_as_text(tokenizer),
            adapter=_as_text(adapter),
            chat_template=_as_text(chat_template),
            trust_remote_code=trust_remote_code,
            hub_kernels=hub_kernels,
            quantize=quantize,
        )
        validate(settings, "model.")
        collator_config = _collator_config(collator, max_tokens, chunk_size)
        source = resolve_model(expand_home(settings))
        check_quantisable(source)
        first_device = find_device(str(device))
        proposed = choose_precision(precision, first_device)
        trial = PrecisionTrial(str(source.settings.path), proposed, is_auto=precision == "auto")
        vocabulary = load_vocabulary(source)

        model = _PretrainedModel(source, collator_config, chunk_size)
        engine = load_on_sound_device(model, trial, first_device, device == "auto")
        scorer = cls(
            engine,
            vocabulary.tokenizer,
            processor=vocabulary.processor,
            collator=collator,
            max_tokens=max_tokens,
            chunk_size=chunk_size,
        )
        scorer._vocabulary = replace(scorer._vocabulary, trained_window=vocabulary.trained_window)
        return scorer

    @property
    def fast_paths(self) -> list[str]:
        """The names of the fast paths that passed the self-check."""
        return self._engine.fast_paths

    @property
    def autocast_dtype(self) -> torch.dtype | None:
        """The dtype under whose autocast the model runs, if any."""
        return self._engine.backbone.precision.autocast

    @property
    def trained_window(self) -> int | None:
        """The window of a model that `train` pretrained, if `from_pretrained` loaded it."""
        return self._vocabulary.trained_window

    def score(
        self,
        records: Iterable[Mapping[str, Any]],
        *,
        temperature: float = 1.0,
        top_k: int = 0,
        entropy: bool = False,
        offsets: bool = False,
        keep: Sequence[str] = (),
        protocol: str = "default",
        window: int | None = None,
        stride: int | None = None,
        **data: Any,
    ) -> Iterator[dict[str, Any]]:
        """Yield the lines of scores.jsonl, lazily and in order.

        Further keywords are `data.*` settings, such as `max_length=512` or `on_error="skip"`.
        """
        validate(ScoreConfig(temperature, top_k), "score.")
        data_config = _data_config(data)
        protocol_config = _protocol_config(protocol, window, stride)
        if offsets and self.tokenizer is None:
            raise ConfigError("offsets=True needs a tokenizer.")
        if isinstance(keep, str):
            keep = [keep]
        pipeline = Pipeline(Runner(self._engine, Request(temperature, top_k, entropy)))
        loader = self._loader(records, "score", data_config, protocol_config, offsets)
        speller = Speller(self.tokenizer, loader.tokenizer_lock) if offsets else None
        return _lines(pipeline, loader, LineWriter(speller, data_config, keep))

    def perplexity(
        self,
        records: Iterable[Mapping[str, Any]],
        *,
        protocol: str = "default",
        window: int | None = None,
        stride: int | None = None,
        **data: Any,
    ) -> dict[str, Any]:
        """Return the "overall" object of results.json. The keywords are as for `score`."""
        data_config = _data_config(data)
        protocol_config = _protocol_config(protocol, window, stride)
        loader = self._loader(records, "eval", data_config, protocol_config)
        evaluation = evaluate(Pipeline(Runner(self._engine)), [loader], IntervalConfig())
        return dict(evaluation.result()["overall"])

    @overload
    def log_probs(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        loss_mask: Tensor | None = None,
        temperature: float = 1.0,
        *,
        entropy: Literal[False] = False,
    ) -> Tensor: ...

    @overload
    def log_probs(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        loss_mask: Tensor | None = None,
        temperature: float = 1.0,
        *,
        entropy: Literal[True],
    ) -> tuple[Tensor, Tensor]: ...

    def log_probs(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        loss_mask: Tensor | None = None,
        temperature: float = 1.0,
        *,
        entropy: bool = False,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Return the log-probs [B, T] of `input_ids` [B, T], differentiable and not shifted.

        One is 0 where `loss_mask` is 0, and where a token is padding or the first of its row. With
        `entropy`, it also returns the entropy of the distribution that each token is drawn from.
        Unlike `score`, this follows the model's training mode and the caller's autocast.
        """
        if not 0 < temperature < math.inf:
            raise ConfigError(f"temperature must be a number above 0, not {temperature}.")
        self._check_model_unchanged()
        rows = PaddedRows(input_ids, attention_mask, loss_mask, self._vocabulary)
        outputs = self._padded.outputs(rows, LossInputs(float(temperature), entropy))
        if entropy:
            return outputs["logprobs"], outputs["entropy"]
        return outputs["logprobs"]

    def _model_state(self) -> tuple[torch.device, torch.dtype, type]:
        return self.model.device, self.model.dtype, type(self._engine.backbone.head)

    def _check_model_unchanged(self) -> None:
        """Refuse a model that has changed since the self-check proved its fast paths."""
        if self._model_state() != self._proved_for:
            raise ConfigError("The model's device, dtype or head has changed. Make a new Scorer.")

    def _loader(
        self,
        records: Iterable[Mapping[str, Any]],
        purpose: Purpose,
        data: DataConfig,
        protocol: ProtocolConfig,
        offsets: bool = False,
    ) -> Loader:
        if isinstance(records, str | Mapping):
            raise DataError("Pass a list of records, such as [{'text': 'Hello.'}].")
        self._check_model_unchanged()
        encoder = Encoder(self._vocabulary, data, protocol, purpose, offsets)
        return Loader(
            data,
            partial(_rows, records),
            encoder,
            self._collator,
            callers_rows=True,
        )


@dataclass(frozen=True)
class _PretrainedModel:
    """The model of `from_pretrained`. Its weights are not frozen, since `log_probs` may train."""

    source: ModelSource
    collator: CollatorConfig
    chunk_size: int | None

    def load(self, precision: Precision, device: torch.device) -> Engine:
        model = load_model(self.source, precision.weights, device)
        return engine_as_it_is(model, precision, self.collator, self.chunk_size)


def _as_text(path: str | PathLike[str] | None) -> str | None:
    return None if path is None else fspath(path)


def _precision_for(model: Any, asked: str | None) -> Precision:
    """Return the precision in which a loaded model runs. Its weights are never converted."""
    if asked is None or asked == "auto":
        return Precision.of_weights(model.dtype)
    precision = choose_precision(asked, model.device)
    if precision.weights != model.dtype:
        raise ConfigError(
            f"precision={precision.name} needs weights in {precision.weights}, and the model's "
            f"are in {model.dtype}. Convert the model, or leave precision out."
        )
    return precision


def _collator_config(name: str, max_tokens: int | None, chunk_size: int | None) -> CollatorConfig:
    """Check the settings that size a batch, and return the collator's."""
    collator = CollatorConfig(name, max_tokens)
    validate(collator, "collator.")
    validate(ChunkConfig(chunk_size), "chunk.")
    if name == "regions":
        raise ConfigError("Region captions cannot be scored. Use collator='auto'.")
    return collator


def _lines(pipeline: Pipeline, loader: Loader, writer: LineWriter) -> Iterator[dict[str, Any]]:
    blocks = pipeline.blocks(loader, lambda block: [writer.line(scored) for scored in block])
    with closing(blocks):
        for lines in blocks:
            # The caller may use the model and the tokenizer between two lines.
            with pipeline.runner.lending_model(), loader.tokenizer_lock:
                yield from lines


def _rows(records: Iterable[Any]) -> Iterator[Row]:
    for index, record in enumerate(records):
        if isinstance(record, Mapping):
            size = sum(len(value) for value in record.values() if isinstance(value, str | list))
            yield Row(index, f"record {index}", dict(record), size=size)
        else:
            kind = type(record).__name__
            cause = f"a record is a dict, such as {{'text': 'Hello.'}}, not a {kind}."
            yield Row(index, f"record {index}", {}, cause)


def _data_config(settings: dict[str, Any]) -> DataConfig:
    columns = settings.get("columns") or {}
    _check_keys(settings, _RECORD_KEYS)
    _check_keys(columns, [field.name for field in fields(Columns)])
    data = DataConfig(**settings)
    data.columns = Columns(**columns)
    validate(data, "data.")
    return data


def _check_keys(keys: Iterable[str], known: list[str]) -> None:
    for key in keys:
        if key not in known:
            raise ConfigError(f"There is no setting '{key}'.{did_you_mean(key, known)}")


def _protocol_config(name: str, window: int | None, stride: int | None) -> ProtocolConfig:
    folder = files("seqtool.conf") / "protocol"
    presets = {file.name.removesuffix(".yaml"): file for file in folder.iterdir()}
    if name not in presets:
        raise ConfigError(f"There is no protocol '{name}'.{did_you_mean(name, presets)}")
    protocol = ProtocolConfig(**yaml.safe_load(presets[name].read_text(encoding="utf-8")))
    if window is not None:
        protocol.window = window
    if stride is not None:
        protocol.stride = stride
    validate(protocol, "protocol.")
    return protocol
