"""What a command sets up once it has imported torch: the device, the tokenizer and the loaders."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from seqtool.config import Config
from seqtool.data.loader import Loader
from seqtool.data.token_store import StoredTokens, TokenStore, vocabulary_key
from seqtool.data.tokenize.vocabulary import load_vocabulary, tokenizer_fingerprint
from seqtool.errors import ConfigError
from seqtool.messages import warn
from seqtool.models.source import Models
from seqtool.prepare.inputs import DataSet, Inputs
from seqtool.prepare.job import Job
from seqtool.prepare.placement import Placement, TrainingNeeds
from seqtool.runs.tokenizer_identity import same_vocabulary
from seqtool.runtime.world import World
from seqtool.types import Purpose, TokenizerInfo, lowest_limit

if TYPE_CHECKING:
    from seqtool.engine.engine import Engine, Reference
    from seqtool.engine.stored_head import StoredHead


@dataclass(frozen=True)
class Vocabularies:
    """A run's vocabularies. Models of one family may pad their embeddings to different sizes."""

    model: TokenizerInfo  # with all the rows of its embedding
    shared: TokenizerInfo  # what both models can take, and so what the data is tokenised for
    # Where the sizes differ, the number of ids that the reference's distribution is taken over.
    shared_ids: int | None


@dataclass(frozen=True)
class Setup:
    """Setup has all that it takes to tokenise data and to load the models."""

    config: Config
    job: Job
    models: Models
    placement: Placement
    vocabularies: Vocabularies
    store: TokenStore | None
    vocabulary_key: str  # for the store, if there is one

    @property
    def world(self) -> World:
        return self.job.world

    @property
    def vocabulary(self) -> TokenizerInfo:
        return self.vocabularies.shared

    def record_loader(self, data_set: DataSet, purpose: Purpose) -> Loader:
        """Make the loader of a data set that is scored."""
        from seqtool.data.tokenize.encoder import Encoder

        config = self.config
        data = data_set.data
        offsets = purpose == "score" and config.score.offsets
        if offsets and self.vocabulary.tokenizer is None:
            raise ConfigError("score.offsets needs a tokenizer. Name one with model.tokenizer.")
        if purpose == "score" and data.joins_words and config.output.unit == "word":
            offsets = True  # They lead from a word's tokens back to its row.
        encoder = Encoder(self.vocabulary, data, config.protocol, purpose, offsets)
        loader = Loader(data, data_set.rows, encoder, config.collator, config.parallel.sp_degree)
        return self.with_store(loader)

    def task_loader(self, data_set: DataSet) -> Loader:
        task = data_set.task
        assert task is not None
        loader = replace(task.loader(self.vocabulary, self.config), rows=data_set.rows)
        vocabulary = self.vocabulary
        limits = vocabulary.size, vocabulary.context, vocabulary.trained_window
        return self.with_store(loader, task.reader.task, limits)

    def with_store(self, loader: Loader, *settings: object) -> Loader:
        """Let `loader` use the token store. `settings` add to what its encoder says of itself."""
        if self.store is None:
            return loader
        identity = loader.encoder.identity()
        stored = StoredTokens.of(self.store, self.vocabulary_key, identity, *settings)
        return replace(loader, stored=stored)

    def load_reference(self) -> Engine:
        """Load the reference, without the rows that only pad its vocabulary or the model's."""
        reference = self.placement.load_engine("reference")
        reference.backbone.shared_ids = self.vocabularies.shared_ids
        return reference

    def load_reference_beside(self, engine: Engine) -> Reference:
        """Load the reference, or the head of a stored one, to score the batches of `engine`."""
        if self.models.stored is not None:
            head = self.load_stored_head(engine)
            engine.keep_alone_above(head.alone_above)
            return head
        reference = self.load_reference()
        engine.pair_with(reference)
        return reference

    def load_stored_head(self, engine: Engine) -> StoredHead:
        """Load the stored reference's head on the device of `engine`. Every rank calls this."""
        from seqtool.engine.stored_head import StoredHead

        assert self.models.stored is not None
        with self.world.at_own_pace():
            return StoredHead(self.models.stored, engine.backbone, self.vocabularies.shared_ids)

    def opening(
        self,
        data: Sequence[Loader] = (),
        validation: Sequence[Loader] = (),
        tasks: Sequence[Loader] = (),
    ) -> dict[str, str]:
        """Return what runs on these loaders, in words for the terminal and the page."""
        placement = self.placement
        lines = {"model": self.models.model.name}
        if self.models.model.is_random:
            lines["model"] += ", at random"
        if self.models.reference is not None:
            precision = placement.reference_precision.name
            lines["reference"] = f"{self.models.reference.name} in {precision}"
        stored = self.models.stored
        if stored is not None:
            origin = f"{stored.model.name} in {stored.precision}"
            lines["reference"] = f"{self.config.reference.path}, stored from {origin}"
        lines["precision"] = f"{placement.precision.name} on {placement.device.type}"
        if self.world.size > 1:
            lines["precision"] += f", {self.world.size} ranks"
        if data:
            lines["window"] = self._describe_window(data[0])
        for label, loaders in (("data", data), ("validation", validation), ("tasks", tasks)):
            if loaders:
                lines[label] = ", ".join(loader.name for loader in loaders)
        return lines

    def _describe_window(self, loader: Loader) -> str:
        protocol = self.config.protocol
        window = loader.encoder.settings()["protocol.window"]
        if protocol.window is None and window == self.vocabulary.trained_window:
            return f"{window:,} (as trained, protocol {protocol.name})"
        return f"{window:,} (protocol {protocol.name})"


def set_up(
    inputs: Inputs, job: Job, purpose: Purpose, training: TrainingNeeds | None = None
) -> Setup:
    """Choose the device and load the tokenizer. Every rank calls this, and it imports torch."""
    config = inputs.config
    placement = Placement(config, inputs.models, job.world, training)
    store = job.token_store(config) if purpose == "train" else job.scoring_store(config)
    with job.world.at_own_pace():
        vocabularies = _load_vocabularies(config, inputs.models, purpose)
        key = "" if store is None else vocabulary_key(vocabularies.shared)
    return Setup(config, job, inputs.models, placement, vocabularies, store, key)


def warn_of_slow_paths(model: Engine | None, reference: Reference | None, world: World) -> None:
    """Say why each fast path is off that the self-check has switched off."""
    if not world.is_main:
        return
    for role, engine in (("the model", model), ("the reference", reference)):
        if engine is not None:
            for path, reason in engine.switched_off.items():
                warn(f"The fast path {path} is off for {role}: {reason}.")


def _load_vocabularies(config: Config, models: Models, purpose: Purpose) -> Vocabularies:
    """Load the model's vocabulary, and narrow it to what any reference can take too."""
    model = load_vocabulary(models.model)
    context = model.context
    trained_window = model.trained_window
    shared_ids = None
    reference, reference_fingerprint = _reference_vocabulary(models)
    if reference is not None:
        if not _have_same_tokens(model, reference.size, reference_fingerprint):
            raise _other_vocabulary(config, models, purpose)
        if reference.size != model.size:
            last_token = max(model.tokenizer.get_vocab().values())
            shared_ids = min(last_token + 1, model.size, reference.size)
        context = lowest_limit(context, reference.context)
        if purpose != "train":  # A trained model is saved with its own window, not its teacher's.
            trained_window = lowest_limit(trained_window, reference.trained_window)
    if context and purpose == "score" and config.score.hidden_states:
        context -= 1  # The last token is fed too.
    shared = replace(
        model, size=shared_ids or model.size, context=context, trained_window=trained_window
    )
    return Vocabularies(replace(model, context=context), shared, shared_ids)


def _reference_vocabulary(models: Models) -> tuple[TokenizerInfo | None, str | None]:
    """Return the vocabulary of a live or stored reference, and its tokenizer's fingerprint."""
    if models.reference is not None:
        vocabulary = load_vocabulary(models.reference)
        return vocabulary, tokenizer_fingerprint(vocabulary)
    if models.stored is None:
        return None, None
    head = models.stored.head
    vocabulary = TokenizerInfo(None, head.vocabulary_size, head.context, None, head.trained_window)
    return vocabulary, models.stored.model.tokenizer_fingerprint


def _other_vocabulary(config: Config, models: Models, purpose: Purpose) -> ConfigError:
    """Return the refusal of a reference whose tokens are not the model's."""
    stored = models.stored
    advice = ""
    if stored is not None and stored.model.tokenizer_fingerprint and not stored.tokenizer_folder:
        # The reference has no tokenizer to lend, so a GGUF file's own was rebuilt.
        advice = (
            " If either is a GGUF file, add model.tokenizer=<the original model> to the "
            "command in which it is the model."
        )
    elif purpose != "train":
        advice = " Run eval-ppl on each, then `seqtool compare`."
    return ConfigError(
        f"The reference {config.reference.path} has another vocabulary than "
        f"{config.model.path}, so it cannot score the same tokens.{advice}"
    )


def _have_same_tokens(
    model: TokenizerInfo, reference_size: int, reference_fingerprint: str | None
) -> bool:
    """Without both tokenizers, nothing shows that a difference in size is only padding."""
    model_fingerprint = tokenizer_fingerprint(model)
    if model_fingerprint is None or reference_fingerprint is None:
        return model.size == reference_size
    return same_vocabulary(model_fingerprint, reference_fingerprint)
