"""model.py's GPT behind the interface of transformers. An export carries this file and the ones that it needs."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, DynamicCache, GenerationMixin, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.modeling_utils import slice_logits_to_keep
from transformers.utils import can_return_tuple
from transformers.utils.deprecation import deprecate_kwarg

from nanopause.model import GPT, Config
from nanopause.serving.configuration_nanopause import NanopauseConfig
from nanopause.train_kernels import Keys, Span


class CacheView:
    """A transformers cache in the place of ours, so that beam search and the rest can handle it."""

    def __init__(self, cache: Cache, n_layer: int, past: int) -> None:
        self.cache, self.past = cache, past
        self.layers = [partial(self.update, layer) for layer in range(n_layer)]

    def update(self, layer: int, new: list[Keys], span: Span) -> list[Keys]:
        """With `pause_window` the prediction's keys are stored as further heads."""
        k = torch.cat([keys.k for keys in new], dim=2).transpose(1, 2)  # (B, heads, T, head_dim)
        v = torch.cat([keys.v for keys in new], dim=2).transpose(1, 2)
        k, v = (x.transpose(1, 2).chunk(len(new), dim=2) for x in self.cache.update(k, v, layer))
        found, stop = [], self.past + len(span.position)
        for stream, keys in enumerate(new):
            start = max(0, self.past - keys.window + 1)
            found.append(Keys(k[stream][:, start:stop], v[stream][:, start:stop], keys.window))
        return found


def real_tokens(inputs: Tensor, past: int, attention_mask: Tensor | None) -> Tensor:
    """Which positions are not padding, (B, past + T)."""
    shape = (len(inputs), past + inputs.size(1))
    if attention_mask is None:
        return torch.ones(shape, dtype=torch.bool, device=inputs.device)
    if attention_mask.shape != shape:
        raise ValueError(f"attention_mask must have the shape {shape}: mark packed documents with position_ids")
    real = attention_mask.bool()
    if (real[:, 0] + (real[:, 1:] & ~real[:, :-1]).sum(dim=1) > 1).any():
        raise ValueError('attention_mask has a gap: to generate, pad with padding_side="left"')
    return real


def restarts(position_ids: Tensor, real: Tensor, past: int) -> Tensor:
    """Where position_ids go back to 0 and so open a document, (B, T). Rotary positions are relative, so it does not
    matter where a row's count begins."""
    position_ids = position_ids.expand(len(real), -1)
    steps = position_ids.diff(prepend=position_ids[:, :1] - 1)
    follows_a_token = real[:, past:] & nn.functional.pad(real, (1, -1))[:, past:]
    jumps = follows_a_token & (steps != 1)
    if past:  # the count goes on from the cache, with or without its padding
        first = position_ids[:, 0]
        jumps[:, 0] = follows_a_token[:, 0] & (first != past) & (first != real[:, :past].sum(dim=1))
    if (jumps & (position_ids != 0)).any():
        raise ValueError("position_ids must count up by one, or go back to 0 where a packed document starts")
    return jumps


def watched(block: nn.Module, states: list[Tensor] | None, recompute: Callable[..., Any] | None) -> nn.Module:
    """A stand-in for a block, which notes its output and can recompute it in the backward pass."""

    def forward(x: Tensor, *args: Any, **kwargs: Any) -> Any:
        run = partial(block.forward, **kwargs)
        output = recompute(run, x, *args) if recompute else run(x, *args)
        if states is not None:
            if not states:
                states.append(x[0])  # the embeddings
            streams = output[0] if isinstance(output, tuple) else output  # a fork's block may hand on more
            states.append(streams[-1])
        return output

    other = copy.copy(block)
    other.forward = forward  # type: ignore[method-assign]
    return other


class NanopauseForCausalLM(PreTrainedModel, GenerationMixin):
    config_class = NanopauseConfig
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _supports_sdpa = True
    _no_split_modules = ["GPT"]  # noqa: RUF012

    def __init__(self, config: NanopauseConfig) -> None:
        super().__init__(config)
        self.model = GPT(Config(**config.nanopause))
        self.gradient_checkpointing = False
        for module in self.modules():  # transformers would leave a fork's unsaved buffers empty, so exports hold them
            module._non_persistent_buffers_set.clear()
        first_name = {parameter: name for name, parameter in self.named_parameters()}
        every_name = self.named_parameters(remove_duplicate=False)
        self._tied_weights_keys = {name: first_name[p] for name, p in every_name if name != first_name[p]}
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        """GPT draws its own."""

    def get_expanded_tied_weights_keys(self, all_submodels: bool = False) -> dict[str, str]:
        """A fork may tie any two weights."""
        return dict(self._tied_weights_keys)

    def get_input_embeddings(self) -> nn.Module:
        return self.model.embed

    def set_input_embeddings(self, embed: nn.Embedding) -> None:
        self.model.embed = embed
        self.config.nanopause["vocab_size"] = len(embed.weight)

    def get_output_embeddings(self) -> nn.Module | None:
        """None for a tied head, which is no module."""
        return self.model.head

    def set_output_embeddings(self, head: Any) -> None:
        self.model.head = head

    @staticmethod
    def create_masks_for_generate(attention_mask: Tensor | None, **_: Any) -> Tensor | None:
        """The model makes its own masks, also for a static cache."""
        return attention_mask

    def adapted(self, embedded: bool, states: list[Tensor] | None, recompute: Callable[..., Any] | None) -> GPT:
        """The model for one call, on the same weights. This keeps all that only transformers needs out of model.py."""
        self.model.dtype = self.model.embed.weight.dtype
        if not embedded and states is None and not recompute:
            return self.model
        model = copy.copy(self.model)
        model._modules = dict(model._modules)
        model.blocks = nn.ModuleList(watched(block, states, recompute) for block in model.blocks)
        if embedded:
            model.add_module("embed", nn.Identity())
        return model

    @deprecate_kwarg("past_key_values", "5.40.0", new_name="cache")
    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        cache: Cache | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        output_hidden_states: bool | None = None,
        **kwargs: Any,
    ) -> CausalLMOutputWithPast:
        """`hidden_states` are the embeddings and then the prediction after each block, the last one normed."""
        inputs = input_ids if inputs_embeds is None else inputs_embeds
        if inputs is None or (input_ids is not None and inputs_embeds is not None):
            raise ValueError("give exactly one of input_ids and inputs_embeds")
        if kwargs.get("output_attentions") or self.config.output_attentions:
            raise ValueError("output_attentions is not supported: this model never forms its attention weights")

        past = 0 if cache is None else int(cache.get_seq_length())
        position = past + torch.arange(inputs.size(1), device=inputs.device)
        real = real_tokens(inputs, past, attention_mask)
        padding = real.int().argmax(dim=1, keepdim=True)
        first = torch.where(position >= padding, padding, 0)  # padding on the left is a document of its own
        packed = False
        if position_ids is not None:
            opens = restarts(position_ids, real, past)
            first, packed = first.maximum(torch.where(opens, position, 0).cummax(dim=1).values), bool(opens.any())

        recomputes = self.gradient_checkpointing and self.training and torch.is_grad_enabled()
        if cache is not None and (packed or recomputes):
            raise ValueError("a cache goes neither with packed documents nor with gradient checkpointing")
        use_cache = self.config.use_cache if use_cache is None else use_cache
        if use_cache and cache is None and not (packed or recomputes):
            cache = DynamicCache()

        keeps_states = self.config.output_hidden_states if output_hidden_states is None else output_hidden_states
        states: list[Tensor] | None = [] if keeps_states else None
        model = self.adapted(input_ids is None, states, self._gradient_checkpointing_func if recomputes else None)
        view: Any = None if cache is None else CacheView(cache, model.config.n_layer, past)
        prediction = model.predict(inputs, Span(position, first), view)
        logits = self.model.logits(slice_logits_to_keep(prediction, logits_to_keep))
        loss = None if labels is None else self.loss_function(logits, labels, logits.size(-1), **kwargs)
        hidden_states = None if states is None else (*states[:-1], prediction)
        return CausalLMOutputWithPast(loss=loss, logits=logits, cache=cache, hidden_states=hidden_states)
