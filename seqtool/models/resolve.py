"""Resolve the user's settings to a `ModelSource`, or refuse them. Imports no torch.

Resolving is quick. Identifying hashes the weights, so a command does it after its other checks.
"""

from __future__ import annotations

import os
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from seqtool.config import Config, ModelConfig, ReferenceConfig
from seqtool.errors import ConfigError, SeqtoolError
from seqtool.models.adapter import Adapter
from seqtool.models.fingerprints import hash_json
from seqtool.models.hub import (
    ADAPTER_CONFIG_FILE,
    CONFIG_FILE,
    TOKENIZER_CONFIG_FILE,
    Hub,
    Location,
)
from seqtool.models.kinds import has_tokenizer_files, kind_of
from seqtool.models.parts import NO_ADAPTER, explicit_settings
from seqtool.models.quantisation import check_quantisable
from seqtool.models.source import Models, ModelSource
from seqtool.models.stored_reference import StoredReference, check_files, find_stored_reference
from seqtool.models.trained_window import window_of
from seqtool.models.training_place import TrainingPlace, training_place
from seqtool.runtime.files import file_checksum
from seqtool.runtime.world import World

Settings = TypeVar("Settings", bound=ModelConfig)


def resolve_models(
    config: Config, world: World, hub: Hub | None = None, weights: bool = True
) -> Models:
    """Every rank calls this. Rank 0 asks the Hub, and the others take its answers.

    A command that loads no `weights` gets no reference, and need not say which weights it means.
    """
    hub = hub or Hub()
    models = world.on_main(partial(_resolve_both, config, hub, weights))
    if models.stored is not None:
        world.on_main(partial(check_files, models.stored))
    if world.size == 1:
        return models
    hub.take_answers(world.from_main(hub))

    # Each rank finds the files itself, since its node may lack them or have them elsewhere.
    def resolve_here() -> Models:
        if world.is_main:
            return models
        try:
            return _resolve_both(config, hub, weights)
        except SeqtoolError as error:
            # All ranks will raise it, so it must say whose node lacks what rank 0 has.
            raise type(error)(f"Rank {world.rank} cannot use the model. {error}") from error

    return world.on_each(resolve_here)[world.rank]


def resolve_model(
    settings: ModelConfig, role: str = "model", hub: Hub | None = None, weights: bool = True
) -> ModelSource:
    """Resolve one model in this process. `role` is the key under which messages name its settings.

    With `weights`, files that leave open which weights are meant are refused too.
    """
    hub = hub or Hub()
    source = _resolve(settings, role, hub)
    if weights and not source.is_random:
        chose = settings.adapter is not None or source.adapter is not None
        source.kind.check_unambiguous(source.explicit, chose, role, hub)
    return source


def identify_models(models: Models, seed: int, world: World) -> Models:
    """Every rank calls this, and gets the fingerprints that rank 0 alone computes."""
    identified = []
    for source in models:
        # Only the model's place in training is recorded, so only its damage is worth a warning.
        quiet = source is not models.model
        fingerprint, training = world.on_main(partial(_identity, source, seed, quiet))
        identified.append(replace(source, fingerprint=fingerprint, training=training))
    if models.reference is None:
        return replace(models, model=identified[0])
    return replace(models, model=identified[0], reference=identified[1])


def identify_model(source: ModelSource, seed: int = 0) -> ModelSource:
    """Return `source` with its fingerprint and its place in training."""
    fingerprint, training = _identity(source, seed, quiet=False)
    return replace(source, fingerprint=fingerprint, training=training)


def expand_home(settings: Settings) -> Settings:
    """A shell leaves the ~ of `model.adapter=~/lora` as it is."""
    expanded: dict[str, Any] = {}
    for key in ("path", "tokenizer", "adapter", "chat_template"):
        if getattr(settings, key):
            expanded[key] = os.path.expanduser(getattr(settings, key))
    return replace(settings, **expanded)


def _resolve_both(config: Config, hub: Hub, weights: bool) -> Models:
    model = resolve_model(config.model, "model", hub, weights)
    if not weights:
        return Models(model)
    check_quantisable(model)
    if not config.reference.path:
        _check_no_reference_settings(config.reference)
        return Models(model)
    stored = find_stored_reference(config.reference)
    if stored is not None:
        return Models(_borrow_stored_tokenizer(model, stored, hub), stored=stored)
    reference = resolve_model(config.reference, "reference", hub)
    check_quantisable(reference, "reference")
    return Models(
        _borrow_tokenizer(model, reference, "model", hub),
        _borrow_tokenizer(reference, model, "reference", hub),
    )


def _resolve(
    settings: ModelConfig, role: str, hub: Hub, lent_tokenizer: Location | None = None
) -> ModelSource:
    explicit = _checked_explicit_settings(settings, role)
    kind = kind_of(str(explicit.path)).locate(explicit, role, hub)
    adapter = None
    if explicit.adapter:
        adapter = Adapter.locate(explicit, role, hub)

    parts = _with_adapters_tokenizer(kind.with_recorded_parts(explicit), adapter, hub)
    tokenizer = lent_tokenizer
    if tokenizer is None and parts.tokenizer:
        tokenizer = _locate_tokenizer(parts.tokenizer, role, hub)
    has_adapters_tokenizer = _is_adapters_tokenizer(tokenizer, kind.config, adapter)

    is_random = settings.init == "random"
    origin = lent_tokenizer
    needs_origin = kind.embeds_tokenizer or (is_random and has_adapters_tokenizer)
    if origin is None and tokenizer is not None and needs_origin:
        origin = _tokenizer_origin(tokenizer.path, hub)

    trained_window = None
    if not is_random:  # An adapter can only widen its base's window.
        trained_window = (
            max(window_of(explicit.path) or 0, window_of(explicit.adapter) or 0) or None
        )
    return ModelSource(
        settings=settings,
        explicit=explicit,
        kind=kind,
        adapter=adapter,
        tokenizer=tokenizer,
        has_adapters_tokenizer=has_adapters_tokenizer,
        tokenizer_origin=origin,
        chat_template=parts.chat_template,
        trained_window=trained_window,
    )


def _checked_explicit_settings(settings: ModelConfig, role: str) -> ModelConfig:
    """Refuse what is wrong with the settings themselves, before any file is located."""
    if not settings.path:
        raise ConfigError(f"No {role} was given. Pass {role}=<preset, Hub id or folder>.")
    for name, value in asdict(settings).items():
        if value == "":  # Most likely a shell variable is not set.
            raise ConfigError(f"{role}.{name} is empty. Give it a value, or leave it out.")
    is_config_file = settings.path.endswith(".json") and Path(settings.path).is_file()
    if not (is_config_file and settings.init == "random"):
        _check_weights_place(f"{role}.path", settings.path)

    explicit = explicit_settings(settings)
    path = str(explicit.path)
    _check_init(explicit, role)
    if path != settings.path:
        _check_weights_place(f"the base model in {Path(settings.path, ADAPTER_CONFIG_FILE)}", path)
    if explicit.tokenizer is not None:
        _check_place(f"{role}.tokenizer", explicit.tokenizer)
    if explicit.adapter is not None:
        _check_place(f"{role}.adapter", explicit.adapter)
    if Path(path).exists() and settings.revision not in (None, "main"):
        what = "file" if Path(path).is_file() else "folder"
        raise ConfigError(f"{role}.revision is for a Hub id, and {path} is a {what}. Remove it.")
    return explicit


def _check_no_reference_settings(reference: ReferenceConfig) -> None:
    """Refuse settings for a reference that would never be loaded."""
    keys = [key for key, value in asdict(reference).items() if value]
    if keys:
        raise ConfigError(
            f"reference.{keys[0]} is set, but there is no reference. "
            "Add reference=<preset, Hub id or folder>, which may be the model itself."
        )


def _check_init(explicit: ModelConfig, role: str) -> None:
    """Refuse settings that contradict `model.init`."""
    if explicit.config and explicit.init != "random":
        raise ConfigError(
            f"{role}.config changes the design of a model that has no weights yet. "
            f"Add {role}.init=random, or leave it out."
        )
    if explicit.init == "random" and explicit.adapter:
        raise ConfigError(
            f"{role}.init=random does not go with the adapter {explicit.adapter}, which fits only "
            "the weights that it learnt on. Name the base model alone."
        )


def _check_weights_place(label: str, place: str) -> None:
    if kind_of(place).file_type is None:  # A kind that is one file checks its path itself.
        _check_place(label, place)


def _check_place(label: str, place: str) -> None:
    """Refuse what can be neither a folder nor a Hub id."""
    if Path(place).is_dir():
        return
    file_type = kind_of(place).file_type
    if file_type is not None:
        raise ConfigError(
            f"{label}: {place} is a {file_type} file, which can only be a whole model."
        )
    if Path(place).exists():
        hint = ""
        if place.endswith(".json") and label.endswith(".path"):
            hint = f" To start from a config alone, add {label.partition('.')[0]}.init=random."
        raise ConfigError(f"{label}: {place} is a file. Give the folder that holds it.{hint}")
    if "://" in place:
        raise ConfigError(f"{label}: {place} is a URL. Give a folder, or a Hub id: owner/name.")
    if place.startswith((".", "/", "~")) or place.count("/") > 1:
        raise ConfigError(f"{label}: there is no folder {place}.")


def _with_adapters_tokenizer(parts: ModelConfig, adapter: Adapter | None, hub: Hub) -> ModelConfig:
    """Name the tokenizer and template beside the adapter, which are those that it learnt with."""
    if adapter is None or parts.tokenizer or adapter.path == parts.path:
        return parts
    if adapter.checkpoint is not None and adapter.checkpoint.old is not None:
        return parts  # An old checkpoint has no such files.
    if hub.is_known_to_hold(adapter.companions, TOKENIZER_CONFIG_FILE):
        return replace(parts, tokenizer=adapter.companions)
    template = Path(adapter.companions, "chat_template.jinja")
    if parts.chat_template is None and template.is_file():
        return replace(parts, chat_template=str(template))
    return parts


def _locate_tokenizer(place: str, role: str, hub: Hub) -> Location:
    if Path(place).is_dir() and not has_tokenizer_files(Path(place)):
        raise ConfigError(f"{role}.tokenizer: {place} holds no tokenizer files.")
    # Old tokenizers lack this file, and then get no commit. What counts is that the Hub answers.
    return hub.locate(place, TOKENIZER_CONFIG_FILE)


def _is_adapters_tokenizer(
    tokenizer: Location | None, config: Location, adapter: Adapter | None
) -> bool:
    if tokenizer is None or tokenizer.path == config.path:
        return False
    if adapter is not None and tokenizer.path == adapter.companions:
        return True
    return Path(tokenizer.path, ADAPTER_CONFIG_FILE).is_file()


def _tokenizer_origin(place: str, hub: Hub) -> Location | None:
    """Locate the config of the model at `place`, or of the base of the adapter there."""
    try:
        explicit = explicit_settings(ModelConfig(place))
        kind = kind_of(str(explicit.path))
        if kind.embeds_tokenizer:
            return None
        return kind.locate(explicit, "model", hub).config
    except SeqtoolError:  # A tokenizer needs no model beside it.
        return None


def _borrow_tokenizer(source: ModelSource, lender: ModelSource, role: str, hub: Hub) -> ModelSource:
    """Give a model that only embeds its tokenizer, as a GGUF file does, that of the other model.

    That one is whole, where an embedded one must be rebuilt. Loading checks that it fits.
    """
    if not source.kind.embeds_tokenizer or source.explicit.tokenizer:
        return source
    lenders_parts = lender.kind.with_recorded_parts(lender.explicit)
    if lender.kind.embeds_tokenizer and not lenders_parts.tokenizer:
        return source
    place = lenders_parts.tokenizer or lender.config.path
    if Path(place).exists() and not has_tokenizer_files(Path(place)):
        return source

    pinned = None
    if lenders_parts.revision and not lenders_parts.tokenizer and not lender.config.is_local:
        # `model.tokenizer` has no revision, so the settings name the cache's folder for the commit.
        pinned = lender.config
        cached_config = pinned.cached_file(CONFIG_FILE)
        if cached_config is not None:
            place = str(cached_config.parent)
    trusted = source.trust_remote_code or lender.trust_remote_code
    settings = replace(source.settings, tokenizer=place, trust_remote_code=trusted)
    return _resolve(settings, role, hub, pinned)


def _borrow_stored_tokenizer(source: ModelSource, stored: StoredReference, hub: Hub) -> ModelSource:
    """Do as `_borrow_tokenizer` does, with the copy that a stored reference keeps."""
    folder = stored.tokenizer_folder
    if not source.kind.embeds_tokenizer or source.explicit.tokenizer or folder is None:
        return source
    return _resolve(replace(source.settings, tokenizer=str(folder)), "model", hub)


def _identity(source: ModelSource, seed: int, quiet: bool) -> tuple[str, TrainingPlace | None]:
    return _fingerprint(source, seed), training_place(source.settings, quiet)


def _fingerprint(source: ModelSource, seed: int) -> str:
    """Return the Hub's commit or a hash of the weights, with that of any adapter after a `+`.

    Under `model.init=random`, a hash of the config and `seed` stands for the weights.
    """
    if source.is_random:
        design = source.config.commit or file_checksum(Path(str(source.config_file())))
        return "random-" + hash_json([design, source.settings.config, seed])
    source.check_bases()
    fingerprint = source.kind.fingerprint()
    if source.adapter is None and source.kind.has_adapter_beside:
        return f"{fingerprint}+{NO_ADAPTER}"
    if source.adapter is None or source.adapter.path == source.path:  # One hash covers both.
        return fingerprint
    return f"{fingerprint}+{source.adapter.fingerprint()}"
