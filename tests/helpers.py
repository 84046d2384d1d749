import contextlib
import http.server
import importlib
import io
import json
import random
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import load_file

from model import GPT, Config
from nanopause.data.tokenizer import get_tokenizer
from nanopause.runs.checkpoint import open_checkpoint, save_checkpoint
from nanopause.runs.log import read_log

ROOT = Path(__file__).parent.parent
SHAPE = dict(n_layer=3, d_model=32, n_head=4, n_kv_head=2, head_dim=8, d_ffn=64, seq_len=32, window=5, full_every=2)
RUN = dict(steps=12, batch_tokens=192, warmup_steps=2, pause_start=0.5, eval_every=4, eval_tokens=300, save_every=0)
TINY = [f"--{key}={value}" for key, value in (SHAPE | RUN | {"device": "cpu"}).items()]
SENTENCE = "the cat sat on a mat and naïve 世界 dog ran far, 12345"
VARIANTS = {
    "control": {},
    "pause": dict(free_pause=True),
    "token": dict(free_pause=True, pause_from_token=True),
    "shared": dict(free_pause=True, shared_ffn=True),
    "window": dict(free_pause=True, pause_window=3),
    "split": dict(free_pause=True, state_layers=1),
    "all": dict(free_pause=True, shared_ffn=True, pause_window=3, pause_from_token=True),
}


def random_model(seed=0, **keys):
    """No gain is 1, no gate is 0 and the logits are far apart, so that nothing hides a fault."""
    torch.manual_seed(seed)
    model = GPT(Config(**SHAPE | keys))
    with torch.no_grad():
        for name, p in model.named_parameters():
            if p.ndim == 1 or "mix" in name or "embed" in name:
                p += 0.3 * torch.randn_like(p)
    return model


def save_model(model, folder, tokenizer=None):
    save_checkpoint(folder, 0, model, tokenizer or get_tokenizer("bytes"), {}, train={}, id="test")
    return folder


def prose(count, seed=0):
    rng, words = random.Random(seed), [*SENTENCE.split(), "home.\n"]
    return [" ".join(rng.choices(words, k=rng.randint(3, 20))) for _ in range(count)]


def write_jsonl(path, texts):
    path.write_text("".join(json.dumps(text if isinstance(text, dict) else {"text": text}) + "\n" for text in texts))
    return path


def call(script, *arguments, stdin=b""):
    """A script's main() in this process: its exit status, standard output and standard error."""
    out, err, status = io.StringIO(), io.StringIO(), 0
    main = importlib.import_module(script).main
    with (
        mock.patch.object(sys, "argv", [f"{script}.py", *map(str, arguments)]),
        mock.patch.object(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin))),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        try:
            main()
        except SystemExit as stop:
            status = stop.code
    return status, out.getvalue(), err.getvalue()


def run(script, *arguments, **keys):
    status, out, err = call(script, *arguments, **keys)
    assert status == 0, err
    return out


def said(script, *arguments):
    status, _, err = call(script, *arguments)
    assert status == 0, err
    return err


def run_json(script, *arguments, **keys):
    return [json.loads(line) for line in run(script, *arguments, "--json", **keys).splitlines()]


def refusal(script, *arguments):
    """The one line with which a script turns a user's mistake down."""
    status, _, err = call(script, *arguments)
    assert status == 2, err
    assert err.splitlines()[-1].startswith("error: ")
    return err.splitlines()[-1]


def spawn(*arguments, **keys):
    keys = dict(cwd=ROOT, text=True, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE) | keys
    return subprocess.Popen([sys.executable, *map(str, arguments)], **keys)


def finish(process, status=0):
    try:
        out, err = process.communicate(timeout=150)
    finally:
        process.terminate()
    assert status is None or process.returncode == status, err
    return out, err


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def torchrun(ranks, *arguments, port=None, **keys):
    place = ["--master_addr=127.0.0.1", f"--master_port={port or free_port()}", f"--nproc_per_node={ranks}"]
    return spawn("-m", "torch.distributed.run", *place, *arguments, **keys)


def wait_until(condition, process):
    deadline = time.monotonic() + 150
    while not condition():
        assert process.poll() is None, process.stderr and process.stderr.read()
        assert time.monotonic() < deadline
        time.sleep(0.02)


@contextlib.contextmanager
def serving(respond):
    """An HTTP server on loopback. `respond` maps a path to (status, headers, body)."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            status, headers, self.body = respond(self.path)
            self.send_response(status)
            for key, value in (headers | {"Content-Length": len(self.body)}).items():
                self.send_header(key, str(value))
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(self.body)

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def tensors(run, file="model"):
    return load_file(open_checkpoint(run).path / f"{file}.safetensors")


def untimed(run):
    return [{key: value for key, value in entry.items() if key != "seconds"} for entry in read_log(run)]


def assert_same_run(one, other):
    assert untimed(one) == untimed(other)
    for file in ("model", "optimizer"):
        torch.testing.assert_close(tensors(one, file), tensors(other, file), rtol=0, atol=0)


def assert_close_run(one, other):
    for mine, theirs in zip(untimed(one), untimed(other), strict=True):
        torch.testing.assert_close(mine, theirs, rtol=2e-4, atol=0)
    torch.testing.assert_close(tensors(one), tensors(other), rtol=0, atol=2e-4)
