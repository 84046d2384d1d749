"""llama.cpp on a model of our shape with random weights, no pause and no windows. It is an optional peer on a CPU."""

import logging
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch

from nanopause.errors import require
from nanopause.model import Config


def write_gguf(path: Path, config: Config, kind: str, positions: int) -> None:
    gguf = require("gguf", "llama_cpp")
    writer = gguf.GGUFWriter(path, "qwen3" if config.qk_norm else "llama")
    writer.add_context_length(2 * positions + 256)
    writer.add_embedding_length(config.d_model)
    writer.add_block_count(config.n_layer)
    writer.add_feed_forward_length(config.d_ffn)
    writer.add_head_count(config.n_head)
    writer.add_head_count_kv(config.n_kv_head)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_layer_norm_rms_eps(config.norm_eps)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")

    width, q, kv = config.d_model, config.n_head * config.head_dim, config.n_kv_head * config.head_dim
    block: dict[str, tuple[int, ...]] = dict(attn_norm=(width,), ffn_norm=(width,))
    block |= dict(attn_q=(q, width), attn_k=(kv, width), attn_v=(kv, width), attn_output=(width, q))
    block |= dict(ffn_gate=(config.d_ffn, width), ffn_up=(config.d_ffn, width), ffn_down=(width, config.d_ffn))
    if config.qk_norm:
        block |= dict(attn_q_norm=(config.head_dim,), attn_k_norm=(config.head_dim,))
    shapes = {f"blk.{layer}.{name}": shape for layer in range(config.n_layer) for name, shape in block.items()}
    shapes |= dict(token_embd=(config.vocab_size, width), output_norm=(width,))
    if not config.tie_embeddings:
        shapes["output"] = (config.vocab_size, width)
    stored = gguf.GGMLQuantizationType[kind]
    for name, shape in shapes.items():
        if len(shape) == 1:
            writer.add_tensor(f"{name}.weight", np.ones(shape, np.float32))
        else:
            writer.add_tensor(
                f"{name}.weight", gguf.quantize(0.02 * torch.randn(shape).numpy(), stored), raw_dtype=stored
            )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class LlamaCpp:
    """One model, with a context for each of llama.cpp's two ways to attend."""

    def __init__(self, config: Config, kind: str, batch: int, positions: int) -> None:
        self.api = api = require("llama_cpp", "llama_cpp")
        logging.getLogger("llama-cpp-python").setLevel(logging.CRITICAL)
        api.llama_backend_init()
        with tempfile.TemporaryDirectory() as folder:
            write_gguf(Path(folder, "model.gguf"), config, kind, positions)
            self.model = api.llama_model_load_from_file(
                bytes(Path(folder, "model.gguf")), api.llama_model_default_params()
            )
        self.contexts = []
        for flash in (api.LLAMA_FLASH_ATTN_TYPE_DISABLED, api.LLAMA_FLASH_ATTN_TYPE_ENABLED):
            settings = api.llama_context_default_params()
            settings.n_ctx = settings.n_batch = batch * positions
            settings.n_threads = settings.n_threads_batch = torch.get_num_threads()
            settings.n_seq_max, settings.flash_attn_type = batch, flash
            self.contexts.append(api.llama_init_from_model(self.model, settings))
        self.batch = api.llama_batch_init(batch * positions, 0, 1)

    def feed(self, context: Any, rows: list[list[int]], start: int) -> None:
        batch, index = self.batch, 0
        for sequence, row in enumerate(rows):
            for offset, token in enumerate(row):
                batch.token[index], batch.pos[index] = token, start + offset
                batch.n_seq_id[index], batch.seq_id[index][0] = 1, sequence
                batch.logits[index] = offset == len(row) - 1
                index += 1
        batch.n_tokens = index
        if self.api.llama_decode(context, batch):
            raise RuntimeError("llama_decode failed")
        self.api.llama_synchronize(context)

    def times(self, context: Any, prompts: list[list[int]], new_tokens: int) -> tuple[float, float]:
        """The seconds of a prefill and of a step. Unlike ours, its step does not sample."""
        self.api.llama_memory_clear(self.api.llama_get_memory(context), False)
        start = time.perf_counter()
        self.feed(context, prompts, 0)
        middle = time.perf_counter()
        for step in range(new_tokens):
            self.feed(context, [[1]] * len(prompts), len(prompts[0]) + step)
        return middle - start, (time.perf_counter() - middle) / new_tokens

    def close(self) -> None:
        for context in self.contexts:
            self.api.llama_free(context)
        self.api.llama_batch_free(self.batch)
        self.api.llama_model_free(self.model)
