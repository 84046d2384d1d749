"""One checkpoint: a folder of JSON, safetensors and the tokenizer. It can be moved anywhere, and holds no code."""

import json
import os
import re
import shlex
import shutil
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from nanopause import source
from nanopause.configurator import checked, declared
from nanopause.data.tokenizer import Tokenizer, load_tokenizer
from nanopause.errors import Damaged, Diverged, UserError, first_line, say
from nanopause.files import publish, read_versioned
from nanopause.model import GPT, Config
from nanopause.runs.probe import agree, probe
from nanopause.runs.state import TrainingState, format_1_state, pack, unpack
from nanopause.runs.tensors import Tensors, checksum, read_tensors, write_tensors

FORMAT = 2


def step_folder(run: Path, step: int) -> Path:
    return run / f"step_{step:06d}"


def saved_steps(run: Path) -> list[int]:
    return sorted(int(path.name[5:]) for path in run.glob("step_*") if re.fullmatch(r"step_\d{6,}", path.name))


class SkipInit(TorchFunctionMode):
    """Leaves weights undrawn, which saves seconds when they are about to be replaced."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return kwargs["tensor"] if func is torch.nn.init.normal_ else func(*args, **(kwargs or {}))


def config_from(keys: dict[str, Any], origin: object, fix: str = "open it with the code that wrote it") -> Config:
    """A key that is missing takes its default. One that is unknown, as from a fork, is refused."""
    kinds = declared([Config])
    if unknown := keys.keys() - kinds.keys():
        raise UserError(f"{origin} has the model key {', '.join(sorted(unknown))}, which this code lacks: {fix}")
    return Config(**{key: checked(key, value, kinds, f"{origin}: ") for key, value in keys.items()})


def misfits(model: GPT, weights: Tensors) -> dict[str, str]:
    wanted, found = ({name: tuple(t.shape) for name, t in tensors.items()} for tensors in (model.state_dict(), weights))
    return {
        name: f"{name} is {found.get(name, 'absent')} there and {wanted.get(name, 'absent')} here"
        for name in sorted(wanted | found)
        if wanted.get(name) != found.get(name)
    }


def model_from(
    config: Config, weights: Tensors, origin: object, fix: str = "keep the shape that it was made with"
) -> GPT:
    """A plain model in fp32, on a copy of the weights and on their device."""
    with SkipInit(), torch.random.fork_rng(devices=[]), next(iter(weights.values()), torch.empty(0)).device:
        model = GPT(config)
    for misfit in misfits(model, weights).values():
        raise UserError(f"{origin} does not fit this model: {misfit}; {fix}")
    model.load_state_dict(weights)
    return model


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    step: int
    facts: dict[str, Any]  # all of config.json

    @property
    def config(self) -> Config:
        """free_pause is whether the last step used it."""
        return config_from(self.facts["model"], self.path, self.other_code() or "open it with the code that wrote it")

    def edited_files(self) -> list[str]:
        """Those of the model's files that are not as they were. Format 1 cannot tell."""
        return source.changed(self.facts["code"], source.hashes(source.model_files())) if "code" in self.facts else []

    def other_code(self) -> str | None:
        """What to tell someone whose code cannot use this checkpoint."""
        if not (edited := self.edited_files()):
            return None
        copy = source.copy_name(self.facts["code"])
        folder = self.path.parent / copy if (self.path.parent / copy).is_dir() else Path("ITS_RUN", copy)
        example = shlex.join(["python", str(folder / "sample.py"), str(self.path)])
        return (
            f"the code has changed since, in {', '.join(edited)}. Undo that, or run the saved code's scripts, as in "
            f"`{example}`. To train this code from those weights, pass --init_from and a new --out"
        )

    def weights(self) -> Tensors:
        return read_tensors(self.path / "model.safetensors", copy=False)

    def model(self, config: Config | None = None) -> GPT:
        """Refused if this code would compute something else from its weights."""
        weights, fix = self.weights(), self.other_code()
        model = model_from(self.config, weights, self.path, fix or "keep the shape that it was made with")
        if fix and not self.is_same_function(model, weights):
            raise UserError(f"{self.path} holds a model that computed something else: {fix}")
        if "code" not in self.facts and not source.is_stock():
            say(f"{self.path} has format 1, which cannot tell whether this edited code is what it trained with")
        return model if config in (None, self.config) else model_from(config or self.config, weights, self.path)

    def is_same_function(self, model: GPT, weights: Tensors) -> bool:
        if self.facts["probed"] != dict(model=self.facts["model"], weights=checksum(weights)):
            say(f"{self.path} and the code have both been edited, so nothing shows that they still belong together")
            return True
        return agree(read_tensors(self.path / "probe.safetensors"), probe(model))

    def training_state(self) -> TrainingState:
        tensors = read_tensors(self.path / "optimizer.safetensors")
        if self.facts["format"] == 1:
            return format_1_state(tensors)
        try:
            return unpack(read_versioned(self.path / "optimizer.json", FORMAT)["state"], tensors)
        except KeyError as missing:
            raise Damaged(f"the optimizer's state in {self.path} is damaged (it lacks {missing})") from None

    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(self.path)

    def check_tokenizer(self, theirs: Tokenizer, data: str) -> None:
        """Refuse data whose ids mean something else to this model."""
        ours = self.tokenizer()
        if ours.files != theirs.files and ours.fingerprint != theirs.fingerprint:
            names = " and ".join(f"{t.spec['name']} ({t.vocab_size} ids)" for t in (ours, theirs))
            fix = f"prepare the data with --tokenizer={self.path}"
            raise UserError(f"{self.path} and {data} have different tokenizers, {names}: {fix}")


def open_checkpoint(name: str | Path) -> Checkpoint:
    """One checkpoint, or the newest of a run."""
    path = Path(name).expanduser()
    if steps := saved_steps(path):
        path = step_folder(path, steps[-1])
    elif not (path / "config.json").is_file() and not (path.name.startswith("step_") and os.path.lexists(path)):
        raise UserError(f"no checkpoint in {path}: give the --out folder of train.py or convert.py, or a step in it")
    facts = read_versioned(path / "config.json", FORMAT)
    if not (isinstance(facts.get("model"), dict) and isinstance(facts.get("step"), int)):
        raise Damaged(f"{path / 'config.json'} is damaged (it lacks model or step)")
    return Checkpoint(path, facts["step"], facts)


def save_checkpoint(
    run: Path,
    step: int,
    model: GPT,
    tokenizer: Tokenizer,
    state: TrainingState,
    files: source.Files | None = None,
    **facts: Any,
) -> None:
    """`files` is the source that made it, of which the run keeps a copy. The default is the model's."""
    staged, path, files = run / ".saving", step_folder(run, step), files or source.model_files()
    weights, keys = model.state_dict(), json.loads(json.dumps(asdict(model.config)))
    if not torch.stack([p.isfinite().all() for p in model.parameters()]).all():
        raise Diverged(f"the weights are not finite at step {step}, so they were not saved: lower lr or adam_lr")
    try:
        shutil.rmtree(staged, ignore_errors=True)
        staged.mkdir(parents=True)
        source.save_copy(files, run)
        tokenizer.save(staged)
        probed = dict(model=keys, weights=write_tensors(staged / "model.safetensors", weights))
        write_tensors(staged / "probe.safetensors", probe(model_from(model.config, weights, path)))
        if state:
            tensors: Tensors = {}
            (staged / "optimizer.json").write_text(json.dumps(dict(format=FORMAT, state=pack(state, "", tensors))))
            write_tensors(staged / "optimizer.safetensors", tensors)
        content = dict(format=FORMAT, step=step, model=keys, **facts, code=source.hashes(files), probed=probed)
        (staged / "config.json").write_text(json.dumps(content, indent=1))
        publish(staged, path)
    except OSError as error:
        shutil.rmtree(staged, ignore_errors=True)
        fix = "earlier checkpoints are intact, so free some space and run the same command again"
        raise UserError(f"cannot save {path} ({first_line(error)}): {fix}") from None
