"""Whether a model is the one that the hand-written twins compute, and a copy in which its leaves can be swapped."""

import inspect

from torch import nn

from nanopause import source
from nanopause.devices.fast_path import in_fp32, recomputed
from nanopause.model import GPT


def shallow_copy[M: nn.Module](module: M) -> M:
    """New modules on the same parameters, buffers and hooks, without what training has wrapped around them."""
    other = object.__new__(type(module))  # copy.copy takes milliseconds for a whole model
    children = {name: child if child is None else shallow_copy(child) for name, child in module._modules.items()}
    vars(other).update(vars(module), _modules=children, _compiled_call_impl=None)  # that would call the original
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


def is_stock_class(kind: type) -> bool:
    files = {str(path) for path in source.model_files().values()}
    ours = kind.__module__ == GPT.__module__ and is_defined_in(kind, files)
    return ours or kind in (nn.ModuleList, nn.Embedding, nn.Identity)


def why_not_stock(model: GPT) -> str | None:
    """Each prompt waits for this, so a class is looked at only once."""
    if not source.is_stock():
        return "the model's source has been edited"
    modules = dict(model.named_modules())
    stock = filter(is_stock_class, set(map(type, modules.values())))
    methods = {kind: {key for key in dir(kind) if key[0] != "_" and callable(getattr(kind, key))} for kind in stock}
    for name, module in modules.items():
        if type(module) not in methods or not methods[type(module)].isdisjoint(vars(module)):
            return f"{name or 'the model'} has been changed at run time"
    return "a hook has been added at run time" if has_hooks(model) else None


def why_no_twin(model: GPT) -> str | None:
    """For those that have their own statement of a block."""
    if model.config.qkv_bias or (model.config.free_pause and model.config.pause_window):
        return why_not_stock(model) or "they have no qkv_bias or pause_window"
    return why_not_stock(model)
