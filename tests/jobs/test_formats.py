"""`rotator embed` reads what people have, and its rows line up with their records."""

import csv
import gzip
import io
import json
import sys
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from rotator import ConfigError
from rotator.jobs.readers.records import Reading
from rotator.jobs.readers.texts import read_texts
from tests.jobs.files import assert_vectors, read_json_lines, write_lines
from tests.provider import vector

RECORDS = [("007", "plain"), ("b", 'two\nlines; a "quote", and\ta tab'), ("c", "Zoë 日本"), ("d", "plain")]
IDS, TEXTS = map(list, zip(*RECORDS, strict=True))


def table(header=("id", "text"), rows=RECORDS, **dialect):
    file = io.StringIO()
    csv.writer(file, **dialect).writerows([header, *rows])
    return file.getvalue().encode()


def json_lines(id_name="id", text_name="text"):
    return "".join(json.dumps({id_name: name, text_name: text}) + "\n" for name, text in RECORDS).encode()


def json_list(**style):
    return json.dumps([{"id": name, "text": text} for name, text in RECORDS], **style).encode()


def parquet(**columns):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table(columns), file, row_group_size=3)
    return file.getvalue()


def read(name, content, **reading):
    Path(name).write_bytes(content)
    return list(read_texts(Path(name), Reading(**reading), "m", Path("v.npy")))


BOM = b"\xef\xbb\xbf"
FORMATS = {
    "in.csv": table(),
    "in.tsv": table(delimiter="\t"),
    "in.jsonl": json_lines(),
    "in.parquet": parquet(id=IDS, text=TEXTS),
    "in.json": json_list(indent=1),
    "titled.csv": b"My export\n" + table(),
}
FORMATS |= {f"{name}.gz": gzip.compress(content) for name, content in FORMATS.items()}
SAVED_OTHERWISE = {
    "excel.csv": BOM + table(),
    "joined.jsonl": BOM + json_lines().replace(b"}\n{", b"}\n" + BOM + b"{"),
    "windows.csv": table(lineterminator="\n").replace(b"\n", b"\r\n"),
    "windows.jsonl": json_lines().replace(b"\n", b"\r\n"),
    "mac.jsonl": json_lines().replace(b"\n", b"\r"),
    "mac.csv": table(lineterminator="\n").replace(b"\n", b"\r"),
    "semicolons.csv": table(delimiter=";"),
    "tabs.csv": table(delimiter="\t"),
    "declared.csv": b"sep=|\r\n" + table(delimiter="|"),
    "quoted.csv": BOM + table(quoting=csv.QUOTE_ALL),
    "CAPITALS.CSV": table((" ID", "Text ")),
    "capitals.ndjson": json_lines("Id", "TEXT"),
    "capitals.pq": parquet(ID=IDS, Text=TEXTS),
    "empty-rows.csv": b"\r\n,\r\n" + table().replace(b"plain\r\nb", b"plain\r\n\r\n  \r\nb") + b",\r\n,\r\n\r\n",
    "empty-columns.csv": table(("", "id", "text", ""), [("", *record, "") for record in RECORDS]),
    "no-last-newline.jsonl": json_lines().rstrip(),
    "title.csv": b"My export\r\n" + table(),
    "titles.csv": b"My export;\r\nMade: today, by me;\r\n;\r\n" + table(delimiter=";"),
    "title-like-the-column.csv": b"Text\r\n" + table(),
    "blank-lines.jsonl": b"\n" + json_lines().replace(b"}\n", b"}\n \r\n"),
    "list.json": json_list(),
    "indented.json": BOM + b"\r\n" + json_list(indent=2).replace(b"\n", b"\r\n"),
    "table.txt": table(delimiter="\t"),
    "objects.txt": json_lines(),
}


@pytest.mark.parametrize("name", FORMATS | SAVED_OTHERWISE)
def test_every_form_gives_the_same_records(name):
    rows = read(name, (FORMATS | SAVED_OTHERWISE)[name], id_field="id")
    assert [(row.id, row.payload.decode()) for row in rows] == RECORDS


@pytest.mark.parametrize("name", FORMATS)
def test_standard_input_is_known_by_its_content(embed, name):
    assert "4 rows of 8 float32" in embed("-", stdin=FORMATS[name])
    assert_vectors(TEXTS)


def test_a_json_list_is_the_same_wherever_its_reads_end(monkeypatch):
    content = json.dumps([*TEXTS, 12345, {"text": "],["}]).encode()
    for size in range(1, 40):
        monkeypatch.setattr("rotator.jobs.readers.lists.CHUNK", size)
        assert [row.payload.decode() for row in read("in.json", content)] == [*TEXTS, "", "],["]


def test_plain_lines_are_taken_as_they_stand(embed, upstream):
    lines = [' "quoted", with a comma ', "a\tb\u2028c\x0cd", "{not json}"]
    embed("-", stdin=BOM + "\r\n".join([*lines, "", ""]).encode())
    assert_vectors(lines)


def test_a_text_file_that_looks_like_a_table_is_lines_with_a_warning(caplog):
    assert [row.payload for row in read("export.txt", b"id\ttext\n1\ta\n")] == [b"id\ttext", b"1\ta"]
    assert "give --format csv" in caplog.text


@pytest.mark.parametrize(
    ("content", "reading", "wanted"),
    [
        (b"text\none, two\nthree; four\n", {}, ["one, two", "three; four"]),
        (b'id, text\n1, "a, b"\n', {}, ["a, b"]),
        (b"Text,text\na,b\n", {}, ["b"]),
        (b"id,Body\n1,NA\n2,0012\n", {"field": "body"}, ["NA", "0012"]),
        (b'id\ttext\n1\t"Hi," she said\n', {"quotes": False}, ['"Hi," she said']),
        (b"id,text\n1," + b"x" * 200_000, {}, ["x" * 200_000]),
        ("id,text\n1,café\n".encode("cp1252"), {"encoding": "cp1252"}, ["café"]),
        ("id\ttext\r\n1\tcafé\r\n".encode("utf-16"), {"encoding": "utf-16"}, ["café"]),
    ],
    ids=range(8),
)
def test_a_tables_cells(content, reading, wanted):
    assert [row.payload.decode() for row in read("in.csv", content, **reading)] == wanted


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("in.csv", b"id,body\n1,a\n", r"no column 'text'. Choose one of \['id', 'body'\] with --field"),
        ("in.json", b'[{"text": "a"}, {"text": "b"', "item 2: bad JSON"),
        ("in.json", b'[{"text": "a"}] [{"text": "b"}]', "It must be one JSON list"),
        ("in.csv", b"text,text\na,b\n", "2 columns named 'text'"),
        ("in.csv", b'id,text\n1,a\n2,"open\n3,c\n', "line 3: the row cannot be read"),
        ("in.csv", "id,text\n1,a\n".encode("utf-16"), "line 1: it is not UTF-8.*--encoding"),
        ("in.csv.gz", gzip.compress(table())[:-12], "cut short"),
        ("in.parquet", b"id,text\n", "cannot be read as Parquet"),
        ("in.parquet", parquet(body=["a"]), r"Choose one of \['body'\]"),
        ("in.xlsx", b"PK", "Save the sheet as CSV"),
        ("in.tar.gz", b"", "Unpack it"),
    ],
    ids=range(11),
)
def test_a_file_that_cannot_be_read_says_why(name, content, cause):
    with pytest.raises(ConfigError, match=cause):
        read(name, content)


@pytest.mark.parametrize(
    ("name", "content", "place", "cause"),
    [
        ("in.txt", b"a\n\nc\n", "line 2", "blank"),
        ("in.txt", b"a\ncaf\xe9\nc\n", "line 2", "not UTF-8"),
        ("in.jsonl", b'{"text":"a"}\n{"text":\n{"text":"c"}\n', "line 2", "bad JSON"),
        ("in.jsonl", b'{"text":"a"}\n{"text":7}\n{"text":"c"}\n', "line 2", "not a string"),
        ("in.jsonl", b'{"text":"a"}\n{"body":"b"}\n{"text":"c"}\n', "line 2", "no field 'text'"),
        ("in.csv", b'id,text\n"1\n",a\n2,\n3,c\n', "line 4", "empty"),
        ("in.csv", b"id,text\n1,a\n2,bare, comma\n3,c\n", "line 3", "Put quotes round"),
        ("in.parquet", parquet(text=["a", None, "c"]), "row 2", "empty"),
    ],
    ids=range(8),
)
def test_a_bad_record_stops_the_job_before_it_pays_or_keeps_its_row(embed, upstream, name, content, place, cause):
    Path(name).write_bytes(content)
    output = embed(name, status=2)
    assert f"{name}, {place}: " in output and cause in output and "--skip-bad" in output
    assert upstream.calls == [] and not list(Path().glob("v.*"))
    assert "v.npy.skipped.jsonl" in embed(name, "--skip-bad")
    assert_vectors(["a", None, "c"])
    (skipped,) = read_json_lines("v.npy.skipped.jsonl")
    assert (skipped["row"], skipped["place"]) == (1, place) and cause in skipped["reason"]


def test_ids_go_beside_an_array_and_a_repeated_text_is_paid_for_once(embed, upstream):
    Path("in.csv").write_bytes(table())
    embed("in.csv", "--id-field", "id")
    assert_vectors(TEXTS)
    assert read_json_lines("v.npy.ids.jsonl") == [{"id": name} for name in IDS]
    assert sorted(text for call in upstream.calls for text in call.inputs) == sorted(set(TEXTS))


@pytest.mark.parametrize(("ids", "wanted"), [([5, 2**62, 0], [5, 2**62, 0]), ([5, "x", 0], ["5", "x", "0"])])
def test_parquet_output_holds_the_ids_and_a_null_for_a_skipped_row(embed, ids, wanted):
    write_lines("in.jsonl", [{"key": key, "text": text} for key, text in zip(ids, ["a", "", "c"], strict=True)])
    embed("in.jsonl", "--id-field", "key", "--skip-bad", out="v.parquet")
    columns = pyarrow.parquet.read_table("v.parquet").to_pydict()
    assert columns == {"id": wanted, "embedding": [vector("a").tolist(), None, vector("c").tolist()]}
    assert [row["id"] for row in read_json_lines("v.parquet.skipped.jsonl")] == [ids[1]]


def test_parquet_without_its_extra_is_refused_before_anything_is_paid_for(embed, upstream, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    write_lines("in.txt", ["a"])
    assert "rotator-proxy[parquet]" in embed(out="v.parquet", status=2)
    assert upstream.calls == []


def test_a_folder_gives_one_row_for_each_file_with_its_path_as_id(embed):
    files = {"b.md": BOM + b"two\r\nlines\r\n", "a/z.txt": b"deep", "c.png": b"\x89PNG\0", ".git/HEAD": b"hidden"}
    for name, content in files.items():
        Path("notes", name).parent.mkdir(parents=True, exist_ok=True)
        Path("notes", name).write_bytes(content)
    assert "notes, c.png: it is not UTF-8" in embed("notes", status=2)
    embed("notes", "--skip-bad", out="notes/v.npy")
    assert_vectors(["deep", "two\nlines\n", None], "notes/v.npy")
    assert [row["id"] for row in read_json_lines("notes/v.npy.ids.jsonl")] == ["a/z.txt", "b.md", "c.png"]
    assert np.load("notes/v.npy").dtype == np.float32


@pytest.mark.parametrize(
    ("name", "cause"), [("missing.csv", "No such file"), ("empty.txt", "no texts"), ("header.csv", "no texts")]
)
def test_an_input_with_nothing_in_it(embed, name, cause):
    Path("empty.txt").touch()
    Path("header.csv").write_text("id,text\n")
    assert cause in embed(name, status=2)
