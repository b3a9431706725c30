"""Put a peft adapter on its base, which first gets the vocabulary that the adapter learnt with."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from seqtool.config import ModelConfig
from seqtool.data.tokenize.vocabulary import adapted_size
from seqtool.engine.accounting import account_for_adapter, some_tensors
from seqtool.errors import ConfigError, counted
from seqtool.messages import warn
from seqtool.models.adapter_checks import check_has_effect, check_repeatable_start
from seqtool.models.checkpoint_adapter import ADAPTER_NAME, as_stored
from seqtool.models.hub import explained
from seqtool.runtime.world import World

_WRAPPERS = re.compile(r"^base_model\.model\.|\.(base_layer|original_module|token_adapter)(?=\.)")
# Some versions of peft store a whole module a second time, under the name of its wrapper.
_SECOND_COPY = re.compile(r"\.(modules_to_save|trainable_tokens_(delta|original))(\.|$)")


def rewrites_base(adapter: str | None) -> bool:
    """Whether loading the adapter may compute with the base's weights, as PiSSA's does."""
    if adapter is None:
        return False
    start = getattr(_settings(adapter), "init_lora_weights", None)
    return start not in (True, False, "gaussian", "eva")


def check_adapter(source: ModelConfig, may_be_idle: bool) -> None:
    """Refuse what can be told before the base's weights load."""
    from peft import load_peft_weights

    adapter = str(source.adapter)
    settings = _settings(adapter)
    check_repeatable_start(settings, adapter)
    if not may_be_idle:
        with explained(adapter):
            stored = load_peft_weights(adapter, device="cpu")
        check_has_effect(settings, stored, adapter, {})


def with_adapter(
    model: Any,
    source: ModelConfig,
    trainable: bool,
    world: World,
    sharded: bool,
    proven: bool,
    may_be_idle: bool,
) -> Any:
    """Every rank calls this. Without `trainable`, the adapter is frozen.

    `proven` says that the base is known to be the adapter's own, whatever its name is now.
    `may_be_idle` allows an adapter that changes nothing.
    """
    from peft import load_peft_weights

    adapter, rows = str(source.adapter), model.config.get_text_config().vocab_size
    with world.at_own_pace(), explained(adapter):
        settings = _settings(adapter)
        stored = load_peft_weights(adapter, device="cpu")
    size = adapted_size(rows, settings, stored)
    resized = _vocabulary_weights(model) if size != rows else []
    if sharded:
        from seqtool.engine.sharding import make_whole

        # The file may hold a head or biases of the base, which cannot be loaded into shards.
        names = {_WRAPPERS.sub("", name) for name in stored}
        names |= {name for name, w in model.named_parameters() if any(w is r for r in resized)}
        make_whole(model, names)
    if not may_be_idle:
        check_has_effect(settings, stored, adapter, _originals(model, stored, sharded))
    del stored
    with world.at_own_pace(), explained(adapter):
        if resized:
            _resize(model, resized, size)
        model, unused = _load(model, settings, source, trainable)
        if size > rows:
            _check_new_rows(model, range(rows, size), source)
            # Any NaN rows that are left are hidden by the adapter's own rows
            for weight in resized:
                weight.data[rows:].nan_to_num_(0.0)
        if Path(adapter, "generation_config.json").is_file():  # it lists the learnt stop tokens
            from transformers import GenerationConfig

            model.get_base_model().generation_config = GenerationConfig.from_pretrained(adapter)
    if world.is_main and unused:
        warn(f"{adapter} holds {some_tensors(unused)} that scores do not depend on.")
    named = settings.base_model_name_or_path
    if world.is_main and not proven and _is_another(named, str(source.path)):
        warn(f"The adapter {adapter} names {named} as its base, and is applied to {source.path}.")
    return model


def replaced_weights(model: Any) -> list[str]:
    """The base's weights that came from the adapter's file, as resized embeddings do."""
    return list(getattr(model, "_replaced_weights", ()))


def _originals(model: Any, names: Iterable[str], sharded: bool) -> dict[str, Tensor]:
    """The base's values of those tensors in an adapter's file that stand in for its own."""
    weights = dict(model.named_parameters(remove_duplicate=False))
    originals = {}
    for name in names:
        plain = _WRAPPERS.sub("", name)
        layer = plain.removesuffix(".lora_magnitude_vector")
        if plain in weights:
            originals[name] = weights[plain].detach()
        elif layer != plain and f"{layer}.weight" in weights and not sharded:
            # DoRA stores the length of each row of the weight.
            originals[name] = weights[f"{layer}.weight"].detach().float().norm(dim=-1)
    return originals


def _settings(adapter: str) -> Any:
    from peft import PeftConfig

    with explained(adapter):
        return PeftConfig.from_pretrained(adapter)


def _load(model: Any, settings: Any, source: ModelConfig, trainable: bool) -> tuple[Any, list[str]]:
    """As `PeftModel.from_pretrained`, but it checks every tensor. Also returns unused names."""
    from peft import MODEL_TYPE_TO_PEFT_MODEL_MAPPING, PeftModel

    adapter, base = str(source.adapter), str(source.path)
    if trainable and settings.is_prompt_learning:
        raise ConfigError(f"{adapter} is a learnt prompt, which peft cannot train further.")
    settings.inference_mode = not trainable
    renamed = getattr(model, "_checkpoint_conversion_mapping", None)
    home = str(model.device)
    model = MODEL_TYPE_TO_PEFT_MODEL_MAPPING.get(settings.task_type, PeftModel)(model, settings)
    places, given = model.state_dict(keep_vars=True), set[str]()

    def inspect(module: nn.Module, tensors: dict[str, Tensor], *_: Any) -> None:
        """peft has by now renamed the file's tensors to the model's names."""
        placed = {name: tensor for name, tensor in tensors.items() if name in places}
        shapes = [(as_stored(name), t.shape, places[name].shape) for name, t in placed.items()]
        account_for_adapter(model, adapter, base, mismatched=[s for s in shapes if s[1] != s[2]])
        _check_tied(placed, places, source)
        given.update(placed)

    try:
        with model.register_load_state_dict_pre_hook(inspect):
            report = model.load_adapter(
                adapter,
                ADAPTER_NAME,
                is_trainable=trainable,
                torch_device=home,
                key_mapping=None if settings.is_prompt_learning else renamed,
                strict_adapter_check="ignore",
            )
    except KeyError as error:  # peft looks up whole modules, token rows and prompts by name
        account_for_adapter(model, adapter, base, missing=[str(error.args[0])])
        raise
    missing = [*report.missing_keys, *_trained_biases(model, settings)]
    loaded = {id(places[name]) for name in given}  # a tied weight is stored under one of its names
    missing = [as_stored(name) for name in missing if id(places[name]) not in loaded]
    unused = [name for name in report.unexpected_keys if not _SECOND_COPY.search(name)]
    model._replaced_weights = sorted(name for name in given if ADAPTER_NAME not in name.split("."))
    return model, account_for_adapter(model, adapter, base, missing, unused)


def _trained_biases(model: Any, settings: Any) -> list[str]:
    """The base's biases that such an adapter has changed. peft does not notice their absence."""
    which = getattr(settings, "bias", "none")
    if which == "none":
        return []
    ending = ".bias" if which == "all" else ".base_layer.bias"
    names = (name for name, _ in model.named_parameters() if name.endswith(ending))
    return [name for name in names if ".original_module." not in name]


def _check_tied(tensors: dict[str, Tensor], places: dict[str, Tensor], source: ModelConfig) -> None:
    """Of two tensors for one tied weight, the later would silently overwrite the earlier."""
    first_names: dict[int, str] = {}
    for name, tensor in tensors.items():
        first = first_names.setdefault(id(places[name]), name)
        if first != name and not torch.equal(tensors[first], tensor):
            raise ConfigError(
                f"The adapter {source.adapter} does not fit {source.path}: its {first} and {name} "
                "differ, but the model ties them. Was it trained with tie_word_embeddings=false?"
            )


def _vocabulary_weights(model: Any) -> list[nn.Parameter]:
    """The weights that have a row for each token. A tied weight is listed once."""
    layers = (model.get_input_embeddings(), model.get_output_embeddings())
    return list(dict.fromkeys(w for layer in layers for w in layer.parameters(recurse=False)))


def _resize(model: Any, weights: list[nn.Parameter], size: int) -> None:
    """New rows are NaN until the adapter fills them.

    transformers' `resize_token_embeddings` would draw them at random, and would tie a head that
    it had found to differ from the embedding.
    """
    for weight in weights:
        rows = weight.new_full((size, *weight.shape[1:]), torch.nan)
        rows[: len(weight)] = weight.data[:size]
        weight.data = rows
    embedding = model.get_input_embeddings()
    embedding.num_embeddings = model.get_output_embeddings().out_features = size
    if (embedding.padding_idx or 0) >= size:
        embedding.padding_idx = None
    model.config.get_text_config().vocab_size = size


@torch.no_grad()
def _check_new_rows(model: Any, added: range, source: ModelConfig) -> None:
    """Refuse an adapter that leaves an added token without an embedding or a row in the head.

    The two layers are run, since an adapter has many ways to supply a row or to add to one.
    """
    base = model.get_base_model()
    embedding, head = base.get_input_embeddings(), base.get_output_embeddings()
    embedded = embedding(torch.tensor([added], device=base.device))[0]
    logits = head(embedded.new_ones(1, 1, head.weight.shape[1]))[0, 0, added.start :]
    for layer, absent in [("embedding", embedded.isnan().any(1)), ("head", logits.isnan())]:
        if absent.any():
            raise ConfigError(
                f"The adapter {source.adapter} was trained with {added.stop:,} tokens, and "
                f"{source.path} has {added.start:,}. Neither holds the {layer}'s weights for "
                f"{counted(int(absent.sum()), 'added token')}. Save the adapter with "
                "save_embedding_layers=True, or name the resized model as its base."
            )


def _is_another(named: str | None, used: str) -> bool:
    """Whether two names seem to mean different models. A moved or mirrored one keeps its name."""
    if not named:
        return False
    if Path(named).is_dir() and Path(used).is_dir():
        return not Path(named).samefile(used)
    return not any(Path(a).name.lower() in b.lower() for a, b in [(named, used), (used, named)])
