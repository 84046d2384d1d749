"""What validates, and in what order."""

import random

import pytest
from helpers import prose, refusal, run, said, write_jsonl
from prepared import documents, qwen, save

from nanopause.data import build, chunks, encode, holdout, shards, split
from nanopause.data.dataset import open_dataset


def words(letters, count, length, seed=0):
    rng = random.Random(f"{letters} {seed}")
    return ["".join(rng.choices(letters + " ", k=length)).strip() for _ in range(count)]


@pytest.fixture
def sides(tmp_path):
    def sides(*arguments):
        run("prepare", *arguments, "--out", tmp_path / "out", "--overwrite")
        return documents(tmp_path / "out", "train"), documents(tmp_path / "out", "val")

    return sides


@pytest.fixture
def large(monkeypatch):
    """A corpus of 200 KB goes through all that a large one does."""
    for module in (chunks, build):
        monkeypatch.setattr(module, "CHUNK", 3000)
    monkeypatch.setattr(split, "SPARE", 10_000)
    monkeypatch.setattr(split, "MAX_VAL", 5000)
    for module in (chunks, encode):
        monkeypatch.setattr(module, "LONG", 20_000)
    monkeypatch.setattr(shards, "SHARD_TOKENS", 70_001)


def test_the_split_is_by_content_and_not_by_order_or_tokenizer(sides, tmp_path):
    texts = [f"{i} {text}" for i, text in enumerate(prose(3000))]
    train, val = sides(write_jsonl(tmp_path / "a.jsonl", texts))
    assert sorted(train + val) == sorted(texts) and sum(map(len, val)) == pytest.approx(len("".join(texts)) / 50, 0.03)
    _, again = sides(write_jsonl(tmp_path / "a.jsonl", texts[::-1]), "--tokenizer", save(qwen(), tmp_path / "model"))
    assert sorted(again) == sorted(val)


@pytest.mark.parametrize("seed", range(12))
def test_copies_fall_on_one_side_and_nothing_is_lost(sides, large, tmp_path, seed):
    rng = random.Random(seed)
    texts = words("abcdef", rng.choice([2, 5, 20, 500]), rng.choice([30, 300]), seed)
    files = [texts + rng.choices(texts, k=5), rng.choices(texts, k=len(texts)), [f"{text}\r\n" for text in texts]]
    sources = [write_jsonl(tmp_path / f"{i}.jsonl", file) for i, file in enumerate(files)]
    train, val = sides(*sources, f"--val_fraction={rng.choice([0.02, 0.3])}")
    assert sorted(train + val) == sorted(text for file in files for text in file)
    assert not {text.strip() for text in train} & {text.strip() for text in val}
    assert sum(map(len, val)) < 10_000


@pytest.mark.parametrize("count", [1, 3])
def test_a_large_corpus_of_a_few_documents_many_copies_still_validates(sides, large, tmp_path, count):
    train, val = sides(write_jsonl(tmp_path / "a.jsonl", words("abcdef", count, 1000) * 100))
    assert len("".join(train + val)) > 99_000 * count and not any(text in "".join(set(train)) for text in val)


def test_copies_of_a_long_document_stay_whole_in_any_kind_of_file(sides, large, tmp_path):
    (long,) = words("xyz", 1, 60_000)
    (tmp_path / "a.txt").write_text(long)
    train, val = sides(tmp_path / "a.txt", write_jsonl(tmp_path / "b.jsonl", [*words("abc", 300, 100), long]))
    assert train.count(long) == 2 and "x" not in "".join(val)


def test_copies_of_the_only_document_are_cut_at_one_place(sides, tmp_path):
    (text,) = words("xyz", 1, 5000)
    (tmp_path / "a.txt").write_text(text + "\n")
    train, val = sides(tmp_path / "a.txt", write_jsonl(tmp_path / "b.jsonl", [text]))
    assert train == [text[:-99]] * 2 and sorted(val) == [text[-99:], text[-99:] + "\n"]


def test_a_copy_of_a_validation_document_is_not_trained_on(tmp_path):
    train, val = write_jsonl(tmp_path / "a.jsonl", ["one", "two\n", "six"]), write_jsonl(tmp_path / "v.jsonl", ["two"])
    assert "1 training documents that are copies" in said("prepare", train, "--val", val, "--out", tmp_path / "out")
    assert documents(tmp_path / "out", "train") == ["one", "six"]
    copy = write_jsonl(tmp_path / "copy.jsonl", ["two"])
    assert "too little text" in refusal("prepare", copy, "--val", val, "--out", tmp_path / "none")


def test_few_documents_and_one_big_file_still_get_a_validation_part(sides, tmp_path, monkeypatch):
    assert sides(write_jsonl(tmp_path / "a.jsonl", ["one one", "two two", "six six"]))[1] == ["six six"]
    monkeypatch.setattr(shards, "SHARD_TOKENS", 7000)  # the tail spans shards
    (tmp_path / "input.txt").write_text(text := "to be or not\n" * 8100)
    (train,), (val,) = sides(tmp_path / "input.txt")
    assert train + val == text and len(val) == 2106


def assert_shares(folder, shares, lengths):
    """In each prefix of the validation set, of each source's first letter."""
    data = open_dataset(folder)
    for length in lengths:
        text = data.tokenizer.decode(data.val.read(0, length))
        counts = {letter: text.count(letter) for letter in shares}
        assert {letter: n / sum(counts.values()) for letter, n in counts.items()} == pytest.approx(shares, abs=0.09)


@pytest.mark.parametrize("how", ["named", "folder", "given", "large"])
def test_any_prefix_of_the_validation_set_holds_each_source_in_proportion(sides, tmp_path, request, how):
    (folder := tmp_path / "in").mkdir()
    shapes = {"abc": (3000, 60), "klm": (450, 200), "xyz": (500, 60)}
    files = [write_jsonl(folder / f"{name}.jsonl", words(name, *shape)) for name, shape in shapes.items()]
    if how == "large":
        request.getfixturevalue("large")
    other = write_jsonl(tmp_path / "other.jsonl", ["other"])
    sides(*{"folder": [folder], "given": [other, "--val", *files]}.get(how, files))
    assert_shares(tmp_path / "out", dict(a=0.6, k=0.3, x=0.1), [1500, 3000, 10**6])


@pytest.mark.parametrize("given", [False, True])
def test_sources_that_are_one_long_text_each_all_validate(sides, tmp_path, monkeypatch, given):
    monkeypatch.setattr(holdout, "PASSAGE", 50)
    for name, length in (("abc", 180_000), ("xyz", 60_000)):
        (tmp_path / f"{name}.txt").write_text(*words(name, 1, length))
    sides(*[write_jsonl(tmp_path / "other.jsonl", ["other"]), "--val"][: 2 * given], *sorted(tmp_path.glob("*.txt")))
    assert_shares(tmp_path / "out", dict(a=0.75, x=0.25), [600, 2000, 10**6])


def test_a_data_sets_own_validation_split_comes_in_proportion_to_its_training_split(sides, tmp_path):
    (folder := tmp_path / "set").mkdir()
    write_jsonl(folder / "train.jsonl", own := words("abc", 2000, 50))
    write_jsonl(folder / "validation.jsonl", words("abc", 1000, 50, seed=1))
    train, _ = sides(folder, write_jsonl(tmp_path / "plain.jsonl", words("xyz", 2000, 50)))
    assert train[:2000] == own
    assert_shares(tmp_path / "out", dict(a=0.5, x=0.5), [1000, 3000])


@pytest.mark.parametrize("count", [1, 3, 3000])
@pytest.mark.parametrize("limit", [100, 120_000])
def test_max_tokens_is_exact(sides, large, tmp_path, count, limit):
    sides(write_jsonl(tmp_path / "a.jsonl", words("abc", count, 200_000 // count)), f"--max_tokens={limit}")
    assert len(open_dataset(tmp_path / "out").train) == limit


def test_of_very_many_validation_documents_a_share_of_each_source_is_kept(sides, large, tmp_path, monkeypatch):
    monkeypatch.setattr(split, "MAX_VAL_ENTRIES", 400)
    first, second, training = words("abc", 4000, 30), words("xyz", 4000, 30), words("mno", 50, 30)
    given = [write_jsonl(tmp_path / f"{name}.jsonl", texts) for name, texts in dict(a=first, x=second).items()]
    train, val = sides(write_jsonl(tmp_path / "m.jsonl", training + first[:500]), "--val", *given)
    assert 150 < len(val) <= 400 and 0.4 < len(set(val) & set(first)) / len(val) < 0.6
    assert train == training + [text for text in first[:500] if text not in val]
