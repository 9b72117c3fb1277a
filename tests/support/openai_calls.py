"""Calls through the official package that give one result, streamed or not."""

from collections import defaultdict

WITH_USAGE = {"stream": True, "stream_options": {"include_usage": True}}


async def complete(client, prompt, *, streamed, model="toy", **options):
    """Each choice's text, logprobs and finish reason, and the usage."""
    reply = await client.completions.create(model=model, prompt=prompt, **options, **(WITH_USAGE if streamed else {}))
    parts = [chunk async for chunk in reply] if streamed else [reply]
    choices = defaultdict(lambda: {"text": "", "logprobs": defaultdict(list)})
    for piece in (piece for part in parts for piece in part.choices):
        choice = choices[piece.index]
        choice["text"] += piece.text
        choice["finish_reason"] = piece.finish_reason
        for name, values in piece.logprobs or ():
            choice["logprobs"][name] += values
    assert [part.usage for part in parts[:-1]] == [None] * (len(parts) - 1)
    return [choices[index] for index in range(len(choices))], parts[-1].usage


async def chat(client, messages, *, streamed, model="toy", **options):
    """A stream is joined by the package's own accumulator."""
    if not streamed:
        return await client.chat.completions.create(model=model, messages=messages, **options)
    from openai.lib.streaming.chat import ChatCompletionStreamState

    state = ChatCompletionStreamState()
    async for chunk in await client.chat.completions.create(model=model, messages=messages, **options, **WITH_USAGE):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot


def cached(usage):
    assert all(prompt["cached_tokens"] == prompt["predicted_cached_tokens"] for prompt in usage.prompts)
    return usage.prompt_tokens_details.cached_tokens
