"""An item as a chat, with each choice exactly where the template writes a reply's text.

The generation prompt can end elsewhere: inside an open reasoning block, before the tags that open
a reply's text, or short of a space. So the context is cut from the render of a whole reply.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

from seqtool.data.chat.template import REPLY, USER, Template
from seqtool.errors import BadRecord

Turn = tuple[str, str]  # a role and its text

# These stand for texts in a render. They have no letters or quotes for a template to change.
_REPLY = "@86421_1@"
_QUESTION_END = "@86421_2@"
_DESCRIPTION = "@86421_3@"


class ChatLayout:
    """A layout places the items of a task in one chat template."""

    def __init__(self, template: Template) -> None:
        self._template = template

    def placed(
        self, description: str, solved: Sequence[Turn], question: str, choices: Sequence[str]
    ) -> list[tuple[str, str]]:
        """Return each choice's context, and its text as the template writes it.

        `solved` has the question and the answer of each shot.
        """
        turns: list[Turn] = []
        for asked, answer in solved:
            turns += [("user", asked), ("assistant", answer)]
        turns.append(("user", question))
        if description and self._system_in_prompts:
            turns.insert(0, ("system", description))
        elif description:
            turns[0] = ("user", f"{description.rstrip()}\n\n{turns[0][1]}")

        # The template may keep or trim the whitespace that a choice starts with.
        contexts: dict[str, str] = {}
        placed = []
        for choice in choices:
            text = choice.lstrip()
            space = choice.removesuffix(text)
            if space not in contexts:
                contexts[space] = self._context(turns, space)
            placed.append((contexts[space], text.rstrip() if self._trims_replies else text))
        return placed

    def _context(self, turns: list[Turn], space: str) -> str:
        """Render all that comes before a reply's text, with the `space` that it starts with."""
        reply = ("assistant", space + _REPLY)
        if turns[0][0] != "system" or self._system_in_chats:
            return _before_reply(self._render([*turns, reply]))
        # Mistral's templates write the system message only into a question that ends the chat.
        # So the prompt gives the text up to the question's end, and the whole chat the rest.
        question = turns[-1][1]
        core = question.rstrip()
        marked = [*turns[:-1], ("user", core + _QUESTION_END + question.removeprefix(core))]
        prompt = self._render(marked, prompt=True).partition(_QUESTION_END)[0]
        after_question = self._render([*marked, reply]).partition(_QUESTION_END)[2]
        return prompt + _before_reply(after_question)

    def _render(self, turns: list[Turn], prompt: bool = False) -> str:
        messages = []
        for role, text in turns:
            messages.append(self._template.with_content({"role": role, "content": text}))
        return self._template.render(messages, prompt=prompt)

    @cached_property
    def _system_in_prompts(self) -> bool:
        system = {"role": "system", "content": _DESCRIPTION}
        return _DESCRIPTION in self._template.attempt([system, USER], prompt=True)

    @cached_property
    def _system_in_chats(self) -> bool:
        system = {"role": "system", "content": _DESCRIPTION}
        return _DESCRIPTION in self._template.attempt([system, USER, REPLY])

    @cached_property
    def _trims_replies(self) -> bool:
        spaced = {**REPLY, "content": REPLY["content"] + " "}
        return self._template.attempt([USER, spaced]) == self._template.plain_text


def _before_reply(text: str) -> str:
    if text.count(_REPLY) != 1:
        raise BadRecord(
            "the chat template does not write a reply's text exactly once, so a choice has no "
            "place in it. Check model.chat_template, or set task.chat=false."
        )
    return text.partition(_REPLY)[0]
