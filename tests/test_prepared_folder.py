"""Repeating, replacing and resuming a preparation, and damage to what it wrote."""

import gzip
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from helpers import call, finish, prose, refusal, run, said, spawn, write_jsonl
from prepared import contents, documents, qwen, save

from nanopause.data import build, chunks, read_ahead, shards, split, workers
from nanopause.data.dataset import in_use, open_dataset
from nanopause.data.loader import validation_rows
from nanopause.errors import UserError

TESTS = Path(__file__).parent


@pytest.fixture
def command(tmp_path):
    """Prepared once already."""
    command = ["prepare", write_jsonl(tmp_path / "a.jsonl", prose(50)), "--out", tmp_path / "out"]
    run(*command)
    return command


def test_a_repeat_succeeds_and_a_change_needs_overwrite(command, tmp_path):
    before = contents(tmp_path / "out")
    write_jsonl(tmp_path / "a.jsonl", prose(50))  # written again, and the same
    assert "up to date" in said(*command)
    assert "val_fraction: pass --overwrite" in refusal(*command, "--val_fraction=0.1")
    assert "tokenizer: pass --overwrite" in refusal(*command, "--tokenizer", save(qwen(), tmp_path / "model"))
    assert "name the sources" in refusal("prepare", "--out", tmp_path / "out", "--overwrite")
    assert "no files at" in refusal("prepare", "", "--out", tmp_path / "out", "--overwrite")
    write_jsonl(tmp_path / "a.jsonl", texts := prose(50, seed=1))
    assert "sources: pass --overwrite" in refusal(*command) and contents(tmp_path / "out") == before
    run(*command, "--overwrite")
    assert sorted(documents(tmp_path / "out", "train") + documents(tmp_path / "out", "val")) == sorted(texts)
    (tmp_path / "out/val_000.npy").unlink()
    assert "is missing" in refusal(*command)


def test_the_default_command_keeps_format_1_data_and_others_ask(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    old = shutil.copytree(TESTS / "format_1/data", tmp_path / "data/stdlib")
    assert "up to date" in said("prepare") and contents(old) == contents(TESTS / "format_1/data")
    assert "--overwrite" in refusal(*command[:2], "--out", old)
    run(*command[:2], "--out", old, "--overwrite")
    assert contents(old) == contents(tmp_path / "out")


def test_data_that_a_run_is_reading_is_never_replaced(command, tmp_path):
    before = contents(tmp_path / "out")
    with in_use(tmp_path / "out"), in_use(tmp_path / "out"):
        assert "a live run" in refusal(*command, "--overwrite", "--val_fraction=0.3")
        assert "up to date" in said(*command) and contents(tmp_path / "out") == before
    run(*command, "--overwrite", "--val_fraction=0.3")
    assert contents(tmp_path / "out") != before


def test_only_what_we_wrote_is_deleted(tmp_path, monkeypatch):
    out, source = Path(save(qwen(), tmp_path / "out")), write_jsonl(tmp_path / "a.jsonl", prose(50))
    mine = {"train_7.npy": b"a", "val_2019_scores.npy": b"b", "vocab.tiktoken": b"c"} | contents(out)
    for name, content in mine.items():
        (out / name).write_bytes(content)
    with monkeypatch.context() as patch:
        patch.setattr(shards, "SHARD_TOKENS", 100)
        run("prepare", source, "--out", out, "--tokenizer", out / "tokenizer.json")
    assert "tokenizer.json is in the way" in refusal(
        "prepare", source, "--out", out, "--overwrite", "--train_tokenizer=300"
    )
    run("prepare", source, "--out", out, "--overwrite")
    run("prepare", source, "--out", tmp_path / "clean")
    assert contents(out) == contents(tmp_path / "clean") | mine
    (out / "train_001.npy").write_text("mine")
    assert "in the way" in refusal("prepare", source, "--out", out, "--overwrite")


def test_a_crash_while_replacing_leaves_the_old_data_or_the_new(tmp_path, monkeypatch):
    out, replace, found = tmp_path / "out", Path.replace, []
    old, new = (write_jsonl(tmp_path / f"{word}.jsonl", [word * 9, word * 3]) for word in ("old", "newer"))
    for survived in range(9):
        run("prepare", old, "--out", out, "--overwrite")
        renames = iter(range(survived))

        def interrupted(path, target, renames=renames):
            if next(renames, None) is None:
                raise KeyboardInterrupt
            return replace(path, target)

        with monkeypatch.context() as patch:
            patch.setattr(Path, "replace", interrupted)
            assert call("prepare", new, "--out", out, "--overwrite")[0] == (130 if survived < 8 else 0)
        found.append(documents(out, "train") + documents(out, "val"))
    assert found == [["old" * 9, "old" * 3]] * 2 + [["newer" * 9, "newer" * 3]] * 7


@pytest.fixture
def corpus(tmp_path, monkeypatch):
    """Three files, which take some forty batches and several shards, and overflow the pool."""
    for module in (chunks, build):
        monkeypatch.setattr(module, "CHUNK", 2000)
    monkeypatch.setattr("nanopause.data.readers.BLOCK", 1000)
    monkeypatch.setattr(split, "SPARE", 20_000)
    monkeypatch.setattr(chunks, "LONG", 5000)
    monkeypatch.setattr(chunks, "PIECE", 1000)
    monkeypatch.setattr(shards, "SHARD_TOKENS", 20_001)
    (folder := tmp_path / "in").mkdir()
    write_jsonl(folder / "a.jsonl", [*prose(400), ""])
    (folder / "b.txt").write_text(" ".join(prose(400, seed=1)), "utf-8")
    write_jsonl(folder / "c.jsonl", prose(400, seed=2))
    return folder


def counting_batches(monkeypatch, stop_at=None, error=KeyboardInterrupt):
    add, batches = split.Split.add, []

    def counted(self, encoded):
        add(self, encoded)  # so that the files are ahead of the last state
        batches.append(encoded.position)
        if len(batches) == stop_at:
            raise error

    monkeypatch.setattr(split.Split, "add", counted)
    return batches


@pytest.mark.parametrize("flags", [[], ["--max_tokens=50000"], ["--train_tokenizer=300"]])
def test_an_interrupted_preparation_goes_on_to_the_same_bytes(corpus, tmp_path, monkeypatch, flags):
    with monkeypatch.context() as patch:
        straight = counting_batches(patch)
        expected = said("prepare", corpus, "--out", tmp_path / "straight", *flags).splitlines()[-2]
    done = []
    for _ in range(30):
        with monkeypatch.context() as patch:
            batches = counting_batches(patch, stop_at=7)
            status, _, err = call("prepare", corpus, "--out", tmp_path / "out", *flags)
        done += batches[:6]
        if status != 130:
            break
    assert status == 0 and "resuming" in err and expected in err and done == straight and len(done) > 20
    assert contents(tmp_path / "out") == contents(tmp_path / "straight")
    assert sorted(path.name for path in (tmp_path / "out").glob(".*")) in ([], [".lock"])


def test_a_file_that_cannot_be_fetched_again_on_a_resume_is_an_error_and_not_a_gap(corpus, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        counting_batches(patch, stop_at=4)
        assert call("prepare", corpus, "--out", tmp_path / "out")[0] == 130
    read_chunks = build.read_chunks

    def failing(path, name, how):
        if path.name == "a.jsonl":
            raise UserError("no answer")
        return read_chunks(path, name, how)

    monkeypatch.setattr(build, "read_chunks", failing)
    assert "no answer" in refusal("prepare", corpus, "--out", tmp_path / "out")


@pytest.mark.parametrize("fix", ["mend", "skip", "change an earlier file"])
def test_a_broken_record_costs_no_more_than_its_file(corpus, tmp_path, monkeypatch, fix):
    good = (corpus / "c.jsonl").read_text()
    (corpus / "c.jsonl").write_text(good + "{broken\n")
    assert "c.jsonl, line 401" in refusal("prepare", corpus, "--out", tmp_path / "out")
    flags = ["--skip_broken"] if fix == "skip" else []
    if fix != "skip":
        (corpus / "c.jsonl").write_text('"mended"\n' + good)
    if fix == "change an earlier file":
        write_jsonl(corpus / "a.jsonl", prose(400, seed=7))
    batches = counting_batches(monkeypatch)
    run("prepare", corpus, "--out", tmp_path / "out", *flags)
    assert batches[0][0] == (0 if fix == "change an earlier file" else 2)
    run("prepare", corpus, "--out", tmp_path / "straight", *flags)
    assert contents(tmp_path / "out") == contents(tmp_path / "straight")


def test_the_output_is_the_same_for_any_number_of_workers(corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(workers, "SMALL", 10_000)
    monkeypatch.setattr(chunks, "LONG", 2**22)  # as it is in the workers
    for count in (1, 3):
        monkeypatch.setattr(workers, "cores", lambda count=count: count)
        run("prepare", corpus, "--out", tmp_path / str(count))
    assert contents(tmp_path / "1") == contents(tmp_path / "3")


@pytest.mark.parametrize("spool", [5000, 2**31])
def test_files_read_ahead_give_the_same_output_and_errors(corpus, tmp_path, monkeypatch, spool):
    for seed in range(4):
        content = write_jsonl(tmp_path / "plain", prose(400, seed)).read_bytes()
        (corpus / f"d{seed}.jsonl.gz").write_bytes(gzip.compress(content))
    monkeypatch.setattr(read_ahead, "SPOOL", spool)
    with mock.patch.object(build, "HeadStart", wraps=build.HeadStart) as started:
        for count in (1, 8):
            monkeypatch.setattr(build, "cores", lambda count=count: count)
            run("prepare", corpus, "--out", tmp_path / str(count))
    assert started.call_count == 4 and contents(tmp_path / "1") == contents(tmp_path / "8")
    (corpus / "d2.jsonl.gz").write_bytes(gzip.compress(content)[:-20])
    assert "d2.jsonl.gz is truncated" in refusal("prepare", corpus, "--out", tmp_path / "broken")


def test_a_killed_preparation_resumes_and_leaves_no_worker_behind(tmp_path):
    (source := tmp_path / "a.jsonl").write_text("".join(f'"{i} {"to be or not " * 80}"\n' for i in range(30_000)))
    code = (
        "import prepare, time; from nanopause.data import build, split, workers\n"
        "build.SAVE_EVERY, workers.SMALL, workers.cores, add = 0, 0, lambda: 2, split.Split.add\n"
        "def stall(self, encoded):\n"
        "    add(self, encoded)\n"
        "    if encoded.position[1] == 20: print(flush=True); time.sleep(100)\n"
        "split.Split.add = stall; prepare.main()"
    )
    process = spawn("-c", code, source, "--out", tmp_path / "out")
    process.stdout.readline()
    process.kill()
    finish(process, status=None)  # which returns only when the workers, too, have closed their output
    assert "resuming" in said("prepare", source, "--out", tmp_path / "out")
    run("prepare", source, "--out", tmp_path / "straight")
    assert contents(tmp_path / "out") == contents(tmp_path / "straight")


@pytest.mark.parametrize("name", ["train_001.npy", "train_001.crc"])
def test_damage_is_noticed_when_its_block_is_read_and_no_other_block_is_read(tmp_path, monkeypatch, name):
    monkeypatch.setattr(shards, "BLOCK", 64)
    monkeypatch.setattr(shards, "SHARD_TOKENS", 1000)
    run("prepare", write_jsonl(tmp_path / "a.jsonl", prose(60)), "--out", tmp_path / "out")
    whole = np.concatenate([np.load(path) for path in sorted(tmp_path.glob("out/train_*.npy"))])
    content = bytearray((tmp_path / "out" / name).read_bytes())
    content[-2] ^= 1
    (tmp_path / "out" / name).write_bytes(content)
    tokens, sound = open_dataset(tmp_path / "out").train, 1960 if name.endswith("npy") else 1000
    for start, count in ((0, sound), (63, 2), (990, 10), (2000, 10**6)):
        assert tokens.read(start, count).tolist() == whole[start : start + count].tolist()
    with pytest.raises(UserError, match=f"{name} is damaged"):
        tokens.read(sound, 1)


def test_format_1_data_is_not_held_to_its_checksum(tmp_path):
    folder = shutil.copytree(TESTS / "format_1/data", tmp_path / "data")
    np.load(folder / "train_000.npy", mmap_mode="r+")[5] = 33
    assert open_dataset(folder).train.read(5, 1) == [33]


def test_format_2_opens():
    text, chats = open_dataset(TESTS / "format_2/data"), open_dataset(TESTS / "format_2/data_chat")
    assert (text.fingerprint, chats.fingerprint) == ("09ddd3685e2a3ce6", "f4624922c61826e4")
    assert documents(TESTS / "format_2/data", "val") == ["A pause costs nothing."]
    rows = validation_rows(chats, 100, 100, 0, 1)
    assert chats.tokenizer.decode(rows.targets[rows.targets >= 0]) == "Nothing." and rows.opens.sum() == 1
