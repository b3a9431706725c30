"""Find the rollout in a saved response of vLLM, SGLang or an OpenAI-style server.

Only token ids will do. Tokenising a response's text again need not give the tokens that were
sampled, and a chat's prompt depends on the server's template.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from seqtool.data.cells import as_list, as_object, holds_ids
from seqtool.errors import BadRecord, counted
from seqtool.types import Ints

# A row that has none of these keys holds no response.
RESPONSE_KEYS = frozenset({"choices", "outputs", "meta_info", "response"})

_PROMPT_KEYS = ("prompt_token_ids", "prompt_ids", "input_ids", "prompt")
_IDS_KEYS = ("token_ids", "response_token_ids")  # SGLang's chat completions have the second.
# A benchmark's `choices` and a test case's `outputs` have none of these.
_MARKS_OF_A_CHOICE = {*_IDS_KEYS, "logprobs", "finish_reason", "message", "delta"}
# These are the servers' own lists. Any other may be a mask, and must not be passed over.
_SERVERS_KEYS = {*_PROMPT_KEYS, *_IDS_KEYS, "output_ids", "logprobs", "prompt_logprobs"}
_TOKEN_ID = re.compile(r"token_id:(\d{1,18})")
_PRINTED_LOGPROB = re.compile(r"Logprob\(logprob=(-?\d+(?:\.\d*)?(?:e[-+]?\d+)?)")
_NO_VALUE = -9999  # OpenAI's API writes this for a log-prob that it does not have.

_ASK_SERVER = (
    'Request "return_token_ids": true of vLLM or SGLang. For another server, save the ids as '
    "'prompt_token_ids' and 'token_ids'."
)
_ASK_ENGINE = "Save the RequestOutput's 'prompt_token_ids', and each output's 'token_ids'."
_ASK_SGLANG = (
    'Request "return_logprob": true and "logprob_start_len": 0 of SGLang, or save the prompt\'s '
    "ids as 'prompt_token_ids'. To score the text alone, set data.columns.text=text."
)


class Incomplete(BadRecord):
    """The row holds a response, which lacks what a rollout needs."""


class Rollout(NamedTuple):
    """A rollout is a response as a flat row, in which nested cells have dotted names."""

    fields: dict[str, Any]
    names: dict[str, str]  # a standard key -> its name in `fields`


class _Reply(NamedTuple):
    prompt: list[Any]
    ids: Any
    logprobs: Any  # as `sampled_logprobs` takes them, or None
    finish_reason: Any


def find_rollout(fields: Mapping[str, Any]) -> Rollout | None:
    """Return the rollout in a row, or None if it holds no response. Raises Incomplete."""
    response, path = _unwrapped(fields)
    # A prompt may have been saved beside the response, so the row is searched after it.
    holders = [response, fields]
    if is_sglangs(response):
        replies = [_sglang_reply(response, holders)]
        return _flat_row(fields, f"{path}meta_info", replies, [response] if path else [])
    for key, remedy in (("choices", _ASK_SERVER), ("outputs", _ASK_ENGINE)):
        choices = [_object(choice) for choice in _list(response.get(key))]
        if choices and not _MARKS_OF_A_CHOICE.isdisjoint(choices[0]):
            replies = [_reply(choice, holders, remedy) for choice in choices]
            return _flat_row(fields, f"{path}{key}", replies, choices)
    if "custom_id" in fields and "response" in fields:
        error = _object(fields.get("error")) or _object(response.get("error"))
        if error or _object(fields["response"]).get("status_code", 200) != 200:
            raise Incomplete(f"the server failed on this request: {error.get('message')!r:.200}.")
    return None


def logprobs_key(fields: Mapping[str, Any]) -> str | None:
    """Return the key of a row's response, if that is a whole rollout with its log-probs."""
    try:
        rollout = find_rollout(fields)
    except Incomplete:
        return None
    if rollout is None or "action_log_probs" not in rollout.names:
        return None
    return rollout.names["action_log_probs"].partition(".")[0]


def sampled_logprobs(entries: list[Any], ids: Ints) -> list[Any]:
    """Return a number for each token, also where vLLM's engine gave an object of candidates.

    Such an object maps ids to log-probs, each of which is saved as a number, an object or its repr.
    """
    if dict not in set(map(type, entries)) or len(entries) != len(ids):
        return entries
    values = []
    for token, entry in zip(ids.tolist(), entries, strict=True):
        value = entry
        if isinstance(entry, Mapping):
            value = entry.get(str(token), entry.get(token, entry))
        if isinstance(value, Mapping):
            value = value.get("logprob", value)
        elif isinstance(value, str):
            printed = _PRINTED_LOGPROB.match(value)
            if printed:
                value = float(printed[1])
        values.append(value)
    return values


def _object(cell: Any) -> dict[str, Any]:
    """Return the object in a cell without its nulls, or an empty one if it holds none."""
    if isinstance(cell, Mapping) or (isinstance(cell, str) and cell.startswith("{")):
        with suppress(BadRecord):
            return as_object(cell, "")
    return {}


def _list(cell: Any) -> list[Any]:
    """Return the list in a cell, or an empty one if it holds none."""
    if cell is None or (isinstance(cell, str) and not cell.startswith("[")):
        return []
    try:
        return as_list(cell, "")
    except BadRecord:
        return []


def _unwrapped(fields: Mapping[str, Any]) -> tuple[Mapping[str, Any], str]:
    """Return the response and the start of its dotted names. A batch's output file nests it."""
    response = _object(fields.get("response"))
    if not response:
        return fields, ""
    body = _object(response.get("body"))
    if body:
        return body, "response.body."
    return response, "response."


def _saved_prompt(holders: list[Mapping[str, Any]]) -> list[Any]:
    """Return the prompt's ids from the first of `holders` that has them, or an empty list."""
    for holder in holders:
        for key in _PROMPT_KEYS:
            ids = _list(holder.get(key))
            # Only `prompt` may hold something other than ids. Faulty ids get their own error.
            if holds_ids(ids) or (ids and key != "prompt"):
                return ids
    return []


def _check_prompt(prompt: list[Any], length: Any, remedy: str) -> None:
    """Refuse a prompt that is missing, or that has another `length` than the server counted."""
    if not prompt:
        raise Incomplete(f"the response lacks its prompt's token ids. {remedy}")
    if isinstance(length, int) and len(prompt) != length:
        num_ids = counted(len(prompt), "id")
        raise Incomplete(f"the record has {num_ids} for a prompt of {length} tokens. {remedy}")


def is_sglangs(response: Mapping[str, Any]) -> bool:
    """Tell whether this is a response of SGLang's own `/generate`."""
    meta_info = _object(response.get("meta_info"))
    if not meta_info:
        return False
    return "output_token_logprobs" in meta_info or response.get("output_ids") is not None


def _sglang_reply(response: Mapping[str, Any], holders: list[Mapping[str, Any]]) -> _Reply:
    meta_info = _object(response["meta_info"])
    ids, logprobs = _sglang_tokens(meta_info, "output_token_logprobs")
    prompt = _saved_prompt(holders) or _sglang_tokens(meta_info, "input_token_logprobs")[0]
    _check_prompt(prompt, meta_info.get("prompt_tokens"), _ASK_SGLANG)
    if not ids:
        output_ids = _list(response.get("output_ids"))
        ids = _without_prompt(output_ids, prompt, meta_info.get("completion_tokens"))
    return _Reply(prompt, ids, logprobs or None, meta_info.get("finish_reason"))


def _without_prompt(output_ids: list[Any], prompt: list[Any], length: Any) -> list[Any]:
    """Return the `length` sampled ids. Some versions of SGLang put the prompt's end before them."""
    if not isinstance(length, int) or len(output_ids) <= length:
        return output_ids
    surplus = len(output_ids) - length
    if output_ids[:surplus] != prompt[-surplus:]:
        num_ids = counted(len(output_ids), "id")
        raise Incomplete(
            f"'output_ids' has {num_ids} for a reply of {counted(length, 'token')}. "
            'Request "return_logprob": true of SGLang, which lists the sampled ones.'
        )
    return output_ids[surplus:]


def _sglang_tokens(meta_info: Mapping[str, Any], key: str) -> tuple[list[Any], list[Any]]:
    """Return the ids and the log-probs of a list of [log-prob, id, text]."""
    ids = []
    logprobs = []
    for entry in _list(meta_info.get(key)):
        if not isinstance(entry, list | tuple) or len(entry) < 2:
            raise Incomplete(f"'{key}' must hold [log-prob, id, text], not {entry!r:.40}.")
        logprob, token = entry[:2]
        # A columnar file gives the entries of one list one type, which makes a float of the id.
        if isinstance(token, float) and token.is_integer():
            token = int(token)
        ids.append(token)
        logprobs.append(logprob)
    return ids, logprobs


def _reply(choice: dict[str, Any], holders: list[Mapping[str, Any]], remedy: str) -> _Reply:
    """Read a choice of an OpenAI-style response, or an output of vLLM's engine."""
    if "delta" in choice:
        raise Incomplete('this is one chunk of a streamed response. Request "stream": false.')
    tokens, logprobs = _listed_tokens(choice)
    listed_ids = _ids_of(tokens)
    ids = choice.get("token_ids", choice.get("response_token_ids"))
    prompt = _saved_prompt([choice, *holders])
    length = None
    if "prompt_token_ids" not in choice:  # Otherwise the count may cover several prompts.
        length = _object(holders[0].get("usage")).get("prompt_tokens")
    # With `echo`, the prompt's tokens are listed first, and the very first has no log-prob.
    if tokens and logprobs and logprobs[0] is None:
        echoed = len(prompt) or length
        if isinstance(echoed, int) and len(tokens) != len(_list(ids)):
            prompt = prompt or listed_ids[:echoed]
            listed_ids = listed_ids[echoed:]
            logprobs = logprobs[echoed:]

    if ids is None and listed_ids:
        ids = listed_ids
    if ids is None:
        raise Incomplete(f"the response lacks the ids of the tokens that were sampled. {remedy}")
    _check_prompt(prompt, length, remedy)
    return _Reply(prompt, ids, logprobs, choice.get("finish_reason"))


def _listed_tokens(choice: dict[str, Any]) -> tuple[list[Any], Any]:
    """Return the tokens that a choice lists, each as an id or as text, and their log-probs."""
    meta_info = _object(choice.get("meta_info"))
    if "output_token_logprobs" in meta_info:
        return _sglang_tokens(meta_info, "output_token_logprobs")
    listing = _object(choice.get("logprobs"))
    if "content" in listing:  # A chat completion has an object for each token.
        entries = [_object(entry) for entry in _list(listing["content"])]
        tokens = [entry.get("id", entry.get("token")) for entry in entries]
        values = [entry.get("logprob") for entry in entries]
    elif "token_logprobs" in listing:
        tokens = _list(listing.get("tokens"))
        values = _list(listing["token_logprobs"])
    else:
        return [], choice.get("logprobs")
    return tokens, [None if value == _NO_VALUE else value for value in values]


def _ids_of(tokens: list[Any]) -> list[int]:
    """Return the tokens' ids, or none unless each is an id or spelt as in `token_id:123`."""
    ids = []
    for token in tokens:
        spelt = _TOKEN_ID.fullmatch(str(token))
        if spelt:
            ids.append(int(spelt[1]))
        elif isinstance(token, int):
            ids.append(token)
        else:
            return []
    return ids


def _flat_row(
    fields: Mapping[str, Any],
    path: str,
    replies: list[_Reply],
    choices: Sequence[Mapping[str, Any]],
) -> Rollout:
    """Return the row with the `replies` in place of the cell at `path`. Several make a group."""
    prompt = replies[0].prompt
    if any(reply.prompt != prompt for reply in replies):
        raise Incomplete(
            "the response answers several prompts. Send one prompt in each request, or save each "
            "choice as a record of its own."
        )
    cells = {
        "token_ids": [reply.ids for reply in replies],
        "finish_reason": [reply.finish_reason for reply in replies],
    }
    names = {"prompt_ids": f"{path}.prompt_token_ids", "completion_ids": f"{path}.token_ids"}
    if any(reply.logprobs is not None for reply in replies):
        cells["logprobs"] = [reply.logprobs for reply in replies]
        names["action_log_probs"] = f"{path}.logprobs"
    # Any other list in a choice may be a mask, so it stays in the row to be read or flagged.
    for choice in choices:
        for key, value in choice.items():
            if isinstance(value, list) and key not in _SERVERS_KEYS and key not in cells:
                cells[key] = [other.get(key) for other in choices]

    replaced = {*_SERVERS_KEYS, path.partition(".")[0]}
    if "action_log_probs" not in names and _list(fields.get("logprobs")):
        replaced.remove("logprobs")  # They were saved beside the response.
    flat = {key: value for key, value in fields.items() if key not in replaced}
    flat[names["prompt_ids"]] = prompt
    for key, values in cells.items():
        # A finish reason is looked for only at the top of a row.
        name = key if key == "finish_reason" else f"{path}.{key}"
        flat[name] = values if len(replies) > 1 else values[0]
    return Rollout(flat, names)
