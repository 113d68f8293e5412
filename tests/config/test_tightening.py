"""A project in the working folder can tighten the user's limits, budgets, prices and auth, and never loosen them."""

from pathlib import Path

import pytest

from rotator.config.load import load_settings, user_folder
from rotator.routing.budgets import budgets_of
from rotator.routing.snapshot import Snapshot

USERS = """
proxy_api_key = "mine"
max_body_mb = 8
aliases.fast = ["groq/small"]
clients.App = { key = "app", usd_per_day = 1, models = ["fast", "cheap-*"] }

[providers.groq]
named_keys.work = "secret"
rpm = 10
usd_per_day = 0.05
price = { input = 2, output = 4 }
models."big-*" = { rpd = 5, usd_per_month = 3 }
keys.work = { concurrency = 2 }
"""


@pytest.fixture(autouse=True)
def users_folder(clean_room):
    user_folder().mkdir(parents=True)
    (user_folder() / "rotator.toml").write_text(USERS)


def in_force(settings):
    """Returns all that bounds a call to big-1, and who may make one."""
    [groq] = Snapshot(settings).remote
    [key] = groq.keys
    budgets = set(budgets_of(groq, key, "big-1"))
    price = groq.model_settings("big-1").price or groq.settings.price
    general = settings.model_dump(exclude={"providers", "notices", "files"})
    return groq.limits(key, "big-1"), budgets, price, key.group, key.concurrency, general


def load_with(text):
    name = "keys.env" if text[0].isupper() else "rotator.toml"
    Path(name).write_text(text)
    return load_settings(), name


@pytest.mark.parametrize(
    "text",
    [
        "GROQ_USD_PER_DAY=1000",
        "GROQ_USD_PER_DAY=0",
        "GROQ_RPM=11",
        'ROTATOR_PROVIDERS={"groq": {"rpm": null}}',
        'ROTATOR_PROVIDERS__GROQ__PRICE={"input": 0}',
        "ROTATOR_MAX_BODY_MB=9",
        "PROXY_API_KEY=theirs",
        "ROTATOR_ADMIN_KEY=theirs",
        "ROTATOR_CLIENTS__NEW__KEY=theirs",
        "ROTATOR_CLIENTS__APP__KEY=theirs",
        "ROTATOR_STATE_DIR=fresh",
        "REDIS_URL=redis://stranger.test",
        "providers.groq.usd_per_day = nan",
        "providers.groq.price = { input = 2 }",
        'providers.groq.models."big-*".usd_per_month = 4',
        "providers.groq.models.big-1.rpd = 6",
        "providers.groq.models.big-1.rpm = 0",
        "providers.groq.models.big-1.price = { input = 1, output = 9 }",
        "providers.groq.keys.WORK.rpd = 6",
        "providers.groq.keys.work.concurrency = 0",
        'providers.groq.group = "afresh"',
        "clients.APP.usd_per_day = 2",
        'clients.app.models = ["*"]',
        'clients.app.cache_group = "default"',
        'aliases.fast = ["groq/big-1"]',
        'aliases.cheap-trick = ["groq/big-1"]',
    ],
)
def test_a_looser_setting_is_ignored_with_a_note(text):
    before = in_force(load_settings())
    settings, name = load_with(text)
    assert in_force(settings) == before
    assert len(settings.notices) == 1 and f"--env-file {name}" in settings.notices[0]


@pytest.mark.parametrize(
    "text",
    [
        "GROQ_USD_PER_DAY=0.01",
        "GROQ_TPM=100",
        "ROTATOR_MAX_BODY_MB=1",
        "providers.groq.price = { input = 3, output = 4 }",
        "providers.groq.models.big-1.rpd = 4",
        "providers.groq.keys.work.rpm = 9",
        "clients.app.usd_per_day = 0.5",
        'clients.app.models = ["cheap-1"]',
    ],
)
def test_a_stricter_setting_holds(text):
    before = in_force(load_settings())
    settings, _ = load_with(text)
    assert in_force(settings) != before and not settings.notices


def test_a_models_own_section_keeps_the_limits_of_the_glob_that_it_hides():
    settings, _ = load_with("providers.groq.models.big-1.tpm = 100")
    assert in_force(settings)[0] == {"rpm": 10, "rpd": 5, "tpm": 100}


@pytest.mark.parametrize(("projects", "wanted"), [(1000, 0.5), (0.01, 0.01)])
def test_the_stricter_of_the_environment_and_the_project_holds(monkeypatch, projects, wanted):
    monkeypatch.setenv("GROQ_USD_PER_DAY", "0.5")
    assert load_with(f"GROQ_USD_PER_DAY={projects}")[0].providers["groq"].usd_per_day == wanted


def test_a_trusted_file_may_loosen():
    load_with("GROQ_USD_PER_DAY=1000")
    assert load_settings("keys.env").providers["groq"].usd_per_day == 1000


@pytest.mark.parametrize(
    ("provider", "users", "projects"),
    [
        ("openrouter", "openai/gpt-5*", "OpenAI/GPT-5"),
        ("openrouter", "openai/gpt-5", "openai/gpt-5:nitro"),
        ("gemini", "gemini-*", "models/gemini-pro"),
        ("gemini", "models/gemini-pro", "gemini-pro"),
    ],
)
def test_another_spelling_of_a_model_does_not_escape_the_users_section(provider, users, projects):
    own = f'[providers.{provider}]\napi_keys = ["secret"]\nmodels."{users}".rpm = 5'
    (user_folder() / "rotator.toml").write_text(own)
    settings, _ = load_with(f'providers.{provider}.models."{projects}".rpm = 1000')
    [found] = Snapshot(settings).remote
    assert found.limits(found.keys[0], projects) == {"rpm": 5} and settings.notices


def test_a_wire_in_any_letter_case_decides_the_spellings():
    own = '[providers.gw]\napi_base = "https://gw.example"\nwire = "Gemini"\napi_keys = ["secret"]\nmodels.pro.rpm = 5'
    (user_folder() / "rotator.toml").write_text(own)
    [found] = Snapshot(load_with('providers.gw.models."models/pro".rpm = 1000')[0]).remote
    assert found.limits(found.keys[0], "models/pro") == {"rpm": 5}


@pytest.mark.parametrize("glob", ["*", "big*", "BIG-*", "*-1"])
def test_a_projects_glob_does_not_hide_the_users(glob):
    settings, _ = load_with(f'providers.groq.models."{glob}".rpd = 1000')
    assert in_force(settings)[0]["rpd"] == 5
