"""Whether an export computes what its checkpoint does, for someone who has only the export."""

import importlib
import os
import shutil
import sys
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from transformers import DynamicCache

from nanopause import source
from nanopause.devices.kernel_checks import relative_error
from nanopause.errors import UserError, first_line
from nanopause.model import GPT
from nanopause.runs.probe import agree, probe

TOLERANCE = 1e-3  # relative


@contextmanager
def as_a_stranger(folder: Path) -> Iterator[Any]:
    """The export's model, built by the export's own code. Meanwhile the project's modules and files are out of reach.

    The Auto classes would copy that code into the user's Hugging Face cache, so it is imported where it lies.
    """
    package = ModuleType(f"export_{uuid.uuid4().hex}")
    package.__path__ = [str(folder)]
    home = source.locate("model.py").parent
    hidden = {name: module for name, module in sys.modules.items() if source.file_of(name, home)}
    directory = Path.cwd()
    with tempfile.TemporaryDirectory() as elsewhere:
        try:
            os.chdir(elsewhere)
            sys.modules.update(dict.fromkeys(hidden) | {package.__name__: package})  # type: ignore[arg-type]
            wrapper = importlib.import_module(f"{package.__name__}.modeling_nanopause")
            yield wrapper.NanopauseForCausalLM.from_pretrained(folder, dtype=torch.float32)
        finally:
            os.chdir(directory)
            sys.modules.update(hidden)
            shutil.rmtree(folder / "__pycache__", ignore_errors=True)


@torch.no_grad()
def check_export(folder: Path, model: GPT) -> None:
    """`model` is the checkpoint's, in fp32, with its weights rounded as the export's are."""
    tokens = (torch.arange(min(16, model.config.seq_len))[None] * 7919 + 13) % model.config.vocab_size
    expected, probed = model.eval()(tokens), probe(model)
    try:
        with as_a_stranger(folder) as exported:
            whole, exported_probe = exported(tokens, use_cache=False).logits, probe(exported.model)
            cache = DynamicCache()
            cached = torch.cat([exported(part, cache=cache).logits for part in tokens.split(5, dim=1)], dim=1)
    except Exception as error:  # whatever a fork's code raises
        raise UserError(
            f"the export does not run without this project ({type(error).__name__}: {first_line(error)}), so it was "
            "not written: have model.py import its code by import statements, and keep its tensors in buffers"
        ) from None
    expected, whole, cached = (logits.nan_to_num(0, 0, 0) for logits in (expected, whole, cached))  # a fork may mask
    if not agree(probed, exported_probe) or relative_error(whole, expected) > TOLERANCE:
        raise UserError(
            "the export gives other logits than the checkpoint, so it was not written: keep all that the model "
            "computes in model.py and what it imports, and all its state in parameters and buffers"
        )
    if relative_error(cached, expected) > TOLERANCE:
        raise UserError(
            "this edit of model.py gives other logits with a cache than without, so the export was not written: "
            "positions may meet only in `attend`, and `python bench.py fork` says more"
        )
