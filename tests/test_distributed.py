"""Real torchrun jobs, on gloo over loopback."""

import json
import shutil
import signal

import pytest
from helpers import assert_close_run, assert_same_run, finish, free_port, run, run_json, torchrun, wait_until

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


def test_two_nodes_equal_one_process_through_the_switch(trained, flags, tmp_path):
    port, arguments = free_port(), ["train.py", *flags, "--micro_batch=1", f"--out={tmp_path}"]
    for agent in [torchrun(1, "--nnodes=2", f"--node_rank={node}", *arguments, port=port) for node in (0, 1)]:
        finish(agent)
    assert_close_run(tmp_path, trained)
    assert json.loads((tmp_path / "run.json").read_text())["environment"]["ranks"] == 2


def test_a_dead_rank_ends_the_job_and_a_restart_carries_on_bit_for_bit(trained, flags, tmp_path):
    """With three ranks the order of a sum matters, and two of them have no validation batch."""
    (tmp_path / "dies.py").write_text("import sys; sys.path.insert(0, '.')" + DIES)
    finish(torchrun(3, "train.py", *flags, "--eval_tokens=40", f"--out={tmp_path / 'whole'}"))
    arguments = [*flags, "--eval_tokens=40", "--save_every=2", f"--out={tmp_path / 'broken'}"]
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
    _, err = finish(agent, status=None)
    assert (
        saved_steps(tmp_path) == [read_log(tmp_path)[-1]["step"]]
        and "stopped and saved" in err
        and "SIGKILL" not in err
    )


def test_a_diverging_run_stops_on_every_rank(flags, tmp_path):
    _, err = finish(torchrun(2, "train.py", *flags, "--adam_lr=1e30", "--save_at=1", f"--out={tmp_path}"), status=1)
    assert "lower lr" in err and saved_steps(tmp_path) == [1]


def test_compare_and_eval_under_torchrun(flags, tmp_path):
    arguments = [*flags, "--steps=4", "--schedules=0.5", "--with_shared_ffn=False", f"--out={tmp_path}"]
    out, _ = finish(torchrun(2, "compare.py", *arguments))
    assert out.count("| switch_50 ") == 1
    out, _ = finish(torchrun(2, "eval.py", tmp_path / "switch_50_seed0", "--micro_batch=2", "--device=cpu", "--json"))
    assert json.loads(out) == pytest.approx(run_json("eval", tmp_path / "switch_50_seed0", "--device=cpu")[0])
