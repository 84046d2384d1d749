import json
import math
import os
import pty
import sys
from contextlib import suppress

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import ROOT, assert_close_run, finish, random_model, refusal, run, said, spawn, tensors, untimed

import train
from model import GPT, Config
from nanopause.configurator import fill, parse_flags, read_configs
from nanopause.data.dataset import open_dataset
from nanopause.data.loader import Rows
from nanopause.devices import fast_path
from nanopause.devices.batches import micro_batch_sizes, micro_batches, training_batches
from nanopause.runs.checkpoint import open_checkpoint, saved_steps
from nanopause.runs.flops import flops_per_token
from nanopause.runs.log import read_log
from nanopause.runs.rehearsal import least_bytes
from train import Muon, Settings


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_muon_agrees_with_torchs(dtype):
    torch.manual_seed(0)
    start = [torch.randn(shape) for shape in [(48, 16), (48, 16), (16, 48), (24, 24)]]
    mine, theirs = ([p.clone().requires_grad_() for p in start] for _ in range(2))
    optimizers = Muon(mine, 0.02, 0.1, dtype), torch.optim.Muon(theirs, lr=0.02, weight_decay=0.1)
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
    costs = [flops_per_token(open_checkpoint(trained).config, pause) for pause in (False, True)]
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
    assert "val_loss" in read_log(tmp_path)[-1] and saved_steps(tmp_path) == [10, 13]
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
    forward, seen = GPT.forward, []

    def poisoned(self, *batch):
        loss = forward(self, *batch)
        seen.append(self)
        if len(read_log(tmp_path)) == 3 and poison == "gradient":
            self.norm.weight.grad.fill_(math.inf)
        return loss + math.inf if len(read_log(tmp_path)) == 3 and poison == "loss" else loss

    monkeypatch.setattr(GPT, "forward", poisoned)
    assert "lower lr" in refusal("train", *flags, f"--out={tmp_path}", "--save_every=1", "--keep=1")
    assert saved_steps(tmp_path) == [3]
    torch.testing.assert_close(dict(seen[-1].state_dict()), tensors(trained / "step_000003"), rtol=0, atol=0)


def limit_memory(monkeypatch, fits):
    """The pause runs out of memory once the optimizers have stepped, unless `fits(rows, recomputes)`."""
    forward = GPT.forward

    def limited(self, tokens, *more):
        recomputes = "forward" in vars(self.blocks[0])
        if self.config.free_pause and self.norm.weight.grad is not None and not fits(len(tokens), recomputes):
            raise torch.OutOfMemoryError("CUDA out of memory")
        return forward(self, tokens, *more)

    monkeypatch.setattr(GPT, "forward", limited)


@pytest.mark.parametrize(
    ("fits", "using"),
    [(lambda rows, _: rows < 3, "micro_batch=2, and"), (lambda _, recomputes: recomputes, "micro_batch=1 with recomp")],
)
def test_a_step_that_does_not_fit_is_made_to_fit_with_the_same_batch(
    trained, flags, tmp_path, monkeypatch, fits, using
):
    limit_memory(monkeypatch, fits)
    assert said("train", *flags, f"--out={tmp_path}").count(f"does not fit in memory: using {using}") == 1
    assert_close_run(tmp_path, trained)


def test_if_nothing_fits_it_says_how_much_it_needs_before_the_first_step(flags, tmp_path, monkeypatch):
    limit_memory(monkeypatch, lambda *_: False)
    assert "GiB" in refusal("train", *flags, f"--out={tmp_path}") and not read_log(tmp_path)
    big = fill(Config, read_configs(["config/paper_1b.py"], Config, Settings) | {"free_pause": True})
    assert 13 < least_bytes(big, torch.bfloat16) / 2**30 < 19.4  # the whole peak, with the head and Muon's scratch


def test_a_step_waits_for_the_device_once_and_leaves_the_gradients_in_place(flags, monkeypatch):
    settings, config, data = train.configure(parse_flags(None, Config, Settings, argv=flags)[1])
    model = GPT(config)
    optimizers, waits = train.make_optimizers(model, settings), []
    first, second = training_batches(data, model, range(2), 192, 2, 0)
    train.take_step(model, optimizers, first, 1.0)
    places = [p.grad.data_ptr() for p in model.parameters()]
    for name in ("item", "tolist", "cpu", "__bool__", "__float__", "__int__"):
        original = getattr(torch.Tensor, name)
        monkeypatch.setattr(
            torch.Tensor, name, lambda x, name=name, original=original: waits.append(name) or original(x)
        )
    train.take_step(model, optimizers, second, 1.0)
    assert waits == ["tolist"] and places == [p.grad.data_ptr() for p in model.parameters()]


def test_targets_that_are_not_scored_weigh_nothing_however_the_batch_is_split():
    model, rng = random_model(), np.random.default_rng(0)
    inputs, targets = rng.integers(257, size=(2, 6, 32))
    targets[:2], targets[3, 5:] = -1, -1
    expected = F.cross_entropy(model(torch.from_numpy(inputs)).mT, torch.from_numpy(targets), ignore_index=-1)
    for size in (1, 2, 6):
        batches = micro_batches(Rows(inputs, targets, inputs < 0), size, torch.device("cpu"))
        assert train.take_step(model, [], batches, 1.0)[0] == pytest.approx(expected.item())
    nothing = micro_batches(Rows(inputs, targets * 0 - 1, inputs < 0), 3, torch.device("cpu"))
    assert train.take_step(model, [], nothing, 1.0) == (0, 0, False)


@pytest.mark.parametrize(("bf16", "precision"), [(True, "bf16"), (False, "fp32")])
def test_a_long_run_on_a_cpu_is_compiled_and_keeps_its_choice(flags, tmp_path, monkeypatch, bf16, precision):
    def chosen(*more):
        settings = train.configure(parse_flags(None, Config, Settings, argv=[*flags, *more])[1])[0]
        return settings.precision, settings.compile

    monkeypatch.setattr(fast_path, "has_bf16", lambda device: bf16)
    assert chosen() == chosen("--steps=1e8", "--compile=False") == ("fp32", False)
    assert chosen("--steps=1e8") == (precision, True)
    run("train", *flags, f"--out={tmp_path / 'short'}")
    monkeypatch.setattr(fast_path, "REPAYS_COMPILING", 0)
    assert chosen(f"--out={tmp_path / 'short'}") == ("fp32", False)
    assert chosen(f"--out={tmp_path / 'long'}", f"--resume_from={tmp_path / 'short'}", "--steps=24") == ("fp32", False)


def test_without_a_compiler_it_says_so_and_runs_eagerly(trained, flags, tmp_path):
    env = os.environ | dict(CXX=str(tmp_path / "none"), TORCHINDUCTOR_CACHE_DIR=str(tmp_path / "cache"))
    _, err = finish(spawn("train.py", *flags, "--compile", f"--out={tmp_path / 'run'}", env=env))
    assert (
        err.count("needs a C++ compiler") == 1 and open_checkpoint(tmp_path / "run").facts["train"]["compile"] is False
    )
    assert untimed(tmp_path / "run") == untimed(trained)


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


@pytest.mark.parametrize("text", ["-", "--", "-x y", "--no such flag", "a=b", "out=x", "-1e-3", "", "-h", "--help"])
def test_any_text_can_be_a_value(text):
    assert parse_flags(None, Settings, argv=["--wandb", text, "--recompute", "a.py"]) == (
        ["a.py"],
        dict(wandb=text, recompute=True),
    )


def test_a_tilde_is_the_home_folder_in_paths_only(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "mine.py").write_text("data = '~/set'")
    assert read_configs(["~/mine.py"], Settings) == dict(data=str(tmp_path / "set"))
    values = parse_flags(None, Settings, argv=["--out=~/x", "--init-from=~", "--wandb=~"])[1]
    assert values == dict(out=str(tmp_path / "x"), init_from=str(tmp_path), wandb="~")


@pytest.mark.parametrize("count", [3, 30_000])
def test_a_data_file_is_no_config(tmp_path, count):
    (tmp_path / "a.jsonl").write_text('{"text": "some"}\n' * count)
    assert "not a config file" in refusal("train", tmp_path / "a.jsonl")


def test_later_config_files_win_and_a_misspelt_key_is_named(tmp_path):
    path = tmp_path / "my config.py"
    path.write_bytes(b"\xef\xbb\xbfimport math\r\n_half = 0.5\r\npause_start = _half\r\nsteps = math.floor(9.5)\r\n")
    assert read_configs(["config/control.py", str(path)], Settings) == dict(pause_start=0.5, steps=9)
    path.write_text("setps = 3")
    assert "my config.py: unknown key setps: did you mean steps" in refusal("train", path)


@pytest.mark.parametrize("path", sorted(ROOT.glob("config/*.py")), ids=lambda path: path.name)
def test_every_shipped_config_is_valid(path):
    values = read_configs([str(path)], Config, Settings)
    settings = fill(Settings, values)
    assert micro_batch_sizes(settings.batch_tokens, fill(Config, values).seq_len, settings.micro_batch)


def test_wandb_continues_the_same_run(flags, tmp_path):
    for stop in ("--max_minutes=1e-9", "--max_minutes=None"):
        run("train", *flags, f"--out={tmp_path}", "--wandb=test", stop)
    files = list(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    assert {path.name for path in files} == {f"run-{open_checkpoint(tmp_path).facts['id']}.wandb"}
    assert any(b"val_bpb" in path.read_bytes() for path in files)
