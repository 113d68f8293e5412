"""Identifies the caller of a request from its headers and URL, before any of the body is read."""

import hmac
import ipaddress
import socket

from aiohttp import web
from pydantic import SecretStr
from yarl import URL

from rotator import ConfigError, RotatorError, Settings
from rotator.operations.clients import KEY_PREFIX


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")


def require_key(settings: Settings, listener: socket.socket) -> None:
    """Raises ConfigError if the proxy listens beyond loopback without PROXY_API_KEY."""
    host = listener.getsockname()[0]
    if not settings.proxy_api_key and not is_loopback(host):
        raise ConfigError(f"Serving on {host} needs PROXY_API_KEY, or anyone could spend your keys.")


class KeyRing:
    """Checks requests against the proxy key, the admin key and the client keys in the configuration."""

    def __init__(self, settings: Settings) -> None:
        self.is_open = self._admin_is_open = True  # "open" means that requests need no key
        self.configure(settings)

    def configure(self, settings: Settings) -> None:
        """Loads the keys from the settings.

        Once a key has been required, one is always required, even if a reload removes every key.
        """
        self.settings = settings
        self._proxy_key = _named(settings.proxy_api_key, "default")
        self._admin_key = _named(settings.admin_key, "admin")
        self._callers = [(client.key.get_secret_value().encode(), name) for name, client in settings.clients.items()]
        self._callers += self._proxy_key
        self.is_open = self.is_open and not self._callers
        self._admin_is_open = self._admin_is_open and self.is_open and not self._admin_key

    def caller(self, request: web.BaseRequest) -> str | None:
        """Returns the configured caller's name, or None if the request has a key that the admin API issued.

        Raises a 401 if a key is required and the request has neither kind.
        """
        if self._callers and (name := _match(request, self._callers)):
            return name
        if issued_key(request):
            return None
        if self.is_open:
            return "default"
        raise _unauthorised("Send PROXY_API_KEY or a client key, as a Bearer token or in x-api-key.")

    def admin(self, request: web.BaseRequest) -> None:
        """Raises unless the request may use the admin API with its HTTP method.

        Every app has the proxy key, so that key can never make changes. It can read only if no admin key is set, since
        setting one is how an operator hides usage and history from those apps.
        """
        if request.headers.get("Sec-Fetch-Site") in ("cross-site", "same-site"):
            raise RotatorError("The admin API does not answer other sites' pages.", status=403, code="foreign_origin")
        if self.may_change(request):
            return
        if issued_key(request) or _match(request, self._callers) not in (None, "default"):
            raise _unauthorised(
                "That is a client key, which does not open the admin API. That takes ROTATOR_ADMIN_KEY."
            )
        if _match(request, self._proxy_key):
            if request.method not in ("GET", "HEAD"):
                advice = "Send that key instead." if self._admin_key else "It is not set: add it beside PROXY_API_KEY."
                message = f"The proxy key changes nothing. A change needs ROTATOR_ADMIN_KEY. {advice}"
                raise RotatorError(message, status=403, code="admin_key_required")
            if not self._admin_key:
                return
        if self._admin_key:
            raise _unauthorised("Send ROTATOR_ADMIN_KEY, as a Bearer token or in x-api-key.")
        if self._proxy_key:
            raise _unauthorised(
                "Send PROXY_API_KEY, as a Bearer token or in x-api-key. A change needs ROTATOR_ADMIN_KEY."
            )
        raise _unauthorised("ROTATOR_ADMIN_KEY is not set, so the admin API is closed.")

    def may_change(self, request: web.BaseRequest) -> bool:
        """True if the request has the admin key, or the proxy has no key at all."""
        return bool(_match(request, self._admin_key)) or (self._admin_is_open and not issued_key(request))

    def check_origin(self, request: web.BaseRequest) -> None:
        """Raises unless the Host header is local and any Origin header matches it.

        When no key is required, only this check stops a web page from spending a local user's provider keys.
        """
        host, origin = request.headers.get("Host", "localhost"), request.headers.get("Origin")
        try:
            local = is_loopback(URL(f"http://{host}").host or "")
        except ValueError:
            local = False
        if not local or origin not in (None, f"http://{host}"):
            message = "With no PROXY_API_KEY, only programs on this machine are served, and no web pages. Set one."
            raise RotatorError(message, status=403, code="foreign_origin")


def issued_key(request: web.BaseRequest) -> str:
    """Returns the request's key that has the prefix of keys issued by the admin API, or an empty string."""
    for given in _presented_keys(request):
        if given.startswith(KEY_PREFIX):
            return given
    return ""


def _presented_keys(request: web.BaseRequest) -> list[str]:
    """Returns every key that the request presents."""
    # Every header is tried, since a private Hugging Face Space uses Authorization for its own token.
    headers = request.headers
    places = (
        headers.get("Authorization", "").rpartition(" ")[2],
        headers.get("x-api-key"),
        headers.get("api-key"),
        headers.get("x-goog-api-key"),
        request.query.get("key") if request.path.startswith(("/v1beta/", "/v1/models/")) else None,  # for Gemini
    )
    return [given for given in places if given]


def _named(key: SecretStr | None, name: str) -> list[tuple[bytes, str]]:
    return [(key.get_secret_value().encode(), name)] if key else []


def _match(request: web.BaseRequest, keys: list[tuple[bytes, str]]) -> str | None:
    """Returns the name of the one of these keys that the request presents, or None."""
    found = None
    for given in _presented_keys(request):
        for key, name in keys:
            if hmac.compare_digest(given.encode(errors="replace"), key):
                found = name
    return found


def _unauthorised(message: str) -> RotatorError:
    return RotatorError(message, status=401, code="invalid_api_key")
