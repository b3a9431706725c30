"""Put a peft adapter on its base, which first gets the vocabulary that the adapter learnt with."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from seqtool.data.tokenize.vocabulary import adapted_size
from seqtool.engine.accounting import account_for_adapter, some_tensors
from seqtool.engine.bitsandbytes import import_without_downloads
from seqtool.errors import ConfigError, counted
from seqtool.messages import warn
from seqtool.models.adapter import ADAPTER_NAME, read_peft_config, read_peft_tensors, stored_name
from seqtool.models.adapter_checks import check_has_effect, check_repeatable_start
from seqtool.models.hub import GENERATION_CONFIG_FILE, Location
from seqtool.models.source import ModelSource
from seqtool.private_api.peft import adapter_key_mapping
from seqtool.runtime.world import World

_WRAPPERS = re.compile(r"^base_model\.model\.|\.(base_layer|original_module|token_adapter)(?=\.)")
# Some versions of peft store a whole module a second time, under the name of its wrapper.
_SECOND_COPY = re.compile(r"\.(modules_to_save|trainable_tokens_(delta|original))(\.|$)")


class AdapterLoader:
    """Loads a source's adapter from `files`, which are in peft's format, and checks every tensor.

    Without `trainable`, the adapter is frozen.
    """

    def __init__(self, source: ModelSource, files: Location, trainable: bool) -> None:
        import_without_downloads()
        assert source.adapter is not None
        self._files = files
        self._base_path = source.path
        self._has_proven_base = source.adapter.has_proven_base
        self._trainable = trainable
        # Training may start from an untrained adapter, and what seqtool trained is as it was left.
        self._must_have_effect = not (trainable or source.adapter.is_from_seqtool)
        self._peft_config = read_peft_config(files)

    @property
    def rewrites_base(self) -> bool:
        """Whether loading the adapter may compute with the base's weights, as PiSSA's does."""
        start = getattr(self._peft_config, "init_lora_weights", None)
        return start not in (True, False, "gaussian", "eva")

    def check(self) -> None:
        """Refuse what can be told before the base's weights load."""
        check_repeatable_start(self._peft_config, self._files.path)
        if self._must_have_effect:
            tensors = read_peft_tensors(self._files)
            check_has_effect(self._peft_config, tensors, self._files.path, {})

    def apply_to(self, model: Any, world: World, sharded: bool) -> Any:
        """Return the base `model` with the adapter on it. Every rank calls this."""
        path = self._files.path
        base_size = model.config.get_text_config().vocab_size
        with world.at_own_pace():
            tensors = read_peft_tensors(self._files)
        size = adapted_size(base_size, self._peft_config, tensors)
        resized = _vocabulary_weights(model) if size != base_size else []
        if sharded:
            _gather_replaced_weights(model, tensors, resized)
        if self._must_have_effect:
            check_has_effect(self._peft_config, tensors, path, _originals(model, tensors, sharded))
        del tensors

        with world.at_own_pace(), self._files.loading():
            if resized:
                _resize(model, resized, size)
            model, unused = self._load_into(model)
            if size > base_size:
                self._check_new_rows(model, range(base_size, size))
                # Any NaN rows that are left are hidden by the adapter's own rows.
                for weight in resized:
                    weight.data[base_size:].nan_to_num_(0.0)
            if Path(path, GENERATION_CONFIG_FILE).is_file():  # It lists the learnt stop tokens.
                from transformers import GenerationConfig

                model.get_base_model().generation_config = GenerationConfig.from_pretrained(path)

        if world.is_main and unused:
            warn(f"{path} holds {some_tensors(unused)} that scores do not depend on.")
        named_base = self._peft_config.base_model_name_or_path
        if world.is_main and not self._has_proven_base and _is_another(named_base, self._base_path):
            warn(
                f"The adapter {path} names {named_base} as its base, and is applied to "
                f"{self._base_path}."
            )
        return model

    def _load_into(self, base: Any) -> tuple[Any, list[str]]:
        """Do as `PeftModel.from_pretrained`. Return the model, and the unused tensors' names."""
        from peft import MODEL_TYPE_TO_PEFT_MODEL_MAPPING, PeftModel

        path = self._files.path
        peft_config = self._peft_config
        if self._trainable and peft_config.is_prompt_learning:
            raise ConfigError(f"{path} is a learnt prompt, which peft cannot train further.")
        peft_config.inference_mode = not self._trainable
        key_mapping = None if peft_config.is_prompt_learning else adapter_key_mapping(base)
        device = str(base.device)
        peft_class = MODEL_TYPE_TO_PEFT_MODEL_MAPPING.get(peft_config.task_type, PeftModel)
        model = peft_class(base, peft_config)
        places = model.state_dict(keep_vars=True)
        loaded_names: set[str] = set()

        def inspect(module: nn.Module, tensors: dict[str, Tensor], *_: Any) -> None:
            """peft has by now renamed the file's tensors to the model's names."""
            placed = {name: tensor for name, tensor in tensors.items() if name in places}
            mismatched = []
            for name, tensor in placed.items():
                if tensor.shape != places[name].shape:
                    mismatched.append((stored_name(name), tensor.shape, places[name].shape))
            account_for_adapter(model, path, self._base_path, mismatched=mismatched)
            self._check_tied(placed, places)
            loaded_names.update(placed)

        try:
            with model.register_load_state_dict_pre_hook(inspect):
                report = model.load_adapter(
                    path,
                    ADAPTER_NAME,
                    is_trainable=self._trainable,
                    torch_device=device,
                    key_mapping=key_mapping,
                    strict_adapter_check="ignore",
                    revision=self._files.commit,
                )
        except KeyError as error:  # peft looks up whole modules, token rows and prompts by name.
            account_for_adapter(model, path, self._base_path, missing=[str(error.args[0])])
            raise

        # A tied weight is stored under only one of its names, so weights are told by identity.
        loaded_ids = {id(places[name]) for name in loaded_names}
        missing = []
        for name in [*report.missing_keys, *_trained_biases(model, peft_config)]:
            if id(places[name]) not in loaded_ids:
                missing.append(stored_name(name))
        unused = [name for name in report.unexpected_keys if not _SECOND_COPY.search(name)]
        replaced = [name for name in loaded_names if ADAPTER_NAME not in name.split(".")]
        model.seqtool_replaced_weights = sorted(replaced)
        return model, account_for_adapter(model, path, self._base_path, missing, unused)

    def _check_tied(self, tensors: dict[str, Tensor], places: dict[str, Tensor]) -> None:
        """Of two tensors for one tied weight, the later would silently overwrite the earlier."""
        first_names: dict[int, str] = {}
        for name, tensor in tensors.items():
            first = first_names.setdefault(id(places[name]), name)
            if first != name and not torch.equal(tensors[first], tensor):
                raise ConfigError(
                    f"The adapter {self._files.path} does not fit {self._base_path}: its {first} "
                    f"and {name} differ, but the model ties them. Was it trained with "
                    "tie_word_embeddings=false?"
                )

    @torch.no_grad()
    def _check_new_rows(self, model: Any, added: range) -> None:
        """Refuse an adapter that leaves an added token without an embedding or a row in the head.

        The two layers are run, since an adapter has many ways to supply a row or to add to one.
        """
        base = model.get_base_model()
        embedding = base.get_input_embeddings()
        head = base.get_output_embeddings()
        embedded = embedding(torch.tensor([added], device=base.device))[0]
        logits = head(embedded.new_ones(1, 1, head.weight.shape[1]))[0, 0, added.start :]
        for layer, absent in [("embedding", embedded.isnan().any(1)), ("head", logits.isnan())]:
            if absent.any():
                raise ConfigError(
                    f"The adapter {self._files.path} was trained with {added.stop:,} tokens, and "
                    f"{self._base_path} has {added.start:,}. Neither holds the {layer}'s weights "
                    f"for {counted(int(absent.sum()), 'added token')}. Save the adapter with "
                    "save_embedding_layers=True, or name the resized model as its base."
                )


def replaced_weights(model: Any) -> list[str]:
    """Return the base's weights that came from the adapter's file, as resized embeddings do."""
    return list(getattr(model, "seqtool_replaced_weights", ()))


def _gather_replaced_weights(
    model: Any, stored_names: Iterable[str], resized: list[nn.Parameter]
) -> None:
    """The file may hold a head or biases of the base, which cannot be loaded into shards."""
    from seqtool.engine.sharding import make_whole

    names = {_WRAPPERS.sub("", name) for name in stored_names}
    resized_ids = {id(weight) for weight in resized}
    for name, weight in model.named_parameters():
        if id(weight) in resized_ids:
            names.add(name)
    make_whole(model, names)


def _originals(model: Any, stored_names: Iterable[str], sharded: bool) -> dict[str, Tensor]:
    """Return the base's values of those tensors in an adapter's file that stand in for its own."""
    weights = {}
    for name, weight in model.named_parameters(remove_duplicate=False):
        if weight.is_floating_point():  # A quantised weight's integers are not its values.
            weights[name] = weight
    originals = {}
    for name in stored_names:
        base_name = _WRAPPERS.sub("", name)
        layer = base_name.removesuffix(".lora_magnitude_vector")
        if base_name in weights:
            originals[name] = weights[base_name].detach()
        elif layer != base_name and f"{layer}.weight" in weights and not sharded:
            # DoRA stores the length of each row of the weight.
            originals[name] = weights[f"{layer}.weight"].detach().float().norm(dim=-1)
    return originals


def _trained_biases(model: Any, peft_config: Any) -> list[str]:
    """Return the base's biases that the adapter has changed. peft does not notice their absence."""
    which = getattr(peft_config, "bias", "none")
    if which == "none":
        return []
    ending = ".bias" if which == "all" else ".base_layer.bias"
    names = []
    for name, _ in model.named_parameters():
        if name.endswith(ending) and ".original_module." not in name:
            names.append(name)
    return names


def _vocabulary_weights(model: Any) -> list[nn.Parameter]:
    """Return the weights that have a row for each token. A tied weight is listed once."""
    weights = [
        *model.get_input_embeddings().parameters(recurse=False),
        *model.get_output_embeddings().parameters(recurse=False),
    ]
    return list(dict.fromkeys(weights))


def _resize(model: Any, weights: list[nn.Parameter], size: int) -> None:
    """Give `weights` `size` rows. New rows are NaN until the adapter fills them.

    transformers' `resize_token_embeddings` would draw them at random, and would tie a head that
    it had found to differ from the embedding.
    """
    for weight in weights:
        rows = weight.new_full((size, *weight.shape[1:]), torch.nan)
        rows[: len(weight)] = weight.data[:size]
        weight.data = rows
    embedding = model.get_input_embeddings()
    embedding.num_embeddings = size
    if (embedding.padding_idx or 0) >= size:
        embedding.padding_idx = None
    model.get_output_embeddings().out_features = size
    model.config.get_text_config().vocab_size = size


def _is_another(named: str | None, used: str) -> bool:
    """Return whether two names seem to mean different models. A moved one keeps its last part."""
    if not named:
        return False
    if Path(named).is_dir() and Path(used).is_dir():
        return not Path(named).samefile(used)
    named = named.lower()
    used = used.lower()
    return Path(named).name not in used and Path(used).name not in named
