"""Certificates and forward proxies, as the usual variables name them. Every server here is on loopback."""

import asyncio
import base64
import contextlib
import ssl

import pytest
import trustme
from yarl import URL

from rotator.transports import network
from tests.harness import free_port

HOST = "127.0.0.2"  # loopback, but not one of the names that are never proxied


@pytest.fixture(scope="module")
def authority():
    return trustme.CA()


@pytest.fixture
def bundle(authority, tmp_path):
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    return str(tmp_path / "ca.pem")


@pytest.fixture
def relay(stack, provider):
    """Starts a server that joins each caller to a port, which `greet` gives after its part of the talk."""

    async def pump(reader, writer):
        with contextlib.suppress(OSError), contextlib.closing(writer):
            while data := await reader.read(65536):
                writer.write(data)

    async def start(greet=None, **options):
        async def join(reader, writer):
            port = await greet(reader, writer) if greet else URL(provider.root).port
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
            await asyncio.gather(pump(reader, far_writer), pump(far_reader, writer))

        server = await asyncio.start_server(join, "127.0.0.1", 0, **options)
        stack.callback(server.close)
        return server.sockets[0].getsockname()[1]

    return start


@pytest.fixture
async def secure_port(relay, authority):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1", HOST).configure_cert(context)
    return await relay(ssl=context)


@pytest.fixture
def chat(serve, monkeypatch):
    async def ask(base, **variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        return await (await serve("a", MOCK_API_BASE=f"{base}/v1", ROTATOR_MAX_WAIT=0)).chat()

    return ask


@pytest.mark.parametrize("variable", ["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"])
async def test_a_private_authority_is_trusted_when_a_variable_names_it(chat, secure_port, bundle, variable):
    assert (await chat(f"https://127.0.0.1:{secure_port}", **{variable: bundle})).status == 200


@pytest.mark.parametrize(
    ("variables", "said"), [({}, "set SSL_CERT_FILE"), ({"REQUESTS_CA_BUNDLE": "gone.pem"}, "names gone.pem, which")]
)
async def test_a_certificate_that_cannot_be_checked_gets_no_key(chat, secure_port, provider, variables, said):
    answer = await chat(f"https://127.0.0.1:{secure_port}", **variables)
    assert (answer.status, provider.calls) == (502, []) and said in answer.text


def test_a_python_with_no_roots_of_its_own_still_has_some(monkeypatch):
    monkeypatch.setattr(ssl.SSLContext, "load_default_certs", lambda *arguments: None)
    assert network.tls_context().cert_store_stats()["x509_ca"] > 50


@pytest.mark.parametrize("variable", ["HTTPS_PROXY=127.0.0.1", "all_proxy=http://me:p%40ss@127.0.0.1"])
async def test_https_is_tunnelled_through_a_forward_proxy(chat, relay, secure_port, bundle, variable):
    asked = []

    async def tunnel(reader, writer):
        asked.append((await reader.readuntil(b"\r\n\r\n")).decode())
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        return secure_port

    name, address = f"{variable}:{await relay(tunnel)}".split("=")
    assert (await chat(f"https://{HOST}:{secure_port}", SSL_CERT_FILE=bundle, **{name: address})).status == 200
    assert asked[0].startswith(f"CONNECT {HOST}:{secure_port} ") and "Bearer" not in asked[0]
    assert (base64.b64encode(b"me:p@ss").decode() in asked[0]) == ("@" in address)


async def test_https_is_tunnelled_through_socks(chat, relay, secure_port, bundle):
    async def socks(reader, writer):
        await reader.readexactly((await reader.readexactly(2))[1])
        writer.write(b"\5\0")
        request = await reader.readexactly(10)
        writer.write(b"\5\0\0" + request[3:])
        return int.from_bytes(request[-2:])

    variables = {"ALL_PROXY": f"socks5h://127.0.0.1:{await relay(socks)}", "SSL_CERT_FILE": bundle}
    assert (await chat(f"https://{HOST}:{secure_port}", **variables)).status == 200


async def test_plain_http_goes_through_http_proxy(chat, provider):
    assert (await chat(f"http://{HOST}:{free_port()}", HTTP_PROXY=provider.root)).status == 200


@pytest.mark.parametrize(
    ("scheme", "said"), [("http", "through the proxy"), ("socks5", "through the proxy"), ("ftp", "ALL_PROXY must")]
)
async def test_a_forward_proxy_that_fails_is_named_without_its_password(chat, scheme, said):
    answer = await chat(f"http://{HOST}:{free_port()}", ALL_PROXY=f"{scheme}://me:s3cret@127.0.0.1:{free_port()}")
    assert answer.status == 502 and said in answer.text and "s3cret" not in answer.text


@pytest.mark.parametrize(
    ("no_proxy", "direct", "proxied"),
    [
        ("box.test:8443", "https://box.test:8443", "https://box.test"),
        ("other, BOX.test:443", "https://a.box.test", "https://mybox.test"),
        (".box.test", "https://a.box.test:1", "https://box.test.example"),
        ("*.box.test", "https://a.box.test", "https://mybox.test"),
        ("192.0.2.0/25", "https://192.0.2.7", "https://192.0.2.200"),
        ("2001:db8::1", "https://[2001:db8::1]:1", "https://[2001:db8::2]"),
        ("", "http://localhost:1", "http://box.test"),
    ],
)
def test_no_proxy_as_people_write_it(monkeypatch, no_proxy, direct, proxied):
    monkeypatch.setenv("ALL_PROXY", "gate:3128")
    monkeypatch.setenv("NO_PROXY", no_proxy)
    assert [network.forward_proxy(URL(url)) for url in (direct, proxied)] == [None, URL("http://gate:3128")]
