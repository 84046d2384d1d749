"""What a run needs beside its weights to go on exactly: the state of any optimizer, buffers, and the random state.

State goes by the parameter's name, so it outlives the switch, at which the model and its optimizers are made anew.
"""

import hashlib
import random
from collections import deque
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves, tree_map_only

from nanopause.errors import UserError, say
from nanopause.runs.tensors import Tensors

TrainingState = dict[str, Any]  # "optimizers", as `optimizer_state` gives them, and "buffers"
PLAIN = (type(None), bool, int, float, str)

# An optimizer's attributes and groups as it was made. Only what training has changed since is saved, so that the
# hyperparameters always come from the code and the settings.
AS_MADE: WeakKeyDictionary[Optimizer, list[dict[str, Any]]] = WeakKeyDictionary()


def reseed(*words: object) -> None:
    """The random state is a function of the seed and the step, so no checkpoint depends on the number of ranks."""
    seed = int.from_bytes(hashlib.blake2b(repr(words).encode(), digest_size=4).digest(), "little")
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)
    elif torch.mps.is_available():
        torch.mps.manual_seed(seed)


def plain_entries(entries: dict[str, Any]) -> dict[str, Any]:
    """Numbers and tensors, and not parameters, types or functions."""
    left_out = ("lr", "initial_lr", "state", "param_groups", "defaults")
    return {
        key: value
        for key, value in entries.items()
        if key not in left_out and key[0] != "_" and all(type(x) in (*PLAIN, Tensor) for x in tree_leaves(value))
    }


def as_made(optimizer: Optimizer) -> list[dict[str, Any]]:
    return [plain_entries(entries) for entries in (vars(optimizer), *optimizer.param_groups)]


def changed_since(made: dict[str, Any], now: dict[str, Any]) -> dict[str, Any]:
    def is_constant(value: Any) -> bool:
        return isinstance(value, PLAIN) or (isinstance(value, tuple) and all(map(is_constant, value)))

    entries = plain_entries(now).items()
    return {key: value for key, value in entries if not (is_constant(value) and key in made and made[key] == value)}


def optimizer_state(optimizer: Optimizer, names: dict[Tensor, str]) -> dict[str, Any]:
    content = dict(optimizer.state_dict())
    state, groups = content.pop("state"), content.pop("param_groups")
    name_at = dict(enumerate(names[p] for group in optimizer.param_groups for p in group["params"]))
    attributes, *made = AS_MADE.setdefault(optimizer, as_made(optimizer))
    return dict(
        kind=type(optimizer).__name__,
        state={name_at.get(index, index): values for index, values in state.items()},
        groups=[
            changed_since(before, group) | {"params": [name_at[index] for index in group["params"]]}
            for before, group in zip(made, groups, strict=True)
        ],
        attributes=changed_since(attributes, vars(optimizer)),
        extra=content,  # what its own state_dict adds
    )


def training_state(model: nn.Module, optimizers: list[Optimizer]) -> TrainingState:
    """It shares the live tensors."""
    names: dict[Tensor, str] = {p: name for name, p in model.named_parameters()}
    with_weights = model.state_dict().keys()
    buffers = {name: buffer for name, buffer in model.named_buffers() if name not in with_weights}
    return dict(optimizers=[optimizer_state(optimizer, names) for optimizer in optimizers], buffers=buffers)


def restore_optimizer(optimizer: Optimizer, names: dict[Tensor, str], saved: dict[str, Any]) -> None:
    params = [p for group in optimizer.param_groups for p in group["params"]]
    index_of, device = {names[p]: index for index, p in enumerate(params)}, params[0].device
    saved = saved | tree_map_only(Tensor, lambda x: x.to(device), {k: saved[k] for k in ("groups", "attributes")})
    content = optimizer.state_dict()
    state = {index_of[name]: values for name, values in saved["state"].items() if name in index_of}
    shared = {key: value for key, value in saved["state"].items() if key not in names.values()}  # of no parameter
    for group in content["param_groups"]:
        for old in saved["groups"]:
            if any(index_of.get(name) in group["params"] for name in old["params"]):
                group |= old | {"params": group["params"]}
    optimizer.load_state_dict(content | saved["extra"] | {"state": content["state"] | state | shared})
    vars(optimizer).update(saved["attributes"])

    # torch's loader casts every tensor to its parameter's dtype and garbles strings, so take only its devices.
    if type(optimizer).load_state_dict is Optimizer.load_state_dict:
        for index, values in state.items():
            loaded = optimizer.state[params[index]]
            for key, value in values.items():
                place = loaded[key].device if isinstance(value, Tensor) else device
                loaded[key] = tree_map_only(Tensor, lambda x, place=place: x.to(place), value)  # type: ignore[misc]


def restore_state(model: nn.Module, optimizers: list[Optimizer], state: TrainingState) -> None:
    """Give new optimizers the state that there is for their parameters, which is taken out of `state`."""
    names: dict[Tensor, str] = {p: name for name, p in model.named_parameters()}
    unclaimed = state.pop("optimizers", [])
    for optimizer in optimizers:
        AS_MADE[optimizer] = as_made(optimizer)
        mine = {names[p] for group in optimizer.param_groups for p in group["params"]}
        for index, saved in enumerate(unclaimed):
            theirs = {name for group in saved["groups"] for name in group["params"]}
            if saved["kind"] == type(optimizer).__name__ and mine & theirs:
                restore_optimizer(optimizer, names, unclaimed.pop(index))
                break
    for saved in unclaimed:
        say(f"this code has no {saved['kind']} for the checkpoint's state of one, so its optimizer starts afresh")
    buffers = dict(model.named_buffers())
    for name, buffer in state.pop("buffers", {}).items():
        if name in buffers and buffers[name].shape == buffer.shape:
            buffers[name].copy_(buffer)


def pack(value: Any, name: str, tensors: Tensors) -> Any:
    """`value` as JSON, with its tensors put into `tensors`. A parameter's are named as in `embed.weight.exp_avg`."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, PLAIN):
        return value
    if type(value) in (Tensor, nn.Parameter):
        while name in tensors:  # two optimizers share a parameter
            name += "'"
        tensors[name] = value
        return {"tensor": name}
    if isinstance(value, dict):
        prefix = "" if name.endswith(".state") and name.count(".") == 3 else f"{name}."
        return {"dict": [[pack(k, name, tensors), pack(v, f"{prefix}{k}", tensors)] for k, v in value.items()]}
    if isinstance(value, list | tuple | deque):
        items = [pack(item, f"{name}.{index}", tensors) for index, item in enumerate(value)]
        if isinstance(value, deque):
            return {"deque": items, "maxlen": value.maxlen}
        return items if isinstance(value, list) else {"tuple": items}
    raise UserError(f"cannot save the optimizer's {name}, a {type(value).__name__}: keep state in tensors and numbers")


def unpack(value: Any, tensors: Tensors) -> Any:
    if isinstance(value, list):
        return [unpack(item, tensors) for item in value]
    if not isinstance(value, dict):
        return value
    if "tensor" in value:
        return tensors[value["tensor"]]
    if "dict" in value:
        return dict(unpack(value["dict"], tensors))
    if "deque" in value:
        return deque(unpack(value["deque"], tensors), value["maxlen"])
    return tuple(unpack(value["tuple"], tensors))


def format_1_state(tensors: Tensors) -> TrainingState:
    """Format 1 has only the tensors: a `momentum` is Muon's, and all else is AdamW's."""
    states: dict[str, dict[str, Any]] = {"Muon": {}, "AdamW": {}}
    for full_name, tensor in tensors.items():
        name, _, key = full_name.rpartition(".")
        states["Muon" if key == "momentum" else "AdamW"].setdefault(name, {})[key] = tensor
    optimizers = [
        dict(kind=kind, state=state, groups=[{"params": list(state)}], attributes={}, extra={})
        for kind, state in states.items()
    ]
    return dict(optimizers=optimizers, buffers={})
