"""Resolve the settings that decide tokens and targets, and refuse those that cannot work."""

from __future__ import annotations

from dataclasses import dataclass, replace

from seqtool.config import DataConfig, ProtocolConfig
from seqtool.config.fields import validate
from seqtool.data.tokenizer import TextTokenizer
from seqtool.errors import ConfigError
from seqtool.types import Purpose, TokenizerInfo

_USUAL_WINDOW = 4096
_LM_EVAL_WINDOW = 2048  # what lm-eval takes for a model that states no context


@dataclass(frozen=True, slots=True)
class TokenSettings:
    window: int
    stride: int
    opening: list[int]  # what is put before a document
    reopening: list[int]  # and before each of its later windows
    append_eos: bool
    add_space: bool
    truncate: str
    cuts_text: bool  # else a long document becomes windows, and loses nothing
    max_length: int | None  # most tokens in an example that is not a window of text
    max_ids: int | None  # the same for token rows, which are often one longer than the context


def within_trained_window(
    protocol: ProtocolConfig, data: DataConfig, purpose: Purpose, vocabulary: TokenizerInfo
) -> ProtocolConfig:
    """Give the protocol the window that the model was pretrained at, if the default is longer.

    Training keeps its own default, since the model then learns the later positions too.
    """
    trained = vocabulary.trained_window
    if trained is None or purpose == "train" or protocol.window is not None:
        return protocol
    if _window(data, protocol, purpose, vocabulary.context) <= trained:
        return protocol
    return replace(protocol, window=trained)


def within_trained_length(
    data: DataConfig, protocol: ProtocolConfig, purpose: Purpose, vocabulary: TokenizerInfo
) -> DataConfig:
    """Hold chats and completions to the pretraining window too, by `data.max_length`."""
    trained, context = vocabulary.trained_window, vocabulary.context
    if trained is None or purpose == "train" or protocol.window or data.max_length:
        return data
    longest = trained + 1  # The last token is only a target.
    if context is not None and context <= longest:
        return data
    return replace(data, max_length=longest)


def resolve_settings(
    data: DataConfig,
    protocol: ProtocolConfig,
    purpose: Purpose,
    context: int | None,
    tokenizer: TextTokenizer | None,
) -> TokenSettings:
    validate(data, "data.")
    validate(protocol, "protocol.")
    _check_combinations(data, protocol)
    check_max_length(data, context)
    has_eos = tokenizer is not None and tokenizer.eos is not None
    if data.append_eos and tokenizer is not None and not has_eos:
        raise ConfigError("data.append_eos=true, but the tokenizer has no EOS token.")
    opening, reopening = _openings(protocol, tokenizer)
    window = _window(data, protocol, purpose, context)
    trains = purpose == "train"
    append_eos = trains if data.append_eos is None else data.append_eos
    default_truncate = "right" if trains and protocol.join is None else "left"
    truncate = data.truncate or default_truncate
    max_ids = data.max_length or context
    if context and not data.max_length:
        max_ids = context + 1  # The last token is only a target, and is not fed to the model.
    return TokenSettings(
        window=window,
        stride=_stride(protocol, window, len(reopening)),
        opening=opening,
        reopening=reopening,
        append_eos=has_eos and append_eos,
        add_space=data.add_space,
        truncate=truncate,
        cuts_text=truncate != "left" and bool(data.truncate or data.max_length),
        max_length=data.max_length or context,
        max_ids=max_ids,
    )


def check_max_length(data: DataConfig, context: int | None) -> None:
    """Refuse a limit beyond the model's context, which the last token does not count against."""
    if context is not None and data.max_length is not None and data.max_length > context + 1:
        raise ConfigError(
            f"data.max_length={data.max_length} is beyond the model's context of {context}."
        )


def _check_combinations(data: DataConfig, protocol: ProtocolConfig) -> None:
    if data.squash and data.mask_left is None:
        raise ConfigError("data.squash deletes the separators that data.mask_left names. Set it.")
    if protocol.join is None:
        return
    if data.group_by is not None:
        setting = f"data.group_by={data.group_by}"
    elif data.truncate in ("right", "error"):
        setting = f"data.truncate={data.truncate}"
    else:
        return
    raise ConfigError(
        f"protocol={protocol.name} joins all rows into one text, so {setting} has no rows "
        "to work on. Use protocol=default."
    )


def _openings(
    protocol: ProtocolConfig, tokenizer: TextTokenizer | None
) -> tuple[list[int], list[int]]:
    """Return the tokens before a document, and those before each of its later windows."""
    if tokenizer is None:
        return [], []
    head = tokenizer.head
    start = [] if tokenizer.start is None else [tokenizer.start]
    repeated = head if protocol.layout in ("sliding", "chunks") else []
    return {
        "auto": (head or start, repeated),
        "always": (head or start, head or start),
        "never": ([], []),
        "tokenizer": (head, repeated),
        "prefix": (start + head, repeated),
    }[protocol.bos]


def _window(
    data: DataConfig, protocol: ProtocolConfig, purpose: Purpose, context: int | None
) -> int:
    if protocol.window is not None:
        if context is not None and protocol.window > context:
            raise ConfigError(
                f"protocol.window={protocol.window} is beyond the model's context of {context}. "
                f"Set protocol.window={context} or less."
            )
        return protocol.window
    limits: list[int] = []
    if context is not None:
        limits.append(context)
    if data.max_length is not None:
        if protocol.layout in ("sliding", "rolling"):
            # These layouts feed `window` tokens, and hold one more that is only a target.
            limits.append(data.max_length - 1)
        else:
            limits.append(data.max_length)
    sets_training_length = purpose == "train" and (data.truncate or data.max_length)
    if protocol.layout == "sliding" and not sets_training_length:
        limits.append(_USUAL_WINDOW)
    if limits:
        return min(limits)
    if protocol.layout == "rolling":
        return _LM_EVAL_WINDOW
    return _USUAL_WINDOW


def _stride(protocol: ProtocolConfig, window: int, head: int) -> int:
    slides = protocol.layout in ("sliding", "rolling")
    if slides:
        smallest = head + 1
    elif protocol.layout == "chunks":
        smallest = max(head, 1) + 2
    else:
        smallest = max(head, 1) + 1
    if window < smallest:
        raise ConfigError(
            f"A window of {window} has no room for a target. It must be at least {smallest}: "
            "raise protocol.window or data.max_length."
        )
    most = window - head if slides else window
    if protocol.layout == "chunks" and protocol.stride not in (None, window):
        raise ConfigError(f"protocol={protocol.name} has disjoint chunks, so it takes no stride.")
    if protocol.stride is not None and protocol.stride > most:
        why = ", as BOS takes a place in each" if most < window else ""
        raise ConfigError(
            f"protocol.stride={protocol.stride} does not fit a window of {window}{why}. "
            f"Set protocol.stride={most} or less."
        )
    return protocol.stride or most
