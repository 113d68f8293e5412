"""Builds the URL and the authentication headers for each of a provider's routes."""

from functools import lru_cache
from urllib.parse import quote

from yarl import URL

from rotator.model.key import Key
from rotator.model.request import CHAT, COUNT_CONTENT, COUNT_TOKENS, GENERATE_CONTENT, MESSAGES
from rotator.routing.provider import Provider

ANTHROPIC_VERSION = "2023-06-01"
_GEMINI_LIST = "gemini models"  # a pseudo-route for Gemini's native list of models


@lru_cache(maxsize=1024)
def url_of(provider: Provider, route: str) -> URL:
    """Returns the URL of a route at a provider. For Gemini's routes that name a model, see `gemini_url`."""
    base, profile = URL(provider.base), provider.profile
    if _is_gemini_list(provider, route):
        return _gemini_models(base).update_query(pageSize=1000)
    if beside := profile.beside.get(route):
        folder = beside.partition("/")[0]
        # The configured base URL may already end in the path's first folder.
        root = base.path.rstrip("/").removesuffix("/v1").removesuffix(f"/{folder}")
        return base.with_path(f"{root}/{beside}", keep_query=True)
    # The profile's special paths apply only at the provider's own base URL, or at a relay that mirrors its paths.
    path = profile.paths.get(route, "")
    is_mirrored = path.startswith("/") and base.path.rstrip("/") == URL(profile.base).path
    if path and (provider.base == profile.base or is_mirrored):
        return (base / "").join(URL(path))
    return (base / route).with_query(base.query)


def list_routes(provider: Provider) -> list[str]:
    """Returns the routes that list a provider's models, the most detailed first.

    Gemini has two, and its OpenAI-compatible one gives only names.
    """
    if not provider.base:
        return []
    has_both = provider.wire != "gemini" and "gemini" in provider.dialects and "/openai" in provider.base
    return [_GEMINI_LIST, "models"] if has_both else ["models"]


def _is_gemini_list(provider: Provider, route: str) -> bool:
    return route == _GEMINI_LIST or (provider.wire == "gemini" and route == "models")


def gemini_url(provider: Provider, model: str, route: str, *, streamed: bool) -> URL:
    """Returns the URL of one of Gemini's native routes, which have the model in the path.

    The model's name comes from the caller, so all of it is percent-encoded and it cannot lead to another path.
    """
    action = "streamGenerateContent" if streamed and route == GENERATE_CONTENT else route
    models = _gemini_models(URL(provider.base))
    path = f"{models.raw_path}/{quote(model.removeprefix('models/'), safe='')}:{action}"
    url = models.with_path(path, encoded=True).with_query(models.query)
    return url.update_query(alt="sse") if action != route else url


def _gemini_models(base: URL) -> URL:
    """Returns the URL of Gemini's native `models`, which is one level above its OpenAI-compatible routes."""
    return base.with_path(base.path.rstrip("/").removesuffix("/openai") + "/models", keep_query=True)


def with_users_headers(headers: dict[str, str], key: Key) -> dict[str, str]:
    """Returns the headers plus those configured for the key, which replace any of the same name."""
    return {name: value for name, value in headers.items() if name.lower() not in key.headers} | dict(key.headers)


def credentials(provider: Provider, key: Key, route: str) -> dict[str, str]:
    """Returns the headers that carry the key, plus `anthropic-version` where the route or provider needs it."""
    header = provider.profile.key_header
    if route in (GENERATE_CONTENT, COUNT_CONTENT) or _is_gemini_list(provider, route):
        header = "x-goog-api-key"
    elif header == "x-api-key" and route == CHAT:
        header = ""  # Anthropic's OpenAI-compatible route takes a Bearer token
    headers = {}
    if header == "x-api-key" or provider.wire == "anthropic" or route in (MESSAGES, COUNT_TOKENS):
        headers["anthropic-version"] = ANTHROPIC_VERSION
    if not key.secret:
        return headers
    if header:
        return headers | {header: key.secret}
    if "anthropic-version" in headers:  # send both: some Anthropic-compatible providers read only one header
        headers["x-api-key"] = key.secret
    return headers | {"Authorization": f"Bearer {key.secret}"}
