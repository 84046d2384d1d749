"""Reading: what prepare.py finds in a file."""

import bz2
import gzip
import json
import lzma
import math
import random
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from compression import zstd
from helpers import finish, prose, refusal, run, said, spawn, write_jsonl
from prepared import documents

from nanopause.data import chunks, json_array, readers, records
from nanopause.data.dataset import open_dataset

TEXTS = [*prose(12), 'say "<|endoftext|>", ] [, NaN, -Infinity and \u2028 stay text']
LINES = "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in TEXTS)


@pytest.fixture
def read(tmp_path):
    """The documents that prepare.py finds in a source, all of them."""
    val = write_jsonl(tmp_path / "held out.jsonl", ["validation"])

    def read(*arguments):
        run("prepare", *arguments, "--out", tmp_path / "out", "--val", val, "--overwrite")
        assert documents(tmp_path / "out", "val") == ["validation"]
        return documents(tmp_path / "out", "train")

    return read


def parquet(column):
    buffer = pa.BufferOutputStream()
    pq.write_table(pa.table({"id": range(len(TEXTS) + 1), column: [None, *TEXTS]}), buffer, row_group_size=5)
    return buffer.getvalue().to_pybytes()


def long_window(content):
    compressor = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 28})
    return compressor.compress(content) + compressor.flush()


FILES = {
    "clean.jsonl": LINES.encode(),
    "bom and crlf.JSONL": b"\xef\xbb\xbf" + LINES.replace("}\n", "}\r\n").encode(),
    "cr.ndjson": LINES.replace("}\n", "}\r").encode()[:-1],
    "joined.jsonl": LINES.replace("}\n{", "}\n\ufeff{").encode(),
    "gaps.jsonl": ('\n \n{"text": null}\n{"text": " "}\nnull\n' + LINES.replace("}\n", "}\n\n")).encode(),
    "fields.jsonl": LINES.replace('{"text"', '{"id": [1], "Text"').encode(),
    "array.json": json.dumps([{"text": text} for text in TEXTS], indent=2).encode(),
    "strings.json": b"\xef\xbb\xbf\n" + json.dumps(TEXTS).encode() + b"\n",
    "from pandas.json": json.dumps([dict(a=math.nan, b=-math.inf, c=10**30, text=text) for text in TEXTS]).encode(),
    "c4.json.gz": gzip.compress(LINES.encode()),
    "a.jsonl.XZ": lzma.compress(LINES.encode()),
    "a.jsonl.bz2": bz2.compress(LINES.encode()),
    "a.jsonl.zst": zstd.compress(LINES.encode()),
    "long window.jsonl.zst": long_window(LINES.encode()),
    "a [1].parquet": parquet("TEXT"),
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("block", [7, 2**16])
def test_a_file_as_people_save_it_gives_the_clean_files_documents(read, tmp_path, monkeypatch, name, block):
    monkeypatch.setattr(readers, "BLOCK", block)
    monkeypatch.setattr(chunks, "CHUNK", 8 * block)
    (tmp_path / name).write_bytes(FILES[name])
    assert read(tmp_path / name) == TEXTS


@pytest.mark.parametrize(("end", "encoding"), [("\n", "utf-8"), ("\r\n", "utf-8-sig"), ("\r", "utf-8")])
def test_a_text_file_is_one_document(read, tmp_path, end, encoding):
    (tmp_path / "a.TXT").write_bytes("né\n\ntwo\n".replace("\n", end).encode(encoding))
    assert read(tmp_path / "a.TXT") == ["né\n\ntwo\n"]


def test_folders_and_globs_are_sorted_read_once_and_what_is_skipped_is_counted(read, tmp_path):
    (folder := tmp_path / "in" / "deep").mkdir(parents=True)
    files = {"b.txt": b"second", "a.md": b"first", "c.csv": b"a,b", "d": b"\0\0\1", "e.txt": b"", ".f": b"hidden"}
    for name, content in files.items():
        (folder / name).write_bytes(content)
    assert read(tmp_path / "in") == read(f"{tmp_path}/in/**/*", folder / "a.md") == ["first", "second"]
    text = said("prepare", folder, "--out", folder, "--val", folder / "b.txt")
    assert "2 files that are not text" in text and "1 empty documents" in text and "1 hidden" in text
    run("prepare", folder, "--out", folder, "--val", folder / "b.txt")  # its own output is no source
    assert documents(folder, "train") == ["first"] and (folder / "a.md").exists()


@pytest.mark.parametrize(
    ("name", "content", "expected", "fix", "found"),
    [
        ("a.jsonl", b'{"text": "one"}\n\n{"text": "tw\n', "a.jsonl, line 3", "--skip_broken", ["one"]),
        ("a.jsonl", b'{"body": "one"}\n', "a.jsonl, line 1", "--field=body", None),
        ("a.jsonl", b'"one"\n{"text": ["x"]}\n', "line 2", "--skip_broken", ["one"]),
        ("a.jsonl", b'"one"\n"\\ud83d"\n', "line 2", "--skip_broken", ["one"]),
        ("a.json", b'[\n"one",\n{"txt": "x"}]', "line 3", "--skip_broken", ["one"]),
        ("a.json", b'[\n"one",\n"\\ud83d\\u0041"]', "line 3: the text holds half", "--skip_broken", ["one"]),
        ("a.json", b'\n[{"text": "one"},\n{\n"txt": "x"\n}]', "line 3", "--skip_broken", ["one"]),
        ("a.json", b"[" * 5000, "nested", None, None),
        ("a.txt", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull", None, None),
        ("a.jsonl", '"one"\n"café"'.encode("cp1252"), "line 2: not utf-8", "--encoding=cp1252", ["one", "café"]),
        ("a.json", '["one",\n"café"]'.encode("cp1252"), "line 2: not utf-8", "--encoding=cp1252", ["one", "café"]),
        ("a.txt", "one\ncafé".encode("cp1252"), "a.txt, line 2", "--encoding=cp1252", ["one\ncafé"]),
        ("a.txt", "one".encode("utf-16"), "a.txt, line 1", "--encoding=utf-16", None),
        ("part-0.gz", gzip.compress(b'{"id": 1, "text": "one"}'), "looks like JSON", "--format=json", ["one"]),
        ("a.parquet", parquet("body"), "a.parquet", "--field=body", None),
        ("a.json", b'["one",\n"two"', "line 2", None, None),
        ("a.json", b'["one"\n"two"]', "line 2", None, None),
        ("a.json", b'["one"]\n["two"]', "line 2", None, None),
        ("a.jsonl.gz", gzip.compress(LINES.encode())[:-20], "a.jsonl.gz is truncated", None, None),
        ("a.jsonl.zst", FILES["a.jsonl.zst"][:-9], "a.jsonl.zst is truncated", None, None),
        ("a.parquet", parquet("text")[:-9], "a.parquet is truncated", None, None),
        ("a.CSV.gz", gzip.compress(b"a,b"), "a.CSV.gz is a CSV", None, None),
        ("a.xlsx", b"PK", "a.xlsx is a spreadsheet", None, None),
        ("a.dat", bytes(range(256)), "binary", None, None),
        ("a.txt", b"", "too little text", None, None),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_read_stops_with_place_and_fix(read, tmp_path, name, content, expected, fix, found):
    (tmp_path / name).write_bytes(content)
    message = refusal("prepare", tmp_path / name, "--out", tmp_path / "out")
    assert expected in message and not (tmp_path / "out/meta.json").exists()
    assert not fix or fix.split("=")[0] in message
    assert not found or read(tmp_path / name, fix) == found


def test_field_and_encoding_flags(tmp_path):
    (tmp_path / "a.jsonl").write_bytes('{"body": "né", "text": "no"}\r\n'.encode("utf-16"))
    (tmp_path / "v.txt").write_bytes("held".encode("utf-16"))
    run(
        "prepare",
        tmp_path / "a.jsonl",
        "--val",
        tmp_path / "v.txt",
        "--out",
        tmp_path / "o",
        "--field=body",
        "--encoding=utf-16",
    )
    assert documents(tmp_path / "o", "train") == ["né"]


@pytest.mark.parametrize("start", ['{"text": "', '["'])
def test_a_record_past_the_limit_is_refused_without_reading_on(tmp_path, monkeypatch, start):
    for module in (chunks, json_array, records):
        monkeypatch.setattr(module, "MAX_RECORD", 200_000)
    (tmp_path / "a.json").write_bytes(start.encode() + b"x" * 2_000_000 + b"\xff")
    assert "over 200,000 characters" in refusal("prepare", tmp_path / "a.json", "--out", tmp_path / "out")


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    (tmp_path / "a.parquet").write_bytes(FILES["a [1].parquet"])
    assert 'pip install ".[data]"' in refusal("prepare", tmp_path / "a.parquet", "--out", tmp_path / "out")


@pytest.mark.parametrize(("separator", "flags"), [("<|endoftext|>", []), ("* * *", ["--separator=* * *"])])
def test_a_text_file_is_split_at_the_lines_that_hold_only_the_separator(read, tmp_path, monkeypatch, separator, flags):
    rng = random.Random(0)
    lines = ["one\n", "\n", f"say {separator}\n", f"{separator} said\n", "x" * 300 + separator + "\n"]
    stories = ["Once\n" + "".join(rng.choices(lines, k=4)) for _ in range(30)]
    text = "".join(story + rng.choice([separator, f" {separator}\t"]) + "\n" for story in stories)
    for block, content in ((1, text), (7, text[:-1]), (100, text.replace("\n", "\r\n")), (2**16, text + "\n")):
        monkeypatch.setattr(readers, "BLOCK", block)
        (tmp_path / "a.txt").write_bytes(content.encode())
        assert read(tmp_path / "a.txt", *flags) == stories
    assert read(tmp_path / "a.txt", "--separator=None") == [text + "\n"]


def test_a_record_is_never_split_at_the_separator(read, tmp_path):
    assert read(write_jsonl(tmp_path / "a.jsonl", ["a\n<|endoftext|>\nb"])) == ["a\n<|endoftext|>\nb"]


def test_a_long_document_among_short_ones_keeps_its_place_and_its_text(read, tmp_path, monkeypatch):
    monkeypatch.setattr(chunks, "LONG", 500)
    monkeypatch.setattr(chunks, "PIECE", 100)
    monkeypatch.setattr(readers, "BLOCK", 64)
    stories = ["short\n", " ".join(prose(80)) + "\n", "shorter\n"]
    (tmp_path / "a.txt").write_text("<|endoftext|>\n".join(stories), "utf-8")
    assert read(tmp_path / "a.txt") == stories


@pytest.mark.parametrize("start", [b"", b'"first"\n'])
def test_lines_are_counted_across_blank_blocks_and_chunks(tmp_path, monkeypatch, start):
    monkeypatch.setattr(readers, "BLOCK", 10)
    monkeypatch.setattr(chunks, "CHUNK", 30)
    (tmp_path / "a.jsonl").write_bytes(start.ljust(1, b"\n") + b"\n" * 99 + b'"text"\n' * 20 + b"{broken\n")
    assert "a.jsonl, line 121:" in refusal("prepare", tmp_path / "a.jsonl", "--out", tmp_path / "out")


def test_memory_stays_flat_in_spawned_workers_without_torch(tmp_path):
    with (tmp_path / "input.txt").open("w") as file:
        file.writelines("to be or not to be\n" * 50_000 for _ in range(120))
    (tmp_path / "blank.jsonl.gz").write_bytes(gzip.compress(b"\n" * 2**24) * 6)
    code = (
        "import tracemalloc, prepare, sys; from nanopause.data import workers; workers.cores = lambda: 2;"
        "tracemalloc.start(); prepare.main(); assert 'torch' not in sys.modules;"
        "print(tracemalloc.get_traced_memory()[1])"
    )
    peak, _ = finish(spawn("-c", code, tmp_path, "--out", tmp_path / "out"))
    assert int(peak) < 60e6 and len(open_dataset(tmp_path / "out").train) > 110e6
