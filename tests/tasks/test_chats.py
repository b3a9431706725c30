"""Where a task's choices stand: in a chat's reply, and after a BOS token or none."""

import copy
from datetime import date

import pytest

from seqtool.config import Config
from seqtool.types import TokenizerInfo
from tests import field, models
from tests.chat_templates import STYLES, reply, tokenizer_with, user
from tests.field import INPUTS
from tests.tasks import evaluated
from tests.tasks.test_items import opened

QUIZ = INPUTS / "quiz.jsonl"
KEYS = {"prompt": "q", "choices": "c", "answer": "a"}
ASKED = "What melts ice?"


def first_logprobs(model, folder, *settings):
    keys = [f"task.{key}={value}" for key, value in KEYS.items()]
    _, lines = evaluated(model, folder, f"+data={QUIZ}", *keys, *settings)
    return lines[0]["logprobs"]


def first_record(tokenizer, **keys):
    """The first item as a chat, tokenised."""
    task, _ = opened(QUIZ, chat=True, **KEYS, **keys)
    loader = task.loader(TokenizerInfo(tokenizer, len(tokenizer), None), Config())
    block = next(loader.encoder.blocks(task.reader.rows(task.reader.task.data)))
    return loader.encoder.encode(block)[0]


def first_choice(tokenizer, **keys):
    """The context and the targets of the first item's first choice."""
    record = first_record(tokenizer, **keys)
    assert (record.error, record.flags) == (None, {})
    (example,) = record.parts[0].examples
    context, targets = example.tokens[~example.targets], example.tokens[example.targets]
    return tokenizer.decode(context), tokenizer.decode(targets)


def test_a_choice_gets_the_space_that_the_template_writes(tmp_path):
    template = f"model.chat_template={INPUTS / 'space-before-reply.jinja'}"
    found = first_logprobs(models.GPT2, tmp_path, "task.chat=true", template)
    assert found == pytest.approx([-12.13, -9.62], abs=0.01)


def test_a_choice_follows_the_closed_reasoning_block():
    context, targets = first_choice(tokenizer_with((INPUTS / "opens-think.jinja").read_text()))
    assert context.endswith("<|im_start|>assistant\n<think>\n\n</think>")
    assert targets == "\n\nheat"


@pytest.mark.parametrize("shots", [0, 1])
@pytest.mark.parametrize("name", [*STYLES, *sorted(path.name for path in INPUTS.glob("*.jinja"))])
def test_a_choice_stands_where_transformers_renders_a_reply(name, shots):
    tokenizer = tokenizer_with(name if name in STYLES else (INPUTS / name).read_text())
    solved = [user("What do bees make?"), reply("honey")] if shots else []
    chat = [*solved, user(ASKED), reply("heat")]
    whole = tokenizer.apply_chat_template(chat, tokenize=False)
    today = {"template_date": date.today().isoformat()}  # as transformers has it
    context, targets = first_choice(tokenizer, shots=shots, data=today)
    assert targets.strip() == "heat"
    assert context + targets == whole[: whole.rindex("heat")] + "heat"


def test_a_header_that_merges_with_its_line_break_stays_whole():
    tokenizer = copy.deepcopy(models.tokenizer(models.GPT2))
    tokenizer.add_tokens([":\n"])
    tokenizer.chat_template = "{% for m in messages %}{{ m.role }}:\n{{ m.content }}\n{% endfor %}"
    assert first_choice(tokenizer) == (f"user:\n{ASKED}\nassistant:\n", "heat")


@pytest.mark.parametrize("without_system", [True, False])
def test_the_description_reaches_the_model(without_system):
    source = "{% for m in messages if m.role != 'system' %}[{{ m.content }}]{% endfor %}"
    tokenizer = tokenizer_with(source if without_system else "mistral")
    context, _ = first_choice(tokenizer, description="Be brief.")
    assert f"Be brief.\n\n{ASKED}" in context


def test_a_template_without_a_place_for_replies():
    record = first_record(tokenizer_with("{{ messages[0].content }}"))
    assert "task.chat=false" in record.error


@pytest.mark.parametrize(
    ("name", "settings", "expected"),
    [
        ("bos-flag", [], [-21.63, -33.16]),
        ("bos-flag", ["task.bos=true"], [-21.63, -33.16]),
        ("bos-flag", ["task.bos=false"], [-22.60, -34.63]),
        ("base", [], [-22.60, -34.63]),
        ("base", ["task.bos=true"], [-21.63, -33.16]),
    ],
)
def test_bos(tmp_path, name, settings, expected):
    found = first_logprobs(field.models() / name, tmp_path, *settings)
    assert found == pytest.approx(expected, abs=0.01)


def test_a_template_that_writes_bos_gets_no_second():
    tokenizer = tokenizer_with(
        "{{ bos_token }}" + (INPUTS / "space-before-reply.jinja").read_text()
    )
    context, _ = first_choice(tokenizer, bos=True)
    assert context.startswith(f"{tokenizer.bos_token}User: ")
