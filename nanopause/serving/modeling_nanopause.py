"""model.py's GPT behind the interface of transformers. An export carries this file and the ones that it needs."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, GenerationMixin, PreTrainedModel
from transformers.cache_utils import DynamicSlidingWindowLayer
from transformers.modeling_outputs import CausalLMOutputWithPast

from nanopause.model import GPT, Config
from nanopause.serving.configuration_nanopause import NanopauseConfig
from nanopause.train_kernels import Keys, Span


@dataclass
class LayerRing:
    """One layer of a transformers cache, in the place of a Ring."""

    layer: DynamicSlidingWindowLayer

    def update(self, new: Keys, span: Span) -> Keys:
        k, v = self.layer.update(new.k.transpose(1, 2), new.v.transpose(1, 2))
        position = span.position[-1] + torch.arange(1 - k.size(2), 1, device=k.device)
        return Keys(k.transpose(1, 2), v.transpose(1, 2), new.window, position)


def update(rings: list[LayerRing], new: list[Keys], span: Span) -> list[Keys]:
    return [ring.update(keys, span) for ring, keys in zip(rings, new, strict=True)]


class CacheView:
    """A transformers cache in the place of ours, so that beam search and the rest can handle it."""

    def __init__(self, cache: DynamicCache, config: Config, span: Span) -> None:
        windows = [config.windows(layer) for layer in range(config.n_layer)]
        if not cache.get_seq_length():
            cache.layers = [DynamicSlidingWindowLayer(window) for layer in windows for window in layer]
        layers: Any = iter(cache.layers)
        self.layers = [partial(update, [LayerRing(next(layers)) for _ in layer]) for layer in windows]
        self.span = span

    def advance(self, count: int) -> Span:
        return self.span


class NanopauseForCausalLM(PreTrainedModel, GenerationMixin):
    config_class = NanopauseConfig
    base_model_prefix = "model"
    _no_split_modules = ["GPT"]  # noqa: RUF012

    def __init__(self, config: NanopauseConfig) -> None:
        super().__init__(config)
        self.model = GPT(Config(**config.nanopause))
        self.post_init()

    def _init_weights(self, module: torch.nn.Module) -> None:
        """GPT draws its own."""

    def get_input_embeddings(self) -> torch.nn.Module:
        return self.model.embed

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        cache: DynamicCache | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int = 0,
        return_dict: bool | None = None,
    ) -> Any:
        if cache is not None and not isinstance(cache, DynamicCache):
            raise ValueError("this model takes the default, dynamic cache only")
        cache = DynamicCache() if use_cache and cache is None else cache
        past = 0 if cache is None else cache.get_seq_length()
        position = past + torch.arange(input_ids.size(1), device=input_ids.device)
        padding = torch.zeros_like(input_ids[:, :1])
        if attention_mask is not None:
            if (attention_mask.long().diff(prepend=padding) > 0).sum(dim=1).max() > 1:
                raise ValueError('attention_mask has a gap: to generate, pad with padding_side="left"')
            padding = attention_mask.long().argmax(dim=1, keepdim=True)
        span = Span(position, padding * (position >= padding))

        self.model.dtype = self.dtype
        view: Any = None if cache is None else CacheView(cache, self.model.config, span)
        logits = self.model.logits(self.model.predict(input_ids, span, view)[:, -logits_to_keep:])
        loss = None if labels is None else self.loss_function(logits, labels, self.config.vocab_size)
        output = CausalLMOutputWithPast(loss=loss, logits=logits, cache=cache)
        return output.to_tuple() if return_dict is False else output
