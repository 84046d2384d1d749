"""The model in vLLM's layers. The prediction is extra query heads of one Attention, with a standard cache.

This is a twin of the unedited model.py, and imports nothing from it: the one that is installed may be a fork's.
"""

from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from vllm.compilation.decorators import support_torch_compile
from vllm.config import VllmConfig
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.linear import ColumnParallelLinear, MergedColumnParallelLinear, RowParallelLinear
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.rotary_embedding import get_rope
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding
from vllm.model_executor.model_loader.weight_utils import default_weight_loader
from vllm.transformers_utils.repo_utils import get_hf_file_bytes

from nanopause.serving.code import was_stock

JOINED = {"attn.k.": ("kv.", 0), "attn.v.": ("kv.", 1), "ffn.gate.": ("gate_up.", 0), "ffn.up.": ("gate_up.", 1)}


def servable_config(vllm_config: VllmConfig) -> SimpleNamespace:
    """The export's model keys. Those that an older export lacks were off."""
    export = vllm_config.model_config
    if not was_stock(export.hf_config.to_dict(), lambda name: get_hf_file_bytes(name, export.model, export.revision)):
        raise ValueError("vLLM cannot serve a model from an edited model.py: use sample.py or transformers")
    keys = export.hf_config.nanopause
    config = SimpleNamespace(**dict(context=keys["seq_len"], rope_stretch=1, qkv_bias=False, state_layers=0) | keys)
    if config.free_pause and config.pause_window:
        raise ValueError("vLLM cannot serve pause_window, which needs a second cache: use sample.py or transformers")
    if vllm_config.parallel_config.tensor_parallel_size > 1:
        raise ValueError("nanopause models run on one device each: use --data-parallel-size, not tensor parallelism")
    return config


def rotary(config: SimpleNamespace, dim: int, longest: int) -> nn.Module | None:
    parameters = dict(rope_theta=config.rope_theta, rope_dim=dim)
    if config.rope_stretch != 1:
        parameters |= dict(
            rope_type="llama3",
            factor=config.rope_stretch,
            original_max_position_embeddings=config.rope_stretch_to,
            low_freq_factor=1.0,
            high_freq_factor=config.rope_stretch_to / config.rope_stretch_from,
        )
    return get_rope(config.head_dim, longest, rope_parameters=parameters) if dim else None


class Mix(nn.Module):
    def __init__(self, width: int, last: bool) -> None:
        super().__init__()
        self.pool = nn.Linear(2 * width, 1, bias=False)
        self.state = None if last else nn.Linear(width, 1, bias=False)
        self.predict = nn.Linear(width, 1, bias=False)

    def forward(self, x: Tensor, ffn: Callable[[Tensor], Tensor]) -> Tensor:
        state, prediction = x[0], x[1]
        blend = torch.lerp(prediction, state, self.pool(torch.cat([state, prediction], dim=-1)).sigmoid())
        gates = [self.predict(prediction)] if self.state is None else [self.state(state), self.predict(prediction)]
        return torch.stack(gates).sigmoid() * ffn(blend)


class Block(nn.Module):
    def __init__(self, vllm_config: VllmConfig, config: SimpleNamespace, layer: int, prefix: str) -> None:
        super().__init__()
        width, head = config.d_model, config.head_dim
        streams = 2 if config.free_pause and not config.state_layers else 1
        q_width, self.n_kv_head, self.head_dim = config.n_head * head, config.n_kv_head, head

        def linear(kind: Any, name: str, cols: int, rows: int | list[int], bias: bool = False) -> Any:
            return kind(
                cols,
                rows,
                bias=bias,
                return_bias=False,
                quant_config=vllm_config.quant_config,
                prefix=f"{prefix}.{name}",
            )

        self.q = linear(ColumnParallelLinear, "q", width, q_width, config.qkv_bias)
        self.kv = linear(MergedColumnParallelLinear, "kv", width, [config.n_kv_head * head] * 2, config.qkv_bias)
        self.o = linear(RowParallelLinear, "o", q_width, width)
        self.gate_up = linear(MergedColumnParallelLinear, "gate_up", width, [config.d_ffn] * 2)
        self.down = linear(RowParallelLinear, "down", config.d_ffn, width)
        self.swiglu = SiluAndMul()
        self.attn_norm, self.ffn_norm = RMSNorm(width, config.norm_eps), RMSNorm(width, config.norm_eps)
        self.q_norm, self.k_norm = (RMSNorm(head, config.norm_eps) if config.qk_norm else nn.Identity() for _ in "qk")
        self.mix = Mix(width, layer == config.n_layer - 1) if config.free_pause and config.shared_ffn else None

        longest, full = vllm_config.model_config.max_model_len, (layer + 1) % config.full_every == 0
        window = config.context if full else min(config.window, config.context)
        self.rope = rotary(config, round(config.rope_fraction * head) if full else head, longest)
        self.attn = Attention(
            *(streams * config.n_head, head, head**-0.5, config.n_kv_head),
            cache_config=vllm_config.cache_config,
            quant_config=vllm_config.quant_config,
            per_layer_sliding_window=window if window < longest else None,
            prefix=f"{prefix}.attn",
        )

    def ffn(self, x: Tensor) -> Tensor:
        return self.down(self.swiglu(self.gate_up(x)))

    def forward(self, x: Tensor, state: Tensor | None, positions: Tensor) -> Tensor:
        """x is (streams, tokens, width). The state is its first stream, unless split depth has set it aside."""
        streams, normed = len(x), self.attn_norm(x)
        q = self.q_norm(self.q(normed).unflatten(2, (self.n_kv_head, -1, self.head_dim)))
        q = q.movedim(0, 2).flatten(1)  # each KV head's queries, of both streams, side by side
        k, v = self.kv(normed[0] if state is None else self.attn_norm(state)).chunk(2, dim=1)
        k = self.k_norm(k.unflatten(1, (-1, self.head_dim))).flatten(1)
        if self.rope is not None:
            q, k = self.rope(positions, q, k)
        x = x + self.o(self.attn(q, k, v).unflatten(1, (self.n_kv_head, streams, -1)).movedim(2, 0).flatten(2))
        if self.mix is None:
            return x + self.ffn(self.ffn_norm(x))
        shares = self.mix(self.ffn_norm(x), self.ffn)
        return x[-len(shares) :] + shares


@support_torch_compile
class NanopauseForCausalLM(nn.Module):
    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__()
        self.shape = config = servable_config(vllm_config)
        self.embed = VocabParallelEmbedding(config.vocab_size, config.d_model)
        self.blocks = nn.ModuleList(Block(vllm_config, config, i, f"{prefix}blocks.{i}") for i in range(config.n_layer))
        self.norm = RMSNorm(config.d_model, config.norm_eps)
        self.head = ParallelLMHead(config.vocab_size, config.d_model)
        if config.tie_embeddings:
            self.head = self.head.tie_weights(self.embed)
        if config.free_pause:
            self.predict_embedding = nn.Parameter(torch.empty(config.d_model))
        self.logits = LogitsProcessor(config.vocab_size)

    def embed_input_ids(self, input_ids: Tensor) -> Tensor:
        return self.embed(input_ids)

    def forward(
        self,
        input_ids: Tensor | None,
        positions: Tensor,
        intermediate_tensors: None = None,
        inputs_embeds: Tensor | None = None,
    ) -> Tensor:
        x = (self.embed(input_ids) if inputs_embeds is None else inputs_embeds)[None]
        if self.shape.free_pause and not self.shape.state_layers:
            p = self.predict_embedding + x if self.shape.pause_from_token else self.predict_embedding.expand_as(x)
            x = torch.cat([x, p])
        state = None
        for layer, block in enumerate(self.blocks):
            if self.shape.free_pause and 0 < layer == self.shape.state_layers:
                state, x = x[0], x + self.predict_embedding
            x = block(x, state, positions)
        return self.norm(x[-1])

    def compute_logits(self, hidden_states: Tensor) -> Tensor | None:
        return self.logits(self.head, hidden_states)

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
        parameters, loaded = dict(self.named_parameters()), set()
        for name, tensor in weights:
            name, part = name.removeprefix("model."), []
            for separate, (joined, index) in JOINED.items():
                if separate in name:
                    name, part = name.replace(separate, joined), [index]
            name = name.replace(".attn.", ".").replace(".ffn.", ".")
            getattr(parameters[name], "weight_loader", default_weight_loader)(parameters[name], tensor, *part)
            loaded.add(name)
        return loaded
