"""All four dialects, through their official SDKs, against real llama-server and Ollama. The first key is wrong."""

import json

import anthropic
import numpy as np
import openai
import pytest
from google import genai

from tests.real.programs import running_proxy
from tests.real.servers.programs import KEY

CITY = {
    "type": "object",
    "properties": {"city": {"type": "string", "enum": ["Oslo", "Rome", "Paris"]}},
    "required": ["city"],
}
CITY |= {"additionalProperties": False}
# So small a model calls a tool only after an example. Each is (question, the call's city, its result).
EXAMPLES = [("What is the weather in Paris?", "Paris", "sunny"), ("What is the weather in Rome?", "Rome", "rain")]
QUESTION = "What is the weather in Oslo?"
PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="


class Chat:
    """Each dialect streams a text, asks for a tool call, and asks for JSON."""

    def __init__(self, proxy, model):
        self.proxy, self.model = proxy, model

    def _create(self, messages, **fields):
        return self.proxy.openai.chat.completions.create(model=self.model, messages=messages, temperature=0, **fields)

    async def stream(self, text, cap):
        chunks = await self._create([{"role": "user", "content": text}], max_tokens=cap, stream=True)
        choices = [choice async for chunk in chunks for choice in chunk.choices]
        return [one.delta.content for one in choices if one.delta.content], choices[-1].finish_reason == "length"

    async def call(self):
        messages = []
        for question, city, result in EXAMPLES:
            call = {
                "id": city,
                "type": "function",
                "function": {"name": "weather", "arguments": json.dumps({"city": city})},
            }
            messages += [{"role": "user", "content": question}, {"role": "assistant", "tool_calls": [call]}]
            messages += [
                {"role": "tool", "tool_call_id": city, "content": result},
                {"role": "assistant", "content": result},
            ]
        tools = [{"type": "function", "function": {"name": name, "parameters": CITY}} for name in ("time", "weather")]
        choice = {"type": "function", "function": {"name": "weather"}}
        answer = await self._create(
            [*messages, {"role": "user", "content": QUESTION}], tools=tools, tool_choice=choice, max_tokens=200
        )
        function = answer.choices[0].message.tool_calls[0].function
        return function.name, json.loads(function.arguments)

    async def json(self):
        shape = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
        answer = await self._create([{"role": "user", "content": QUESTION}], response_format=shape, max_tokens=50)
        return answer.choices[0].message.content


class Responses(Chat):
    def _create(self, items, **fields):
        return self.proxy.openai.responses.create(model=self.model, input=items, temperature=0, **fields)

    async def stream(self, text, cap):
        events = [event async for event in await self._create(text, max_output_tokens=cap, stream=True)]
        texts = [event.delta for event in events if event.type == "response.output_text.delta"]
        return texts, events[-1].response.status == "incomplete"

    async def call(self):
        items = []
        for question, city, result in EXAMPLES:
            call = {
                "type": "function_call",
                "call_id": city,
                "name": "weather",
                "arguments": json.dumps({"city": city}),
            }
            items += [{"role": "user", "content": question}, call]
            items += [
                {"type": "function_call_output", "call_id": city, "output": result},
                {"role": "assistant", "content": result},
            ]
        tools = [{"type": "function", "name": "weather", "parameters": CITY}]
        answer = await self._create(
            [*items, {"role": "user", "content": QUESTION}], tools=tools, tool_choice="required", max_output_tokens=200
        )
        return answer.output[-1].name, json.loads(answer.output[-1].arguments)

    async def json(self):
        shape = {"format": {"type": "json_schema", "name": "city", "schema": CITY}}
        return (await self._create(QUESTION, text=shape, max_output_tokens=50)).output_text


class Messages(Chat):
    def _request(self, messages, cap, **fields):
        return {
            "model": self.model,
            "messages": messages,
            "max_tokens": cap,
            "extra_body": {"temperature": 0},
            **fields,
        }

    async def stream(self, text, cap):
        async with self.proxy.anthropic.messages.stream(
            **self._request([{"role": "user", "content": text}], cap)
        ) as events:
            return [piece async for piece in events.text_stream], (
                await events.get_final_message()
            ).stop_reason == "max_tokens"

    async def call(self):
        turns = []
        for question, city, result in EXAMPLES:
            turns += [
                ("user", question),
                ("assistant", [{"type": "tool_use", "id": city, "name": "weather", "input": {"city": city}}]),
            ]
            turns += [
                ("user", [{"type": "tool_result", "tool_use_id": city, "content": result}]),
                ("assistant", result),
            ]
        messages = [{"role": role, "content": content} for role, content in [*turns, ("user", QUESTION)]]
        tools = {"tools": [{"name": "weather", "input_schema": CITY}], "tool_choice": {"type": "any"}}
        block = (await self.proxy.anthropic.messages.create(**self._request(messages, 200, **tools))).content[-1]
        return block.name, block.input

    async def json(self):
        shape = {"format": {"type": "json_schema", "schema": CITY}}
        request = self._request([{"role": "user", "content": QUESTION}], 50, output_config=shape)
        return (await self.proxy.anthropic.messages.create(**request)).content[0].text


class Gemini(Chat):
    def _client(self):
        return genai.Client(api_key="unused", http_options={"base_url": self.proxy.root}).aio

    async def stream(self, text, cap):
        async with self._client() as client:
            config = {"max_output_tokens": cap, "temperature": 0}
            chunks = [
                one
                async for one in await client.models.generate_content_stream(
                    model=self.model, contents=text, config=config
                )
            ]
        return [one.text for one in chunks if one.text], chunks[-1].candidates[0].finish_reason == "MAX_TOKENS"

    async def _generate(self, contents, **config):
        async with self._client() as client:
            config |= {"temperature": 0, "max_output_tokens": 200}
            return await client.models.generate_content(model=self.model, contents=contents, config=config)

    async def call(self):
        turns = []
        for question, city, result in EXAMPLES:
            turns += [
                ("user", {"text": question}),
                ("model", {"function_call": {"name": "weather", "args": {"city": city}}}),
            ]
            turns += [
                ("user", {"function_response": {"name": "weather", "response": {"output": result}}}),
                ("model", {"text": result}),
            ]
        answer = await self._generate(
            [{"role": role, "parts": [part]} for role, part in [*turns, ("user", {"text": QUESTION})]],
            tools=[{"function_declarations": [{"name": "weather", "parameters_json_schema": CITY}]}],
            tool_config={"function_calling_config": {"mode": "ANY"}},
        )
        return answer.function_calls[0].name, answer.function_calls[0].args

    async def json(self):
        return (await self._generate(QUESTION, response_mime_type="application/json", response_json_schema=CITY)).text


def keys_of(name, root):
    named = {"API_BASE": f"{root}/v1", "API_KEY_1": "a-wrong-key", "API_KEY_2": KEY}
    return {f"{name.upper()}_{part}": value for part, value in named.items()}


@pytest.fixture(params=["llamacpp", "acme", "ollama"])
def server(request):
    """`acme` is llama-server under a name that the proxy does not know."""
    return request.param, request.getfixturevalue("guarded_ollama" if request.param == "ollama" else "llama")


@pytest.mark.parametrize("dialect", [Chat, Responses, Messages, Gemini])
async def test_streams_tools_schemas_and_an_overflow(server, dialect, tmp_path):
    name, root = server
    async with running_proxy(
        tmp_path, **keys_of(name, root), ROTATOR_ALIASES=json.dumps({"m": [f"{name}/chat"]})
    ) as proxy:
        asker = dialect(proxy, "m")
        pieces, was_cut = await asker.stream("Write a long story about a fox.", 16)
        assert len(pieces) > 5 and was_cut
        assert (await asker.stream("Write a long story about a fox.", 2))[1]
        tool, arguments = await asker.call()
        assert tool == "weather" and arguments["city"] in CITY["properties"]["city"]["enum"]
        assert json.loads(await asker.json()).keys() == {"city"}
        with pytest.raises((openai.BadRequestError, anthropic.BadRequestError, genai.errors.ClientError)) as refused:
            await asker.stream("fox " * 3000, 16)
        said = f"{refused.value} {getattr(refused.value, 'body', '')}".lower()
        assert any(sign in said for sign in ("context_length_exceeded", "prompt is too long", "exceeds the maximum"))
        assert await proxy.states() == {"1": "set_aside", "2": "ready"}


async def test_an_image_to_a_text_model_is_refused_at_once_and_cut_arguments_do_no_harm(server, tmp_path):
    name, root = server
    image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PIXEL}"}}
    cut = {"id": "c", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Os'}}
    history = [
        {"role": "assistant", "tool_calls": [cut]},
        {"role": "tool", "tool_call_id": "c", "content": "Bad call."},
    ]
    async with running_proxy(tmp_path, **keys_of(name, root)) as proxy:
        answer = await proxy.chat(f"{name}/chat", messages=[{"role": "user", "content": "Hi"}, *history], max_tokens=8)
        assert answer.status == 200, answer.text
        refused = await proxy.chat(f"{name}/chat", messages=[{"role": "user", "content": [image]}], max_tokens=8)
        assert (refused.status, refused.headers["x-rotator-attempts"]) == (400, "1"), refused.text


async def test_both_servers_embed_alike_in_openais_dialect_and_googles(llama_embedder, guarded_ollama, tmp_path):
    texts = ["A dog runs in the park.", "A puppy is running outside.", "Interest rates rose."]
    async with running_proxy(
        tmp_path, **keys_of("llamacpp", llama_embedder), **keys_of("ollama", guarded_ollama)
    ) as proxy:
        made = await proxy.openai.embeddings.create(model="llamacpp/embed", input=texts)
        async with genai.Client(api_key="unused", http_options={"base_url": proxy.root}).aio as client:
            other = await client.models.embed_content(model="ollama/embed", contents=texts)
    llamas, ollamas = np.array([row.embedding for row in made.data]), np.array([row.values for row in other.embeddings])
    assert np.allclose((llamas * ollamas).sum(axis=1), 1, atol=0.01)
    assert llamas[0] @ llamas[1] > 0.4 > llamas[0] @ llamas[2]
