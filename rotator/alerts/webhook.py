"""One message that both Slack and Discord accept. The URL is a secret, so nothing here logs or raises it."""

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

MAX_CHARACTERS = 1800  # Discord takes 2,000, of which some go to the frame
MAX_LINE_LENGTH = 400
TIMEOUT = 10  # seconds
PAUSES = (1, 5, 30, 120)  # seconds before each further try
_SUPPRESS_EMBEDS = 4  # Discord's flag


def message(lines: list[str]) -> dict[str, object]:
    """Slack reads `text` and Discord `content`. A code block leaves names as they are: no markup, no links."""
    shown: list[str] = []
    for line in map(_inert, lines):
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


def _inert(line: str) -> str:
    """Text that cannot end the code block, begin a line of its own or, in any chat, mention somebody."""
    printable = "".join(character if character.isprintable() else " " for character in line[:MAX_LINE_LENGTH])
    return printable.replace("`", "'").replace("@", "@\N{ZERO WIDTH SPACE}").replace("<", "<\N{ZERO WIDTH SPACE}")


async def post(connections: Connections, url: SecretStr, lines: list[str]) -> None:
    """Tries again while the receiver is away or busy, and logs a warning if it has to give up."""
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
    async with asyncio.timeout(TIMEOUT):  # a receiver that is only slow may have shown it, so this is not tried again
        reply = await connections.open("POST", URL(url.get_secret_value()), {}, body)
        reply.close()
