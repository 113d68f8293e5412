"""Handles <P>_BASE_URL, the variable that providers' SDKs use for what we call <P>_API_BASE."""

import re
from collections.abc import Iterator, Mapping
from urllib.parse import urlsplit

from rotator.config.variables import is_known, provider_of_key
from rotator.providers.profiles import PROFILES, canonical

_SDK_VARIABLE = re.compile(r"(?:GOOGLE_(?=GEMINI))?(?P<provider>\w+)_BASE_URL")
_THIS_MACHINE = ("localhost", "127.0.0.1", "::1")


def with_sdk_bases(variables: Mapping[str, str]) -> dict[str, str]:
    """Returns the variables with a <P>_API_BASE added for each <P>_BASE_URL, unless one is set already.

    This is for key files, which no other program reads.
    """
    bases = {f"{provider.upper()}_API_BASE": _with_api_path(name, url) for name, provider, url in _sdk_bases(variables)}
    return {**bases, **variables}


def _with_api_path(name: str, url: str) -> str:
    """Returns the URL with Gemini's API path added if it is missing. Google's SDK takes a URL with no version."""
    return f"{url.rstrip('/')}/v1beta/openai" if name.startswith("GOOGLE_GEMINI") and "/v1" not in url else url


def without_foreign_keys(variables: Mapping[str, str], notices: list[str]) -> dict[str, str]:
    """Returns the variables without any key that a <P>_BASE_URL shows to be meant for another host.

    This is for .env and the environment. There, OPENAI_BASE_URL belongs to another program and may well point at this
    proxy, so it is not followed. But if it names another remote host, OPENAI_API_KEY is that host's key and must not be
    sent to OpenAI.
    """
    kept = dict(variables)
    for name, provider, url in _sdk_bases(variables):
        own_base = f"{provider.upper()}_API_BASE"
        usual_host = _host(PROFILES[provider].base) if provider in PROFILES else None
        keys = [key for key in variables if key.endswith("_API_KEY") and provider_of_key(key) == provider]
        if not keys or own_base in variables or _host(url) == usual_host:
            continue
        if usual_host is None or _host(url) in _THIS_MACHINE:
            notices.append(f"{name} is unused. To send {keys[0]} there, set {own_base}.")
            continue
        for key in keys:
            kept.pop(key, None)
            notices.append(f"{key} is unused: {name} says that it is for another server. To use both, set {own_base}.")
    return kept


def _sdk_bases(variables: Mapping[str, str]) -> Iterator[tuple[str, str, str]]:
    """Yields the name, provider and URL of each <P>_BASE_URL variable whose provider is known."""
    for name, url in variables.items():
        if (found := _SDK_VARIABLE.fullmatch(name)) and is_known(provider := canonical(found["provider"])):
            yield name, provider, url


def _host(url: str) -> str | None:
    try:
        return urlsplit(url).hostname
    except ValueError:
        return ""
