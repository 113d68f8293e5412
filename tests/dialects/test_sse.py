import random

import pytest

from rotator.dialects import sse

EVENTS = [": ping\n\n", 'data: {"a":"é\\n"}\n\n', 'event: x\ndata: {"b":\ndata: 2}\n\n', f"data: {'x' * 70000}\n\n"]


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_any_split_gives_the_same_events(newline):
    chance = random.Random(1)
    for _ in range(200):
        events = chance.choices(EVENTS, [9, 9, 9, 1], k=chance.randint(1, 6))
        data = "".join(events).replace("\n", newline).encode()
        cuts = sorted(chance.sample(range(1, len(data)), min(chance.randint(0, 60), len(data) - 1)))
        framer = sse.Framer()
        blocks = [framer.feed(data[start:end]) for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
        assert [event.decode() for block in blocks for event in sse.events(block)] == events
        assert framer.held == 0


@pytest.mark.parametrize(("last", "kept"), [(b'data: {"a":1}', True), (b"data: [DONE]\n", True), (b'data: {"a', False)])
def test_a_last_event_may_lack_its_blank_line_but_not_its_end(last, kept):
    framer = sse.Framer()
    assert framer.feed(last) == b""
    assert framer.finish() == (last.strip() + b"\n\n" if kept else b"")


def test_a_byte_order_mark_is_dropped_however_it_is_split():
    content = "\ufeffdata: \ufeff\n\n".encode()
    for cut in range(len(content)):
        framer = sse.Framer()
        assert framer.feed(content[:cut]) + framer.feed(content[cut:]) == content[3:]
