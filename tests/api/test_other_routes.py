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


async def test_rerank_has_one_shape_whoever_answers(serve, provider):
    proxy = await serve(TEI_API_BASE=provider.root, VOYAGE_API_BASE=provider.url, VOYAGE_API_KEY="v")
    best = {"index": 1, "relevance_score": 0.9}
    provider.script = {"*": [reply([{"index": 1, "score": 0.9}, {"index": 0, "score": 0.1}]), reply({"data": [best]})]}
    for name in ("tei", "voyage"):
        answer = await proxy.post(
            "/v2/rerank", {"model": f"{name}/m", "query": "q", "documents": ["a", "b"], "top_n": 1}
        )
        assert answer.json["results"] == [best]
    tei, voyage = provider.calls
    assert (tei.path, tei.body["texts"], voyage.path, voyage.body["top_k"]) == ("/rerank", ["a", "b"], "/v1/rerank", 1)


async def test_coheres_rerank_and_whole_list_of_models_lie_outside_its_compatible_routes(serve, provider):
    proxy = await serve("", MOCK_API_BASE="", COHERE_API_BASE=f"{provider.root}/compatibility/v1", COHERE_API_KEY="c")
    provider.script = {"c": reply({"results": [], "models": [{"name": "command-a"}]})}
    assert (await proxy.post("/v1/rerank", {"model": "cohere/m", "query": "q", "documents": ["a"]})).status == 200
    assert "cohere/command-a" in (await proxy.get("/v1/models")).text
    assert [str(call.request.rel_url) for call in provider.calls] == ["/v2/rerank", "/v1/models?page_size=1000"]
