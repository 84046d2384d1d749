"""Hugging Face models in and out.

    python convert.py HuggingFaceTB/SmolLM2-135M --out out/smollm2     # from the Hub or a folder
    python convert.py out/demo --export my-model                       # for transformers and vLLM

It imports Llama, Mistral, Qwen2 and Qwen3 models, with their chat templates, and its own exports. An import is a
checkpoint for sample.py, eval.py and train.py --init_from.
"""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nanopause import source
from nanopause.configurator import fill, parse_flags
from nanopause.data.hub import ask_hub
from nanopause.data.tokenizer import MODEL_FILES, model_tokenizer
from nanopause.errors import UserError, require, say, script
from nanopause.model import Config
from nanopause.runs.checkpoint import config_from, model_from, open_checkpoint, save_checkpoint
from nanopause.runs.tensors import checksum
from nanopause.serving.code import UNMARKED_SOURCE, model_digest, was_stock
from nanopause.serving.families import translate
from nanopause.serving.weights import as_checkpointed, read_weights, renamed


@dataclass(frozen=True)
class Options:
    out: Path | None = None  # import into this new folder
    export: Path | None = None  # export into this new folder
    eot: str | None = None  # the token that opens a document, where its name is unusual


def fetch(name: str, patterns: list[str]) -> Path:
    """The model's folder, with those of these files that it has."""
    path = Path(name).expanduser()
    if path.is_dir():
        return path
    if path.exists() or path.is_absolute() or name.startswith("."):
        raise UserError(f"{name} is not a folder: give the one that holds config.json, or a name on the Hub")
    hub = require("huggingface_hub", "hf")
    return Path(ask_hub(name, lambda: hub.snapshot_download(name, allow_patterns=patterns)))


def exported_config(theirs: dict[str, Any], name: str) -> Config:
    """An edited model is imported only by the code that exported it."""
    folder = fetch(name, list(UNMARKED_SOURCE))
    stock = was_stock(theirs, lambda file: (folder / file).read_bytes() if (folder / file).exists() else None)
    if not stock and theirs.get("source_digest") != model_digest():
        raise UserError(
            f"{name} was exported from an edited model.py, and this code would compute another model: "
            "run convert.py in the fork that exported it"
        )
    return config_from(theirs["nanopause"], name)


def import_model(name: str, out: Path, eot: str | None) -> None:
    try:
        theirs = json.loads((fetch(name, ["config.json"]) / "config.json").read_bytes())
        is_export = theirs.get("model_type") == "nanopause"
        config = exported_config(theirs, name) if is_export else translate(theirs, name)
    except (KeyError, ValueError, TypeError, AttributeError) as error:
        raise UserError(f"the config.json of {name} is damaged ({type(error).__name__}: {error}): mend it") from None
    if not source.is_stock() and theirs.get("source_digest") != model_digest():
        say(f"model.py has been edited, so this checkpoint may not compute what {name} does")

    folder = fetch(name, [*MODEL_FILES, "model*.safetensors*"])
    tokenizer = model_tokenizer(folder, Path(name).name, eot)
    if tokenizer.vocab_size > config.vocab_size:
        sizes = f"{tokenizer.vocab_size} ids in its tokenizer and only {config.vocab_size} embeddings"
        raise UserError(f"{name} has {sizes}: put its own tokenizer.json beside it")
    if is_export:
        weights = as_checkpointed(read_weights(folder), config)
    else:
        weights = renamed(read_weights(folder), config.tie_embeddings)
        config = replace(config, tie_embeddings=config.tie_embeddings and "head.weight" not in weights)
    model = model_from(config, weights, name, "check that its config.json belongs to its weights")
    save_checkpoint(out, 0, model, tokenizer, {}, train={}, id=checksum(weights), source=Path(name).name)
    parameters = sum(parameter.numel() for parameter in model.parameters())
    template = ", with its chat template" if tokenizer.chat_template else ""
    say(f"{out}: {parameters:,} parameters and a context of {config.context:,} from {name}{template}")


@script
def main() -> None:
    names, flags = parse_flags(__doc__, Options)
    options = fill(Options, flags)
    target = options.out or options.export
    if len(names) != 1 or target is None or (options.out and options.export):
        raise UserError("use python convert.py HUB_NAME_OR_FOLDER --out DIR, or python convert.py RUN --export DIR")
    leftovers = (".saving", ".code", "code") if options.out else ()  # of an import that was cut short
    if target.exists() and any(path.name not in leftovers for path in target.iterdir()):
        raise UserError(f"{target} is not empty: name a new folder")
    if options.out:
        import_model(names[0], target, options.eot)
    else:
        require("transformers", "serve")
        from nanopause.serving.export import export

        export(open_checkpoint(names[0]), target)


if __name__ == "__main__":
    main()
