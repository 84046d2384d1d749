"""A checkpoint as a Hugging Face folder, which loads without nanopause."""

import json
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from nanopause import source
from nanopause.data.tokenizer import Tokenizer
from nanopause.errors import say
from nanopause.files import publish
from nanopause.model import GPT
from nanopause.runs.checkpoint import Checkpoint
from nanopause.runs.log import read_log
from nanopause.runs.tensors import Tensors, write_tensors
from nanopause.serving.check import check_export
from nanopause.serving.code import exported_code, model_digest
from nanopause.serving.hf_tokenizer import to_hugging_face

MAX_POSITIONS = 32_768  # the model has no limit, but servers size their tables by one

CARD = """---
library_name: transformers
pipeline_tag: text-generation
tags: [nanopause]
---
# {name}

A language model from nanopause, {kind} ([arXiv 2609.03807](https://arxiv.org/abs/2609.03807)).

| | |
|---|---|
{figures}

It needs torch 2.11 and transformers 5.27, or newer.

```python
from transformers import AutoModelForCausalLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained("{name}", trust_remote_code=True)
model = AutoModelForCausalLM.from_pretrained("{name}", trust_remote_code=True)
print(tokenizer.decode(model.generate(**tokenizer("Once", return_tensors="pt"), max_new_tokens=50)[0]))
```
"""


def model_card(checkpoint: Checkpoint, name: str, parameters: int, tokenizer: Tokenizer) -> str:
    config, facts = checkpoint.config, checkpoint.facts
    figures = {
        "Parameters": f"{parameters:,}",
        "Shape": f"{config.n_layer} layers of width {config.d_model}, length {config.context}",
        "Tokenizer": f"{tokenizer.spec['name']}, {tokenizer.vocab_size:,} ids",
    }
    if train := facts["train"]:
        figures["Training"] = f"{checkpoint.step * train['batch_tokens']:,} tokens of {Path(train['data']).name}"
        figures["Compute"] = f"{facts['totals']['flops']:.2e} FLOPs"
        if config.free_pause:
            figures["The pause"] = f"from step {round(train['pause_start'] * train['steps']):,} of {checkpoint.step:,}"
    if origin := facts.get("source") or train.get("init_from"):
        figures["Started from"] = Path(origin).name
    for entry in read_log(checkpoint.path.parent):
        if entry["step"] == checkpoint.step and "val_loss" in entry:
            figures["Validation"] = f"{entry['val_loss']:.4f} nats a token, {entry['val_bpb']:.4f} bits a byte"
    kind = "with the free pause token" if config.free_pause else "a standard decoder without the free pause token"
    return CARD.format(
        name=name, kind=kind, figures="\n".join(f"| {key} | {value} |" for key, value in figures.items())
    )


def dtype_name(checkpoint: Checkpoint) -> str:
    """A fine-tune moves most weights by less than a step of bf16, so rounding would undo part of it."""
    return "float32" if checkpoint.facts["train"].get("init_from") else "bfloat16"


def named_tokens(tokenizer: Tokenizer, eot: str) -> dict[str, str]:
    """End-of-text plays every part, except that a chat template keeps the tokens that it is rendered with."""
    if not tokenizer.chat_template:
        return dict(bos_token=eot, eos_token=eot, pad_token=eot)
    named = dict(eos_token=eot, pad_token=eot) | tokenizer.spec["named_tokens"]
    if "bos_token" not in tokenizer.chat_template:
        named["bos_token"] = eot  # lm-eval opens a text with it
    return named


def json_files(checkpoint: Checkpoint, tokenizer: Tokenizer, eot: str) -> dict[str, dict[str, Any]]:
    config = checkpoint.config
    ids = dict(bos_token_id=tokenizer.eot, eos_token_id=list(tokenizer.stops), pad_token_id=tokenizer.eot)
    streams = 2 if config.free_pause and not config.state_layers else 1
    silent = tokenizer.silent_ids(config.vocab_size)
    return {
        "config.json": dict(
            model_type="nanopause",
            architectures=["NanopauseForCausalLM"],
            auto_map=dict(
                AutoConfig="configuration_nanopause.NanopauseConfig",
                AutoModelForCausalLM="modeling_nanopause.NanopauseForCausalLM",
            ),
            nanopause=asdict(config),
            stock=source.is_stock(),
            source_digest=model_digest(),
            dtype=dtype_name(checkpoint),
            vocab_size=config.vocab_size,
            hidden_size=config.d_model,
            num_hidden_layers=config.n_layer,
            num_attention_heads=config.n_head * streams,  # as one attention call sees them
            num_key_value_heads=config.n_kv_head,
            head_dim=config.head_dim,
            max_position_embeddings=max(MAX_POSITIONS, config.context),
            model_max_length=max(MAX_POSITIONS, config.context),  # which vLLM reads first
            n_positions=config.context,  # and this lm-eval, to cut long inputs
            **ids,
        ),
        "generation_config.json": dict(**ids, use_cache=True, suppress_tokens=silent or None),
        "tokenizer_config.json": dict(
            tokenizer_class="PreTrainedTokenizerFast",
            **named_tokens(tokenizer, eot),
            padding_side="left",
            split_special_tokens=not tokenizer.chat_template,  # or the template's own tokens would be split
            clean_up_tokenization_spaces=False,
            model_input_names=["input_ids", "attention_mask"],
        ),
    }


def rounded(model: GPT, dtype: torch.dtype) -> Tensors:
    """Round the weights in place, and return all that the export holds. Buffers stay as they are."""
    tensors = dict(model.named_buffers(remove_duplicate=False))
    for name, parameter in model.named_parameters(remove_duplicate=False):
        tensors[name] = parameter.data.to(dtype) if parameter.is_floating_point() else parameter.data
        parameter.data.copy_(tensors[name])
    return {f"model.{name}": tensor for name, tensor in tensors.items()}


def export(checkpoint: Checkpoint, target: Path) -> None:
    tokenizer, model = checkpoint.tokenizer(), checkpoint.model()
    theirs, target = to_hugging_face(tokenizer), target.resolve()
    dtype = dtype_name(checkpoint)
    parameters = sum(parameter.numel() for parameter in model.parameters())
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".export") as scratch:
        staged = Path(scratch, "model")
        staged.mkdir()
        write_tensors(staged / "model.safetensors", rounded(model, getattr(torch, dtype)))
        tokenizer.save(staged)  # for importing it again
        theirs.save(str(staged / "tokenizer.json"))
        for name, content in json_files(checkpoint, tokenizer, str(theirs.id_to_token(tokenizer.eot))).items():
            (staged / name).write_text(json.dumps(content, indent=1))
        for name, code in exported_code().items():
            (staged / name).write_bytes(code)
        (staged / "README.md").write_text(model_card(checkpoint, target.name, parameters, tokenizer), "utf-8")
        check_export(staged, model)
        publish(staged, target)
    say(f"{target}: {parameters:,} parameters in {dtype}, from {checkpoint.path}, whose logits it gives")
