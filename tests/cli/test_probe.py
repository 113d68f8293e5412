import argparse
import asyncio
import base64
import json
import socket
import struct

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from yarl import URL

from proxy.cli import probe
from proxy.cli.probe_checks import ProbeReply, ProbeTarget, speed

KEY = "sk-secret/0123456789"


class Host:
    """An endpoint that is correct but for one named fault."""

    def __init__(self):
        self.fault, self.seen = None, []

    def unless(self, right, **wrong):
        return wrong.get(self.fault, right)

    async def handle(self, request):
        route, body = request.match_info["route"], await request.json()
        self.seen.append((route, body, request.headers))
        refusals = {
            "no_legacy": (route == "completions", 404),
            "no_embeddings": (route == "embeddings", 404),
            "no_routes": (True, 404),
            "no_tools": ("tools" in body, 400),
            "no_stream_options": ("stream_options" in body, 422),
            "no_base64": ("encoding_format" in body, 400),
            "tools_crash": ("tools" in body, 500),
            "history_refused": (len(body.get("messages", "")) > 1, 400),
            "redirect": (route != "elsewhere", 307),
        }
        applies, status = refusals.get(self.fault, (False, 0))
        if applies:
            return web.Response(status=status, text="no", headers={"Location": "/v1/elsewhere"})
        if self.fault == "echo_key":
            text = "\x1b[2J" + "x" * 275 + KEY
            return web.json_response({"error": {"message": text}}, status=401)
        if self.fault == "mistyped":
            return web.json_response({"error": {"code": "model_not_found"}}, status=404)
        if self.fault == "hang":
            await asyncio.Event().wait()
        if route == "embeddings":
            return web.json_response({"data": self.embed(body)})
        return await self.generate(request, body, route == "chat/completions")

    def embed(self, body):
        data = []
        for index, text in enumerate(body["input"]):
            size, batch = self.unless(len(text), constant=1), len(body["input"])
            vector = [size, self.unless(9.0, nan=float("nan"), noise=9 + batch / 1000, padding=9.0 * batch)]
            vector += self.unless([], ragged=[1.0] * index)
            if body.get("encoding_format") == "base64" and self.fault != "ignores_base64":
                form = self.unless("<{}f", big_endian=">{}f", doubles="<{}d").format(len(vector))
                vector = base64.b64encode(struct.pack(form, *vector)).decode()
            data.append({"index": index, "embedding": vector})
        return self.unless(data, reordered=data[::-1], short=data[:2])

    async def generate(self, request, body, chat):
        words, finish = ["6, ", "7, ", "8"], self.unless("length", length_as_stop="stop")
        words = self.unless(words, random=[str(len(self.seen))], empty=[""])
        calls, tokens = [], 3
        if body["max_tokens"] > 24:
            finish = self.unless("stop", stop_as_length="length", rambles="length")
            tokens = self.unless(3, rambles=body["max_tokens"])
        if "tools" in body and len(body["messages"]) == 1 and self.fault != "never_calls":
            function = {"name": self.unless("get_weather", wrong_name="f")}
            function["arguments"] = self.unless('{"city": "Paris"}', bad_arguments='{"city')
            calls = [{"id": self.unless("c", no_id=""), "type": "function", "function": function}]
            words, finish = [], self.unless("tool_calls", tools_as_stop="stop")
        usage = {"prompt_tokens": 5, "completion_tokens": tokens, "total_tokens": 5 + tokens}
        usage = self.unless(usage, no_usage=None, bad_total=usage | {"total_tokens": 6})
        text = self.unless("content", has_reasoning="reasoning_content")
        if not body.get("stream") or self.fault == "never_streams":
            message = {"role": "assistant", text: "".join(words), "tool_calls": calls}
            choice = {"message": message} if chat else {"text": "".join(words)}
            whole = {"choices": [choice | {"finish_reason": finish}], "usage": usage}
            return web.json_response(self.unless(whole, shapeless=[], huge=whole | {"pad": self.pad()}))
        words = self.unless(words, drops_word=words[1:])
        deltas = self.unless([{"role": "assistant"}], no_role=[]) + [{text: word} for word in words]
        calls = self.unless([call | {"index": 0} for call in calls], no_index=calls, drops_call=[])
        deltas.append({"tool_calls": calls})
        pieces = [{"delta": delta} for delta in deltas] if chat else [{"text": word} for word in words]
        pieces += self.unless([{"finish_reason": finish}], cut=[], no_finish=[])
        events = [{"choices": [piece]} for piece in pieces]
        if "stream_options" in body:
            wrong = {"prompt_tokens": 5, "completion_tokens": 1, "total_tokens": 6}
            events.append({"choices": [], "usage": self.unless(usage, lost_usage=None, other_usage=wrong)})
        events += self.unless([], error_event=[{"error": {"message": "overloaded"}}])
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for data in [*map(json.dumps, events), *self.unless(["[DONE]"], cut=[], no_done=[])]:
            await response.write(f": ping\n\ndata: {data}\n\n".encode())
        return response

    def pad(self):
        return "x" * 5000 * (self.fault == "huge")


@pytest.fixture
async def host(monkeypatch):
    host, app = Host(), web.Application()
    app.router.add_post("/v1/{route:.*}", host.handle)
    async with TestServer(app) as server:
        host.url = str(server.make_url("/v1"))
        monkeypatch.setattr(probe, "DEFAULT_URL", URL(host.url))
        monkeypatch.setattr(probe, "MAX_REPLY_BYTES", 4000)
        yield host


async def run(*words):
    parser = argparse.ArgumentParser()
    probe.add_arguments(parser)
    parser.set_defaults(proxy_key=KEY)
    return await probe.run(parser.parse_args(["--model", "m", *words]))


async def findings(capsys, *words):
    status = await run("--json", "--embedding-model", "e", *words)
    report = json.loads(capsys.readouterr().out)
    assert report["ok"] == (status == 0)
    names = {kind: set() for kind in ("passed", "failed", "unsupported")}
    for row in report["checks"]:
        names[row["status"]].add(row["name"])
    return status, names, report


def both(*suffixes):
    return {f"{route} {suffix}".strip() for route in ("chat", "completions") for suffix in suffixes}


TOOLS = {"tool call", "tool call stream", "tool result"}
VECTORS = {"embeddings", "embeddings batched", "embeddings base64"}
STREAMS = both("stream", "same text", "stream usage", "length") | {"chat stop", "tool call stream"}
ALL = both("", "usage") | STREAMS | TOOLS | VECTORS
FAILS = {
    "empty": both("", "stream", "same text", "length") | {"tool result"},
    "shapeless": ALL - both("stream") - VECTORS,
    "huge": ALL - both("stream") - VECTORS,
    "cut": STREAMS,
    "error_event": STREAMS,
    "never_streams": STREAMS,
    "no_role": {"chat stream", "chat same text", "chat length"},
    "drops_word": both("same text"),
    "no_usage": both("usage", "stream usage"),
    "bad_total": both("usage", "stream usage"),
    "lost_usage": both("stream usage"),
    "other_usage": both("stream usage"),
    "length_as_stop": both("length"),
    "stop_as_length": {"chat stop"},
    "no_finish": both("length") | {"chat stop", "tool call stream"},
    "tools_crash": TOOLS,
    "bad_arguments": TOOLS,
    "wrong_name": TOOLS,
    "no_id": TOOLS,
    "tools_as_stop": {"tool call", "tool call stream"},
    "no_index": {"tool call stream"},
    "drops_call": {"tool call stream"},
    "history_refused": {"tool result"},
    "nan": VECTORS,
    "ragged": VECTORS,
    "reordered": VECTORS,
    "short": VECTORS,
    "constant": {"embeddings"},
    "padding": {"embeddings batched"},
    "ignores_base64": {"embeddings base64"},
    "big_endian": {"embeddings base64"},
    "doubles": {"embeddings base64"},
    "redirect": ALL,
}
LACKS = {
    None: set(),
    "no_done": set(),
    "noise": set(),
    "thinks": set(),
    "no_legacy": {name for name in ALL if name.startswith("completions")},
    "no_embeddings": VECTORS,
    "no_base64": {"embeddings base64"},
    "no_stream_options": both("stream usage"),
    "no_tools": TOOLS,
    "never_calls": TOOLS,
    "random": both("same text"),
    "rambles": {"chat stop"},
}


@pytest.mark.parametrize("fault", FAILS)
async def test_a_fault_fails_its_checks_and_no_others(host, capsys, fault):
    host.fault = fault
    status, names, _ = await findings(capsys)
    assert (status, names["failed"], names["passed"]) == (1, FAILS[fault], ALL - FAILS[fault])


@pytest.mark.parametrize("trait", LACKS)
async def test_what_is_not_offered_is_not_a_failure(host, capsys, trait):
    host.fault = trait
    status, names, report = await findings(capsys)
    assert (status, names["unsupported"], names["passed"]) == (0, LACKS[trait], ALL - LACKS[trait])
    assert report["first_token_seconds"] is not None


async def test_nothing_passing_is_not_success(host, capsys):
    host.fault = "no_routes"
    status, names, _ = await findings(capsys)
    assert (status, names["unsupported"]) == (1, ALL)


async def test_a_mistyped_model_is_a_failure(host, capsys):
    host.fault = "mistyped"
    assert {"chat", "embeddings"} <= (await findings(capsys))[1]["failed"]


async def test_a_silent_or_absent_endpoint_fails(host, capsys):
    host.fault = "hang"
    _, names, report = await findings(capsys, "--timeout", "0.01")
    assert names["failed"] == ALL
    assert "no complete reply" in report["checks"][0]["detail"]
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        _, names, _ = await findings(capsys, "--base-url", f"http://127.0.0.1:{closed.getsockname()[1]}")
    assert names["failed"] == ALL


async def test_speed_is_counted_from_the_first_text_to_the_last():
    pieces = [(0.1, {"role": "assistant"}), (0.5, {"content": "a"}), (2.5, {"content": "b"}), (9, {})]
    chunks = [(at, {"choices": [{"delta": delta}]}) for at, delta in pieces]

    async def send(route, body):
        return ProbeReply({"usage": {"completion_tokens": 11}}, chunks)

    assert await speed(ProbeTarget(send, "m", None, {})) == (0.5, 5.0)


async def test_the_proxy_key_goes_only_to_the_default_url(host, monkeypatch):
    monkeypatch.setenv("OTHER_KEY", "other")
    for words, sent in [
        ([], f"Bearer {KEY}"),
        (["--base-url", host.url + "/"], None),
        (["--base-url", host.url, "--api-key-env", "OTHER_KEY"], "Bearer other"),
    ]:
        host.seen.clear()
        assert await run(*words) == 0
        assert {headers.get("Authorization") for *_, headers in host.seen} == {sent}


@pytest.mark.parametrize("words", [[], ["--json"]])
async def test_an_echoed_key_and_terminal_escapes_are_not_printed(host, capsys, words):
    host.fault = "echo_key"
    assert await run(*words) == 1
    out = capsys.readouterr().out
    assert "[key]" in out
    assert KEY[:6] not in out and "\x1b" not in out


async def test_what_is_sent(host, capsys):
    await findings(capsys, "--chat-fields", '{"temperature": null, "seed": 1}')
    bodies = [json.dumps(body) for _, body, _ in host.seen]
    assert len(bodies) == len(set(bodies)) == 14
    for route, body, headers in host.seen:
        assert headers["Cache-Control"] == "no-cache"
        expected = {"chat/completions": (None, 1), "completions": (0, None)}.get(route, (None, None))
        assert (body.get("temperature"), body.get("seed")) == expected


async def test_the_table(host, capsys):
    host.fault = "stop_as_length"
    assert await run() == 1
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "chat stop failed the whole reply's finish_reason is length, not stop" in lines
    assert "15 passed, 1 failed, 3 unsupported" in lines


@pytest.mark.parametrize(
    "words",
    [
        ["--api-key-env", KEY],
        ["--api-key-env", "BROKEN_KEY"],
        ["--base-url", "localhost"],
        ["--base-url", "{url}?key=" + KEY],
        ["--timeout", "0"],
        ["--chat-fields", "[]"],
    ],
)
async def test_misuse_sends_nothing(host, capsys, monkeypatch, words):
    monkeypatch.setenv("BROKEN_KEY", KEY + "\nx")
    assert await run(*(word.format(url=host.url) for word in words)) == 2
    error = capsys.readouterr().err
    assert error and KEY not in error and not host.seen
