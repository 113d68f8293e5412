"""Finds the certificates to trust and the forward proxies to use for outgoing connections.

Both come from the process's environment and the system, never from a key file: a cloned project must not choose them.
"""

import contextlib
import ipaddress
import os
import ssl
import sys
import urllib.request
from typing import Any

import aiohttp
import certifi
from yarl import URL

from rotator.errors import ConfigError

_BUNDLES = ("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")
_SOCKS = {"socks": "socks5", "socks5": "socks5", "socks5h": "socks5", "socks4": "socks4", "socks4a": "socks4"}


def tls_context() -> ssl.SSLContext:
    """Returns a TLS context that trusts the certificates named in the environment, or else the system's and certifi's.

    It reads files, so it blocks.
    """
    named = {name: path for name in _BUNDLES if (path := os.environ.get(name))}
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT) if named else _system_context()
    for name, path in (named or {"certifi": certifi.where()}).items():
        try:
            if name == "SSL_CERT_DIR" or os.path.isdir(path):
                context.load_verify_locations(capath=path)
            else:
                context.load_verify_locations(path)
        except OSError as error:
            cause = "holds no certificate" if isinstance(error, ssl.SSLError) else "cannot be read"
            raise ConfigError(f"{name} names {path}, which {cause}") from None
    context.set_alpn_protocols(["http/1.1"])
    return context


def _system_context() -> ssl.SSLContext:
    if sys.platform == "darwin":  # OpenSSL does not read the keychain
        import truststore

        return truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    return ssl.create_default_context()


def forward_proxy(url: URL) -> URL | None:
    """Returns the forward proxy for this URL, or None for a direct connection.

    aiohttp's `trust_env` is not used: it reads the environment and .netrc in a thread on every request, and ignores
    ALL_PROXY.
    """
    if url.host in ("localhost", "127.0.0.1", "::1"):
        return None
    proxies = urllib.request.getproxies()
    kind = url.scheme if url.scheme in proxies else "all"
    address = proxies.get(kind, "").strip()
    if not address or _is_exempt(url, proxies.get("no", "")):
        return None
    with contextlib.suppress(ValueError):
        proxy = URL(address if "://" in address else f"http://{address}")
        if proxy.host and proxy.scheme in ("http", "https", *_SOCKS):
            return proxy
    raise ConfigError(f"{kind.upper()}_PROXY must be an address such as http://host:3128 or socks5://host:1080")


def is_socks(proxy: URL | None) -> bool:
    return proxy is not None and proxy.scheme in _SOCKS


def new_connector(proxy: URL | None = None, **options: Any) -> aiohttp.TCPConnector:
    """Returns a connector, which uses the proxy if that is SOCKS. An HTTP proxy must be set on each request."""
    if proxy is None or not is_socks(proxy):
        return aiohttp.TCPConnector(**options)
    from aiohttp_socks import ProxyConnector

    address = proxy.with_scheme(_SOCKS[proxy.scheme]).with_port(proxy.explicit_port or 1080)
    return ProxyConnector.from_url(str(address), rdns=proxy.scheme != "socks4", **options)


def new_session(url: URL, **options: Any) -> aiohttp.ClientSession:
    """Returns a session for a command's few calls to one server.

    Plain HTTP never uses a forward proxy, since the proxy would see the key.
    """
    if url.scheme != "https":
        return aiohttp.ClientSession(**options)
    proxy = forward_proxy(url)
    connector = new_connector(proxy, ssl=tls_context())
    return aiohttp.ClientSession(connector=connector, proxy=None if is_socks(proxy) else proxy, **options)


def _is_exempt(url: URL, no_proxy: str) -> bool:
    """Whether NO_PROXY, or the system's own list, exempts the URL from the forward proxy.

    urllib handles names, ports and the system's list. This adds IP networks and `*.` before a name, as other tools do.
    """
    for entry in no_proxy.replace(",", " ").split():
        if entry == "*" or (entry.startswith("*.") and (url.host or "").endswith(entry[1:].lower())):
            return True
        with contextlib.suppress(ValueError):
            if ipaddress.ip_address(url.host or "") in ipaddress.ip_network(entry.strip("[]"), strict=False):
                return True
    return bool(urllib.request.proxy_bypass(f"{url.host_subcomponent}:{url.port}"))
