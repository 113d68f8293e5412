"""`rotator serve --debug`."""

import aiohttp
from pydantic import SecretStr

from rotator.alerts.webhook import post
from rotator.transports.debug_log import DebugLog
from tests.harness import until
from tests.provider import DONE, chunk, error, stream

KEY, OTHER, OURS = "Zq81mWx7Lk29fJd03hTb55Yc", "Pw44nVr6Gs18eKa92uXo", "Hh27proxy93Jd"


async def test_it_shows_both_directions_and_no_key(spawn, provider):
    echoed = stream(chunk(KEY[:12]), chunk(KEY[12:]), chunk("the streamed answer"), chunk(finish="stop"), DONE)
    refusal = error(400, f"No such \x1b[2Jthing for {KEY}", {"x-request-id": "upstream-7", "set-cookie": "s=crumb"})
    provider.script[KEY] = [echoed, refusal, refusal, refusal]
    keys = {"MOCK_API_KEY": KEY, "GROQ_API_KEY": OTHER, "GROQ_API_BASE": provider.url, "PROXY_API_KEY": OURS}
    proxy = await spawn("", ["--debug"], **keys)
    prompt = [{"role": "user", "content": f"my prompt, with {OTHER} and {OURS}"}]
    await proxy.chat(stream=True, messages=prompt)
    await proxy.chat(messages=prompt)
    form = aiohttp.FormData({"model": "groq/w"})
    form.add_field("file", b"sound", filename="a.wav")
    await proxy.request("POST", "/v1/audio/transcriptions", data=form)
    proxy.command.process.terminate()
    await proxy.command.wait()

    said = proxy.command.output
    assert said.startswith("Debug      on")
    for words in (f"call 1 sent POST {provider.url}/chat/completions", "my prompt", "the streamed answer", "a form"):
        assert words in said
    assert all(words in said for words in ("call 2 got 400", "upstream-7", "thing for [redacted]"))
    assert not any(secret in said for secret in (KEY[12:], OTHER, OURS, "crumb", "\x1b"))
    assert [call.body["messages"] for call in provider.calls[:2]] == [prompt, prompt]


async def test_a_webhooks_url_is_not_shown(serve, provider):
    proxy, said = await serve(), []
    connections = proxy.services.transports.connections
    connections.debug_log = DebugLog(said.append, lambda: proxy.client.settings)
    await post(connections, SecretStr(f"{provider.url}/models"), ["trouble"])
    await proxy.chat()
    await until(lambda: said)
    assert len(provider.calls) == 2 and said[0].startswith(f"call 1 sent POST {provider.url}/chat")


async def test_no_file_or_variable_turns_it_on(spawn, tmp_path):
    (tmp_path / ".env").write_text("ROTATOR_DEBUG=1\nDEBUG=1")
    proxy = await spawn()
    await proxy.chat(messages=[{"role": "user", "content": "my prompt"}])
    await until(lambda: " 200 chat/completions" in proxy.command.output)
    assert "my prompt" not in proxy.command.output and f"Files      {tmp_path}/.env\n" in proxy.command.output
