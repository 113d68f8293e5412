"""The replay tool passes a sound translation, and fails one that loses something."""

import json
import random

import pytest

from rotator.dialects import tools
from rotator.dialects.form import Text, ToolUse, Turn
from rotator.dialects.reply_reader import ReplyReader
from tests.dialects.samples import NAMES, as_request, as_stream, as_whole, conversation, reply_events
from tests.replay.__main__ import main


@pytest.fixture
def recordings(tmp_path):
    chance, lines = random.Random(8), []
    for dialect in NAMES * 3:
        events, request = reply_events(chance), as_request(conversation(chance), dialect)
        for body in (as_stream(events, dialect).decode(), json.dumps(as_whole(events, dialect))):
            lines.append(json.dumps({"dialect": dialect, "request": request, "status": 200, "body": body}))
    (tmp_path / "made.jsonl").write_text("\n".join(lines))
    return [str(tmp_path)]


def test_a_sound_translation_passes(recordings, capsys):
    assert main(recordings) == 0
    assert capsys.readouterr().out == "Requests: 72 whole (100.0%)\nReplies: 72 kept (100.0%)\n"


@pytest.mark.parametrize("lost", [Text, ToolUse])
def test_a_request_that_loses_a_part_fails(recordings, monkeypatch, lost):
    def lossy(prompt, sound=tools.as_functions):
        prompt.turns = [Turn(t.role, [part for part in t.parts if not isinstance(part, lost)]) for t in prompt.turns]
        return sound(prompt)

    monkeypatch.setattr(tools, "as_functions", lossy)
    assert main(recordings) == 1


def test_a_reply_that_loses_its_calls_fails(recordings, monkeypatch):
    monkeypatch.setattr(ReplyReader, "_open_call", lambda self, call: call)
    assert main(recordings) == 1
