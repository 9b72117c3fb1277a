"""Talks to outside servers, such as vLLM. All that knows a kind of server is here."""
