"""Cross every recorded exchange in a folder into the other three dialects, and say what survives.

Each line of each .jsonl or .jsonl.xz file is one exchange: `dialect`, `request` (or null), `status` and `body`.
"""

import argparse
import lzma
import re
import sys
from collections import Counter
from functools import partial
from pathlib import Path

import orjson

from rotator.dialects.reply_reader import UntranslatableReplyError
from rotator.errors import BadRequestError
from rotator.providers.profiles import PROFILES
from tests.replay.crossing import HOMES, cross_reply, cross_request, fitting_for
from tests.replay.replies import all_said, hear
from tests.replay.requests import losses

REPLIES_KEPT = 0.99
REQUESTS_WHOLE = 0.90
THOUGHT = re.compile(r"\s*<think>(.*?)(?:</think>\s*|\Z)", re.DOTALL)


def exchanges(folder):
    for path in sorted([*folder.glob("*.jsonl"), *folder.glob("*.jsonl.xz")]):
        with lzma.open(path) if path.suffix == ".xz" else path.open("rb") as lines:
            yield from (orjson.loads(line) for line in lines if line.strip())


def check_request(providers, exchange, wire):
    """An outcome (whole, refused or lost) and its cause."""
    fitting = fitting_for(wire, providers[wire])
    try:
        translated = cross_request(exchange["request"], exchange["dialect"], wire, fitting).body
    except BadRequestError as error:
        return "refused" if error.param else "lost", re.sub(r"\[\d+\]", "[]", error.message)
    lost = losses(exchange["request"], orjson.loads(orjson.dumps(translated)))
    return ("lost", ", ".join(lost)) if lost else ("whole", "")


def check_reply(exchange, client):
    """An outcome (kept, changed, refused by name, or an error that was never an answer) and its cause."""
    before = hear(exchange["dialect"], exchange["body"])
    if before.failed:
        return "an error", ""
    try:
        crossed = cross_reply(exchange["body"], exchange["dialect"], client)
    except UntranslatableReplyError as error:
        return "refused", str(error)
    after = hear(client, crossed)
    # A leading <think> block is meant to become reasoning, which a Gemini client gets only if it asks.
    if (thought := THOUGHT.match(before.text)) and (client == "gemini" or thought[1].strip() in all_said(crossed)):
        before.text = before.text[thought.end() :]
    before.stop = before.stop or ("tool_calls" if before.calls else "stop")  # a stream may end with only [DONE]
    changed = [name for name in ("text", "calls", "stop") if getattr(before, name) != getattr(after, name)]
    return ("changed", ", ".join(changed)) if changed else ("kept", "")


def replay(folder, providers):
    """Counts of outcomes for requests and for replies, and of the causes of all but success."""
    counts, causes = {"requests": Counter(), "replies": Counter()}, Counter()
    for exchange in exchanges(folder):
        if exchange["dialect"] not in HOMES:
            continue
        checks = {"requests": partial(check_request, providers)} if exchange.get("request") else {}
        checks |= {"replies": check_reply} if exchange["status"] == 200 else {}
        for other in sorted(set(HOMES) - {exchange["dialect"]}):
            for side, check in checks.items():
                try:
                    outcome, cause = check(exchange, other)
                except Exception as error:
                    outcome, cause = "crashed", repr(error)
                counts[side][outcome] += 1
                if cause:
                    place = "" if outcome == "refused" else f" in {exchange.get('file')}, turn {exchange.get('turn')}"
                    causes[f"{side} {outcome}, {exchange['dialect']} to {other}: {cause}{place}"] += 1
    return counts["requests"], counts["replies"], causes


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m tests.replay", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--causes", action="store_true", help="list the cause of each refusal and loss")
    parser.add_argument(
        "--chat", choices=[*PROFILES, "custom"], default=HOMES["chat"], help="whose rules chat requests are fitted to"
    )
    options = parser.parse_args(arguments)
    requests, replies, causes = replay(options.folder, HOMES | {"chat": options.chat})
    if not requests and not replies:
        parser.error(f"{options.folder} holds no exchanges.")
    for cause, count in sorted(causes.items()) if options.causes else ():
        print(f"{count:5} {cause}")
    del replies["an error"]
    for side, counts in (("Requests", requests), ("Replies", replies)):
        shares = (f"{count} {outcome} ({count / counts.total():.1%})" for outcome, count in counts.most_common())
        print(f"{side}: {', '.join(shares) or 'none'}")
    accounted_for = requests["whole"] + requests["refused"] == requests.total()
    enough = (
        requests["whole"] >= REQUESTS_WHOLE * requests.total() and replies["kept"] >= REPLIES_KEPT * replies.total()
    )
    return 0 if accounted_for and enough else 1


if __name__ == "__main__":
    sys.exit(main())
