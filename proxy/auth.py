"""Who is calling. This is settled from the headers alone, before any body is read."""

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
    host = listener.getsockname()[0]
    if not settings.proxy_api_key and not is_loopback(host):
        raise ConfigError(f"Serving on {host} needs PROXY_API_KEY, or anyone could spend your keys.")


class KeyRing:
    """The keys that the configuration accepts."""

    def __init__(self, settings: Settings) -> None:
        self.is_open = self._admin_is_open = True  # to requests with no key
        self.configure(settings)

    def configure(self, settings: Settings) -> None:
        """What has been closed stays closed, even if no key is left to open it."""
        self.settings = settings
        self._proxy_key = _named(settings.proxy_api_key, "default")
        self._admin_key = _named(settings.admin_key, "admin")
        self._callers = [(client.key.get_secret_value().encode(), name) for name, client in settings.clients.items()]
        self._callers += self._proxy_key
        self.is_open = self.is_open and not self._callers
        self._admin_is_open = self._admin_is_open and self.is_open and not self._admin_key

    def caller(self, request: web.BaseRequest) -> str | None:
        """The name of a configured caller, or None if the request has a key from the admin API instead."""
        if self._callers and (name := _match(request, self._callers)):
            return name
        if issued_key(request):
            return None
        if self.is_open:
            return "default"
        raise _refusal("Send PROXY_API_KEY or a client key, as a Bearer token or in x-api-key.")

    def admin(self, request: web.BaseRequest) -> None:
        """Raises unless the request may use the admin API as its method asks.

        Every app holds the proxy key, so that key changes nothing. It reads only where no admin key is set, since
        setting one is how an operator keeps usage and history from those apps.
        """
        if request.headers.get("Sec-Fetch-Site") in ("cross-site", "same-site"):
            raise RotatorError("The admin API does not answer other sites' pages.", status=403, code="foreign_origin")
        if self.may_change(request):
            return
        if issued_key(request) or _match(request, self._callers) not in (None, "default"):
            raise _refusal("That is a client key, which does not open the admin API. That takes ROTATOR_ADMIN_KEY.")
        if _match(request, self._proxy_key):
            if request.method not in ("GET", "HEAD"):
                advice = "Send that key instead." if self._admin_key else "It is not set: add it beside PROXY_API_KEY."
                message = f"The proxy key changes nothing. A change needs ROTATOR_ADMIN_KEY. {advice}"
                raise RotatorError(message, status=403, code="admin_key_required")
            if not self._admin_key:
                return
        if self._admin_key:
            raise _refusal("Send ROTATOR_ADMIN_KEY, as a Bearer token or in x-api-key.")
        if self._proxy_key:
            raise _refusal("Send PROXY_API_KEY, as a Bearer token or in x-api-key. A change needs ROTATOR_ADMIN_KEY.")
        raise _refusal("ROTATOR_ADMIN_KEY is not set, so the admin API is closed.")

    def may_change(self, request: web.BaseRequest) -> bool:
        """True if the request has the admin key, or the proxy has no key at all."""
        return bool(_match(request, self._admin_key)) or (self._admin_is_open and not issued_key(request))

    def check_origin(self, request: web.BaseRequest) -> None:
        """With no key to ask for, this is all that keeps a web page from spending a local user's keys."""
        host, origin = request.headers.get("Host", "localhost"), request.headers.get("Origin")
        try:
            local = is_loopback(URL(f"http://{host}").host or "")
        except ValueError:
            local = False
        if not local or origin not in (None, f"http://{host}"):
            message = "With no PROXY_API_KEY, only programs on this machine are served, and no web pages. Set one."
            raise RotatorError(message, status=403, code="foreign_origin")


def issued_key(request: web.BaseRequest) -> str:
    """The key of a client that the admin API made, if the request has what looks like one."""
    for given in _given(request):
        if given.startswith(KEY_PREFIX):
            return given
    return ""


def _given(request: web.BaseRequest) -> list[str]:
    # Each header is tried: a private Hugging Face Space takes Authorization for its own token.
    headers = request.headers
    places = (
        headers.get("Authorization", "").rpartition(" ")[2],
        headers.get("x-api-key"),
        headers.get("api-key"),
        headers.get("x-goog-api-key"),
        request.query.get("key") if request.path.startswith(("/v1beta/", "/v1/models/")) else None,  # Gemini's way
    )
    return [given for given in places if given]


def _named(key: SecretStr | None, name: str) -> list[tuple[bytes, str]]:
    return [(key.get_secret_value().encode(), name)] if key else []


def _match(request: web.BaseRequest, keys: list[tuple[bytes, str]]) -> str | None:
    found = None
    for given in _given(request):
        for key, name in keys:
            if hmac.compare_digest(given.encode(errors="replace"), key):
                found = name
    return found


def _refusal(message: str) -> RotatorError:
    return RotatorError(message, status=401, code="invalid_api_key")
