"""What a type checker sees. `mypy` checks this file; nothing runs it."""

from typing import assert_type

from rotator import RotatingClient, assemble_stream

HI = [{"role": "user", "content": "hi"}]


def blocking(client: RotatingClient) -> None:
    assert_type(client.completion(model="m", messages=HI).choices[0].message.content, str | None)
    assert_type(client.embedding(model="e", input="x").data[0].embedding, list[float])
    assert_type(client.rerank(model="r", query="q", documents=["a"]).results[0].relevance_score, float)
    with client.completion(model="m", messages=HI, stream=True) as stream:
        assert_type(next(stream).choices[0].delta.content, str | None)
        assemble_stream(stream)


async def awaited() -> None:
    async with RotatingClient.from_env() as client:
        reply = await client.acompletion(model="m", messages=HI, timeout=5)
        assert_type([call.function.name for call in reply.choices[0].message.tool_calls or []], list[str])
        assert_type((await client.aembedding(model="e", input=["x"])).usage.total_tokens, int)
        assert_type((await client.arerank(model="r", query="q", documents=["a"])).results[0].index, int)
        async for chunk in await client.acompletion(model="m", messages=HI, stream=True):
            assert_type(chunk.choices[0].finish_reason, str | None)
