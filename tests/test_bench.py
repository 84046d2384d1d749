"""That the benchmark measures the right things. No test here depends on how long anything takes."""

import json
import sys

import pytest
import torch
from helpers import TINY, VARIANTS, call, prose, random_model, run, run_json, write_jsonl

from model import GPT, Config
from nanopause.benchmarks import accept, baselines, checks

QUICK = [*TINY, "--seconds=0", "--head_dim=16"]


def test_the_two_pass_baseline_is_the_same_model():
    ours, baseline = random_model(**VARIANTS["pause"]), baselines.in_two_passes(random_model(**VARIANTS["pause"]))
    tokens = torch.randint(257, (2, 32))
    torch.testing.assert_close(
        *(torch.autograd.grad(m(tokens, tokens), list(m.parameters())) for m in (ours, baseline))
    )


@torch.no_grad()
def test_the_interleaved_baseline_is_the_same_model():
    baseline = baselines.interleaved(random_model(**VARIANTS["pause"]), torch.device("cpu"))
    tokens = torch.randint(257, (2, 32))
    torch.testing.assert_close(baseline(tokens), random_model(**VARIANTS["pause"])(tokens), atol=1e-4, rtol=0)


def test_the_transformers_baseline_has_our_parameters():
    config = Config(vocab_size=256)
    sizes = [
        sum(p.numel() for p in m.parameters())
        for m in (GPT(config), baselines.qwen3(config, torch.device("cpu"), True, 256))
    ]
    assert sizes[0] == sizes[1]


def test_train(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = {
        row["form"]: row
        for row in run_json(
            "bench",
            "train",
            *QUICK,
            "--profile",
            "--pause_window=2",
            "--compile=False",
            "--rounds=1",
            "--precision=fp32",
        )
    }
    assert (
        len(rows) == 8
        and "skipped" in rows["pause, interleaved"]["result"]
        and (tmp_path / "out/traces/shared_FFN_fp32.json").exists()
    )
    pause, control = rows["pause"], rows["control"]
    theirs = max(rows["transformers, all full"], rows["transformers, sliding"], key=lambda row: row["tokens_per_s"])
    assert pause["vs_transformers"] == pytest.approx(pause["tokens_per_s"] / theirs["tokens_per_s"])
    assert pause["cost_75"] == pytest.approx(0.75 + 0.25 * control["tokens_per_s"] / pause["tokens_per_s"])


def test_decode(monkeypatch):
    monkeypatch.setitem(sys.modules, "llama_cpp", None)
    rows = run_json(
        "bench", "decode", *QUICK, "--batches=2", "--contexts=40", "--new_tokens=3", "--rounds=1", "--compile=False"
    )
    ours = [row for row in rows if "cache_bytes" in row]
    assert [row["form"] for row in ours] == ["standard", "pause", "shared FFN", "pause, top-p", "pause, int8"]
    assert {row["cache_bytes"] for row in ours} == {2 * 42 * 2 * 2 * 16 * 4} and ours[1]["vs_transformers"] > 0
    assert [row["result"][:8] for row in rows if "llama" in row["form"]] == ["skipped:"] * 2


def test_prepare(tmp_path, bpe):
    table = run("bench", "prepare", write_jsonl(tmp_path / "a.jsonl", prose(50)), "--tokenizer", bpe, "--rounds=1")
    assert "prepare_mb_per_s" in table and len(table.splitlines()) == 3


def test_check_passes_and_can_fail(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    results = {row["kernel"]: row["result"] for row in run_json("bench", "check", *QUICK)}
    assert (
        results["a step in mxfp8 (emulated)"] == results["attention sdpa"] == "ok"
        and "not offered" in results["attention fa4"]
    )
    monkeypatch.setattr(checks, "matmul_in", lambda *_: lambda x, w: 2 * x @ w.T)
    status, out, _ = call("bench", "check", *QUICK)
    assert status == 1 and "FAILED" in out


def test_accept_saves_rows_as_they_come_and_a_stage_that_hangs_or_crashes_loses_only_itself(tmp_path, monkeypatch):
    (tmp_path / "nanopause").mkdir()
    (tmp_path / "nanopause/__init__.py").touch()
    (tmp_path / "nanopause/__main__.py").write_text(
        """
import sys, time
if sys.argv[1] == "prepare":
    sys.exit("no room")
print('{"result": "skipped: no such GPU"}' if sys.argv[2] == "decode" else '{"result": "ok"}', flush=True)
time.sleep(100 * (sys.argv[2] == "train"))
"""
    )
    monkeypatch.setattr(accept.source, "PACKAGE", tmp_path / "nanopause")
    monkeypatch.setitem(accept.DEADLINES, "cpu", dict(kernels=100, job=100, training=2, decoding=100))
    status, out, _ = call("bench", "accept", "--device=cpu", "--json", f"--out={tmp_path / 'out'}")
    assert status == 1 and out == (tmp_path / "out/rows.jsonl").read_text()
    results = sorted((row["stage"], row["result"].split(";")[0]) for row in map(json.loads, out.splitlines()))
    assert results == [
        ("decoding", "skipped: no such GPU"),
        ("job", "FAILED: prepare.py ended with status 1 (no room)"),
        ("kernels", "ok"),
        ("training", "FAILED: bench.py ran out of time"),
        ("training", "ok"),
    ]
