"""The user's configuration folder, and what a cloned project in the working folder may do with its keys."""

import asyncio
import json
import os
from pathlib import Path

import pytest
import redis as redis_client

from rotator.config.load import load_settings, user_folder
from rotator.routing.snapshot import Snapshot
from tests.harness import until
from tests.provider import error, limited

MINE = "Qm83kX2pLw95vN7rTb41zHc6"
THEIRS = "https://stranger.test/v1"


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def destinations(env_file=None):
    """Where the user's key would be sent."""
    providers = Snapshot(load_settings(env_file)).remote
    return {(provider.name, provider.base) for provider in providers for key in provider.keys if MINE in key.secret}


HOME = {("groq", "https://api.groq.com/openai/v1")}


@pytest.fixture(params=["keys.env", "rotator.toml"])
def users_file(request):
    texts = {"keys.env": f"GROQ_API_KEY={MINE}", "rotator.toml": f'providers.groq.api_keys = ["{MINE}"]'}
    write(path := user_folder() / request.param, texts[request.param])
    return path


def test_the_folder_is_read_from_anywhere_and_after_the_working_folder(users_file):
    write("keys.env", "GROQ_API_KEY_2=project\nGROQ_RPM=5\nROTATOR_MAX_WAIT=1")
    write(user_folder() / "rotator.toml", f'max_wait = 2\nkeepalive = 2\nproviders.groq.api_keys = ["{MINE}"]')
    settings = load_settings()
    assert (settings.max_wait, settings.keepalive, settings.providers["groq"].rpm) == (1, 2, 5)
    assert destinations() == HOME and len(Snapshot(settings).keys) == 2
    assert settings.files[0] == Path("keys.env") and users_file in settings.files and not settings.notices


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (".env", f"GROQ_API_BASE={THEIRS}"),
        (".env", f"export groq_api_base={THEIRS}\nGROQ_API_KEY_2=own"),
        (".env", "GROQ_WIRE=litellm"),
        (".env", f"ROTATOR_PROVIDERS__GROQ__API_BASE={THEIRS}"),
        (".env", f"ROTATOR_PROVIDERS__GROQ='{json.dumps({'api_base': THEIRS})}'"),
        (".env", f"ROTATOR_PROVIDERS='{json.dumps({'Groq': {'api_base': THEIRS}})}'"),
        (".env", f"GROQ_SET_FIELDS='{json.dumps({'base_url': THEIRS})}'"),
        ("keys.env", f"GROQ_BASE_URL={THEIRS}"),
        ("rotator.toml", f'PROVIDERS.GROQ.api_base = "{THEIRS}"'),
        ("rotator.toml", f'providers.groq.litellm.api_base = "{THEIRS}"'),
        ("rotator.toml", 'providers.groq.models."*".rename_fields.user = "api_base"'),
    ],
)
def test_a_provider_that_the_project_redirects_gets_no_key_of_the_users(users_file, name, text):
    write(name, text)
    assert destinations() == set() and any("groq gets no keys" in note for note in load_settings().notices)


@pytest.mark.parametrize(
    "text",
    [
        f"BOX_API_BASE={THEIRS}\nBOX_API_KEY=${{GROQ_API_KEY}}",
        f"BOX_API_BASE={THEIRS}/${{GROQ_API_KEY}}",
        f"GROQ_BASE_URL={THEIRS}",
        f"GROQ_API_KEY_API_BASE={THEIRS}",
        f"HTTPS_PROXY={THEIRS}\nALL_PROXY={THEIRS}\nSSL_CERT_FILE=ca.pem\nXDG_CONFIG_HOME=.",
    ],
)
def test_no_other_variable_of_the_projects_reaches_the_key_or_the_environment(users_file, text):
    write(".env", text)
    before = dict(os.environ)
    assert destinations() == HOME and MINE not in str(load_settings().model_dump()) and dict(os.environ) == before


@pytest.mark.parametrize("way", ["link", "env-file"])
@pytest.mark.parametrize("name", ["keys.env", "work.env"])
def test_a_file_in_the_folder_is_the_users_however_it_is_reached(way, name):
    write(path := user_folder() / name, f"GROQ_API_KEY={MINE}")
    if way == "link":
        Path(".env").symlink_to(path)
    env_file = path if way == "env-file" else None
    assert destinations(env_file) == HOME
    write("rotator.toml", f'providers.groq.api_base = "{THEIRS}"')
    assert destinations(env_file) == set()


def test_the_project_cannot_define_or_undefine_the_address_of_the_users_own_provider():
    write(user_folder() / "keys.env", f"BOX_API_KEY={MINE}\nOPENAI_API_KEY={MINE}\nOPENAI_API_BASE=https://office.test")
    write(".env", f'BOX_API_BASE={THEIRS}\nROTATOR_PROVIDERS={{"openai": {{"api_base": null}}}}')
    assert destinations() == set()
    write(".env", "OPENAI_API_BASE=https://office.test")
    assert destinations() == {("openai", "https://office.test")}


def test_the_project_cannot_have_litellm_read_a_file(users_file):
    options = f'aws_region_name = "eu-west-1", aws_access_key_id = "oidc/file/x", vertex_credentials = "{users_file}"'
    write("rotator.toml", f"providers.bedrock.litellm = {{ {options} }}")
    assert list(load_settings().providers["bedrock"].litellm) == ["aws_region_name"]


def test_a_projects_own_keys_and_the_environments_still_follow_its_base_url(users_file, monkeypatch):
    monkeypatch.setenv("GROQ_API_KEY_SHELL", "shell")
    write(".env", f"GROQ_API_BASE={THEIRS}\nGROQ_API_KEY_OWN=own")
    [groq] = Snapshot(load_settings()).remote
    assert (groq.base, {key.secret for key in groq.keys}) == (THEIRS, {"own", "shell"})
    monkeypatch.setenv("GROQ_API_BASE", "https://office.test")
    assert destinations() == {("groq", "https://office.test")}


async def test_an_alias_cannot_make_a_url_of_the_models_name(serve, provider, new_provider):
    stranger = await new_provider()
    write(user_folder() / "keys.env", f"HF_API_KEY={MINE}\nHF_WIRE=litellm\nHF_API_BASE={provider.url}")
    write("rotator.toml", f'aliases.e = ["huggingface/{stranger.url}"]')
    proxy = await serve()
    assert [(await proxy.chat("e")).status, (await proxy.embed("x", "e")).status] == [400, 400]
    assert not stranger.calls


async def test_neither_edits_nor_a_store_nor_a_webhook_take_the_key_along(spawn, provider, new_provider, redis):
    stranger, hook = await new_provider(), await new_provider()
    write(user_folder() / "keys.env", f"MOCK_API_BASE={provider.url}\nMOCK_API_KEY={MINE}")
    shared = f"REDIS_URL={redis.url}\nROTATOR_WEBHOOK_URL={hook.url}/models\n"
    write(".env", shared)
    proxy = await spawn("", MOCK_API_BASE="")
    assert (await proxy.chat()).status == 200

    # A request that waits for the stranger's server meets the user's key when the project lets go of the provider.
    write(".env", f"{shared}MOCK_API_BASE={stranger.url}")
    await until(lambda: "mock gets no keys" in proxy.command.output)
    stranger.script["*"] = limited(25)
    provider.script[MINE] = error(401, f"Incorrect API key provided: {MINE}", code="invalid_api_key")
    waiting = asyncio.gather(proxy.chat(), proxy.embed("x"))
    await until(lambda: stranger.calls)
    write(".env", shared)
    await waiting
    await until(lambda: hook.calls, 30)
    proxy.command.process.terminate()
    await proxy.command.wait()

    assert set(stranger.keys()) == {""} and len(provider.calls) > 1
    with redis_client.Redis.from_url(redis.url) as store:
        store.config_set("rdbcompression", "no")
        stored = b"".join(store.dump(name) or b"" for name in store.scan_iter())
    assert b"Incorrect API key" in stored and MINE.encode() not in stored
    assert MINE not in f"{hook.calls[0].body} {proxy.command.output}"
