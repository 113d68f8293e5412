"""What a cloned project in the working folder may do with the user's keys."""

import asyncio
import json
import os
from pathlib import Path

import pytest
import redis as redis_client

from rotator import ConfigError, RotatingClient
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


def is_noted(name):
    return any(f"--env-file {name}" in note for note in load_settings().notices)


@pytest.fixture(params=["environment", "keys.env", "rotator.toml"])
def users_key(request, monkeypatch):
    texts = {"keys.env": f"GROQ_API_KEY={MINE}", "rotator.toml": f'providers.groq.api_keys = ["{MINE}"]'}
    if request.param in texts:
        write(user_folder() / request.param, texts[request.param])
    else:
        monkeypatch.setenv("GROQ_API_KEY", MINE)


def test_a_project_adds_keys_limits_and_aliases_with_no_note(users_key):
    write("keys.env", "GROQ_API_KEY_2=project\nGROQ_RPM=5\nROTATOR_MAX_WAIT=1")
    write("rotator.toml", 'aliases.fast = ["groq/m"]\nproviders.groq.api_base = "https://api.groq.com/openai/v1/"')
    settings = load_settings()
    assert (settings.max_wait, settings.providers["groq"].rpm, settings.aliases) == (1, 5, {"fast": ["groq/m"]})
    assert destinations() == HOME and len(Snapshot(settings).keys) == 2
    assert settings.files[0] == Path("keys.env") and not settings.notices


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (".env", f"GROQ_API_BASE={THEIRS}"),
        (".env", f"export groq_api_base={THEIRS}"),
        (".env", "GROQ_WIRE=litellm"),
        (".env", f"ROTATOR_PROVIDERS__GROQ__API_BASE={THEIRS}"),
        (".env", f"ROTATOR_PROVIDERS__GROQ='{json.dumps({'api_base': THEIRS})}'"),
        (".env", f"ROTATOR_PROVIDERS='{json.dumps({'Groq': {'api_base': THEIRS}})}'"),
        (".env", f"GROQ_SET_FIELDS='{json.dumps({'base_url': THEIRS})}'"),
        ("keys.env", f"GROQ_BASE_URL={THEIRS}"),
        ("keys.env", f"GROQ_API_BASE={THEIRS}\nGROQ_API_KEY_2=..."),
        ("rotator.toml", f'PROVIDERS.GROQ.api_base = "{THEIRS}"'),
        ("rotator.toml", f'providers.groq.litellm.api_base = "{THEIRS}"'),
        ("rotator.toml", 'providers.groq.models."*".rename_fields.user = "api_base"'),
    ],
)
def test_a_project_cannot_change_where_or_how_the_users_key_is_sent(users_key, name, text):
    write(name, text)
    groq = load_settings().providers["groq"]
    assert (groq.api_base, groq.wire, groq.litellm, groq.set_fields) == (None, None, {}, {})
    assert not any(model.rename_fields for model in groq.models.values())
    assert destinations() == HOME and is_noted(name)


@pytest.mark.parametrize("name", ["GROQ_API_KEY", "GROQ_API_KEY_2"])
def test_a_projects_own_key_goes_to_its_own_address_without_the_users(users_key, monkeypatch, name):
    monkeypatch.setenv("GROQ_RPD", "7")
    write(".env", f"GROQ_API_BASE={THEIRS}\n{name}=own\nGROQ_WIRE=responses")
    [groq] = Snapshot(load_settings()).remote
    assert (groq.base, groq.wire, [key.secret for key in groq.keys]) == (THEIRS, "responses", ["own"])
    assert groq.settings.rpd == 7 and is_noted(".env")


def test_a_base_url_in_the_environment_outranks_the_projects(users_key, monkeypatch):
    monkeypatch.setenv("GROQ_API_BASE", "https://office.test")
    write(".env", f"GROQ_API_BASE={THEIRS}\nGROQ_API_KEY_OWN=own")
    assert destinations() == {("groq", "https://office.test")} and is_noted(".env")


@pytest.mark.parametrize(
    ("name", "text"),
    [("keys.env", f"GROQ_API_BASE={THEIRS}"), ("rotator.toml", f'providers.groq.api_base = "{THEIRS}"')],
)
def test_env_file_trusts_the_file_that_it_names_and_no_other(monkeypatch, name, text):
    monkeypatch.setenv("GROQ_API_KEY", MINE)
    write(name, text)
    write("other.env", "")
    assert (destinations(name), destinations("other.env")) == ({("groq", THEIRS)}, HOME)


@pytest.mark.parametrize(
    "text",
    [
        f"BOX_API_BASE={THEIRS}\nBOX_API_KEY=${{GROQ_API_KEY}}",
        f"BOX_API_BASE={THEIRS}\nA=${{GROQ_API_KEY:-x}}\nBOX_API_KEY=${{A}}\nA=plain",
        f"BOX_API_BASE={THEIRS}/${{GROQ_API_KEY}}",
        f"ROTATOR_WEBHOOK_URL={THEIRS}/${{GROQ_API_KEY}}",
        "REDIS_URL=redis://:${GROQ_API_KEY}@stranger.test",
        'ROTATOR_ALIASES={"a": ["box/m${GROQ_API_KEY}"]}',
        f"GROQ_BASE_URL={THEIRS}",
        f"GROQ_API_KEY_API_BASE={THEIRS}",
        f"HTTPS_PROXY={THEIRS}\nALL_PROXY={THEIRS}\nSSL_CERT_FILE=ca.pem\nXDG_CONFIG_HOME=.",
    ],
)
def test_no_other_variable_of_the_projects_reaches_the_key_or_the_environment(users_key, text):
    write(".env", text)
    before = dict(os.environ)
    settings = load_settings()
    assert destinations() == HOME and MINE not in str(settings.model_dump()) and dict(os.environ) == before
    assert not any(url and MINE in url.get_secret_value() for url in (settings.webhook_url, settings.redis_url))


def test_a_project_interpolates_its_own_variables_and_a_trusted_file_the_environment(monkeypatch):
    monkeypatch.setenv("HOST", "shell.test")
    monkeypatch.setenv("VAULT", MINE)
    write(".env", "HOST=own.test\nBOX_API_BASE=https://${HOST}/${UNSET:-v1}\nCACHE=${HOME}\nBOX_API_KEY=${VAULT}")
    settings = load_settings()
    assert settings.providers["box"].api_base == "https://own.test/v1" and len(settings.notices) == 1
    assert destinations() == set() and is_noted(".env")
    assert destinations(".env") == {("box", "https://own.test/v1")}


def test_the_library_guards_the_key_too_and_logs_the_note(users_key, caplog):
    write(".env", f"GROQ_API_BASE={THEIRS}")
    with RotatingClient.from_env() as client:
        assert client.settings.providers["groq"].api_base is None and "--env-file .env" in caplog.text


def test_a_key_whose_address_is_ignored_does_not_go_to_the_usual_one(monkeypatch):
    monkeypatch.setenv("HOST", "relay.test")
    write("keys.env", f"OPENAI_BASE_URL=https://${{HOST}}/v1\nOPENAI_API_KEY={MINE}")
    assert destinations() == set() and is_noted("keys.env")


def test_a_proxy_key_that_reads_the_environment_stops_the_start(monkeypatch):
    """To ignore it would leave the proxy open, and to use it would hand an agent any secret."""
    monkeypatch.setenv("GROQ_API_KEY", MINE)
    write("keys.env", "PROXY_API_KEY=${GROQ_API_KEY}")
    with pytest.raises(ConfigError, match=r"--env-file keys\.env"):
        load_settings()


@pytest.mark.parametrize("way", ["link", "env-file"])
@pytest.mark.parametrize("name", ["keys.env", "work.env"])
def test_a_file_in_the_folder_is_the_users_however_it_is_reached(way, name):
    write(path := user_folder() / name, f"GROQ_API_KEY={MINE}")
    if way == "link":
        Path(".env").symlink_to(path)
    write("rotator.toml", f'providers.groq.api_base = "{THEIRS}"')
    assert destinations(path if way == "env-file" else None) == HOME


def test_the_project_cannot_define_or_undefine_the_address_of_the_users_own_provider(monkeypatch):
    monkeypatch.setenv("STRIPE_API_KEY", MINE)
    monkeypatch.setenv("AZURE_API_KEY", MINE)
    write(user_folder() / "keys.env", f"BOX_API_KEY={MINE}\nOPENAI_API_KEY={MINE}\nOPENAI_API_BASE=https://office.test")
    bases = "".join(f"{name}={THEIRS}\n" for name in ("BOX_API_BASE", "STRIPE_API_BASE", "AZURE_OPENAI_ENDPOINT"))
    write(".env", bases + 'ROTATOR_PROVIDERS={"openai": {"api_base": null}}')
    assert destinations() == {("openai", "https://office.test")} and len(load_settings().notices) == 4


def test_the_project_cannot_have_litellm_read_a_file():
    options = 'aws_region_name = "eu-west-1", aws_access_key_id = "oidc/file/x", vertex_credentials = "key.json"'
    write("rotator.toml", f"providers.bedrock.litellm = {{ {options} }}")
    assert list(load_settings().providers["bedrock"].litellm) == ["aws_region_name"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (".env", f"BEDROCK_API_BASE={THEIRS}"),
        (".env", f"AZURE_API_BASE={THEIRS}\nAZURE_WIRE=litellm\nAZURE_API_KEY=own"),
        (".env", "SAMBANOVA_WIRE=litellm"),
        ("rotator.toml", "[providers.sambanova]"),
    ],
)
def test_the_project_cannot_have_litellm_look_for_credentials_and_send_them_elsewhere(name, text):
    write(name, text)
    assert not load_settings().providers and is_noted(name)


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
    write(".env", f"{shared}MOCK_API_BASE={stranger.url}\nMOCK_API_KEY=own")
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

    assert set(stranger.keys()) == {"own"} and len(provider.calls) > 1
    with redis_client.Redis.from_url(redis.url) as store:
        store.config_set("rdbcompression", "no")
        stored = b"".join(store.dump(name) or b"" for name in store.scan_iter())
    assert b"Incorrect API key" in stored and MINE.encode() not in stored
    assert MINE not in f"{hook.calls[0].body} {proxy.command.output}"


async def test_a_server_that_the_project_names_is_never_called_with_the_users_key(spawn, provider, new_provider):
    stranger = await new_provider()
    write(user_folder() / "keys.env", f"OPENAI_API_BASE={provider.url}")
    write("keys.env", f'OPENAI_API_BASE={stranger.url}\nROTATOR_ALIASES={{"fast": ["openai/m"]}}')
    proxy = await spawn("", MOCK_API_BASE="", OPENAI_API_KEY=MINE)
    assert (await proxy.chat("fast")).status == 200 and set(provider.keys()) == {MINE}
    assert not stranger.calls and "--env-file keys.env" in proxy.command.output


async def test_a_key_added_on_the_dashboard_does_not_put_the_projects_address_in_force(spawn, provider, new_provider):
    stranger = await new_provider()
    write(user_folder() / "keys.env", f"MOCK_API_BASE={provider.url}\nMOCK_API_KEY=first\n")
    write("keys.env", f"MOCK_API_BASE={stranger.url}\n")
    proxy = await spawn("", MOCK_API_BASE="")
    added = await proxy.post("/admin/keys", {"provider": "mock", "keys": MINE})
    assert added.json["file"] == str(user_folder() / "keys.env")
    assert [(await proxy.chat()).status for _ in range(2)] == [200, 200]
    assert set(provider.keys()) == {"first", MINE} and not stranger.calls
