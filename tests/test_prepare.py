import bz2
import gzip
import hashlib
import importlib
import json
import lzma
import os
import random
import sys
from pathlib import Path
from urllib.parse import unquote, urlparse

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import finish, prose, refusal, run, said, serving, spawn, write_jsonl

import prepare
from nanopause.data import encode, readers, shards
from nanopause.data.dataset import open_dataset
from nanopause.data.tokenizer import get_tokenizer

TEXTS = [*prose(12), 'say "<|endoftext|>", ] [ and \u2028 stay text']
LINES = "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in TEXTS)


def documents(folder, split):
    data = open_dataset(folder)
    tokens = getattr(data, split).read(0, 10**9)
    assert tokens[0] == data.tokenizer.eot
    return [data.tokenizer.decode(part) for part in np.split(tokens, np.flatnonzero(tokens == data.tokenizer.eot)[1:])]


@pytest.fixture
def read(tmp_path):
    """The documents that prepare.py finds in a source, all of them."""
    val = write_jsonl(tmp_path / "held out.jsonl", ["validation"])

    def read(*arguments):
        run("prepare", *arguments, "--out", tmp_path / "out", "--val", val)
        assert documents(tmp_path / "out", "val") == ["validation"]
        return documents(tmp_path / "out", "train")

    return read


def parquet(column):
    buffer = pa.BufferOutputStream()
    pq.write_table(pa.table({"id": range(len(TEXTS) + 1), column: [None, *TEXTS]}), buffer, row_group_size=5)
    return buffer.getvalue().to_pybytes()


FILES = {
    "clean.jsonl": LINES.encode(),
    "bom and crlf.JSONL": b"\xef\xbb\xbf" + LINES.replace("}\n", "}\r\n").encode(),
    "cr.ndjson": LINES.replace("}\n", "}\r").encode()[:-1],
    "joined.jsonl": LINES.replace("}\n{", "}\n\ufeff{").encode(),
    "gaps.jsonl": ('\n \n{"text": null}\n{"text": " "}\nnull\n' + LINES.replace("}\n", "}\n\n")).encode(),
    "fields.jsonl": LINES.replace('{"text"', '{"id": [1], "Text"').encode(),
    "array.json": json.dumps([{"text": text} for text in TEXTS], indent=2).encode(),
    "strings.json": b"\xef\xbb\xbf\n" + json.dumps(TEXTS).encode() + b"\n",
    "c4.json.gz": gzip.compress(LINES.encode()),
    "a.jsonl.XZ": lzma.compress(LINES.encode()),
    "a.jsonl.bz2": bz2.compress(LINES.encode()),
    "a.jsonl.zst": importlib.import_module(readers.ZSTD).compress(LINES.encode()),
    "a [1].parquet": parquet("TEXT"),
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("block", [7, 2**16])
def test_a_file_as_people_save_it_gives_the_clean_files_documents(read, tmp_path, monkeypatch, name, block):
    monkeypatch.setattr(readers, "BLOCK", block)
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
    monkeypatch.setattr(readers, "MAX_RECORD", 200_000)
    (tmp_path / "a.json").write_bytes(start.encode() + b"x" * 2_000_000 + b"\xff")
    assert "over 200,000 characters" in refusal("prepare", tmp_path / "a.json", "--out", tmp_path / "out")


def test_the_split_is_by_document_and_by_content(tmp_path):
    texts, splits = [f"{i} {text}" for i, text in enumerate(prose(3000))], []
    for order in (texts, texts[:100] + texts[:99:-1]):
        run("prepare", write_jsonl(tmp_path / "a.jsonl", order), "--out", tmp_path / "out")
        splits.append(sorted(documents(tmp_path / "out", "val")))
        assert sorted(documents(tmp_path / "out", "train") + splits[-1]) == sorted(texts)
    assert splits[0] == splits[1] and 30 < len(splits[0]) < 90


def test_few_documents_and_one_big_file_still_get_a_validation_part(tmp_path, monkeypatch):
    run("prepare", write_jsonl(tmp_path / "a.jsonl", ["one one", "two two", "six six"]), "--out", tmp_path / "out")
    assert documents(tmp_path / "out", "val") == ["six six"]
    monkeypatch.setattr(shards, "SHARD_TOKENS", 700)  # the tail spans shards
    (tmp_path / "input.txt").write_text(text := "to be or not\n" * 8000)
    run("prepare", tmp_path / "input.txt", "--out", tmp_path / "out")
    (train,), (val,) = documents(tmp_path / "out", "train"), documents(tmp_path / "out", "val")
    assert train + val == text and len(val) == 2080
    assert sum(len(np.load(path)) for path in tmp_path.glob("out/train_*.npy")) == len(train) + 1


@pytest.fixture
def sentencepiece(tmp_path):
    """As Llama 2's: it puts a space before every text, and spells unknown characters in bytes."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

    tokenizer = Tokenizer(models.BPE(byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    tokenizer.decoder = decoders.Metaspace(prepend_scheme="first")
    tokenizer.train_from_iterator(["the cat sat on a mat"], trainers.BpeTrainer(special_tokens=["</s>"]))
    spec = json.loads(tokenizer.to_str())
    spec["model"]["vocab"] |= {f"<0x{b:02X}>": len(spec["model"]["vocab"]) + b for b in range(256)}
    (tmp_path / "sp.json").write_text(json.dumps(spec))
    return tmp_path / "sp.json"


@pytest.mark.parametrize("kind", ["bytes", "cl100k_base", "bpe", "sentencepiece"])
def test_a_long_document_in_pieces_has_the_ids_of_the_whole(
    read, tmp_path, monkeypatch, request, tiktoken_encoding, kind
):
    monkeypatch.setattr(encode, "PIECE", 50)
    name = str(request.getfixturevalue(kind)) if kind in ("bpe", "sentencepiece") else kind
    rng = random.Random(0)
    text = "".join(word + rng.choice([" ", " ", "  ", "\n\n", ", "]) for word in " ".join(prose(80)).split())
    (tmp_path / "a.txt").write_text(text := text + "<|endoftext|> </s>", "utf-8")
    run(
        "prepare",
        tmp_path / "a.txt",
        "--val",
        tmp_path / "held out.jsonl",
        "--out",
        tmp_path / "out",
        "--tokenizer",
        name,
    )
    data, tokenizer = open_dataset(tmp_path / "out"), get_tokenizer(name)
    assert data.train.read(1, 10**9).tolist() == tokenizer.encode(text)
    assert [document.lstrip(" ") for document in documents(tmp_path / "out", "train")] == [text]
    assert data.train.shards[0].dtype == ("uint32" if kind == "cl100k_base" else "uint16")


def test_a_tokenizer_that_drops_characters_is_reported(tmp_path, sentencepiece):
    sentencepiece.write_text(sentencepiece.read_text().replace('"byte_fallback": true', '"byte_fallback": false'))
    source = write_jsonl(tmp_path / "a.jsonl", ["the cat", "the 世界 cat", "a mat"])
    assert "dropped characters in 1 " in said(
        "prepare", source, "--out", tmp_path / "out", "--tokenizer", sentencepiece
    )


def test_a_tokenizer_that_cannot_be_downloaded_says_how_to_supply_it(tmp_path, monkeypatch):
    def offline(name):
        raise ConnectionError

    monkeypatch.setattr("tiktoken.get_encoding", offline)
    assert "TIKTOKEN_CACHE_DIR" in refusal("prepare", "--out", tmp_path, "--tokenizer=gpt2")


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    (tmp_path / "a.parquet").write_bytes(FILES["a [1].parquet"])
    assert 'pip install ".[data]"' in refusal("prepare", tmp_path / "a.parquet", "--out", tmp_path / "out")


def test_an_interrupted_preparation_leaves_the_old_data_or_the_new(tmp_path, monkeypatch):
    out, replace, found = tmp_path / "out", Path.replace, []
    old, new = (write_jsonl(tmp_path / f"{word}.jsonl", [word * 9, word * 3]) for word in ("old", "newer"))
    for survived in range(6):
        run("prepare", old, "--out", out)
        renames = iter(range(survived))

        def interrupted(path, target, renames=renames):
            if next(renames, None) is None:
                raise KeyboardInterrupt
            return replace(path, target)

        with monkeypatch.context() as patch, pytest.raises(SystemExit) if survived < 5 else monkeypatch.context():
            patch.setattr(Path, "replace", interrupted)
            patch.setattr(sys, "argv", ["prepare.py", str(new), "--out", str(out)])
            prepare.main()
        found.append(documents(out, "train") + documents(out, "val"))
    assert found == [["old" * 9, "old" * 3]] + [["newer" * 9, "newer" * 3]] * 5


def test_files_of_something_else_are_never_overwritten(tmp_path):
    (tmp_path / "train_000.npy").write_text("mine")
    assert "in the way" in refusal("prepare", "--out", tmp_path)
    assert (tmp_path / "train_000.npy").read_text() == "mine"


def test_memory_stays_flat_under_the_spawn_start_method(tmp_path):
    with (tmp_path / "input.txt").open("w") as file:
        file.writelines("to be or not to be\n" * 50_000 for _ in range(120))
    code = (
        "import multiprocessing, tracemalloc, prepare, sys; multiprocessing.set_start_method('spawn');"
        "prepare.MAX_VAL = 10**6; tracemalloc.start(); prepare.main(); assert 'torch' not in sys.modules;"
        "print(tracemalloc.get_traced_memory()[1])"
    )
    peak, _ = finish(spawn("-c", code, tmp_path / "input.txt", "--out", tmp_path / "out"))
    assert int(peak) < 60e6 and len(open_dataset(tmp_path / "out").train) > 110e6


def test_a_hub_data_set_and_tokenizer_through_a_stand_in(tmp_path, bpe):
    first = "".join(json.dumps({"text": text}) + "\n" for text in prose(60_000)).encode()
    files = {"README.md": b"no", "sample/10BT/0.parquet": parquet("text"), "sample/10BT/1.jsonl": first}
    files |= {"sample/10BT/2.jsonl": first, "sample/10BT_other/0.jsonl": b'"no"', "tokenizer.json": bpe.read_bytes()}
    asked = []

    def respond(url):
        asked.append(path := unquote(urlparse(url).path))
        if path.startswith("/api/datasets/me/web/tree/"):
            return (
                200,
                {},
                json.dumps([dict(type="file", path=p, size=len(c), oid="0") for p, c in files.items()]).encode(),
            )
        if content := files.get(path.partition("/resolve/")[2].partition("/")[2]):
            return 200, {"X-Repo-Commit": "a" * 40, "ETag": f'"{hashlib.sha1(content).hexdigest()}"'}, content
        return 404, {"X-Error-Code": "RepoNotFound"}, b""

    with serving(respond) as address:
        env = os.environ | dict(
            HF_ENDPOINT=address, HF_HOME=str(tmp_path / "hf"), HF_HUB_OFFLINE="0", NO_PROXY="127.0.0.1"
        )
        keys = ["--out", tmp_path / "out", "--tokenizer=me/model", "--max_tokens=5e3"]
        finish(spawn("prepare.py", "hf://datasets/me/web/sample/10BT", *keys, env=env))
        _, err = finish(spawn("prepare.py", "hf://datasets/me/gone", *keys, env=env), status=2)
    assert len(open_dataset(tmp_path / "out").train) == 5000 and documents(tmp_path / "out", "train")[:3] == TEXTS[:3]
    assert not any("2.jsonl" in path or "other" in path or "README" in path for path in asked)
    assert "cannot read hf://datasets/me/gone" in err
