"""Chats: messages, templates and assistant masks."""
