"""Which model is this? `resolve.py` answers that once, and all other code reads the answer."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import cast

from seqtool.config import Config, ModelConfig, ReferenceConfig
from seqtool.models.adapter import Adapter
from seqtool.models.checkpoint import Checkpoint
from seqtool.models.hub import GENERATION_CONFIG_FILE, Location
from seqtool.models.kinds import ModelKind
from seqtool.models.parts import NO_ADAPTER, UNQUANTISED
from seqtool.models.stored_reference import StoredReference
from seqtool.models.training_place import TrainingPlace


@dataclass(frozen=True)
class ExpectedTokenizer:
    """A checkpoint that holds no copy of its tokenizer and template has recorded this of them."""

    checkpoint: Path
    fingerprint: str | None
    template_digest: str | None


@dataclass(frozen=True)
class ModelSource:
    """A model's files, found and checked. Using a source asks the Hub for no further commit."""

    settings: ModelConfig  # These are the user's, with any tokenizer that the other model lends.
    explicit: ModelConfig  # These name the same model part by part, for a record of its files.
    kind: ModelKind
    adapter: Adapter | None
    tokenizer: Location | None  # None stands for the model's own.
    has_adapters_tokenizer: bool  # `tokenizer` is an adapter's folder, this model's or another's.
    # This is the config of the model that `tokenizer` was made for. It is looked for only where
    # this model has no tokenizer to compare that one with.
    tokenizer_origin: Location | None
    chat_template: str | None  # This is a Jinja file, or the template itself.
    trained_window: int | None
    # `identify_model` fills in these two, since hashing the weights may take minutes.
    fingerprint: str | None = None
    training: TrainingPlace | None = None

    @property
    def weights(self) -> Location:
        return self.kind.weights

    @property
    def config(self) -> Location:
        return self.kind.config

    @property
    def path(self) -> str:
        """The place of the weights. Where the user named an adapter's folder, it is its base's."""
        return self.weights.path

    @property
    def named_adapter(self) -> str | None:
        """The adapter that the user named beside the model's path."""
        if self.settings.adapter == NO_ADAPTER:
            return None
        return self.settings.adapter

    @property
    def name(self) -> str:
        """The model as the user named it, with any quantisation."""
        name = str(self.settings.path)
        if self.named_adapter:
            name += f" with {self.named_adapter}"
        if self.quantize:
            name += f" ({self.quantize})"
        return name

    @property
    def quantize(self) -> str | None:
        """How loading quantises the base: as the user says, or else as the adapter was trained."""
        if self.explicit.quantize == UNQUANTISED:
            return None
        return self.explicit.quantize

    @property
    def is_random(self) -> bool:
        return self.settings.init == "random"

    @property
    def is_local(self) -> bool:
        """Whether the weights or the adapter lie on this machine, and not on the Hub."""
        if self.adapter is not None and self.adapter.location.is_local:
            return True
        return self.weights.is_local

    @property
    def trust_remote_code(self) -> bool:
        return self.settings.trust_remote_code

    @property
    def hub_kernels(self) -> bool:
        return self.settings.hub_kernels

    @property
    def peft_can_read_base(self) -> bool:
        return self.kind.peft_can_read

    @property
    def paths(self) -> list[str]:
        """The folders, files and Hub ids that the model is read from."""
        paths = [self.weights.path, self.config.path]
        if self.adapter is not None:
            paths.append(self.adapter.path)
        if self.tokenizer is not None:
            paths.append(self.tokenizer.path)
        if self.chat_template:
            paths.append(self.chat_template)
        return paths

    @property
    def checkpoints(self) -> list[Checkpoint]:
        """The training checkpoints that the weights and the adapter are read from."""
        checkpoints = []
        if self.kind.trained is not None:
            checkpoints.append(self.kind.trained)
        if self.adapter is not None and self.adapter.checkpoint is not None:
            checkpoints.append(self.adapter.checkpoint)
        return checkpoints

    @property
    def expected_tokenizer(self) -> ExpectedTokenizer | None:
        checkpoint = self.adapter.checkpoint if self.adapter else self.kind.trained
        if checkpoint is None or checkpoint.old is None:
            return None
        old = checkpoint.old
        return ExpectedTokenizer(checkpoint.path, old.tokenizer_fingerprint, old.template_digest)

    def config_file(self) -> Path | None:
        """Return the config as a file, or None for a kind of model that has no such file."""
        return self.kind.config_file()

    def generation_file(self) -> Path | None:
        """Return where the generation settings are. An adapter's come first, as in loading."""
        candidates: list[tuple[str, Checkpoint | None]] = [(self.path, self.kind.trained)]
        if self.adapter is not None:
            candidates.insert(0, (self.adapter.path, self.adapter.checkpoint))
        for place, checkpoint in candidates:
            if checkpoint is not None and checkpoint.generation_config is not None:
                return checkpoint.generation_config
            if Path(place, GENERATION_CONFIG_FILE).is_file():
                return Path(place, GENERATION_CONFIG_FILE)
        config_file = self.config_file()
        if config_file is None:
            return None
        return config_file.with_name(GENERATION_CONFIG_FILE)

    def check_bases(self) -> None:
        """Refuse a checkpoint or an adapter on other weights than seqtool trained it on.

        This hashes the base, so it is for one rank.
        """
        if self.is_random:
            return
        self.kind.check_start()
        if self.adapter is not None and self.adapter.has_proven_base:
            self.adapter.check_base(self.path, self.kind.fingerprint())

    def unquantised(self) -> ModelSource:
        """Return the same files, to be loaded as they are stored."""
        return replace(self, explicit=replace(self.explicit, quantize=UNQUANTISED))

    def without_adapter(self) -> ModelSource:
        """Return the base alone. It keeps this model's tokenizer."""
        explicit = replace(self.explicit, adapter=None)
        unidentified = replace(self, fingerprint=None, training=None)
        return replace(unidentified, settings=explicit, explicit=explicit, adapter=None)


@dataclass(frozen=True)
class Models:
    """A command's model, and any reference: a second model, or else a `stored` one."""

    model: ModelSource
    reference: ModelSource | None = None
    stored: StoredReference | None = None

    def __iter__(self) -> Iterator[ModelSource]:
        yield self.model
        if self.reference is not None:
            yield self.reference

    def settings_in(self, config: Config) -> Config:
        """Return `config` as a run stores it: with any tokenizer that one model lends the other."""
        config = replace(config, model=self.model.settings)
        if self.reference is None:
            return config
        return replace(config, reference=cast(ReferenceConfig, self.reference.settings))
