"""Against real vLLM, with nanopause installed beside it: make test-vllm"""

import json
import random
import shutil
import signal
import urllib.request

import pytest
import torch
from helpers import ROOT, VARIANTS, finish, free_port, random_model, run, save_model, spawn, wait_until

from nanopause.data.tokenizer import get_tokenizer
from nanopause.runs.checkpoint import open_checkpoint
from sample import generate

pytestmark = pytest.mark.vllm
ENGINE = dict(dtype="float32", enforce_eager=True, max_model_len=512, max_num_batched_tokens=64, max_num_seqs=4)
STRETCH = dict(rope_stretch=8.0, rope_stretch_from=16.0, rope_stretch_to=64.0)
SHAPES = dict(
    control=dict(full_every=4, qkv_bias=True),
    pause=dict(qkv_bias=True, seq_len=32, context=200, **STRETCH),
    token=dict(head_dim=96, tie_embeddings=False, qk_norm=False),
)
SCRIPT = """
import json, sys
from vllm import LLM, SamplingParams
if __name__ == "__main__":
    llm = LLM(sys.argv[1], enable_prefix_caching=True, enable_chunked_prefill=True, **json.loads(sys.argv[2]))
    results = []
    for batch in json.loads(sys.argv[3]):
        sampling = SamplingParams(max_tokens=12, logprobs=5, ignore_eos=True, seed=0)
        for done in llm.generate([{"prompt_token_ids": prompt} for prompt in batch], sampling):
            logprobs = [[(i, entry.logprob) for i, entry in step.items()] for step in done.outputs[0].logprobs]
            results.append((done.prompt_token_ids, list(done.outputs[0].token_ids), logprobs, done.num_cached_tokens))
    json.dump(results, open(sys.argv[4], "w"))
"""


def exported(folder, **keys):
    model = random_model(**dict(d_model=64, head_dim=64, window=20, seq_len=150) | keys).bfloat16().float()
    run("convert", save_model(model, folder / "run"), "--export", folder / "hf")
    return model


def offline(folder, batches):
    (folder / "script.py").write_text(SCRIPT)
    return spawn("script.py", folder / "hf", json.dumps(ENGINE), json.dumps(batches), "results.json", cwd=folder)


@pytest.mark.parametrize("name", ["control", "pause", "token", "shared", "split"])
def test_logprobs_equal_ours_in_batches_with_chunked_prefill_and_a_prefix_hit(tmp_path, name):
    assert_same_logprobs(tmp_path, exported(tmp_path, **VARIANTS[name], **SHAPES.get(name, {})))


def test_an_export_of_version_0_1_is_served(tmp_path):
    shutil.unpack_archive(ROOT / "tests/export_0_1.zip", tmp_path / "hf")
    run("convert", tmp_path / "hf", "--out", tmp_path / "run")
    assert_same_logprobs(tmp_path, open_checkpoint(tmp_path / "run").model())


def assert_same_logprobs(tmp_path, model):
    rng = random.Random(0)
    prompts = [[256, *rng.choices(range(256), k=length)] for length in (2, 45, 300)]
    finish(offline(tmp_path, [prompts, [prompts[2][:280] + [1, 2, 3]]]))
    results = json.loads((tmp_path / "results.json").read_text())
    assert len(results) == 4 and results[-1][3] > 0
    for prompt, tokens, logprobs, _ in results:
        ours = model(torch.tensor([prompt + tokens[:-1]]))[0, len(prompt) - 1 :].log_softmax(1)
        for expected, found in zip(ours, logprobs, strict=True):
            assert [value for _, value in found] == pytest.approx([expected[i].item() for i, _ in found], abs=2e-4)


def test_pause_window_is_refused_by_name(tmp_path):
    exported(tmp_path, **VARIANTS["window"])
    assert "cannot serve pause_window" in "".join(finish(offline(tmp_path, []), status=1))


def test_an_edited_model_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("nanopause.source.STOCK", "another")
    exported(tmp_path)
    assert "cannot serve a model from an edited model.py" in "".join(finish(offline(tmp_path, []), status=1))


def test_vllm_serve_answers_a_request(tmp_path):
    model, port = exported(tmp_path, **VARIANTS["pause"]), free_port()
    flags = ["--host=127.0.0.1", f"--port={port}", "--dtype=float32", "--enforce-eager", "--max-model-len=512"]
    with (tmp_path / "log").open("w") as log:
        server = spawn("-m", "vllm.entrypoints.cli.main", "serve", "hf", *flags, cwd=tmp_path, stdout=log, stderr=log)
    try:
        wait_until(lambda: "Application startup complete" in (tmp_path / "log").read_text(), server)
        body = json.dumps(dict(model="hf", prompt="Once <|endoftext|>", max_tokens=6, temperature=0, logprobs=0))
        request = urllib.request.Request(
            f"http://127.0.0.1:{port}/v1/completions", body.encode(), {"Content-Type": "application/json"}
        )
        answer = json.load(urllib.request.urlopen(request, timeout=60))
    finally:
        server.send_signal(signal.SIGINT)
        finish(server, status=None)
    (ours,) = generate(model, get_tokenizer("bytes"), "Once <|endoftext|>", max_new_tokens=6, temperature=0)
    assert answer["choices"][0]["logprobs"]["token_logprobs"] == pytest.approx(ours.logprobs, abs=2e-4)
