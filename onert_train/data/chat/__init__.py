"""Chats and plain text, as a language model's tokens in packed rows."""
