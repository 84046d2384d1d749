"""Settling a job's inputs before it starts: the model's shape, the data, and what it keeps of an earlier run."""

from dataclasses import asdict, replace
from pathlib import Path

from nanopause.configurator import fill
from nanopause.data.dataset import Dataset, open_dataset
from nanopause.data.loader import row_count
from nanopause.devices.device import open_device
from nanopause.devices.fast_path import choose_speed
from nanopause.errors import UserError, require, say
from nanopause.model import PAUSE_KEYS, Config
from nanopause.runs.checkpoint import Checkpoint, open_checkpoint, saved_steps, step_folder
from nanopause.runs.flops import flops_per_token
from nanopause.runs.log import log_lines
from nanopause.runs.record import Keys, find_record
from nanopause.runs.start import SharedSteps


def own_record(out: str) -> Keys | None:
    """Of the run that a job would resume."""
    record = find_record(Path(out)) if saved_steps(Path(out)) or log_lines(Path(out)) else None
    return record if record and record["train"] else None


def inherited_shape(values: Keys, out: str, init_from: str | None, resume_from: str | None) -> Keys:
    """The model keys that `init_from` brings. A run that has begun no longer needs its source for them."""
    if not init_from:
        return {}
    record = own_record(out)
    config = fill(Config, (record or open_checkpoint(resume_from or init_from).facts)["model"])
    keys = {key: value for key, value in asdict(config).items() if config.free_pause or key not in PAUSE_KEYS}
    keys["context"] = max(config.context, values.get("seq_len", 0)) if not (record or resume_from) else config.context
    return keys


def with_earlier_tokenizer(data: Dataset, origin: str | None) -> Dataset:
    """A model keeps the token that opened its documents, and its chat template."""
    if not origin:
        return data
    try:
        checkpoint = open_checkpoint(origin)
        tokenizer = checkpoint.tokenizer()
    except UserError:
        return data  # the job says so when it starts, with the way back
    data = data.as_trained(tokenizer, checkpoint.facts.get("data_fingerprint"))
    gains_template = tokenizer.chat_template and not data.tokenizer.chat_template
    if gains_template and tokenizer.fingerprint == data.tokenizer.fingerprint:
        return replace(data, tokenizer=tokenizer)
    return data


def model_and_data(
    values: Keys, folder: str, out: str, init_from: str | None, resume_from: str | None
) -> tuple[Config, Dataset]:
    if values.get("free_pause") is not None:
        raise UserError("the trainer sets free_pause: use --pause_start=0 for a full pause, or 1 for none")
    inherited = inherited_shape(values, out, init_from, resume_from)
    config = fill(Config, inherited | values | {"free_pause": False})
    data = with_earlier_tokenizer(open_dataset(folder), out if saved_steps(Path(out)) else resume_from or init_from)
    if not row_count(data.train, config.seq_len) or len(data.val) < 2:
        sizes = f"{len(data.train)} training and {len(data.val)} validation tokens"
        raise UserError(f"{folder} has only {sizes}: add text, or lower seq_len={config.seq_len}")
    return replace(config, vocab_size=inherited.get("vocab_size", data.tokenizer.vocab_size)), data


def lengthened(parent: Checkpoint, keys: Keys, shared_steps: SharedSteps) -> Keys:
    """A longer run starts before its parent's cooldown, and a switch that had happened by then stays where it was."""
    old, folder = parent.facts["train"], Path(keys["resume_from"])
    switch = shared_steps(old, old | {"pause_start": 1.0})
    same_switch = keys | {"pause_start": switch / keys["steps"]}
    if steps := saved_steps(folder):  # a run, and not one checkpoint
        usable = [step for step in steps if step <= shared_steps(old, same_switch)]
        if usable and usable[-1] <= switch:
            usable = [step for step in usable if step <= shared_steps(old, keys)]
        if not usable:
            fix = "repeat its warmup_steps and cooldown, or name the run that it branched from"
            raise UserError(f"{folder} has kept no checkpoint from before it parts from the longer run: {fix}")
        parent = open_checkpoint(step_folder(folder, usable[-1]))
    moved = parent.step > switch and shared_steps(old, keys) < parent.step
    return dict(resume_from=str(parent.path), pause_start=(same_switch if moved else keys)["pause_start"])


def settled_keys(keys: Keys, config: Config, shared_steps: SharedSteps) -> Keys:
    """The training keys that the command leaves open, or that an earlier run has decided."""
    if keys["wandb"]:
        require("wandb", "wandb")
    device = open_device(keys["device"])
    control_flops = flops_per_token(config, False) * keys["steps"] * keys["batch_tokens"]
    precision, compile = choose_speed(device, keys["precision"], keys["compile"], control_flops)
    afresh = dict(precision=precision, compile=compile, pause_start=keys["pause_start"])

    record, kept = own_record(keys["out"]), {}
    if record and record.get("keeps_switch"):
        kept["pause_start"] = record["train"]["pause_start"]
    if keys["resume_from"] and not saved_steps(Path(keys["out"])):
        parent = open_checkpoint(keys["resume_from"])
        record = record or parent.facts
        if parent.facts["train"] and keys["steps"] > parent.facts["train"]["steps"]:
            kept = lengthened(parent, keys, shared_steps)
    if old := (record or {}).get("train"):
        if keys["precision"] == "auto":
            kept["precision"] = old["precision"]
        if keys["compile"] is None:
            kept["compile"] = device.type == "cuda" if old["compile"] is None else old["compile"]

    if unlike := [key for key in afresh if kept.get(key, afresh[key]) != afresh[key]]:
        said = ", ".join(f"{key}={kept[key]} and not {afresh[key]}" for key in unlike)
        say(f"this goes on as the run began, which is not what the command alone would give: {said}")
    return afresh | kept
