"""Weights hold still between optimizer steps, so each is cast or quantised once a step, not for each micro-batch."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nanopause.devices.gradients import tickets
from nanopause.devices.precisions import Plain


@dataclass(eq=False)
class StepMatmul:
    """The matmul leaf of one weight. Outside `weights_fixed`, or given another weight, it casts on each call."""

    weight: Any  # None if it is never to be fixed
    precision: Plain
    make_copies: Callable[[Tensor], tuple[Tensor, ...]]  # the precision's, which may be compiled
    multiple: int = 1  # rows are padded to a multiple of this: tensor cores want a vocabulary that divides by 128
    fixed: tuple[Tensor, ...] = ()  # its ticket and its copies

    def padded(self, weight: Tensor) -> Tensor:
        spare = -len(weight) % self.multiple
        return F.pad(weight.bfloat16(), (0, 0, 0, spare)) if spare else weight

    def __call__(self, x: Tensor, weight: Tensor) -> Tensor:
        x = x.bfloat16()
        if self.fixed and weight is self.weight and torch.is_grad_enabled():
            return self.precision.from_copies(x, weight, *self.fixed)[..., : len(weight)]
        return self.precision(x, self.padded(weight))[..., : len(weight)]


def is_plain(weight: Tensor | None) -> bool:
    """Whether nothing but the optimizer waits for its gradient."""
    if weight is None or not weight.is_leaf or not weight.requires_grad:
        return False
    return not (weight._backward_hooks or weight._post_accumulate_grad_hooks)


@contextmanager
def weights_fixed(model: nn.Module) -> Iterator[None]:
    """For passes between which no weight changes. The matrices' gradients go straight into `.grad`."""
    leaves = [getattr(module, "matmul", None) for module in model.modules()]
    fixed = [leaf for leaf in leaves if isinstance(leaf, StepMatmul) and is_plain(leaf.weight)]
    with tickets(leaf.weight for leaf in fixed) as numbers:
        try:
            for leaf, ticket in zip(fixed, numbers, strict=True):
                leaf.fixed = ticket, *leaf.make_copies(leaf.padded(leaf.weight.detach()))
            yield
        finally:
            for leaf in fixed:
                leaf.fixed = ()
