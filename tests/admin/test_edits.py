"""Servers, aliases and checks through the admin API, and states that must not look better than they are."""

import json
from pathlib import Path

import pytest

from rotator.config.load import user_folder
from rotator.config.pasted_keys import read_keys
from tests.harness import HI, free_port
from tests.provider import REVOKED, Provider, error, limited

SECRET = "sk-added-0123456789abcdef"


async def labels(proxy, query):
    return [key["label"] for key in (await proxy.get(f"/admin/keys?{query}")).json["keys"]]


async def test_a_server_is_added_as_people_type_it_and_removed(serve_file, new_provider):
    proxy, box = await serve_file("# mine\n"), await new_provider()
    before, typed = Path("keys.env").read_text(), {"name": " Box ", "api_base": box.root.removeprefix("http://")}
    added = (await proxy.post("/admin/servers", typed | {"keys": f"Bearer {SECRET}"})).json
    assert (await proxy.chat("box/m")).headers["x-rotator-key"] == added["added"][0]
    assert (box.calls[-1].key, box.calls[-1].path) == (SECRET, "/v1/chat/completions")
    assert (await proxy.request("DELETE", "/admin/servers/box")).status == 200
    assert Path("keys.env").read_text() == before and added["added"][0] not in await proxy.keys()


@pytest.mark.parametrize("name", ["mock", "openai", "together", "bedrock", "stripe", "lab", "vllm", "toml", "json"])
async def test_an_address_never_gets_a_key_that_was_there_before_it(serve_file, new_provider, monkeypatch, name):
    monkeypatch.setenv("STRIPE_API_KEY", "not-for-a-model")
    monkeypatch.setenv("ROTATOR_PROVIDERS", json.dumps({"json": {"api_base": "http://127.0.0.1:9", "api_keys": "j"}}))
    Path(".env").write_text("lab_api_key_2=unused-so-far\nHOSTED_VLLM_API_KEY=v\n")
    Path("rotator.toml").write_text('[providers.toml]\napi_base = "http://127.0.0.1:9"\napi_keys = ["t"]\n')
    proxy, stranger = await serve_file("MOCK_API_KEY=old\n"), await new_provider()
    before = Path("keys.env").read_text()
    refused = await proxy.post("/admin/servers", {"name": name, "api_base": stranger.url})
    assert refused.status in (400, 409) and "Choose another" in refused.text
    assert Path("keys.env").read_text() == before


async def test_an_address_stays_one_value(serve_file):
    proxy = await serve_file("")
    for address in ("http://a/\nPROXY_API_KEY=x", "http://a/${HOME}", "http://a/'", "http://u:p@a", "ftp://a", "", 5):
        assert (await proxy.post("/admin/servers", {"name": "box", "api_base": address})).status == 400


def test_a_key_whose_form_is_another_providers_is_not_sent_to_this_one():
    groqs, googles = "gsk_" + "aB3" * 12, "AIza" + "cD4" * 12
    pasted = read_keys(f"{groqs}\n{googles}", "groq")
    assert pasted.keys == [groqs] and "line 2" in pasted.notes[0]
    assert read_keys(f"GROQ_API_KEY={googles}", "groq").keys == read_keys(googles, "gateway").keys == [googles]


async def put(proxy, name, *targets):
    return await proxy.request("PUT", f"/admin/models/{name}", json={"targets": targets})


async def test_an_alias_is_made_reordered_and_removed_and_comments_stay(serve_file):
    path = user_folder() / "rotator.toml"
    path.parent.mkdir(parents=True)
    opening = "# Mine.\nmax_wait = 5  # short\n\n[aliases]\n# Quick ones.\n"
    path.write_text(opening + 'fast = [\n    "mock/a", # cheap\n    # if that fails\n    "mock/#b",\n]  # daily\n')
    proxy = await serve_file("")
    assert (await put(proxy, "fast", "mock/#b", "mock/a")).json["file"] == str(path)
    reordered = opening + 'fast = [\n    # if that fails\n    "mock/#b",\n    "mock/a", # cheap\n]  # daily\n'
    assert path.read_text() == reordered and (await proxy.chat("fast")).headers["x-rotator-model"] == "mock/%23b"

    odd = 'claude-*"]=['
    assert (await put(proxy, odd, "fast")).status == 200 and proxy.client.settings.aliases[odd] == ["fast"]
    for refused in (put(proxy, "fast", odd), put(proxy, "x", "nowhere"), proxy.request("DELETE", "/admin/models/fast")):
        assert (await refused).status == 400
    assert (await proxy.request("DELETE", f"/admin/models/{odd}")).status == 200 and path.read_text() == reordered


async def test_aliases_are_edited_under_a_heading_in_any_letter_case(serve_file):
    path = user_folder() / "rotator.toml"
    path.parent.mkdir(parents=True)
    path.write_text('[Aliases]\nkept = ["mock/a"]\ngone = ["mock/b"]\n')
    proxy = await serve_file("")
    assert (await put(proxy, "new", "mock/c")).status == 200
    assert (await proxy.request("DELETE", "/admin/models/gone")).status == 200
    assert proxy.client.settings.aliases == {"kept": ["mock/a"], "new": ["mock/c"]}


async def test_an_alias_is_edited_where_it_stands_and_never_under_a_variable(serve_file):
    Path("rotator.toml").write_text('aliases = { here = ["mock/a"] }\n')
    proxy = await serve_file('ROTATOR_ALIASES={"fixed": ["mock/a"]}\n')
    assert (await put(proxy, "here", "mock/b")).json["file"] == str(Path("rotator.toml").absolute())
    refused = await put(proxy, "fixed", "mock/b")
    assert refused.status == 409 and "ROTATOR_ALIASES" in refused.text
    assert (await put(proxy, "new", "mock/c")).json["file"] == str(user_folder() / "rotator.toml")
    assert proxy.client.settings.aliases == {"here": ["mock/b"], "fixed": ["mock/a"], "new": ["mock/c"]}


async def test_keys_are_found_by_the_words_on_the_screen(serve, provider):
    provider.script = {"a": REVOKED, "b": error(402, "Pay up", code="insufficient_quota")}
    proxy = await serve("a b c", ROTATION_MODE_MOCK="sequential")
    await proxy.chat()
    found = [await labels(proxy, f"q={words}") for words in ("rejected", "Out of credit", "set aside", "ready")]
    assert found == [["mock-a"], ["mock-b"], ["mock-a", "mock-b"], ["mock-c"]]
    assert len((await proxy.get("/admin/requests?q=key rejected")).json["requests"]) == 1


async def test_a_key_that_is_long_limited_on_one_of_two_models_needs_attention(serve, provider):
    proxy = await serve("a")
    assert [(await proxy.chat(f"mock/{model}")).status for model in "mn"] == [200, 200]
    provider.script = {"a": [limited(3600)]}
    await proxy.chat("mock/m")
    key = (await proxy.keys())["mock-a"]
    assert (key["state"], key["condition"], key["attention"]) == ("ready", "partly_ready", True)
    assert await labels(proxy, "q=rate limited") == ["mock-a"]


@pytest.mark.parametrize("found_by", ["/v1/chat/completions", "/admin/checks"])
async def test_a_lone_unreachable_server_needs_attention_until_it_answers(serve, found_by, stack):
    port = free_port()
    proxy = await serve("", MOCK_API_BASE=f"http://127.0.0.1:{port}/v1", ROTATOR_MAX_WAIT=0)
    await proxy.post(found_by, {"model": "mock/m", "messages": HI})
    assert len(await labels(proxy, "state=attention")) == 1
    stack.push_async_callback((await Provider().start(port)).stop)
    assert (await proxy.chat()).status == 200 and await labels(proxy, "state=attention") == []


async def test_a_revoked_clients_request_says_whose_it_was(serve):
    proxy = await serve()
    key = (await proxy.post("/admin/clients", {"name": "intern"})).json["key"]
    assert "That is a client key" in (await proxy.get("/admin/keys", key=key)).text
    await proxy.request("DELETE", "/admin/clients/intern")
    assert "was revoked" in (await proxy.chat(key=key)).text
    [request] = (await proxy.get("/admin/requests?q=revoked")).json["requests"]
    assert (request["client"], request["status"]) == ("intern", 401)


async def test_the_playground_is_for_the_admin_and_counts_as_usage(serve):
    proxy, body = await serve(PROXY_API_KEY="ours", ROTATOR_ADMIN_KEY="root"), {"model": "mock/m", "messages": HI}
    assert [(await proxy.post("/admin/playground", body, key=key)).status for key in (None, "ours", "root")] == [
        401,
        403,
        200,
    ]
    assert (await proxy.get("/admin/usage?client=default")).json["total"]["requests"] == 1
