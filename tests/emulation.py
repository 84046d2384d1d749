"""FlashAttention's two interfaces and CUDA graphs on CPU, so that all our code above them runs without a GPU."""

import sys
import types
from contextlib import nullcontext
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


def scores_of(q, k, starts, left):
    position = torch.arange(len(q))
    document, distance = torch.bucketize(position, starts, right=True), position[:, None] - position
    visible = (document[:, None] == document) & (distance >= 0) & (distance <= (len(q) if left is None else left))
    assert starts.dtype == torch.int32 and starts[0] == 0 and starts[-1] == len(q)
    return (q.transpose(0, 1) @ k.permute(1, 2, 0) * q.size(2) ** -0.5).masked_fill(~visible, -torch.inf)


def widened(q, *kv):
    return [x.float().repeat_interleave(q.size(1) // x.size(1), dim=1) for x in (q, *kv)]


def forward(q, k, v, starts, left):
    q32, k, v = widened(q, k, v)
    scores = scores_of(q32, k, starts, left)
    return (scores.softmax(-1) @ v.transpose(0, 1)).transpose(0, 1).contiguous().to(q.dtype), scores.logsumexp(-1)


def backward(grad, q, k, v, out, lse, starts, left):
    """As in the real kernels, the probabilities come from the given `lse` and the correction from the given `out`."""
    q32, k32, v32, grad, out = widened(q, k, v, grad, out)
    p = (scores_of(q32, k32, starts, left) - lse[..., None]).exp()
    ds = p * (torch.einsum("ihd,jhd->hij", grad, v32) - (grad * out).sum(-1).T[..., None]) * q.size(2) ** -0.5
    dk, dv = torch.einsum("hij,ihd->jhd", ds, q32), torch.einsum("hij,ihd->jhd", p, grad)
    dk, dv = (x.unflatten(1, (k.size(1), -1)).sum(2).to(q.dtype) for x in (dk, dv))
    return torch.einsum("hij,jhd->ihd", ds, k32).to(q.dtype), dk, dv


def install_fa4(monkeypatch, off_by=0):
    def mask(
        cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, causal, window_size_left=None, window_size_right=0
    ):
        assert causal and window_size_right == 0 and cu_seqlens_q.diff().max() <= max_seqlen_q == max_seqlen_k
        return cu_seqlens_k, None if window_size_left is None else window_size_left + off_by

    module = types.SimpleNamespace(
        _flash_attn_fwd=lambda q, k, v, return_lse, **keys: (*forward(q, k, v, *mask(**keys)), None, None, None),
        _flash_attn_bwd=lambda q, k, v, out, dout, lse, **keys: backward(dout, q, k, v, out, lse, *mask(**keys)),
        __spec__=None,
    )
    monkeypatch.setitem(sys.modules, "flash_attn.cute.interface", module)


def install_varlen():
    """CPU kernels under torch's own varlen_attn, for as long as the returned library lives."""

    def left(causal, window_size_left=None, window_size_right=None, **_):
        assert causal or window_size_right == 0
        return None if window_size_left == -1 else window_size_left

    def flash_forward(q, k, v, starts, _, max_q, max_k, dropout, causal, debug, **keys):
        return *forward(q, k, v, starts, left(causal, **keys)), *(torch.empty(0) for _ in range(3))

    def flash_backward(grad, q, k, v, out, lse, starts, _, max_q, max_k, dropout, causal, state, unused, **keys):
        return backward(grad, q, k, v, out, lse, starts, left(causal, **keys))

    library = torch.library.Library("aten", "IMPL")
    library.impl("_flash_attention_forward", flash_forward, "CPU")
    library.impl("_flash_attention_backward", flash_backward, "CPU")
    return library


class Graph(TorchDispatchMode):
    """A CUDA graph on CPU: it keeps the operations and the memory that they used, and forgets the Python."""

    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert op is not torch.ops.aten._local_scalar_dense.default, "a graph cannot ask the host"
        self.operations.append((op, args, kwargs or {}, op(*args, **(kwargs or {}))))
        return self.operations[-1][-1]

    def register_generator_state(self, generator):
        pass

    def replay(self):
        for op, args, kwargs, outputs in self.operations:
            for old, new in zip(tree_leaves(outputs), tree_leaves(op(*args, **kwargs)), strict=True):
                if old.data_ptr() != new.data_ptr():
                    old.copy_(new)


def install_graphs(monkeypatch):
    """Returns the streams that have been made current, by torch or by us."""
    main, current = mock.Mock(name="main"), []

    def capturing(graph, stream):
        current.append(stream)
        return graph

    fakes = dict(CUDAGraph=Graph, Stream=mock.Mock, stream=lambda stream: nullcontext(), graph=capturing)
    fakes |= dict(current_stream=lambda: main, set_stream=current.append, synchronize=lambda: None)
    for name, fake in fakes.items():
        monkeypatch.setattr(torch.cuda, name, fake)
    return current
