import json
import math
import os
import pty
import sys
from contextlib import suppress

import numpy as np
import pytest
import torch
from helpers import ROOT, assert_close_run, finish, refusal, run, said, spawn, tensors, untimed

import train
from model import Config
from nanopause.configurator import fill, parse_flags, read_configs
from nanopause.data.dataset import open_dataset
from nanopause.runs.checkpoint import open_checkpoint, saved_steps
from nanopause.runs.folder import read_log
from train import Muon, Settings


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_muon_agrees_with_torchs(dtype):
    torch.manual_seed(0)
    start = [torch.randn(shape) for shape in [(48, 16), (48, 16), (16, 48), (24, 24)]]
    mine, theirs = ([p.clone().requires_grad_() for p in start] for _ in range(2))
    optimizers = Muon(mine, 0.02, 0.1, dtype), torch.optim.Muon(theirs, lr=0.02, weight_decay=0.1)
    for p in mine:
        optimizers[0].state[p]["momentum"] = torch.zeros_like(p)
    for _ in range(4):
        for p, q in zip(mine, theirs, strict=True):
            p.grad = torch.randn_like(p)
            q.grad = p.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    for p, q, first in zip(mine, theirs, start, strict=True):
        assert (p - q).norm() / (q - first).norm() < 0.03


def test_the_schedule():
    settings = Settings(steps=1000, warmup_steps=200, pause_start=0.425)
    scales = [settings.lr_scale(step) for step in (0, 99, 199, 749, 874, 999)]
    assert scales == pytest.approx([0.005, 0.5, 1, 1, 0.55, 0.1])
    assert [settings.paused(step) for step in (424, 425)] == [False, True]


def test_a_run_records_itself(trained):
    log, facts = read_log(trained), json.loads((trained / "run.json").read_text())
    assert [entry["step"] for entry in log] == list(range(1, 13))
    assert [entry["free_pause"] for entry in log] == [False] * 6 + [True] * 6
    assert [entry["step"] for entry in log if "val_bpb" in entry] == [4, 8, 12]
    costs = [open_checkpoint(trained / name).config.flops_per_token() for name in ("step_000006", "step_000012")]
    assert log[-1]["flops"] == pytest.approx(6 * 192 * sum(costs)) and log[-1]["tokens"] == 12 * 192
    assert facts["environment"]["versions"]["torch"] in torch.__version__ and "cpu" in facts["environment"]["device"]
    assert saved_steps(trained) == [3, 6, 9, 12]


def test_a_phased_run_is_its_control_up_to_the_switch(trained, flags, tmp_path):
    run("train", *flags, f"--out={tmp_path}", "--pause_start=1", "--save_at=6")
    assert untimed(tmp_path)[:6] == untimed(trained)[:6] and untimed(tmp_path)[6]["loss"] != untimed(trained)[6]["loss"]
    torch.testing.assert_close(tensors(tmp_path / "step_000006"), tensors(trained / "step_000006"), rtol=0, atol=0)
    assert not open_checkpoint(trained / "step_000006").config.free_pause
    state = tensors(trained, "optimizer")
    assert (state["embed.weight.step"], state["predict_embedding.step"]) == (12, 6)


@pytest.mark.parametrize("micro_batch", [1, 4])
def test_gradients_do_not_depend_on_how_the_batch_is_split(trained, flags, tmp_path, micro_batch):
    run("train", *flags, f"--out={tmp_path}", f"--micro_batch={micro_batch}", "--recompute")
    assert_close_run(tmp_path, trained)


def test_the_last_step_is_evaluated_and_saved_and_the_plan_is_said(flags, data, tmp_path):
    epochs = 13 * 6 / ((len(open_dataset(data).train) - 1) // 32)
    text = said("train", *flags, f"--out={tmp_path}", "--steps=13", "--save_every=5", "--keep=1")
    assert "val_loss" in read_log(tmp_path)[-1] and saved_steps(tmp_path) == [13]
    assert (
        epochs > 1.3
        and f"{epochs:.2f} epochs" in text
        and "times the control's" in text
        and "parameters" in text
        and "\r" not in text
    )


def test_a_terminal_gets_a_bar(flags, tmp_path):
    ours, theirs = pty.openpty()
    code = "import sys, termios, train; termios.tcsetwinsize(2, (24, 140)); train.main()"
    process = spawn("-c", code, *flags, f"--out={tmp_path}", stderr=theirs)
    os.close(theirs)
    shown = b""
    with suppress(OSError):
        while part := os.read(ours, 4096):
            shown += part
    finish(process)
    assert b"100%|" in shown and b"pause" in shown and b"tokens/s" in shown and b" left" in shown


def test_checkpoints_are_alike_in_every_precision(trained, flags, tmp_path):
    layouts = []
    for precision in ("fp32", "bf16", "fp8", "mxfp8"):
        run("train", *flags, "--head_dim=16", "--steps=2", f"--precision={precision}", f"--out={tmp_path / precision}")
        layouts.append({name: (t.shape, t.dtype) for name, t in tensors(tmp_path / precision).items()})
    assert all(layout == layouts[0] for layout in layouts)
    assert {"embed.weight", "predict_embedding", "blocks.2.attn.q_norm.weight", "blocks.0.ffn.up.weight"} < {
        *layouts[0]
    }


@pytest.mark.parametrize("poison", ["loss", "gradient"])
def test_a_value_that_is_not_finite_stops_before_the_weights(trained, flags, tmp_path, monkeypatch, poison):
    gradients, seen = train.Learner.gradients, []

    def poisoned(self, batches):
        loss = gradients(self, batches)
        seen.append(self.model)
        if len(read_log(tmp_path)) == 3:
            (loss if poison == "loss" else self.model.norm.weight.grad).fill_(math.inf)
        return loss

    monkeypatch.setattr(train.Learner, "gradients", poisoned)
    assert "lower lr" in refusal("train", *flags, f"--out={tmp_path}", "--save_every=1", "--keep=1")
    assert saved_steps(tmp_path) == [3]
    torch.testing.assert_close(dict(seen[-1].state_dict()), tensors(trained / "step_000003"), rtol=0, atol=0)


def test_a_second_phase_that_does_not_fit_fails_before_the_first_step(flags, tmp_path, monkeypatch):
    gradients = train.Learner.gradients

    def limited(self, batches):
        if self.model.config.free_pause:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return gradients(self, batches)

    monkeypatch.setattr(train.Learner, "gradients", limited)
    message = refusal("train", *flags, f"--out={tmp_path}")
    assert "--micro_batch" in message and "--recompute" in message and not read_log(tmp_path)


def test_a_step_waits_for_the_device_once(flags, monkeypatch):
    settings, config, data = train.configure(parse_flags(None, Config, Settings, argv=[*flags, "--micro_batch=2"])[1])
    learner = train.Learner(train.GPT(config), {}, settings, train.Runtime(settings, config))
    batches, waits = next(train.batches_from(0, settings, 32, data, torch.device("cpu"))), []
    for name in ("item", "tolist", "cpu", "__bool__", "__float__", "__int__"):
        original = getattr(torch.Tensor, name)
        monkeypatch.setattr(
            torch.Tensor, name, lambda x, name=name, original=original: waits.append(name) or original(x)
        )
    learner.step(batches, 1.0, lambda: False)
    assert waits == ["tolist"]


def test_the_demo_beats_a_bigram_model(tmp_path, monkeypatch):
    """On half of the demo's steps and half its batch, which only makes that harder."""
    monkeypatch.chdir(tmp_path)
    run("prepare")
    run("train", "config/demo.py", "--steps=100", "--batch_tokens=2048", "--eval_tokens=16384", "--device=cpu")
    data = open_dataset("data/stdlib")
    tokens, val = data.train.read(0, len(data.train)), data.val.read(0, 16_385)
    counts = np.bincount(tokens[:-1] * 257 + tokens[1:], minlength=257**2).reshape(257, 257) + 0.01
    bigram = -np.log(counts / counts.sum(1, keepdims=True))[val[:-1], val[1:]].mean()
    assert read_log(tmp_path / "out/demo")[-1]["val_loss"] < bigram - 0.05


@pytest.mark.parametrize(
    ("flag", "expected"),
    [
        ("--n_layers=2", "did you mean n_layer"),
        ("--steps=ten", "steps must be a whole number"),
        ("--steps=1.5", "steps must be a whole number"),
        ("--lr=nan", "lr must be a number"),
        ("--steps", "--steps needs a value"),
        ("steps=3", "--steps=3"),
        ("--qk_norm=maybe", "True or False"),
        ("--precision=fp4", "one of auto, fp32"),
        ("--n_head=3", "multiple of n_kv_head"),
        ("--head_dim=6", "must be even"),
        ("--n_layer=0", "n_layer must be above 0"),
        ("--pause_start=42", "pause_start must be 0 to 1"),
        ("--free_pause=True", "--pause_start=0"),
        ("--batch_tokens=100", "such as 128"),
        ("--data=nowhere", "python prepare.py"),
        ("--device=tpu", "--device="),
        ("--attention=varlen", "--attention=auto"),
        ("--precision=fp8", "divide by 32"),
        ("config/nothing.py", "no config file"),
    ],
)
def test_bad_input_gets_one_line_with_the_fix(flags, tmp_path, flag, expected):
    assert expected in refusal("train", *flags, f"--out={tmp_path}", flag)
    assert not read_log(tmp_path)


def test_a_missing_extra_names_its_install_command(flags, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert 'pip install ".[wandb]"' in refusal("train", *flags, f"--out={tmp_path}", "--wandb=project")


def test_an_indivisible_batch_lists_the_rank_counts_that_work(flags, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert "one of 1, 2, 3, 6" in refusal("train", *flags)


def test_flags_parse_by_declared_type_in_both_forms():
    argv = [
        "--max_minutes",
        "1.5",
        "a.py",
        "--out=007",
        "--save_at",
        "[1, 2]",
        "--steps=1e3",
        "--compile",
        "False",
        "--recompute",
    ]
    values = dict(max_minutes=1.5, out="007", save_at=[1, 2], steps=1000, compile=False, recompute=True)
    assert parse_flags(None, Settings, argv=argv) == (["a.py"], values)


def test_a_value_may_look_like_a_key():
    assert parse_flags(None, Settings, argv=["--data", "./data", "--out", "out"])[1] == dict(data="./data", out="out")


def test_later_config_files_win_and_a_misspelt_key_is_named(tmp_path):
    path = tmp_path / "my config.py"
    path.write_bytes(b"\xef\xbb\xbfimport math\r\n_half = 0.5\r\npause_start = _half\r\nsteps = math.floor(9.5)\r\n")
    assert read_configs(["config/control.py", str(path)], Settings) == dict(pause_start=0.5, steps=9)
    path.write_text("setps = 3")
    assert "my config.py: unknown key setps: did you mean steps" in refusal("train", path)


@pytest.mark.parametrize("path", sorted(ROOT.glob("config/*.py")), ids=lambda path: path.name)
def test_every_shipped_config_is_valid(path):
    values = read_configs([str(path)], Config, Settings)
    assert train.micro_batch_size(fill(Settings, values), fill(Config, values).seq_len) > 0


def test_wandb_continues_the_same_run(flags, tmp_path):
    for stop in ("--max_minutes=1e-9", "--max_minutes=None"):
        run("train", *flags, f"--out={tmp_path}", "--wandb=test", stop)
    files = list(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    assert {path.name for path in files} == {f"run-{open_checkpoint(tmp_path).facts['id']}.wandb"}
    assert any(b"val_bpb" in path.read_bytes() for path in files)
