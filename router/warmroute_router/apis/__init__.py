"""The JSON of the OpenAI and Anthropic APIs: bodies that come in, and the shapes that go out. No I/O."""
