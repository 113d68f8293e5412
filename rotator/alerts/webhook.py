"""Posts alerts in a form that both Slack and Discord accept. The URL is a secret, and is in no log line or error."""

import asyncio
import html
import logging
import time

import orjson
from pydantic import SecretStr
from yarl import URL

from rotator.failures.classify import Failure
from rotator.failures.retry_after import stated_wait
from rotator.transports.connections import Connections

log = logging.getLogger("rotator")

MAX_CHARACTERS = 1800  # Discord allows 2,000, and the heading and the code fence need some of them
MAX_LINE_LENGTH = 400
TIMEOUT = 10  # seconds
PAUSES = (1, 5, 30, 120)  # seconds before each further try
_SUPPRESS_EMBEDS = 4  # Discord's flag


def message(lines: list[str]) -> dict[str, object]:
    """Returns the webhook's JSON body. Slack reads `text`, and Discord reads `content`.

    The lines go in a code block, so that names are not turned into markup or links.
    """
    shown: list[str] = []
    for line in map(_sanitized, lines):
        if len("\n".join([*shown, line])) > MAX_CHARACTERS:
            shown.append(f"And {len(lines) - len(shown)} more; see the dashboard.")
            break
        shown.append(line)
    content = "\n".join(["rotator needs attention:", "```", *shown, "```"])
    return {
        "text": html.escape(content, quote=False),
        "unfurl_links": False,
        "content": content,
        "allowed_mentions": {"parse": []},
        "flags": _SUPPRESS_EMBEDS,
    }


def _sanitized(line: str) -> str:
    """Returns the line, changed so that it cannot end the code block, start a new line or mention anybody."""
    printable = "".join(character if character.isprintable() else " " for character in line[:MAX_LINE_LENGTH])
    return printable.replace("`", "'").replace("@", "@\N{ZERO WIDTH SPACE}").replace("<", "<\N{ZERO WIDTH SPACE}")


async def post(connections: Connections, url: SecretStr, lines: list[str]) -> None:
    """Posts the lines as one message. It retries while the receiver is down or busy, and warns if it gives up."""
    body, pauses = orjson.dumps(message(lines)), list(PAUSES)
    while True:
        try:
            return await _post_once(connections, url, body)
        except Failure as failure:
            problem = failure.kind.value.replace("_", " ") if failure.kind else f"HTTP {failure.status}"
            if not pauses or (failure.status < 500 and failure.status != 429):
                break
            asked = stated_wait(failure.headers, "", time.time(), lambda words: False) or 0
            await asyncio.sleep(max(pauses.pop(0), min(asked, PAUSES[-1])))
        except Exception as error:  # its message might quote the URL
            problem = type(error).__name__
            break
    log.warning("ROTATOR_WEBHOOK_URL did not take an alert (%s): %s", problem, lines[0])


async def _post_once(connections: Connections, url: SecretStr, body: bytes) -> None:
    async with asyncio.timeout(TIMEOUT):  # a timeout is not retried, since a slow receiver may have shown the message
        reply = await connections.open("POST", URL(url.get_secret_value()), {}, body)
        reply.close()
