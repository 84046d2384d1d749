"""A CUDA graph's counterpart on a CPU: a step's kernel calls, recorded once and then repeated on the same tensors.

Each block's weights push Python out of the processor's caches, so the code between the kernels costs nearly as they do.
"""

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from nanopause.decode.cache import Cache
from nanopause.devices.kernel_checks import relative_error

REACH = 128  # positions that one recording serves; it reads that much of the cache, under a mask
RECORDING: ContextVar["Recording | None"] = ContextVar("recording", default=None)


def run_into(outputs: list[Tensor], op: Callable[..., Any], *arguments: Any, **keys: Any) -> None:
    for output, result in zip(outputs, tree_leaves(op(*arguments, **keys)), strict=True):
        if result is not output:
            output.copy_(result)


def run_kernel(kernel: Callable[..., None], *arguments: Any) -> None:
    kernel(*arguments)
    if recording := RECORDING.get():
        recording.calls.append(partial(kernel, *arguments))


def has_varying_shape(op: Any, arguments: Any) -> bool:
    if op is torch.ops.aten.index.Tensor:
        return any(index is not None and index.dtype == torch.bool for index in arguments[1])
    return torch.Tag.dynamic_output_shape in op.tags


def noting(name: str) -> Callable[..., Any]:
    """A method that reads a tensor's values past the dispatcher."""

    def read(*arguments: Any, **keys: Any) -> Any:
        if recording := RECORDING.get():
            recording.reads_values = True
        return getattr(torch._C.TensorBase, name)(*arguments, **keys)

    return read


class Recording(TorchDispatchMode):
    """Of torch's own ops and the compiler's C++ kernels. The calls hold on to their tensors."""

    def __init__(self, forward: Callable[[], Tensor]) -> None:
        from torch._inductor.codecache import PyCodeCache

        super().__init__()
        for module in PyCodeCache.modules:  # the kernels are called past the dispatcher, from these
            for name, kernel in list(vars(module).items()):
                if name.startswith("cpp_fused") and not isinstance(kernel, partial):
                    setattr(module, name, partial(run_kernel, kernel))
        self.calls: list[Callable[[], None]] = []
        self.reads_values = False  # if Python does, the next step may take another course
        before = RECORDING.set(self)
        try:
            with self, patch.multiple(Tensor, tolist=noting("tolist"), numpy=noting("numpy")):
                self.result = forward()
        finally:
            RECORDING.reset(before)

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, op: Any, types: Any, arguments: Any = (), keys: Any = None) -> Any:
        result = op(*arguments, **(keys or {}))
        outputs = tree_leaves(result)
        if has_varying_shape(op, arguments) or not all(isinstance(x, Tensor) for x in outputs):
            self.reads_values = True
        elif not op.is_view:
            self.calls.append(partial(run_into, outputs, op, *arguments, **(keys or {})))
        return result

    def replay(self) -> Tensor:
        for call in self.calls:
            call()
        return self.result


class Replayed:
    """`forward`, which feeds `token` into `cache`. It is replayed only if that has given the result of running it."""

    def __init__(self, forward: Callable[[], Tensor], cache: Cache, token: Tensor, capacity: int) -> None:
        self.forward, self.cache, self.token, self.capacity = forward, cache, token, capacity
        self.works: bool | None = None

    def record(self) -> Tensor:
        length = self.cache.length
        self.until = min(self.capacity, length + REACH)
        self.cache.length = self.until - 1  # so that the step's shapes cover those positions
        try:
            self.recording = Recording(self.forward)
        finally:
            self.cache.length = length + 1
        return self.recording.result

    def check(self) -> Tensor:
        """Record this position with another token, and replay it with the true one."""
        length, token = self.cache.length, self.token.clone()
        self.forward()  # compiles
        self.cache.seek(length)
        self.token.copy_(token == 0)
        self.record()
        self.cache.seek(length)
        self.token.copy_(token)
        found = None if self.recording.reads_values else self.recording.replay()
        self.cache.seek(length)
        expected = self.forward()
        self.works = found is not None and relative_error(found, expected) < 0.01
        return expected

    def __call__(self) -> Tensor:
        if self.works is None:
            return self.check()
        if not self.works:
            return self.forward()
        if self.cache.length >= self.until:
            return self.record()
        self.cache.length += 1
        return self.recording.replay()
