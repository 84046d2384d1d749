"""The model's own forward, made quick for steps of one token. The caller's model is not touched."""

from collections.abc import Callable
from functools import cache, partial
from itertools import chain
from typing import Any

import torch

from nanopause.decode.cache import Cache
from nanopause.decode.thin import Copies, reduced, thin_attention
from nanopause.decode.twins import shallow_copy
from nanopause.devices.fast_path import adopt_linears
from nanopause.devices.fusion import fusing_options
from nanopause.model import GPT, Attention, Linear
from nanopause.train_kernels import Span


def call(function: Callable[..., Any], *arguments: Any, **keys: Any) -> Any:
    return function(*arguments, **keys)


@cache
def compiled_call(on_gpu: bool) -> Callable[..., Any]:
    """One for all blocks of all models, so that like blocks share a graph."""
    torch._dynamo.config.recompile_limit = 256
    options = fusing_options() | {"size_asserts": False, "assert_indirect_indexing": False}
    if on_gpu:  # a combo kernel is several independent ones in one launch
        options |= {"coordinate_descent_tuning": True, "combo_kernels": True}
    else:
        options |= {"cpp.enable_floating_point_contract_flag": "fast", "cpp.max_horizontal_fusion_size": 32}
    return torch.compile(call, dynamic=False, options=options)


def with_thin_leaves(model: GPT, copies: Copies | None, compile: bool, batch: int = 1) -> GPT:
    stepper = shallow_copy(model)
    streams = 2 if model.config.free_pause and not model.config.state_layers else 1
    adopt_linears(stepper)
    for name, module in stepper.named_modules():
        if isinstance(module, Linear):
            module.matmul = copies.leaf(name, module.weight, compile, streams * batch) if copies else reduced
        elif isinstance(module, Attention) and compile:
            module.attend = thin_attention
    if copies and not stepper.head:
        stepper.matmul = copies.leaf("embed", stepper.embed.weight, compile, batch)
    if compile:
        compiled = compiled_call(stepper.embed.weight.is_cuda)
        for module in (*stepper.blocks, stepper.norm):
            module._compiled_call_impl = partial(compiled, module._call_impl)
        for name in ("ropes", "take_over", "logits"):  # the weights empty the caches, so each eager op starts cold
            setattr(stepper, name, partial(compiled, getattr(stepper, name)))
    return stepper


def advance_for_compiled(cache: Cache) -> Span:
    """Take one position. The sizes that vary are marked, so that no position or prompt is compiled anew."""
    span = cache.advance(1)
    for ring in chain(*cache.layers):
        # A size that is merely dynamic is split at 4,096. Without a hint, the compiler joins no loops over it.
        torch._dynamo.decorators.mark_unbacked(ring.held, 0, hint_override=1024)
        torch._dynamo.maybe_mark_dynamic(ring.k, 2)
        torch._dynamo.maybe_mark_dynamic(ring.v, 2)
    return span
