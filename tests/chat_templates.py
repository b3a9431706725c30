"""Small chat templates in the styles of well-known models, and tokenizers to go with them.

Each template says in generation tags what is scored. transformers reads those tags to make the
reference mask, and the product only ever gets the template without them.
"""

import copy
import re
from dataclasses import replace
from functools import cache
from itertools import groupby

from seqtool.config import DataConfig
from seqtool.data.chat import ChatEncoder, Conversation, read_messages
from seqtool.data.tokenizer import TextTokenizer
from seqtool.types import TokenizerInfo
from tests import models

CHATML = r"""
{% for m in messages %}
  {{ '<|im_start|>' + m.role + '\n' }}
  {% if m.role == 'assistant' %}
    {% generation %}{{ m.content + '<|im_end|>' }}{% endgeneration %}
  {% else %}{{ m.content + '<|im_end|>' }}{% endif %}
  {{ '\n' }}
{% endfor %}
{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}
"""

# Trims, writes the date, takes one call a turn, and writes results as JSON.
LLAMA3 = r"""
{% macro header(role) %}{{ '<|start_header_id|>' + role + '<|end_header_id|>\n\n' }}{% endmacro %}
{{ '<|begin_of_text|>' + header('system') + 'Today: ' + strftime_now('%d %b %Y') + '\n\n' }}
{% for tool in tools or [] %}{{ tool | tojson(indent=2) }}{% endfor %}
{% if messages[0].role == 'system' %}{{ messages[0].content | trim }}{% endif %}
{{ '<|eot_id|>' }}
{% for m in messages if m.role != 'system' %}
  {{ header('ipython' if m.role == 'tool' else m.role) }}
  {% if 'tool_calls' in m %}
    {% set f = m.tool_calls[0].function %}
    {% generation %}
      {{ '{"name": "' + f.name + '", "parameters": ' + f.arguments | tojson + '}<|eom_id|>' }}
    {% endgeneration %}
  {% elif m.role == 'assistant' %}
    {% generation %}{{ m.content | trim + '<|eot_id|>' }}{% endgeneration %}
  {% elif m.role == 'tool' %}{{ m.content | tojson + '<|eot_id|>' }}
  {% else %}{{ m.content | trim + '<|eot_id|>' }}{% endif %}
{% endfor %}
{% if add_generation_prompt %}{{ header('assistant') }}{% endif %}
"""

# Folds the system prompt into the first question, and insists that roles alternate.
GEMMA = r"""
{{ '<bos>' }}
{% set system = messages[0].content + '\n\n' if messages[0].role == 'system' else '' %}
{% for m in (messages[1:] if system else messages) %}
  {% if m.role != ['user', 'assistant'][loop.index0 % 2] %}
    {{ raise_exception('Roles must alternate') }}
  {% elif m.role == 'user' %}
    {{ '<start_of_turn>user\n' + (system if loop.first else '') + m.content | trim }}
    {{ '<end_of_turn>' }}
  {% else %}
    {{ '<start_of_turn>model\n' }}
    {% generation %}{{ m.content | trim + '<end_of_turn>' }}{% endgeneration %}
  {% endif %}
  {{ '\n' }}
{% endfor %}
{% if add_generation_prompt %}{{ '<start_of_turn>model\n' }}{% endif %}
"""

# Has no assistant header, moves the system prompt to the last question, and needs call ids.
MISTRAL = r"""
{{ '<s>' }}
{% set last = messages | selectattr('role', 'eq', 'user') | list | last %}
{% for m in messages %}
  {% if m.role == 'user' %}
    {% if m is sameas last %}
      {% for tool in tools or [] %}{{ '[TOOLS]' + tool.function.name + '[/TOOLS]' }}{% endfor %}
    {% endif %}
    {{ '[INST] ' }}
    {% if m is sameas last and messages[0].role == 'system' %}
      {{ messages[0].content + '\n\n' }}
    {% endif %}
    {{ m.content + '[/INST]' }}
  {% elif m.tool_calls %}
    {% generation %}
      {{ '[TOOL_CALLS]' }}
      {% for call in m.tool_calls %}
        {% if call.id | length != 9 %}{{ raise_exception('An id has 9 characters') }}{% endif %}
        {{ call.function | tojson + call.id }}
      {% endfor %}
      {{ '</s>' }}
    {% endgeneration %}
  {% elif m.role == 'tool' %}
    {{ '[TOOL_RESULTS]' + m.content + ' ' + m.tool_call_id + '[/TOOL_RESULTS]' }}
  {% elif m.role == 'assistant' %}
    {% generation %}{{ ' ' + m.content | trim + '</s>' }}{% endgeneration %}
  {% endif %}
{% endfor %}
"""

# Drops the thinking of turns before the last question, and merges tool results into a user turn.
QWEN3 = r"""
{% set ns = namespace(asked=0) %}
{% for m in messages %}
  {% if m.role == 'user' and not m.content.startswith('<tool_response>') %}
    {% set ns.asked = loop.index0 %}
  {% endif %}
{% endfor %}
{% if tools %}{{ '<|im_start|>system\n' + tools | tojson + '<|im_end|>\n' }}{% endif %}
{% for m in messages %}
  {% if m.role == 'assistant' %}
    {% set thought, answer = m.reasoning_content or '', m.content %}
    {% if not thought and '</think>' in answer %}
      {% set thought = answer.split('</think>')[0].split('<think>')[-1] %}
      {% set answer = answer.split('</think>')[-1].lstrip('\n') %}
    {% endif %}
    {% set thinks = loop.index0 > ns.asked and (loop.last or thought) %}
    {{ '<|im_start|>assistant\n' }}
    {% generation %}
      {% if thinks %}
        {{ '<think>\n' + thought.strip('\n') + '\n</think>\n\n' + answer.lstrip('\n') }}
      {% else %}{{ answer }}{% endif %}
      {% for call in m.tool_calls %}
        {{ ('\n' if answer else '') + '<tool_call>\n' + call.function | tojson + '\n</tool_call>' }}
      {% endfor %}
      {{ '<|im_end|>' }}
    {% endgeneration %}
    {{ '\n' }}
  {% elif m.role == 'tool' %}
    {% if loop.previtem.role != 'tool' %}{{ '<|im_start|>user' }}{% endif %}
    {{ '\n<tool_response>\n' + m.content + '\n</tool_response>' }}
    {% if loop.last or loop.nextitem.role != 'tool' %}{{ '<|im_end|>\n' }}{% endif %}
  {% else %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}{% endif %}
{% endfor %}
{% if add_generation_prompt %}
  {{ '<|im_start|>assistant\n' }}
  {% if enable_thinking is false %}{{ '<think>\n\n</think>\n\n' }}{% endif %}
{% endif %}
"""

# Tests for keys' presence, refuses headers in text, and drops thinking once an answer follows.
GPT_OSS = r"""
{{ '<|start|>system<|message|>Date: ' + strftime_now('%Y-%m-%d') + '<|end|>' }}
{% set system = messages[0].content if messages[0].role == 'system' else '' %}
{% if system or tools %}
  {{ '<|start|>developer<|message|># Instructions\n\n' + system }}
  {% for tool in tools or [] %}{{ '\ntype ' + tool.function.name }}{% endfor %}
  {{ '<|end|>' }}
{% endif %}
{% set ns = namespace(tool=none) %}
{% for m in messages %}
  {% if m.role == 'assistant' %}
    {% if '<|channel|>' in m.content %}{{ raise_exception('Headers in content') }}{% endif %}
    {% set later = messages[loop.index:] | selectattr('role', 'eq', 'assistant') %}
    {% set answered = later | rejectattr('tool_calls') | list %}
    {% set f = m.tool_calls[0].function if 'tool_calls' in m else none %}
    {% set thinks = 'thinking' in m and (not answered if f else loop.last) %}
    {% set stop = '<|return|>' if loop.last else '<|end|>' %}
    {% if f and m.content and m.thinking %}{{ raise_exception('Not both') }}{% endif %}
    {% set ns.tool = f.name if f else ns.tool %}
    {{ '<|start|>assistant' }}
    {% generation %}
      {% if thinks %}
        {{ '<|channel|>analysis<|message|>' + m.thinking + '<|end|><|start|>assistant' }}
      {% endif %}
      {% if f %}
        {{ ' to=functions.' + f.name + '<|channel|>commentary json<|message|>' }}
        {{ f.arguments | tojson + '<|call|>' }}
      {% else %}{{ '<|channel|>final<|message|>' + m.content + stop }}{% endif %}
    {% endgeneration %}
  {% elif m.role == 'tool' %}
    {{ '<|start|>functions.' + ns.tool + ' to=assistant<|channel|>commentary<|message|>' }}
    {{ m.content | tojson + '<|end|>' }}
  {% elif m.role == 'user' %}{{ '<|start|>user<|message|>' + m.content + '<|end|>' }}{% endif %}
{% endfor %}
{% if add_generation_prompt %}{{ '<|start|>assistant' }}{% endif %}
"""

STYLES = {
    name: re.sub(r"\n *", "", source)
    for name, source in {
        "chatml": CHATML,
        "llama3": LLAMA3,
        "gemma": GEMMA,
        "mistral": MISTRAL,
        "qwen3": QWEN3,
        "gpt-oss": GPT_OSS,
    }.items()
}


def stock(style):
    return re.sub(r"\{% (end)?generation %\}", "", STYLES[style])


@cache
def _tokenizer():
    tokenizer = copy.deepcopy(models.tokenizer(models.SMOL_INSTRUCT))
    markers = re.findall(r"<\|\w+\|>|<\w+_of_turn>|<bos>|</?s>|\[/?[A-Z_]+\]", str(STYLES))
    tokenizer.add_tokens(sorted(set(markers)), special_tokens=True)
    tokenizer.add_tokens(["<think>", "</think>"])
    return tokenizer


@cache
def _tokenizer_with_more_tags():
    tokenizer = copy.deepcopy(_tokenizer())
    names = "user assistant system tool say eot reply_end call_begin call_end wait resume"
    tags = ["<call>", "</call>", "<r>", "</r>", "</a>", "[MULL]", "[/MULL]"]
    tokenizer.add_tokens([*(f"<|{name}|>" for name in names.split()), *tags])
    return tokenizer


def tokenizer_with(template, own_tags=False):
    """SmolLM2's, with every style's control tokens. `template` is a style's name, or Jinja.

    With `own_tags`, it also has those of the templates that tests make up.
    """
    tokenizer = copy.copy(_tokenizer_with_more_tags() if own_tags else _tokenizer())
    tokenizer.chat_template = stock(template) if template in list(STYLES) else template
    return tokenizer


def encoder_of(tokenizer, processor=None, offsets=False, **settings):
    vocabulary = TokenizerInfo(tokenizer, len(tokenizer), None, processor)
    return ChatEncoder(vocabulary, TextTokenizer(tokenizer), DataConfig(**settings), offsets)


def encoder_for(template, **settings):
    return encoder_of(tokenizer_with(template), **settings)


def as_read(chat):
    """Messages or a Conversation, as the record reader hands them on."""
    conversation = chat if isinstance(chat, Conversation) else Conversation(chat)
    return replace(conversation, messages=read_messages(conversation.messages))


def encode(template, chat, **settings):
    """One chat's tokens, or the BadRecord."""
    return encoder_for(template, **settings).encode([as_read(chat)])[0]


def scored(chat, tokenizer=None):
    """The text of each run of targets."""
    runs = groupby(zip(chat.tokens.tolist(), chat.targets, strict=True), key=lambda pair: pair[1])
    decode = (tokenizer or _tokenizer()).decode
    return [decode([token for token, _ in run]) for is_target, run in runs if is_target]


def user(content):
    return {"role": "user", "content": content}


def reply(content, **more):
    return {"role": "assistant", "content": content, **more}


def call(name, arguments, **more):
    return {"type": "function", "function": {"name": name, "arguments": arguments}, **more}


def result(content, **more):
    return {"role": "tool", "content": content, **more}
