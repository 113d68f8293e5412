"""`rotator probe`: runs the checks against an OpenAI-compatible endpoint and reports."""

import argparse
import json
import os
import sys
import time
from collections import Counter
from functools import partial

import aiohttp
from yarl import URL

from proxy.cli.probe_checks import (
    FailedError,
    Json,
    ProbeReply,
    ProbeTarget,
    RefusedError,
    UnsupportedError,
    checks,
    speed,
)
from rotator import RotatorError, assemble_stream
from rotator.hosting import sse
from rotator.transports.network import new_session

DEFAULT_URL = URL("http://127.0.0.1:8000/v1")
MAX_REPLY_BYTES = 4 << 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", required=True, help="model for the chat and completions checks")
    add("--embedding-model", metavar="MODEL", help="model for the embeddings checks")
    add("--base-url", type=URL, metavar="URL", help=f"default: {DEFAULT_URL}, with the proxy's key")
    add("--api-key-env", metavar="NAME", help="environment variable that holds the key")
    add("--chat-fields", type=json.loads, default={}, metavar="JSON", help="fields for every chat request")
    add("--timeout", type=float, default=120, metavar="SECONDS", help="for each request (default: 120)")
    add("--json", action="store_true", help="print one JSON object")


async def run(args: argparse.Namespace) -> int:
    url = DEFAULT_URL if args.base_url is None else args.base_url
    # The proxy's key must never travel to an address that the user typed.
    key = args.proxy_key if args.base_url is None else None
    if args.api_key_env is not None:
        key = os.environ.get(args.api_key_env, "").strip()
    if problem := _usage_error(args, url, key):
        print(f"rotator probe: {problem}", file=sys.stderr)
        return 2
    async with new_session(
        url,
        headers={"Authorization": f"Bearer {key}"} if key else None,
        timeout=aiohttp.ClientTimeout(total=args.timeout),
    ) as session:
        endpoint = ProbeTarget(partial(_send, session, url), args.model, args.embedding_model, args.chat_fields)
        rows = []
        for name, check in checks(endpoint).items():
            try:
                await check()
                status, detail = "passed", ""
            except UnsupportedError as error:
                status, detail = "unsupported", str(error)
            except (FailedError, RotatorError) as error:
                status, detail = "failed", str(error)
            except (LookupError, TypeError, ValueError, AttributeError) as error:
                status, detail = "failed", f"malformed reply ({type(error).__name__}: {error})"
            rows.append({"name": name, "status": status, "detail": _printable(detail, key)})
            if not args.json:
                print(f"{name:<26}{status:<13}{rows[-1]['detail']}".rstrip(), flush=True)
        streamed = any(row["name"] == "chat stream" and row["status"] == "passed" for row in rows)
        figures: Json = {"first_token_seconds": None, "tokens_per_second": None}
        if streamed:
            figures["first_token_seconds"], figures["tokens_per_second"] = await speed(endpoint)
    counts = Counter(row["status"] for row in rows)
    ok = counts["passed"] > 0 and not counts["failed"]
    if args.json:
        print(json.dumps({"model": args.model, "ok": ok, "checks": rows, **figures}, indent=2))
    else:
        print(f"\n{counts['passed']} passed, {counts['failed']} failed, {counts['unsupported']} unsupported")
        for name, value in figures.items():
            print(f"{name.replace('_', ' '):<26}{'unknown' if value is None else value}")
    return 0 if ok else 1


async def _send(session: aiohttp.ClientSession, url: URL, route: str, body: Json) -> ProbeReply:
    started = time.perf_counter()
    headers = {"Cache-Control": "no-cache"}  # a cached vector would pass the comparisons trivially
    reads, size = [], 0
    try:
        async with session.post(url / route, json=body, headers=headers, allow_redirects=False) as response:
            async for data in response.content.iter_any():
                if (size := size + len(data)) > MAX_REPLY_BYTES:
                    raise FailedError(f"the reply is over {MAX_REPLY_BYTES >> 20} MiB")
                reads.append((time.perf_counter() - started, data))
    except TimeoutError:
        raise FailedError(f"no complete reply in {session.timeout.total:g} s") from None
    except aiohttp.ClientConnectorError as error:
        raise FailedError(str(error)) from None
    except aiohttp.ClientError as error:  # its text can quote a fragment of the reply, and so of a key
        raise FailedError(f"the connection broke ({type(error).__name__})") from None
    text = b"".join(data for _, data in reads).decode(errors="replace")
    if response.status != 200:
        raise _error_for_status(route, response.status, text)
    wanted = "text/event-stream" if body.get("stream") else "application/json"
    if response.content_type != wanted:
        raise FailedError(f"Content-Type is not {wanted}")
    if not body.get("stream"):
        return ProbeReply(json.loads(text))
    framer = sse.Framer()
    events = [(at, event) for at, data in reads for event in sse.payloads(framer.feed(data))]
    # The SDKs stop reading at [DONE], so whatever follows it is lost to them.
    end = next((i for i, (_, event) in enumerate(events) if event == b"[DONE]"), None)
    chunks = [(at, json.loads(event)) for at, event in events[:end]]
    return ProbeReply(assemble_stream((chunk for _, chunk in chunks), done=end is not None), chunks)


def _error_for_status(route: str, status: int, text: str) -> Exception:
    """Returns the exception for a reply that is not a 200. Its class decides between failed and unsupported."""
    # An unknown model is a failure, not an unsupported route. The exception is the legacy completions route, which
    # many chat models really do lack.
    mistyped = "model_not_found" in text and route != "completions"
    try:
        text = json.loads(text)["error"]["message"]
    except (ValueError, LookupError, TypeError):
        text = text.replace("\\/", "/")  # an escaped key would slip past redaction
    message = f"HTTP {status}: {text}"
    if status in (404, 405, 501) and not mistyped:
        return UnsupportedError(message)
    return RefusedError(message) if status in (400, 422) else FailedError(message)


def _usage_error(args: argparse.Namespace, url: URL, key: str | None) -> str | None:
    """Returns what is wrong with the arguments, or None."""
    # No message quotes its argument: a key is easily typed in the wrong place.
    if url.scheme not in ("http", "https") or not url.host or url.user or url.password or url.query:
        return "--base-url must be an http(s) URL with no credentials or query"
    if args.api_key_env is not None and not key:
        return "--api-key-env must name an environment variable that is set"
    if key and not (key.isascii() and key.isprintable()):
        return "the key holds characters that cannot go in a header"
    if not isinstance(args.chat_fields, dict):
        return "--chat-fields must be a JSON object"
    return None if 0 < args.timeout < float("inf") else "--timeout must be a positive number"


def _printable(detail: str, key: str | None) -> str:
    """Redacts the key, removes control characters and shortens the text.

    Endpoints echo keys and may send terminal escapes. Redaction comes first, or truncation could leave half a key.
    """
    detail = detail.replace(key, "[key]") if key else detail
    return " ".join("".join(c if c.isprintable() else " " for c in detail[:300]).split())
