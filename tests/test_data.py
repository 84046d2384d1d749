import os
import pickle
import shutil
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from helpers import TINY, refusal, run, run_json
from prepared import byte_level

from nanopause.data.dataset import Dataset, open_dataset
from nanopause.data.loader import shuffled, training_rows, validation_rows
from nanopause.data.shards import Shard, Tokens
from nanopause.data.text import text_dataset
from nanopause.data.tokenizer import get_tokenizer
from nanopause.errors import UserError


@pytest.fixture
def counting(tmp_path):
    """The tokens 0 to 99, in shards of uneven size."""
    shards = []
    for index, part in enumerate(np.split(np.arange(100, dtype="<u2"), [3, 3, 41])):
        part.tofile(tmp_path / str(index))
        shards.append(Shard(tmp_path / str(index), part.dtype, 0, len(part)))
    return Dataset(Tokens(shards, 100), Tokens(shards, 100), get_tokenizer("bytes"))


@pytest.mark.parametrize("size", [1, 2, 3, 16, 17, 1000])
def test_the_shuffle_is_a_permutation(size):
    assert sorted(shuffled(index, size, b"key") for index in range(size)) == list(range(size))


def test_every_epoch_covers_every_row_in_a_new_order_however_it_is_read(counting):
    rows = training_rows(counting, 7, 0, 0, 42).inputs
    assert (np.diff(rows) == 1).all()
    epochs = rows[:, 0].reshape(3, 14).tolist()
    assert all(sorted(epoch) == list(range(0, 98, 7)) for epoch in epochs) and epochs[0] != epochs[1] != epochs[2]
    assert (training_rows(counting, 7, 0, 11, 9).inputs == rows[11:20]).all()
    assert (training_rows(counting, 7, 1, 0, 42).inputs != rows).any()


def test_validation_rows_hold_each_target_once(counting):
    targets = np.concatenate([validation_rows(counting, 7, 45, first, 4).targets.ravel() for first in (0, 4, 8)])
    assert targets[targets >= 0].tolist() == list(range(1, 46))


def llmc(path, tokens, magic=20240520, count=None):
    dtype = np.dtype("<u2" if magic == 20240520 else "<u4")
    path.write_bytes(
        np.array([magic, 1, count or len(tokens)] + [0] * 253, "<i4").tobytes() + np.array(tokens, dtype).tobytes()
    )
    if count:
        os.truncate(path, 1024 + count * dtype.itemsize)


def test_llmc_shards_are_read_in_place(tmp_path, tiktoken_encoding):
    for name, tokens in {"train_000001": [1, 2], "train_000002": [50_256, 4], "val_000000": [5, 6]}.items():
        llmc(tmp_path / f"fineweb_{name}.bin", tokens)
    data = open_dataset(tmp_path)
    assert (data.train.read(0, 9).tolist(), data.val.read(0, 9).tolist()) == ([1, 2, 50_256, 4], [5, 6])
    llmc(tmp_path / "fineweb_train_000002.bin", [60_000, 4])
    with pytest.raises(UserError, match=r"fineweb_train_000002\.bin holds id 60000"):
        open_dataset(tmp_path).train.read(0, 9)
    os.truncate(tmp_path / "fineweb_train_000001.bin", 1026)
    with pytest.raises(UserError, match=r"fineweb_train_000001\.bin is truncated"):
        open_dataset(tmp_path)


def test_llama_3_shards_take_the_tokenizer_beside_them(tmp_path, bpe):
    for split in ("train", "val"):
        llmc(tmp_path / f"web_{split}_0.bin", [0, 299], magic=20240801)
    with pytest.raises(UserError, match=r"tokenizer\.json"):
        open_dataset(tmp_path)
    shutil.copy(bpe, tmp_path)
    assert open_dataset(tmp_path).train.read(0, 2).tolist() == [0, 299]


def test_llama_3_documents_open_with_begin_of_text_and_a_run_keeps_the_opener_that_it_began_with(tmp_path):
    byte_level("<|begin_of_text|>", "<|end_of_text|>").save(str(tmp_path / "tokenizer.json"))
    for split in ("train", "val"):
        llmc(tmp_path / f"web_{split}_0.bin", [300, 5, 6] * 4, magic=20240801)
    data, earlier = open_dataset(tmp_path), get_tokenizer(str(tmp_path), eot="<|end_of_text|>")
    assert validation_rows(data, 11, 11, 0, 1).opens.sum() == 4
    assert data.as_trained(earlier, "b55312279cd6bc8d").tokenizer is earlier  # as format 1's runs recorded it
    assert data.as_trained(earlier, "of other data") is data


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_reading_holds_no_file_and_maps_none(tmp_path, data):
    copy = shutil.copytree(data, tmp_path / "copy")
    opened = open_dataset(copy)
    assert training_rows(opened, 8, 0, 0, 4).inputs.any() and opened.fingerprint
    assert str(copy) not in Path("/proc/self/maps").read_text()
    assert not any(link.resolve().parent == copy for link in Path("/proc/self/fd").iterdir())


def test_a_text_to_score_is_split_as_prepare_splits_it(tmp_path):
    (tmp_path / "a.txt").write_text("a\n<|endoftext|>\nb\n<|endoftext|>\n\n")
    with text_dataset(tmp_path / "a.txt", get_tokenizer("bytes")) as data:
        assert data.val.read(0, 99).tolist() == [256, 97, 10, 256, 98, 10]


def test_100_billion_tokens_open_in_little_memory(tmp_path, tiktoken_encoding):
    for index in range(1001):  # sparse files
        llmc(tmp_path / f"web_{'train' if index else 'val'}_{index:06d}.bin", [], count=10**8)
    tracemalloc.start()
    data = open_dataset(tmp_path)
    rows, fingerprint = training_rows(data, 256, 0, 10**8, 500).inputs, data.fingerprint
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(data.train) == 10**11 and rows.shape == (500, 256) and fingerprint and peak < 30e6


@pytest.fixture
def characters(tmp_path):
    for split in ("train", "val"):
        np.array([0, 1, 2, 1] * 100, "<u2").tofile(tmp_path / f"{split}.bin")
    (tmp_path / "meta.pkl").write_bytes(pickle.dumps(dict(vocab_size=3, itos=dict(enumerate("a é")))))
    return tmp_path


def test_nanogpt_characters_train_and_any_prompt_encodes(characters):
    tokenizer = open_dataset(characters).tokenizer
    assert tokenizer.encode("é a") == [2, 1, 0] and tokenizer.decode(tokenizer.encode("a 世")) == "a 世"
    run("train", *TINY, f"--data={characters}", f"--out={characters / 'run'}", "--steps=40", "--adam_lr=0.03")
    assert (
        run_json("sample", characters / "run", "--prompt=世a é ", "--temperature=0", "--max_new_tokens=3")[0]["text"]
        == "a é"
    )


def test_character_ids_are_never_taken_for_gpt2s(characters, tiktoken_encoding):
    (characters / "meta.pkl").unlink()
    with pytest.raises(UserError, match=r"meta\.pkl"):
        open_dataset(characters)
    np.array([5, 50_256, 30_000], "<u2").tofile(characters / "train.bin")
    assert open_dataset(characters).tokenizer.spec["name"] == "gpt2"


def test_a_meta_pkl_cannot_run_code(characters):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(characters / "ran"),)

    (characters / "meta.pkl").write_bytes(pickle.dumps(Trap()))
    assert "mkdir" in refusal("train", f"--data={characters}") and not (characters / "ran").exists()


def test_a_truncated_or_missing_shard_of_ours_is_named(data, tmp_path):
    copy = shutil.copytree(data, tmp_path / "copy")
    os.truncate(copy / "train_000.npy", 500)
    assert "train_000.npy is truncated" in refusal("train", f"--data={copy}")
    (copy / "train_000.npy").unlink()
    assert "train_000.npy is missing" in refusal("train", f"--data={copy}")


def test_a_shard_that_is_replaced_under_a_reader_is_an_error(counting):
    os.utime(counting.train.shards[0].path, (0, 0))
    with pytest.raises(UserError, match="changed while"):
        counting.train.read(0, 1)
