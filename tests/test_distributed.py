"""Real torchrun jobs, on gloo over loopback."""

import json
import shutil
import signal

import pytest
import torch
from helpers import assert_close_run, assert_same_run, finish, free_port, run, run_json, tensors, torchrun, wait_until

from nanopause.runs.checkpoint import saved_steps
from nanopause.runs.log import read_log

# train.py, but in the first attempt rank 1 dies after five steps.
DIES = """
import os, signal, train
step = train.take_step
def dying(*arguments):
    if arguments[-1] == (0, 5) and (os.environ["RANK"], os.environ["TORCHELASTIC_RESTART_COUNT"]) == ("1", "0"):
        os.kill(os.getpid(), signal.SIGKILL)
    return step(*arguments)
train.take_step = dying
train.main()
"""


def test_a_dead_rank_ends_the_job_and_a_restart_carries_on_bit_for_bit(trained, flags, tmp_path):
    """With three ranks the order of a sum matters, and two of them have no validation batch."""
    (tmp_path / "dies.py").write_text("import sys; sys.path.insert(0, '.')" + DIES)
    finish(torchrun(3, "train.py", *flags, "--eval_tokens=40", f"--out={tmp_path / 'whole'}"))
    arguments = [*flags, "--eval_tokens=40", "--save_every=2", f"--out={tmp_path / 'broken'}"]
    assert json.loads((tmp_path / "whole/run.json").read_text())["environment"]["ranks"] == 3
    torch.testing.assert_close(tensors(tmp_path / "whole"), tensors(trained), rtol=0, atol=2e-4)
    _, err = finish(torchrun(3, "--max-restarts=1", tmp_path / "dies.py", *arguments))
    assert "resuming from" in err
    assert_same_run(tmp_path / "broken", tmp_path / "whole")

    # One process takes over the checkpoint of three.
    shutil.rmtree(tmp_path / "broken/step_000012")
    run("train", *arguments)
    assert_close_run(tmp_path / "broken", tmp_path / "whole")


def test_sigterm_to_torchrun_saves_and_ends_every_rank(flags, tmp_path):
    agent = torchrun(2, "train.py", *flags, "--steps=100000", f"--out={tmp_path}")
    wait_until(lambda: read_log(tmp_path), agent)
    agent.send_signal(signal.SIGTERM)
    _, err = finish(agent, status=1)
    assert (
        saved_steps(tmp_path) == [read_log(tmp_path)[-1]["step"]]
        and "stopped and saved" in err
        and "SIGKILL" not in err
    )


# train.py, but rank 1 fits only small micro-batches and fails in its third step, while rank 0 hangs as under NCCL.
FAILS = """
import os, time, torch, model, train
forward, step = model.GPT.forward, train.take_step
def limited(self, tokens, *more):
    if os.environ["RANK"] == "1" and len(tokens) > 1:
        raise torch.OutOfMemoryError("CUDA out of memory")
    return forward(self, tokens, *more)
def failing(*arguments):
    if arguments[-1] == (0, 2):
        time.sleep(1000) if os.environ["RANK"] == "0" else {}["a bug of one rank"]
    return step(*arguments)
model.GPT.forward, train.take_step = limited, failing
train.main()
"""


def test_ranks_agree_on_what_fits_and_an_error_on_one_node_ends_the_other_with_its_message(flags, tmp_path):
    (tmp_path / "fails.py").write_text("import sys; sys.path.insert(0, '.')" + FAILS)
    port, arguments = free_port(), [tmp_path / "fails.py", *flags, "--save_at=1", f"--out={tmp_path / 'run'}"]
    agents = [torchrun(1, "--nnodes=2", f"--node_rank={node}", *arguments, port=port) for node in (0, 1)]
    first, second = (finish(agent, status=1)[1] for agent in agents)
    assert "using micro_batch=1" in first and saved_steps(tmp_path / "run") == [1]
    assert "error: rank 1: KeyError: 'a bug of one rank'" in first and "Traceback" in second


def test_compare_and_eval_under_torchrun(flags, tmp_path):
    arguments = [*flags, "--steps=4", "--schedules=0.5", "--with_shared_ffn=False", f"--out={tmp_path}"]
    out, _ = finish(torchrun(2, "compare.py", *arguments))
    assert "| switch_50 " in out and out.count((tmp_path / "report.md").read_text().strip()) == 1
    out, _ = finish(torchrun(2, "eval.py", tmp_path / "switch_50_seed0", "--micro_batch=2", "--device=cpu", "--json"))
    assert json.loads(out) == pytest.approx(run_json("eval", tmp_path / "switch_50_seed0", "--device=cpu")[0])
