"""Which files of a folder or a Hub repository are read, and for what."""

import hashlib
import json
from pathlib import Path
from urllib.parse import unquote, urlparse

import pytest
from helpers import prose, refusal, run, said, serving
from huggingface_hub import constants, hf_api
from prepared import CHATML, documents, qwen

from nanopause.data import hub as hub_calls
from nanopause.data.dataset import open_dataset
from nanopause.data.tokenizer import get_tokenizer


class Hub:
    """One repository, me/set, at two revisions. `errors` maps the end of a path to the answers that it gets first."""

    def __init__(self):
        self.revisions, self.asked, self.errors = {"main": {}, "refs/convert/parquet": {}}, [], {}

    def respond(self, url):
        self.asked.append(path := unquote(urlparse(url).path))
        for end, answers in self.errors.items():
            if path.endswith(end) and answers and (answer := answers.pop()):
                return *answer, b""
        if "/me/set/" not in path:
            return 401, {"X-Error-Code": "RepoNotFound"}, b""
        verb, _, rest = path.partition("/me/set/")[2].partition("/")
        for revision, files in self.revisions.items():
            commit = hashlib.sha1(repr((revision, files)).encode()).hexdigest()
            if rest.startswith((revision, commit)):
                name = rest.removeprefix(revision).removeprefix(commit).strip("/")
                tags = {file: hashlib.sha1(content).hexdigest() for file, content in files.items()}
                listed = [dict(type="file", path=f, size=len(files[f]), oid=tags[f]) for f in files]
                if verb == "tree":
                    return 200, {}, json.dumps([entry for entry in listed if entry["path"].startswith(name)]).encode()
                if name in files:
                    return 200, {"X-Repo-Commit": commit, "ETag": f'"{tags[name]}"'}, files[name]
                return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}, b""
        return 404, {"X-Error-Code": "RevisionNotFound"}, b""


@pytest.fixture(scope="module")
def server():
    hub = Hub()
    with serving(hub.respond) as address:
        yield hub, address


@pytest.fixture
def hub(server, tmp_path, monkeypatch):
    hub, address = server
    hub.__init__()
    template = address + "/{repo_id}/resolve/{revision}/{filename}"
    settings = dict(ENDPOINT=address, HUGGINGFACE_CO_URL_TEMPLATE=template, HF_HUB_CACHE=str(tmp_path / "cache"))
    for name, value in (settings | dict(HF_HUB_OFFLINE=False, HF_HUB_ETAG_TIMEOUT=10)).items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr(hf_api.api, "endpoint", address)
    monkeypatch.setattr(hub_calls, "WAITS", (0, 0))
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    return hub


def content(name):
    """Ten documents that each start with their file's name."""
    if name.endswith((".jsonl", "train.json")):
        return "".join(json.dumps({"text": f"{name} {i}"}) + "\n" for i in range(10)).encode()
    return "".join(f"{name} {i}\n<|endoftext|>\n" for i in range(10)).encode()


@pytest.fixture(params=["folder", "hub"])
def place(request, tmp_path):
    """Lays files out, and returns their source's name."""

    def place(names, card=None):
        files = {name: content(name) for name in names.split()} | ({"README.md": card.encode()} if card else {})
        if request.param == "hub":
            request.getfixturevalue("hub").revisions["main"] = files
            return "hf://datasets/me/set"
        for name, data in files.items():
            (tmp_path / "test" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "test" / name).write_bytes(data)
        return str(tmp_path / "test")

    return place


@pytest.fixture
def used(tmp_path):
    """The files that trained, and those that only validated."""

    def used(*arguments):
        run("prepare", *arguments, "--out", tmp_path / "out", "--overwrite")
        train, val = ({text.split()[0] for text in documents(tmp_path / "out", side)} for side in ("train", "val"))
        return " ".join(sorted(train)), " ".join(sorted(val - train))

    return used


@pytest.mark.parametrize(
    ("train", "val", "left_out"),
    [
        ("data/train-00000-of-00001.jsonl", "data/validation-0.jsonl", "data/test-0.jsonl README.md load.py"),
        ("en/c4-train.0.jsonl en/c4-train.1.jsonl", "en/c4-validation.0.jsonl", "dataset_infos.json .gitattributes"),
        ("train/00.jsonl train/01.jsonl", "val.jsonl", "test.jsonl LICENSE stats.json"),
        ("part0.jsonl part1.jsonl", "Dev.jsonl", "eval/0.jsonl"),
        ("Stories-train.txt StoriesV2-train.txt", "Stories-valid.txt", "README.md Evaluation_prompts.yaml"),
        ("wiki.train.raw", "wiki.valid.raw", "wiki.test.raw"),
        ("0.jsonl 1.jsonl 2.jsonl 3.jsonl", "", "README.md statistics.json urls.txt load.py"),
        ("latest.jsonl retrained.jsonl", "", "README.md dataset_info.json"),
        ("a.txt b.txt great-train-robbery.txt the-acid-test.txt zen.txt", "", "test.txt"),
    ],
)
def test_a_data_set_works_as_it_comes(place, used, train, val, left_out):
    assert used(place(f"{train} {val} {left_out}")) == (train, val)


def test_a_folder_of_code_is_all_text(used, tmp_path):
    (tmp_path / "code/test").mkdir(parents=True)
    for name in ("README.md", "train.py", "eval.py", "test/test_a.py", "train.txt", "tiny.jsonl"):
        (tmp_path / "code" / name).write_bytes(content(name) * (3 if name.endswith(".py") else 1))
    assert used(tmp_path / "code") == ("eval.py test/test_a.py tiny.jsonl train.py train.txt", "")


def test_one_line_says_what_went_where_and_a_named_file_is_always_read(place, used, tmp_path):
    name = place("train-0.jsonl train-1.jsonl valid.jsonl test.jsonl README.md")
    assert (
        f"{name}: training: train-0.jsonl and 1 more; validation: valid.jsonl; "
        "left out as metadata: README.md; left out as the test split: test.jsonl\n"
    ) in said("prepare", name, "--out", tmp_path / "first")
    assert used(name, f"{name}/test.jsonl") == ("test.jsonl train-0.jsonl train-1.jsonl", "valid.jsonl")
    assert used(f"{name}/README.md", f"{name}/test.jsonl") == ("README.md test.jsonl", "")
    assert "because it is named" in said("prepare", name, f"{name}/test.jsonl", "--out", tmp_path / "second")
    assert used(f"{name}/te*.jsonl") == ("test.jsonl", "")
    assert used(name, "--val", f"{name}/test.jsonl") == ("train-0.jsonl train-1.jsonl", "test.jsonl")
    assert used(f"{name}/train-0.jsonl", "--val", name) == ("train-0.jsonl", "valid.jsonl")


CARD = """---
configs:
- config_name: small
  data_files: sample/*
- config_name: {}
  data_files:
  - split: train_sft
    path: [data/a*, data/test-b.jsonl]
  - split: validation
    path: held/*
  - split: test
    path: data/c.jsonl
---
# A card
"""


def test_the_card_says_which_files_make_up_the_default_configuration(place, used, tmp_path):
    files = "data/a.jsonl data/test-b.jsonl data/c.jsonl held/0.jsonl sample/0.jsonl"
    assert used(place(files, CARD.format("default"))) == ("data/a.jsonl data/test-b.jsonl", "held/0.jsonl")
    name = place(files, CARD.format("large"))
    assert "2 configurations and no default" in refusal("prepare", name, "--out", tmp_path / "other")
    assert used(f"{name}/sample") == ("sample/0.jsonl", "")


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("*.jsonl", "a.jsonl b[1].jsonl"),
        ("**/*.jsonl", "a.jsonl b[1].jsonl sub/c.jsonl sub/deep/d.jsonl"),
        ("*/*.jsonl", "sub/c.jsonl"),
        ("s?b", "sub/c.jsonl sub/deep/d.jsonl"),
        ("sub/deep/", "sub/deep/d.jsonl"),
        ("[!b].jsonl", "a.jsonl"),
        ("b[1].jsonl", "b[1].jsonl"),
    ],
)
def test_a_glob_means_the_same_on_the_hub_as_in_a_folder(place, used, pattern, expected):
    name = place("a.jsonl b[1].jsonl .hidden.jsonl sub/c.jsonl sub/deep/d.jsonl")
    assert used(f"{name}/{pattern}") == (expected, "")


@pytest.mark.parametrize("revision", ["refs/convert/parquet", "refs%2Fconvert%2Fparquet"])
def test_a_revision_may_hold_slashes(hub, used, revision):
    hub.revisions["refs/convert/parquet"] = {"en/0.jsonl": content("en/0.jsonl")}
    assert used(f"hf://datasets/me/set@{revision}/en") == ("en/0.jsonl", "")


def test_passing_errors_are_retried_and_lasting_ones_are_named(hub, used, tmp_path):
    hub.revisions["main"] = {"a.jsonl": content("a.jsonl")}
    gated, out = (403, {"X-Error-Code": "GatedRepo"}), ["--out", tmp_path / "none"]
    hub.errors = {"a.jsonl": [gated] * 9, "tokenizer.json": [gated] * 9}
    assert "it is gated" in refusal("prepare", "hf://datasets/me/set", *out)
    assert "it is gated" in refusal("prepare", "--tokenizer=me/set", *out)
    assert "missing or private" in refusal("prepare", "hf://datasets/me/gone", *out)
    assert "no such revision" in refusal("prepare", "hf://datasets/me/set@v2", *out)
    assert "not of the form" in refusal("prepare", "hf://me/set", *out)
    hub.errors = {"a.jsonl": [(502, {}), None] * 3}
    assert "502" in refusal("prepare", "hf://datasets/me/set", *out)
    hub.errors = {"a.jsonl": [(502, {}), None] * 2}  # on the GET that follows each HEAD
    assert used("hf://datasets/me/set") == ("a.jsonl", "")


def test_a_changed_repository_is_noticed_and_an_unchanged_one_is_not_downloaded_again(hub, tmp_path):
    hub.revisions["main"], command = {"a.jsonl": content("a.jsonl")}, ["hf://datasets/me/set", "--out", tmp_path / "o"]
    run("prepare", *command)
    hub.asked.clear()
    assert "up to date" in said("prepare", *command) and len(hub.asked) == 1
    hub.revisions["main"] = {"a.jsonl": content("b.jsonl")}
    assert "--overwrite" in refusal("prepare", *command)


def test_max_tokens_limits_the_download_and_a_models_template_comes_with_its_tokenizer(hub, tmp_path, monkeypatch):
    first = "".join(json.dumps({"text": text}) + "\n" for text in prose(20_000)).encode()
    hub.revisions["main"] = {
        "sample/10BT/1.jsonl": first,
        "sample/10BT/2.jsonl": first,
        "sample/10BT_more/0.jsonl": b"",
    }
    hub.revisions["main"] |= {"tokenizer.json": qwen().to_str().encode(), "chat_template.jinja": CHATML.encode()}
    run(
        "prepare", "hf://datasets/me/set/sample/10BT", "--out", tmp_path / "o", "--tokenizer=me/set", "--max_tokens=5e3"
    )
    data = open_dataset(tmp_path / "o")
    assert len(data.train) == 5000 and data.tokenizer.chat_template == CHATML
    assert [Path(path).name for path in hub.asked if path.endswith(".jsonl")] == ["1.jsonl"] * 2
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert get_tokenizer("me/set").files == data.tokenizer.files
