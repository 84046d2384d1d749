"""One checkpoint: a folder of JSON, safetensors and the tokenizer. It can be moved anywhere, and holds no code."""

import json
import re
import shutil
import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from torch.overrides import TorchFunctionMode

from nanopause.configurator import checked, declared
from nanopause.data.tokenizer import Tokenizer, load_tokenizer
from nanopause.errors import UserError, first_line
from nanopause.files import publish, read_versioned
from nanopause.model import GPT, Config

FORMAT = 1
Tensors = dict[str, Tensor]


def step_folder(run: Path, step: int) -> Path:
    return run / f"step_{step:06d}"


def saved_steps(run: Path) -> list[int]:
    return sorted(int(path.name[5:]) for path in run.glob("step_*") if re.fullmatch(r"step_\d{6,}", path.name))


def checksum(tensors: Tensors) -> str:
    with ThreadPoolExecutor() as pool:
        views = (tensors[name].reshape(-1).view(torch.uint8).numpy().data for name in sorted(tensors))
        return f"{zlib.crc32(repr(list(pool.map(zlib.crc32, views))).encode()):08x}"


def write_tensors(path: Path, tensors: Tensors) -> None:
    tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    path.touch()
    mode = path.stat().st_mode
    save_file(tensors, path, metadata={"format": "pt", "checksum": checksum(tensors)})
    path.chmod(mode)  # safetensors makes its files private, whatever the umask


def read_tensors(path: Path) -> Tensors:
    try:
        with safe_open(path, "pt") as file:
            # Copies, because a mapped file's tensors are misaligned, which changes a matmul's speed and last bits.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
            expected = (file.metadata() or {}).get("checksum")  # a file that someone edited has none
    except (SafetensorError, FileNotFoundError) as error:
        raise UserError(f"{path} is damaged ({first_line(error)})") from None
    if expected and expected != checksum(tensors):
        raise UserError(f"{path} is damaged (its checksum differs)")
    return tensors


class SkipInit(TorchFunctionMode):
    """Leaves weights undrawn, which saves seconds when they are about to be replaced."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return kwargs["tensor"] if func is torch.nn.init.normal_ else func(*args, **(kwargs or {}))


def config_from(keys: dict[str, Any], origin: object) -> Config:
    """A key that is missing takes its default. One that is unknown, as from a fork, is refused."""
    kinds = declared([Config])
    if unknown := keys.keys() - kinds.keys():
        raise UserError(f"{origin} has the model key {', '.join(unknown)}: open it with the code that wrote it")
    return Config(**{key: checked(key, value, kinds, f"{origin}: ") for key, value in keys.items()})


def model_from(config: Config, weights: Tensors, origin: object) -> GPT:
    with SkipInit():
        model = GPT(config)
    wanted, found = ({name: tuple(t.shape) for name, t in tensors.items()} for tensors in (model.state_dict(), weights))
    for name in sorted(wanted | found):
        if wanted.get(name) != found.get(name):
            shapes = f"{found.get(name, 'absent')} there and {wanted.get(name, 'absent')} here"
            raise UserError(
                f"{origin} does not fit this model: {name} is {shapes}; keep the shape that it was made with"
            )
    model.load_state_dict({name: tensor.float() for name, tensor in weights.items()}, assign=True)
    return model


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    step: int
    config: Config  # free_pause is whether the last step used it
    facts: dict[str, Any]  # all of config.json

    def model(self, config: Config | None = None) -> GPT:
        return model_from(config or self.config, read_tensors(self.path / "model.safetensors"), self.path)

    def optimizer_state(self) -> Tensors:
        return read_tensors(self.path / "optimizer.safetensors")

    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(self.path)

    def check_tokenizer(self, theirs: Tokenizer, data: str) -> None:
        """Refuse data whose ids mean something else to this model."""
        ours = self.tokenizer()
        if ours.fingerprint != theirs.fingerprint:
            names = " and ".join(f"{t.spec['name']} ({t.vocab_size} ids)" for t in (ours, theirs))
            fix = f"prepare the data with --tokenizer={self.path}"
            raise UserError(f"{self.path} and {data} have different tokenizers, {names}: {fix}")


def open_checkpoint(name: str | Path) -> Checkpoint:
    """One checkpoint, or the newest of a run."""
    path = Path(name)
    if steps := saved_steps(path):
        path = step_folder(path, steps[-1])
    elif not (path / "config.json").is_file() and not (path.is_dir() and path.name.startswith("step_")):
        raise UserError(f"no checkpoint in {path}: give the --out folder of train.py or convert.py, or a step in it")
    facts = read_versioned(path / "config.json", FORMAT)
    if not (isinstance(facts.get("model"), dict) and isinstance(facts.get("step"), int)):
        raise UserError(f"{path / 'config.json'} is damaged (it lacks model or step)")
    return Checkpoint(path, facts["step"], config_from(facts["model"], path), facts)


def save_checkpoint(run: Path, step: int, model: GPT, tokenizer: Tokenizer, optimizer: Tensors, **facts: Any) -> None:
    staged, path = run / ".saving", step_folder(run, step)
    weights = model.state_dict()
    if not torch.stack([tensor.isfinite().all() for tensor in weights.values()]).all():
        raise UserError(f"the weights are not finite at step {step}, so they were not saved: lower lr or adam_lr")
    try:
        shutil.rmtree(staged, ignore_errors=True)
        staged.mkdir(parents=True)
        content = dict(format=FORMAT, step=step, model=asdict(model.config), **facts)
        (staged / "config.json").write_text(json.dumps(content, indent=1))
        tokenizer.save(staged)
        write_tensors(staged / "model.safetensors", weights)
        if optimizer:
            write_tensors(staged / "optimizer.safetensors", optimizer)
        publish(staged, path)
    except (OSError, SafetensorError) as error:
        shutil.rmtree(staged, ignore_errors=True)
        fix = "earlier checkpoints are intact, so free some space and run the same command again"
        raise UserError(f"cannot save {path} ({first_line(error)}): {fix}") from None
