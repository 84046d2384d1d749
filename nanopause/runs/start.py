"""Where a job starts: its folder's newest checkpoint, another run's, someone's weights, or the seed."""

import shlex
from collections.abc import Callable
from dataclasses import replace

import torch

from nanopause import source
from nanopause.configurator import fill
from nanopause.devices.device import free_memory
from nanopause.devices.ranks import on_first_rank
from nanopause.errors import Damaged, UserError, say
from nanopause.model import GPT, PAUSE_KEYS, Config
from nanopause.runs.checkpoint import Checkpoint, misfits, model_from, open_checkpoint, saved_steps, step_folder
from nanopause.runs.folder import Run
from nanopause.runs.log import read_log
from nanopause.runs.record import SCHEDULE_KEYS, Keys, differences, find_record
from nanopause.runs.state import TrainingState
from nanopause.runs.tensors import checksum

SharedSteps = Callable[[Keys, Keys], int]  # how many steps the schedules of two sets of keys take alike
BRANCH_MAY_CHANGE = ("lr", "adam_lr", "precision")  # and the data. The branch records each.
LINEAGE = ("start_weights", "changes", "inherited_jobs", "keeps_switch")


def switched(model: GPT, free_pause: bool, seed: int, device: torch.device) -> GPT:
    """A plain copy on `device`, with the pause on or off. Tensors that only it has are drawn there, from the seed."""
    model.zero_grad()
    free_memory()
    torch.manual_seed(seed)
    with device:
        copy = GPT(replace(model.config, free_pause=free_pause))
    copy.load_state_dict(model.state_dict(), strict=False)
    return copy


def starting_point(run: Run, shared_steps: SharedSteps, starts_paused: bool) -> tuple[GPT, TrainingState]:
    """The model and the state to go on from. The run learns its step, totals, history and lineage."""
    if steps := on_first_rank(lambda: saved_steps(run.out)):
        return resume(run, steps)
    logged = on_first_rank(lambda: max((entry["step"] for entry in read_log(run.out)), default=0))
    if logged == run.keys["steps"] and any(0 < step < logged for step in run.pinned):  # so it did save once
        say(f"{run.out} has no checkpoints left: to train it again, choose another --out")
        run.step = logged
    elif run.keys["resume_from"]:
        return branch(run, open_checkpoint(run.keys["resume_from"]), shared_steps)
    run.record |= dict(start_weights=None, changes=[], inherited_jobs=[])
    torch.manual_seed(run.keys["seed"])
    if run.keys["init_from"] and not run.step:
        return from_weights(run, open_checkpoint(run.keys["init_from"]), starts_paused), {}
    return GPT(run.config), {}


def take_over(run: Run, checkpoint: Checkpoint) -> tuple[GPT, TrainingState]:
    facts = checkpoint.facts
    model = checkpoint.model(replace(run.config, free_pause=checkpoint.config.free_pause))
    state = checkpoint.training_state()
    try:
        checkpoint.tokenizer()  # so that damage to any part shows now
    except UserError as error:
        raise Damaged(str(error)) from None
    run.step, run.totals = checkpoint.step, dict(facts["totals"])
    run.record |= {key: facts[key] for key in LINEAGE if key in facts}
    run.record["flops_by"] = facts.get("flops_by", "formula")
    say(f"resuming from {checkpoint.path}")
    if edited := source.changed(facts["code"], source.hashes(run.files)) if "code" in facts else []:
        say(f"the code differs from what it trained with, in {', '.join(edited)}; its model computes the same")
    return model, state


def resume(run: Run, steps: list[int]) -> tuple[GPT, TrainingState]:
    newest = step_folder(run.out, steps[-1])
    try:
        model, state = take_over(run, open_checkpoint(newest))
    except Damaged as error:
        move = shlex.join(["mv", str(newest), str(run.out / f"damaged_{newest.name}")])
        goal = f"resume from {step_folder(run.out, steps[-2])}" if len(steps) > 1 else "start over"
        raise UserError(f"{error}: to {goal}, run `{move}` and then the same command again") from None
    run.saved_step = run.step
    run.history = [entry for entry in read_log(run.out) if entry["step"] <= run.step]
    return model, state


def check_branch(run: Run, parent: Checkpoint, shared_steps: SharedSteps) -> None:
    """A branch may change whatever the steps already taken did not depend on, and its rates and data from here on."""
    old, new = parent.facts["train"], run.keys
    if not old:
        raise UserError(f"{parent.path} has no optimizer state to resume from: use --init_from")
    unused = () if parent.config.free_pause else PAUSE_KEYS
    found = run.differences(parent.facts, {*SCHEDULE_KEYS, *BRANCH_MAY_CHANGE, *unused, "eval_tokens", "init_from"})
    if parent.step >= new["steps"]:
        found.append(f"it has done {parent.step} steps and steps is {new['steps']} here")
    elif (shared := shared_steps(old, new)) < parent.step:
        changed = differences(old, {key: new[key] for key in SCHEDULE_KEYS})
        found.append(f"{', '.join(changed)}, so the runs part after {shared} steps")
    if found:
        fix = "repeat its settings, or branch from an earlier checkpoint"
        raise UserError(f"cannot branch from {parent.path} ({'; '.join(found)}): {fix}")
    if parent.facts["data_fingerprint"] != run.data.fingerprint:
        parent.check_tokenizer(run.data.tokenizer, new["data"])


def branch(run: Run, parent: Checkpoint, shared_steps: SharedSteps) -> tuple[GPT, TrainingState]:
    check_branch(run, parent, shared_steps)
    model, state = take_over(run, parent)
    facts, folder = parent.facts, parent.path.parent
    beside = find_record(folder) or {}
    if beside.get("id") == facts["id"]:  # otherwise the checkpoint was moved away from its log
        run.history = [entry for entry in read_log(folder) if entry["step"] <= run.step]
        facts = {"jobs": beside.get("jobs", [])} | facts  # format 1 keeps them in run.json only

    old = facts["train"] | {"data": facts["data_fingerprint"]}
    new = run.keys | {"data": run.data.fingerprint}
    changed = [key for key in (*BRANCH_MAY_CHANGE, "data") if old[key] != new[key]]
    if changed:
        say(f"this branch changes {' and '.join(changed)} from step {run.step} on")
    run.record["changes"] = facts.get("changes", []) + [dict(step=run.step, key=k, before=old[k]) for k in changed]
    jobs = facts.get("inherited_jobs", []) + facts.get("jobs", [])
    run.record["inherited_jobs"] = [job for job in jobs if job["step"] < run.step]
    run.record["keeps_switch"] = parent.config.free_pause and new["steps"] > old["steps"]
    if run.config.state_layers or not source.is_stock():  # format 1's formula knows neither
        run.record["flops_by"] = "count"
    return model, state


def from_weights(run: Run, origin: Checkpoint, starts_paused: bool) -> GPT:
    """A new run on old weights. Doing that with changed code is normal, so it gets a warning only."""
    origin.check_tokenizer(run.data.tokenizer, run.keys["data"])
    theirs, weights = fill(Config, origin.facts["model"]), origin.weights()
    run.record["start_weights"] = checksum(weights)
    keep_pause = theirs.free_pause and starts_paused
    if theirs.free_pause and not keep_pause:
        say(f"{origin.path} uses the pause and this run starts without it: --pause_start=0 would keep it")
    as_trained = replace(run.config, **{key: getattr(theirs, key) for key in ("free_pause", *PAUSE_KEYS)})

    edited = origin.edited_files() if "code" in origin.facts or source.is_stock() else ["model.py"]
    if not edited:
        model_from(as_trained, weights, origin.path)  # refuses another shape
    model = GPT(replace(run.config, free_pause=keep_pause))
    different = misfits(model, weights)
    if edited:
        say(f"warning: {origin.path} was made by other code ({', '.join(edited)}), so the model may start differently")
        for name in different.keys() & weights.keys() & model.state_dict().keys():
            raise UserError(f"{origin.path} does not fit this model: {different[name]}; keep the shape that it has")
        if different:
            say(f"warning: {len(different)} tensors are drawn anew or dropped, such as {next(iter(different))}")
    model.load_state_dict(weights, strict=False)
    return model
