import pytest

from tests.provider import REVOKED, reply


@pytest.mark.parametrize("route", ["rerank", "moderations", "images/generations"])
async def test_a_json_route_rotates(serve, provider, route):
    provider.script = {"a": REVOKED, "b": reply({"results": [1]})}
    answer = await (await serve()).post(f"/v1/{route}", {"model": "mock/m", "query": "q"})
    assert (answer.json, answer.headers["x-rotator-attempts"]) == ({"results": [1]}, "2")
    assert (provider.calls[1].path, provider.calls[1].body) == (f"/v1/{route}", {"model": "m", "query": "q"})


async def test_speech_comes_back_as_its_own_bytes(serve, provider):
    provider.script = {"a": REVOKED, "b": reply("sound" * 500_000, headers={"content-type": "audio/mpeg"})}
    speech = await (await serve()).openai.audio.speech.create(model="mock/m", input="hi", voice="alloy")
    assert (speech.content, speech.response.headers["content-type"]) == (b"sound" * 500_000, "audio/mpeg")


async def test_an_upload_is_sent_again_whole_on_a_retry(serve, provider):
    provider.script, sound = {"a": REVOKED, "b": reply({"text": "heard"})}, bytes(range(256)) * 8000
    sdk = (await serve()).openai
    assert (await sdk.audio.transcriptions.create(model="mock/m", file=("é.wav", sound), language="fr")).text == "heard"
    assert [call.body for call in provider.calls] == [{"model": b"m", "file": sound, "language": b"fr"}] * 2


async def test_a_route_that_the_provider_lacks_is_said_so_and_harms_no_other(serve):
    proxy = await serve()
    answer = await proxy.post("/rerank", {"model": "mock/m"})
    assert (answer.status, answer.json["error"]["code"], (await proxy.chat()).status) == (404, "no_such_route", 200)
