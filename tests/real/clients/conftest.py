import contextlib
import json

import pytest

from tests.real.programs import running_proxy


@pytest.fixture
def home(tmp_path):
    (tmp_path / "home").mkdir()
    return tmp_path / "home"


@pytest.fixture
def project(tmp_path):
    (tmp_path / "project").mkdir()
    return tmp_path / "project"


@pytest.fixture
def strict_pool(tmp_path):
    """Starts strict providers, and a proxy with one alias for them all. None of them may refuse anything."""

    @contextlib.asynccontextmanager
    async def start(alias, *providers):
        aliases = {alias: [provider.target for provider in providers]}
        variables = {"PROXY_API_KEY": "the-key-that-clients-send", "ROTATOR_ALIASES": json.dumps(aliases)}
        async with contextlib.AsyncExitStack() as stack:
            for provider in providers:
                await stack.enter_async_context(provider)
                variables |= provider.variables
            try:
                yield await stack.enter_async_context(running_proxy(tmp_path / "state", **variables))
            finally:  # a refusal explains a failure better than the client does
                refusals = [refusal for provider in providers for refusal in provider.refusals]
                (tmp_path / "refusals.json").write_text(json.dumps(refusals, indent=1))
                assert [message for message, _ in refusals] == [], f"The requests are in {tmp_path}/refusals.json"

    return start
