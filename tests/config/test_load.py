import re
from pathlib import Path

import pytest

from rotator import ConfigError, RotatingClient
from rotator.config.load import load_settings
from rotator.routing.snapshot import Snapshot
from tests.harness import ROOT


@pytest.fixture
def load(monkeypatch):
    def loaded(keys_env=None, toml=None, **variables):
        for name, text in {"keys.env": keys_env, "rotator.toml": toml}.items():
            if text is not None:
                Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        return load_settings()

    return loaded


def keys_of(settings):
    return {provider.name: sorted(key.secret for key in provider.keys) for provider in Snapshot(settings).remote}


@pytest.mark.parametrize(
    "text",
    [
        "GROQ_API_KEYS=one,two",
        "\ufeffGROQ_API_KEY=one\r\n\r\nGROQ_API_KEY_2=two\r\n",
        'export groq_api_keys = "one, two ,, one" # mine',
        'GROQ_API_KEYS=["one", " two", ""]',
        'GROQ_API_KEYS="\n  one\n  two\n"',
        "  Groq_Api_Key_Work='one' \nGROQ_API_KEY_HOME=two\nGROQ_API_KEY=two\nOPENAI_API_KEY=\nSTRIPE_API_KEY=x",
        'ROTATOR_PROVIDERS={"Groq": {"api_keys": ["one", "two"]}}',
        'ROTATOR_PROVIDERS__GROQ__API_KEYS=["one", "two"]',
        "ROTATOR_PROVIDERS__GROQ__API_KEYS=one two",
    ],
)
def test_keys_as_people_write_them(load, text):
    assert keys_of(load(text)) == {"groq": ["one", "two"]}


def test_the_environment_wins_then_keys_env_then_dot_env_then_toml(load):
    Path(".env").write_text("ROTATOR_MAX_WAIT=3\nROTATOR_CACHE_MB=3\nROTATOR_KEEPALIVE=3")
    toml = "max_wait = 4\ncache_mb = 4\nkeepalive = 4\nset_aside = 4"
    settings = load("ROTATOR_MAX_WAIT=2\nROTATOR_CACHE_MB=2", toml, rotator_max_wait="1")
    assert (settings.max_wait, settings.cache_mb, settings.keepalive, settings.set_aside) == (1, 2, 3, 4)
    Path("other").write_text("GROQ_API_KEY=k")
    assert (RotatingClient.from_env("other").settings.cache_mb, keys_of(load_settings("other"))) == (4, {"groq": ["k"]})


def test_which_providers_count(load):
    settings = load(
        STRIPE_API_KEY="s", MY_BOX_API_BASE="http://127.0.0.1:1", TOGETHERAI_API_KEY="t", SAMBANOVA_API_KEY="n"
    )
    assert keys_of(settings) == {"my_box": [""], "together": ["t"], "sambanova": ["n"]}


def test_a_file_from_llm_api_key_proxy_works_unchanged(load):
    settings = load(
        'PROXY_API_KEY="ours"\nGEMINI_API_KEY_1="one"\nGEMINI_API_KEY_2="two"\nNVIDIA_NIM_API_KEY_1="n"\n'
        'GLOBAL_TIMEOUT=45\nMAX_CONCURRENT_REQUESTS_PER_KEY_GEMINI=3\nIGNORE_MODELS_GEMINI="*-preview,gemma*"\n'
        "ROTATION_MODE_GEMINI=sequential\nGEMINI_CLI_OAUTH_1=./creds.json\nSKIP_OAUTH_INIT_CHECK=true"
    )
    gemini = settings.providers["gemini"]
    assert keys_of(settings) == {"gemini": ["one", "two"], "nvidia": ["n"]}
    assert (settings.max_wait, gemini.concurrency, gemini.ignore_models) == (45, 3, ["*-preview", "gemma*"])
    assert settings.notices == ["GEMINI_CLI_OAUTH_1 is unused: OAuth logins are not supported, only API keys."]


def test_a_numbered_key_in_dot_env_is_loaded_or_said_to_be_unused(load):
    Path(".env").write_text("CHUTES_API_KEY_1=c\nNOVELTY_API_KEY_1=n\nSTRIPE_API_KEY=s")
    settings = load()
    assert keys_of(settings) == {"chutes": ["c"]}
    assert [notice.split()[0] for notice in settings.notices] == ["NOVELTY_API_KEY_1"]


@pytest.mark.parametrize(
    ("line", "base"),
    [
        ("OPENAI_BASE_URL=https://relay.test/v1", "https://relay.test/v1"),
        ("OPENAI_API_BASE=https://relay.test/v1/chat/completions/", "https://relay.test/v1"),
        ("ANTHROPIC_BASE_URL=https://relay.test", "https://relay.test/v1"),
        ("GOOGLE_GEMINI_BASE_URL=https://relay.test/", "https://relay.test/v1beta/openai"),
        ("AZURE_OPENAI_ENDPOINT=https://x.test/", "https://x.test/openai/v1"),
        (
            "AZURE_API_BASE=https://x.test/openai/deployments/d/chat/completions?api-version=1",
            "https://x.test/openai/v1",
        ),
        ("AZURE_API_BASE=https://x.test/openai/responses?api-version=1", "https://x.test/openai/v1"),
        ("AZURE_API_BASE=https://x.test/openai/v1/chat/completions", "https://x.test/openai/v1"),
        ("BOX_API_BASE=https://x.test/models/embeddings?api-version=1", "https://x.test/models?api-version=1"),
    ],
)
def test_base_urls_as_people_paste_them(load, line, base):
    assert [provider.base for provider in Snapshot(load(line)).remote] == [base]


def test_a_key_that_another_program_sends_to_its_own_server_does_not_go_to_openai(load):
    Path(".env").write_text("OPENAI_BASE_URL=https://relay.test/v1\nOPENAI_API_KEY=k")
    settings = load()
    assert keys_of(settings) == {} and "set OPENAI_API_BASE" in settings.notices[0]


def test_a_nested_variable_defines_only_the_provider_that_it_names(load):
    settings = load("ROTATOR_PROVIDERS__BOX__API_BASE=http://box.test\nROTATOR_PROVIDERS__BOX__API_KEYS=k")
    assert (keys_of(settings), settings.notices) == ({"box": ["k"]}, [])


def test_what_is_left_unused_is_said(load):
    notices = " ".join(Snapshot(load("GROK_API_KEY=a\nGROQ_API_KEY=a\nGROQ_API_KEY=b\nROTATOR_MAXWAIT=1")).notices)
    assert load("https_proxy=gate:3128").notices == ["HTTPS_PROXY is unused in a key file. Set it in the environment."]
    assert all(words in notices for words in ("GROK_API_KEY is unused", "line 3", "ROTATOR_MAXWAIT is not a setting"))


@pytest.mark.parametrize(
    ("given", "named"),
    [
        ({"ROTATOR_MAX_WAIT": "soon"}, "ROTATOR_MAX_WAIT"),
        ({"ROTATOR_ALIASES": "{s3cret"}, "ROTATOR_ALIASES"),
        ({"ROTATOR_ALIASES": '{"a": ["s3cret"]}'}, "ROTATOR_ALIASES"),
        ({"GROQ_API_KEY": "k", "GROQ_RPM": "-1"}, "GROQ_RPM"),
        ({"GROQ_API_KEY": "\u201cs3cret\u201d"}, "GROQ_API_KEY: has a curly quote"),
        ({"GROQ_API_KEYS": '["s3cret"'}, "GROQ_API_KEYS"),
        ({"BOX_API_BASE": "localhost:1/s3cret"}, "BOX_API_BASE"),
        ({"REDIS_URL": "http://:s3cret@host"}, "REDIS_URL"),
        ({"PROXY_API_KEY": "s3cret", "ROTATOR_CLIENTS__APP__KEY": "s3cret"}, "must differ"),
        ({"keys_env": '\nGROQ_API_KEY="s3cret'}, "keys.env, line 2"),
        ({"keys_env": 'GROQ_API_KEYS="s3cret","two"'}, "keys.env, line 1"),
        ({"keys_env": "s3cret"}, "keys.env, line 1"),
        ({"keys_env": "GROQ_API_KEY=s3cret".encode("utf-16")}, "not UTF-8"),
        ({"toml": "a = s3cret"}, "rotator.toml is not valid TOML"),
        ({"toml": '[providers.groq]\nrmp = "s3cret"'}, "providers.groq.rmp: is not a setting"),
        ({"toml": "version = 2"}, "version"),
    ],
)
def test_a_bad_setting_is_named_in_one_line_without_its_value(load, given, named):
    with pytest.raises(ConfigError) as raised:
        load(**given)
    assert named in str(raised.value) and "\n" not in str(raised.value) and "s3cret" not in str(raised.value)


def test_the_examples_load(load):
    example = (ROOT / "keys.example.env").read_text()
    assert keys_of(load(example)) == {}
    assert load(re.sub(r"^# (?=[A-Z_]+=)", "", example, flags=re.M)).aliases
    manual = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md") if page.name != "clients.md")
    samples = re.findall(r"```toml\n(.*?)```", manual, re.S)
    assert samples
    for sample in samples:
        Snapshot(load("", "\ufeff" + sample.replace("\n", "\r\n"), ACME_API_BASE="http://127.0.0.1:1"))


def test_the_proxy_key_may_be_the_admin_key_too(load):
    settings = load("PROXY_API_KEY=same\nROTATOR_ADMIN_KEY=same\nROTATOR_CLIENTS__APP__KEY=app")
    assert settings.admin_key.get_secret_value() == settings.proxy_api_key.get_secret_value() == "same"
