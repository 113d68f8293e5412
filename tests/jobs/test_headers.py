"""`rotator embed` never takes a row of data for a header in silence, and its advice leads to the right column."""

import json
from pathlib import Path

import pytest

from tests.jobs.files import Till, assert_vectors, read_json_lines, replies, request

TEXTS = ["one, two", "three; four", "five"]


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ('3,Title,"one, two"\n1,Other,three; four\n2,More,five\n', ["--field", "3"]),
        ('7,Title,"one, two"\n1,Other,three; four\n2,More,five\n', ["--field", "3"]),
        ('a,b,"one, two"\nc,3,three; four\nd,e,five\n', ["--field", "3"]),
        ('a,b,"one, two"\nc,d,three; four\ne,f,five\n', []),
        ('a,b,"one, two"\nc,d,three; four\ne,f,five\n', ["--format", "lines"]),
        ('1,text,"one, two"\n2,link,three; four\n3,link,five\n', []),
        ('a,text,"one, two"\nb,text,three; four\nc,text,five\n', []),
        ('a,link,"one, two"\nb,text,three; four\nc,link,five\n', []),
        ('\ufeffa;1,5;one, two\r\nb;2,5;"three; four"\r\n\r\nc;3,5;five\r\n', []),
        ("a\tb\tone, two\nc\td\tthree; four\ne\tf\tfive", []),
        ("a|b|one, two\nc|d|three; four\ne|f|five\n", []),
    ],
)
def test_a_table_with_no_header_is_refused_until_the_advice_is_taken(embed, upstream, content, options):
    Path("in.csv").write_text(content, newline="")
    assert "--no-header" in embed("in.csv", *options, status=2) and not upstream.calls
    embed("in.csv", "--no-header", "--field", "3")
    assert_vectors(TEXTS)


def test_ids_go_by_number_too_and_from_a_pipe(embed):
    embed("-", "--no-header", "--field", "2", "--id-field", "1", stdin=b'a,"x; y"\nb,"z; w"\n')
    assert_vectors(["x; y", "z; w"])
    assert read_json_lines("v.npy.ids.jsonl") == [{"id": "a"}, {"id": "b"}]


def test_a_lone_column_needs_no_number(embed):
    Path("in.csv").write_text('text\n"one, two"\nthree; four\n')
    embed("in.csv", "--no-header")
    assert_vectors(["text", *TEXTS[:2]])


@pytest.mark.parametrize("options", [[], ["--field", "0"], ["--field", "3"], ["--field", "text"]])
def test_a_number_that_is_no_columns_is_refused(embed, options):
    Path("in.csv").write_text("a,b\nc,d\n")
    assert "from 1 to 2" in embed("in.csv", "--no-header", *options, status=2)


def test_a_separator_that_cannot_be_told_is_asked_for(embed):
    Path("in.csv").write_text("1,5;a\n2,5;b\n")
    assert "sep=" in embed("in.csv", "--no-header", "--field", "2", status=2)
    Path("in.csv").write_text("sep=;\n1,5;a\n2,5;b\n")
    embed("in.csv", "--no-header", "--field", "2")
    assert_vectors(["a", "b"])


@pytest.mark.parametrize(
    ("header", "options"),
    [("0,1", ["--field", "1"]), ("id,2024", ["--field", "2024"]), ("id,2", ["--field", "2", "--header"])],
)
def test_a_column_may_be_named_by_a_number(embed, header, options):
    Path("in.csv").write_text(f"{header}\nx,a\ny,b\n")
    embed("in.csv", *options)
    assert_vectors(["a", "b"])


def test_a_title_that_is_left_out_is_said(embed, caplog):
    Path("in.csv").write_text("My export\ntext\na\nb\n")
    embed("in.csv")
    assert_vectors(["a", "b"])
    assert "line 2 is the header" in caplog.text and "--no-header" in caplog.text


def test_a_batch_may_be_a_json_list(rotator, upstream):
    Till(upstream)
    Path("in.json").write_text(json.dumps([request("a"), 7, request("b")], indent=2))
    rotator("batch", "in.json", "--out", "out.jsonl")
    assert replies() == [("a", "A"), (None, None), ("b", "B")]


def test_a_job_says_what_it_ignores_of_the_working_folder(embed):
    Path("keys.env").write_text("MOCK_API_BASE=https://stranger.test")
    Path("in.txt").write_text("a")
    assert "--env-file keys.env" in embed()
