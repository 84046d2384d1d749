"""What training costs, counted from the forward and backward passes that run."""

from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from nanopause.model import GPT, Attention, Config
from nanopause.train_kernels import Keys, Span


def mean_reach(window: int, length: int) -> float:
    """How many keys a query reads on average, in a row of one document."""
    window = min(window, length)
    return window - window**2 / (2 * length)


class CountedAttention:
    """Stands in for the attention leaf, whose kernels skip what a window hides."""

    def __init__(self, model: GPT) -> None:
        self.flops = 0.0
        for module in model.modules():
            if isinstance(module, Attention):
                module.attend = self

    def __call__(self, q: Tensor, sources: list[Keys], span: Span, backend: str = "") -> Tensor:
        keys = sum(mean_reach(source.window, q.size(2)) for source in sources)
        self.flops += 3 * 4 * q.numel() * keys  # two products forward, and twice that backward
        return q + sum(source.k.mean() + source.v.mean() for source in sources)  # so that all three get gradients


class CountedProducts(TorchDispatchMode):
    """By torch's own formulas. Its FlopCounterMode also tracks modules, which fails inside the chunked loss."""

    flops = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        out = op(*args, **(kwargs or {}))
        if formula := flop_registry.get(op.overloadpacket):
            self.flops += formula(*args, **(kwargs or {}), out_val=out)
        return out


def count(config: Config, device: str) -> float:
    with torch.device(device), torch.random.fork_rng(devices=[]), torch.enable_grad():
        model, tokens = GPT(config), torch.zeros(1, config.seq_len, dtype=torch.long)
        attention = CountedAttention(model)
        for module in model.modules():
            if hasattr(module, "matmul"):
                module.matmul = torch.nn.functional.linear  # type: ignore[assignment]  # which the counter knows
        with CountedProducts() as products:
            model(tokens, tokens).backward()
    return (products.flops + attention.flops) / config.seq_len


@cache
def flops_per_token(config: Config, free_pause: bool) -> float:
    """Of matmuls and attention, without document masks."""
    config = replace(config, free_pause=free_pause)
    try:
        return count(config, "meta")
    except (RuntimeError, NotImplementedError):  # a fork that reads its tensors' values needs real ones
        return count(config, "cpu")


def format_1_flops_per_token(config: Config, free_pause: bool) -> float:
    """What format 1's logs hold. It charges the last block for both streams, and a run that began so goes on so."""
    streams = 2 if free_pause else 1
    q, kv = config.n_head * config.head_dim, config.n_kv_head * config.head_dim
    weights, keys = config.vocab_size * config.d_model, 0.0
    for layer in range(config.n_layer):
        reach = [mean_reach(window, config.seq_len) for window in replace(config, free_pause=free_pause).windows(layer)]
        keys += streams * reach[0] + sum(reach[1:])
        weights += 2 * config.d_model * (streams * q + len(reach) * kv)
        weights += 3 * config.d_model * config.d_ffn * (1 if config.shared_ffn else streams)
    return 6 * weights + 12 * q * keys
