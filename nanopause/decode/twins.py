"""Whether a model is the one that the hand-written twins compute, and a copy in which its leaves can be swapped."""

import copy
import inspect
from typing import TypeVar

from torch import nn

from nanopause import source
from nanopause.devices.fast_path import in_fp32, recomputed
from nanopause.model import GPT

M = TypeVar("M", bound=nn.Module)


def shallow_copy(module: M) -> M:
    """New modules on the same parameters, buffers and hooks, without what training has wrapped around them."""
    other = copy.copy(module)
    other._modules = {name: child if child is None else shallow_copy(child) for name, child in module._modules.items()}
    other._compiled_call_impl = None  # it would call the original
    vars(other).pop("losses", None)
    if getattr(vars(other).get("forward"), "func", None) in (recomputed, in_fp32):
        del vars(other)["forward"]
    return other


def is_defined_in(namespace: object, files: set[str]) -> bool:
    """Whether nothing has been patched into a class or a module of ours from elsewhere."""
    functions = [value for value in vars(namespace).values() if inspect.isfunction(value)]
    return all(function.__code__.co_filename in files for function in functions)


def has_hooks(model: nn.Module) -> bool:
    return any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())


def why_no_twin(model: GPT) -> str | None:
    if not source.is_stock():
        return "the model's source has been edited"
    files = {str(path) for path in source.model_files().values()}
    torch_own = (nn.ModuleList, nn.Embedding, nn.Identity)
    for name, module in model.named_modules():
        kind = type(module)
        ours = kind.__module__ == GPT.__module__ and is_defined_in(kind, files)
        replaced = any(callable(getattr(kind, key, None)) for key in vars(module) if key[0] != "_")
        if not (ours or kind in torch_own) or replaced:
            return f"{name or 'the model'} has been changed at run time"
    if has_hooks(model):
        return "a hook has been added at run time"
    if model.config.qkv_bias or (model.config.free_pause and model.config.pause_window):
        return "they have no qkv_bias or pause_window"
    return None
