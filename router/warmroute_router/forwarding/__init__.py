"""Chat, Responses and Messages requests that go whole to a vLLM server, and the replies that come back."""
