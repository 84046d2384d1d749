"""How well each stream predicts the next token after each block, when it is sent straight to the head."""

import math
from collections import defaultdict
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nanopause.data.dataset import Dataset
from nanopause.data.loader import validation_rows
from nanopause.devices.batches import on_device
from nanopause.model import GPT, Config

TOKENS = 4096  # enough to tell the streams apart; the head runs on them once for each stream and block
Layers = list[dict[str, float]]  # for each block, the loss of each stream that it updates


def stream_names(config: Config, layer: int, count: int) -> list[str]:
    if count == 2:
        return ["state", "prediction"]
    if not config.free_pause:
        return ["single stream"]
    return ["state" if layer < config.state_layers else "prediction"]


@torch.no_grad()
@torch.compiler.set_stance("force_eager")  # a compiled block does not notice a new hook
def by_layer(model: GPT, data: Dataset, limit: int) -> Layers:
    config, device = model.config, model.embed.weight.device
    limit = min(limit, len(data.val) - 1)
    nats: list[dict[str, float]] = [defaultdict(float) for _ in model.blocks]

    def score(layer: int, targets: Tensor, block: Any, arguments: Any, streams: Tensor) -> None:
        for name, stream in zip(stream_names(config, layer, len(streams)), streams, strict=True):
            for x, target in zip(stream[0].split(512), targets[0].split(512), strict=True):  # to bound the logits
                logits = model.logits(model.norm(x)).float()
                nats[layer][name] += F.cross_entropy(logits, target, ignore_index=-1, reduction="sum").item()

    count = 0
    for row in range(math.ceil(limit / config.seq_len)):
        rows = validation_rows(data, config.seq_len, limit, row, 1)
        inputs, targets, span = on_device(rows, device)
        hooks = [
            block.register_forward_hook(partial(score, layer, targets)) for layer, block in enumerate(model.blocks)
        ]
        model.predict(inputs, span)
        for hook in hooks:
            hook.remove()
        count += int((rows.targets >= 0).sum())
        if count >= TOKENS:
            break
    return [{name: total / count for name, total in layer.items()} for layer in nats]
