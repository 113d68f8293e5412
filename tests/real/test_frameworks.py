"""LangChain, LlamaIndex and the OpenAI Agents SDK, with their own retries off, through a pool with a revoked key."""

import agents
import pytest
import tiktoken
from langchain_openai import ChatOpenAI, OpenAIEmbeddings
from llama_index.core.llms import ChatMessage
from llama_index.embeddings.openai_like import OpenAILikeEmbedding
from llama_index.llms.openai_like import OpenAILike

from tests.harness import ROOT, TEXT
from tests.provider import DONE, OPENING, chunk, completion, reply, response_events, stream, vector

TEXTS = ["A first text.", "Überraschung: 你好, мир 🙂"]


@pytest.fixture
def vocabulary(monkeypatch):
    """tiktoken would download it; litellm ships a copy."""
    [folder] = ROOT.glob(".venv/lib/*/site-packages/litellm/litellm_core_utils/tokenizers")
    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", str(folder))
    return tiktoken.get_encoding("cl100k_base")


async def test_langchain_chat(pool):
    model = ChatOpenAI(model="mock/m", base_url=pool.url, api_key=pool.key, max_retries=0)
    answer = await model.ainvoke("hi")
    assert (answer.content, answer.usage_metadata["total_tokens"]) == (TEXT, 10)


async def test_langchain_stream(pool):
    model = ChatOpenAI(model="mock/m", base_url=pool.url, api_key=pool.key, max_retries=0)
    assert [piece.content async for piece in model.astream("hi") if piece.content] == ["Hello", " from", " upstream"]


async def test_langchain_token_ids_reach_another_model_as_text(pool, provider, vocabulary):
    model = OpenAIEmbeddings(model="mock/e", base_url=pool.url, api_key=pool.key, max_retries=0)
    assert await model.aembed_documents(TEXTS) == [vector(text).tolist() for text in TEXTS]
    assert provider.calls[-1].inputs == TEXTS


async def test_langchain_token_ids_reach_its_default_model_unchanged(pool, provider, vocabulary):
    model = OpenAIEmbeddings(base_url=pool.url, api_key=pool.key, max_retries=0)
    ids = vocabulary.encode_batch(TEXTS)
    assert await model.aembed_documents(TEXTS) == [vector(row, model=model.model).tolist() for row in ids]
    assert provider.calls[-1].inputs == ids


async def test_llamaindex_chat(pool):
    model = OpenAILike(model="mock/m", api_base=pool.url, api_key=pool.key, is_chat_model=True, max_retries=0)
    messages = [ChatMessage(content="hi")]
    assert (await model.achat(messages)).message.content == TEXT
    assert "".join([piece.delta async for piece in await model.astream_chat(messages)]) == TEXT


async def test_llamaindex_embeddings(pool):
    model = OpenAILikeEmbedding(model_name="mock/e", api_base=pool.url, api_key=pool.key, max_retries=0)
    assert await model.aget_text_embedding_batch(TEXTS) == [vector(text).tolist() for text in TEXTS]


@agents.function_tool
def weather(city: str) -> str:
    """Today's weather."""
    return f"Sun in {city}"


async def run_agent(pool, model, streamed):
    agent = agents.Agent("Forecaster", tools=[weather], model=agents.OpenAIResponsesModel(model, pool.openai))
    config = agents.RunConfig(tracing_disabled=True)
    if not streamed:
        return await agents.Runner.run(agent, "Oslo?", run_config=config)
    result = agents.Runner.run_streamed(agent, "Oslo?", run_config=config)
    names = [event.name async for event in result.stream_events() if event.type == "run_item_stream_event"]
    assert [name for name in names if name.startswith("tool")] == ["tool_called", "tool_output"]
    return result


FUNCTION = {"name": "weather", "arguments": '{"city": "Oslo"}'}


@pytest.mark.parametrize("streamed", [False, True])
async def test_an_agent_uses_a_tool_on_a_provider_that_has_only_chat(pool, provider, streamed):
    calls = {"tool_calls": [{"index": 0, "id": "call_1", "type": "function", "function": FUNCTION}]}
    pieces = stream(OPENING, chunk(calls), chunk(finish="tool_calls"), DONE)
    provider.script["works"] = [pieces if streamed else reply(completion({"content": None, **calls}, "tool_calls"))]
    assert (await run_agent(pool, "mock/m", streamed)).final_output == TEXT
    assert {call.path for call in provider.calls} == {"/v1/chat/completions"}
    *_, asked, result = provider.calls[-1].body["messages"]
    assert asked["tool_calls"][0]["function"] == FUNCTION
    assert (result["tool_call_id"], result["content"]) == (asked["tool_calls"][0]["id"], "Sun in Oslo")


@pytest.mark.parametrize("streamed", [False, True])
async def test_an_agent_uses_a_tool_on_a_provider_that_has_responses(pool, provider, streamed):
    async def call_the_tool(call):
        created, *_, completed = response_events(call)
        item = {"type": "function_call", "id": "fc_1", "call_id": "call_1", **FUNCTION}
        completed["response"]["output"][-1] = item
        done = {"type": "response.output_item.done", "output_index": 1, "item": item, "sequence_number": 1}
        return await (stream(created, done, completed) if streamed else reply(completed["response"]))(call)

    provider.script["works"] = [call_the_tool]
    assert (await run_agent(pool, "openai/m", streamed)).final_output == TEXT
    assert {call.path for call in provider.calls} == {"/v1/responses"}
    assert provider.calls[-1].inputs[-1] == {
        "type": "function_call_output",
        "call_id": "call_1",
        "output": "Sun in Oslo",
    }
