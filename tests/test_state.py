"""Any optimizer resumes exactly, through a checkpoint and the switch."""

from collections import deque
from dataclasses import replace

import pytest
import torch
from helpers import random_model

from model import GPT
from nanopause.data.tokenizer import get_tokenizer
from nanopause.errors import UserError
from nanopause.runs.checkpoint import open_checkpoint, save_checkpoint
from nanopause.runs.state import pack, restore_state, training_state


class Odd(torch.optim.Optimizer):
    """It keeps state in every place and form that optimizers in the wild do."""

    def __init__(self, params):
        super().__init__(params, dict(lr=0.01, d=1.0, betas=(0.5, 0.5)))
        self.calls = 0

    @torch.no_grad()
    def step(self):
        self.calls += 1
        self.state["shared"]["norm"] = self.state["shared"].get("norm", 1.0) * 1.1
        for group in self.param_groups:
            group["d"] *= 0.9
            for p in group["params"]:
                state = self.state[p]
                if not state:
                    state |= dict(mean=torch.zeros_like(p).bfloat16(), count=torch.tensor(2**40), mode="up")
                    state |= dict(past=deque(maxlen=2), nested={1: (None, [p.clone()])})
                state["mean"].lerp_(p.grad.bfloat16(), group["betas"][0])
                state["past"].append(p.grad.clone())
                state["count"] += 1
                state["mode"] = {"up": "down", "down": "up"}[state["mode"]]
                direction = state["mean"] + sum(state["past"]) + 0.1 * state["nested"][1][1][0]
                rate = group["lr"] * group["d"] * self.state["shared"]["norm"] / self.calls
                p -= rate * (1 + state["count"] % 3) * len(state["mode"]) * direction


KINDS = ["Adafactor", "Adagrad", "Adamax", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop"]
MAKERS = {name: lambda ps, name=name: [getattr(torch.optim, name)(ps)] for name in KINDS}
MAKERS["no state"] = lambda ps: [torch.optim.SGD(ps, 0.1)]
MAKERS["two on one tensor"] = lambda ps: [
    torch.optim.Adam(ps, amsgrad=True),
    torch.optim.Adam(ps[:3], betas=(0.1, 0.2)),
]
MAKERS["odd"] = lambda ps: [Odd([{"params": ps[:4], "d": 2.0}, {"params": ps[4:]}])]


def steps(model, optimizers, count):
    tokens = torch.arange(16).view(2, 8)
    for _ in range(count):
        model.zero_grad()
        model(tokens, tokens.flip(1)).backward()
        for optimizer in optimizers:
            optimizer.step()


def started(model, make, state):
    optimizers = make(list(model.parameters()))
    restore_state(model, optimizers, state)
    return model, optimizers


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_any_optimizer_goes_on_exactly(tmp_path, make):
    straight, broken = (started(random_model(n_layer=1), make, {}) for _ in range(2))
    steps(*straight, 6)
    for step in (3, 6):
        steps(*broken, 3)
        save_checkpoint(tmp_path, step, broken[0], get_tokenizer("bytes"), training_state(*broken))
        broken = started(open_checkpoint(tmp_path).model(), make, open_checkpoint(tmp_path).training_state())
    torch.testing.assert_close(broken[0].state_dict(), straight[0].state_dict(), rtol=0, atol=0)


def test_hyperparameters_come_from_the_code_and_a_new_tensor_starts_afresh():
    model, optimizers = started(random_model(n_layer=1), lambda ps: [torch.optim.Adam(ps)], {})
    steps(model, optimizers, 2)
    paused = GPT(replace(model.config, free_pause=True))
    _, (adam,) = started(paused, lambda ps: [torch.optim.Adam(ps, betas=(0.1, 0.2))], training_state(model, optimizers))
    steps(paused, [adam], 1)
    assert adam.param_groups[0]["betas"] == (0.1, 0.2)
    assert [adam.state[p]["step"] for p in (paused.embed.weight, paused.predict_embedding)] == [3, 1]


def test_another_optimizer_starts_afresh_and_says_so(capsys):
    model, optimizers = started(random_model(n_layer=1), MAKERS["NAdam"], {})
    steps(model, optimizers, 1)
    _, (other,) = started(model, MAKERS["RMSprop"], training_state(model, optimizers))
    assert not other.state and "no NAdam" in capsys.readouterr().err


def test_state_that_cannot_be_saved_is_named():
    with pytest.raises(UserError, match="trick, a function"):
        pack({"trick": lambda: 0}, "", {})
