"""Chats: the template that makes a prompt, the grammar that binds an answer, and the parser that reads it."""
