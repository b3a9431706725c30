"""The tokens and the context that both a model and its reference can take."""

from __future__ import annotations

from dataclasses import dataclass, replace

from seqtool.config import Config
from seqtool.data.tokenize.vocabulary import load_vocabulary, tokenizer_fingerprint
from seqtool.errors import ConfigError
from seqtool.runs.tokenizer_identity import same_vocabulary
from seqtool.types import Purpose, TokenizerInfo


@dataclass(frozen=True)
class Vocabularies:
    """A run's vocabularies. Models of one family may pad their embeddings to different sizes."""

    model: TokenizerInfo  # with all the rows of its embedding
    shared: TokenizerInfo  # what the data is tokenised for
    # Where the sizes differ, the number of ids that the reference's distribution is taken over.
    shared_ids: int | None


def load_vocabularies(config: Config, purpose: Purpose) -> Vocabularies:
    model = load_vocabulary(config.model)
    contexts, windows = [model.context], [model.trained_window]
    shared_ids = None
    if config.reference.path:
        reference = load_vocabulary(config.reference)
        if not _have_same_tokens(model, reference):
            advice = "" if purpose == "train" else " Run eval-ppl on each, then `seqtool compare`."
            raise ConfigError(
                f"The reference {config.reference.path} has another vocabulary than "
                f"{config.model.path}, so it cannot score the same tokens.{advice}"
            )
        if reference.size != model.size:
            last_token = max(model.tokenizer.get_vocab().values())
            shared_ids = min(last_token + 1, model.size, reference.size)
        contexts.append(reference.context)
        if purpose != "train":  # A trained model is saved with its own window, not its teacher's.
            windows.append(reference.trained_window)
    context = min(filter(None, contexts), default=None)
    window = min(filter(None, windows), default=None)
    if context and purpose == "score" and config.score.hidden_states:
        context -= 1  # the last token is fed too
    shared = replace(model, size=shared_ids or model.size, context=context, trained_window=window)
    return Vocabularies(replace(model, context=context), shared, shared_ids)


def _have_same_tokens(model: TokenizerInfo, reference: TokenizerInfo) -> bool:
    """Without both tokenizers, nothing shows that a difference in size is only padding."""
    ours, theirs = tokenizer_fingerprint(model), tokenizer_fingerprint(reference)
    if ours is None or theirs is None:
        return model.size == reference.size
    return same_vocabulary(ours, theirs)
