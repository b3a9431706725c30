"""Chats to tokens, with the assistant's turns as targets.

    messages -> Conversation -> the template's render -> slots -> turns -> ChatTokens

The ids are those of one full render, but for an end token that training may need after it.
`slots` finds where each message's text went in that render, and `turns` widens the assistant's
slots to the header and end-of-turn token that `delimiters` learnt. `findings` flags what the render
leaves out. Under `data.turns=each` there is a render for each reply, and `replies` gathers them.
`auto` does that for the training chats whose one render loses a reply's reasoning.
"""

from seqtool.data.chat.conversation import Conversation, conversation_from_harmony
from seqtool.data.chat.masks import ChatEncoder
from seqtool.data.chat.messages import Message, read_messages
from seqtool.data.chat.placeholders import ImageMismatch
from seqtool.data.chat.replies import ChatTokens, resolved_turns, sequences_of

__all__ = [
    "ChatEncoder",
    "ChatTokens",
    "Conversation",
    "ImageMismatch",
    "Message",
    "conversation_from_harmony",
    "read_messages",
    "resolved_turns",
    "sequences_of",
]
