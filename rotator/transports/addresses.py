"""Where each of a provider's routes lies, and how it takes a key."""

from functools import lru_cache
from urllib.parse import quote

from yarl import URL

from rotator.model.key import Key
from rotator.model.request import CHAT, COUNT_CONTENT, COUNT_TOKENS, GENERATE_CONTENT, MESSAGES
from rotator.routing.provider import Provider

ANTHROPIC_VERSION = "2023-06-01"
_GEMINIS_LIST = "gemini models"


@lru_cache(maxsize=1024)
def url_of(provider: Provider, route: str) -> URL:
    base, profile = URL(provider.base), provider.profile
    if _is_geminis_list(provider, route):
        return _gemini_models(base).update_query(pageSize=1000)
    if beside := profile.beside.get(route):
        folder = beside.partition("/")[0]
        root = base.path.rstrip("/").removesuffix("/v1").removesuffix(f"/{folder}")  # the user's may have it already
        return base.with_path(f"{root}/{beside}", keep_query=True)
    # A relay has its routes in the usual places, unless it mirrors the provider's paths.
    path = profile.paths.get(route, "")
    is_mirrored = path.startswith("/") and base.path.rstrip("/") == URL(profile.base).path
    if path and (provider.base == profile.base or is_mirrored):
        return (base / "").join(URL(path))
    return (base / route).with_query(base.query)


def list_routes(provider: Provider) -> list[str]:
    """Returns the routes that list its models, the fullest first. Gemini's OpenAI-compatible one has only names."""
    if not provider.base:
        return []
    has_both = provider.wire != "gemini" and "gemini" in provider.dialects and "/openai" in provider.base
    return [_GEMINIS_LIST, "models"] if has_both else ["models"]


def _is_geminis_list(provider: Provider, route: str) -> bool:
    return route == _GEMINIS_LIST or (provider.wire == "gemini" and route == "models")


def gemini_url(provider: Provider, model: str, route: str, *, streamed: bool) -> URL:
    """The model's name is the caller's text, so it is quoted whole: it cannot lead to another path."""
    action = "streamGenerateContent" if streamed and route == GENERATE_CONTENT else route
    models = _gemini_models(URL(provider.base))
    path = f"{models.raw_path}/{quote(model.removeprefix('models/'), safe='')}:{action}"
    url = models.with_path(path, encoded=True).with_query(models.query)
    return url.update_query(alt="sse") if action != route else url


def _gemini_models(base: URL) -> URL:
    """Gemini's own routes lie above its OpenAI-compatible ones."""
    return base.with_path(base.path.rstrip("/").removesuffix("/openai") + "/models", keep_query=True)


def with_users_headers(headers: dict[str, str], key: Key) -> dict[str, str]:
    """Returns the headers with those that are configured for the key, which replace any of the same name."""
    return {name: value for name, value in headers.items() if name.lower() not in key.headers} | dict(key.headers)


def credentials(provider: Provider, key: Key, route: str) -> dict[str, str]:
    """The key, and the version that Anthropic's routes want beside it."""
    header = provider.profile.key_header
    if route in (GENERATE_CONTENT, COUNT_CONTENT) or _is_geminis_list(provider, route):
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
    if "anthropic-version" in headers:  # of the providers that copy Anthropic's routes, some read only one of the two
        headers["x-api-key"] = key.secret
    return headers | {"Authorization": f"Bearer {key.secret}"}
