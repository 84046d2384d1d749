"""A run's gain over a control, token by token, and which tokens it is on."""

from contextlib import suppress
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from nanopause.data.dataset import Dataset, open_dataset
from nanopause.data.loader import Rows
from nanopause.devices.ranks import gather
from nanopause.errors import UserError
from nanopause.evaluation.intervals import choose_units, text_margin
from nanopause.evaluation.loss import token_losses
from nanopause.evaluation.tables import table_of, with_interval
from nanopause.model import GPT
from nanopause.runs.checkpoint import Checkpoint

SPLITS = {"by_position": "Position in the document", "by_frequency": "Token frequency", "by_repetition": "Repetition"}
RATES = {
    "1 in 100 or more": (1e-2, np.inf),
    "1 in 1,000 to 1 in 100": (1e-3, 1e-2),
    "1 in 10,000 to 1 in 1,000": (1e-4, 1e-3),
    "under 1 in 10,000": (0, 1e-4),
}


class Scored(NamedTuple):
    """An entry for each scored token, in the text's order."""

    token: np.ndarray
    loss: np.ndarray
    control_loss: np.ndarray
    row: np.ndarray
    document: np.ndarray
    position: np.ndarray  # from 1: how many tokens the model could read. Both a document and a row start it again
    repeated: np.ndarray  # whether it is one of those

    @property
    def gain(self) -> np.ndarray:
        return self.control_loss - self.loss


def check_comparable(run: Checkpoint, control: Checkpoint) -> None:
    if run.tokenizer().fingerprint != control.tokenizer().fingerprint:
        raise UserError(f"{run.path} and {control.path} have different tokenizers: compare their bits a byte instead")
    if run.config.seq_len != control.config.seq_len:
        lengths = f"seq_len={run.config.seq_len} and {control.path} has {control.config.seq_len}"
        raise UserError(f"{run.path} has {lengths}, so they would read different contexts: choose another control")


def contexts(rows: Rows) -> tuple[np.ndarray, np.ndarray]:
    """Each target's position, and whether it occurred in what the model could read. Both are flat."""
    starts = (rows.opens | (np.arange(rows.opens.shape[1]) == 0)).ravel()
    piece, index = starts.cumsum() - 1, np.arange(len(starts))
    position = index - np.flatnonzero(starts)[piece] + 1

    # A (piece, token) pair as one number, to look up where in its piece a token is first an input.
    inputs, targets = ((piece << 32) + tokens.ravel() for tokens in (rows.inputs, rows.targets))
    pairs, first_seen = np.unique(inputs, return_index=True)
    found = np.searchsorted(pairs, targets).clip(max=len(pairs) - 1)
    return position, (pairs[found] == targets) & (first_seen[found] <= index)


def score_both(model: GPT, control: GPT, data: Dataset, limit: int, micro_batch: int) -> Scored:
    batches = []
    mine, theirs = (
        token_losses(model, data, limit, micro_batch, bar=True),
        token_losses(control, data, limit, micro_batch),
    )
    for (first, rows, losses), (_, _, control_losses) in zip(mine, theirs, strict=True):
        row = first + np.indices(losses.shape)[0]
        columns = (rows.targets, losses, control_losses, row, rows.opens, *contexts(rows))
        batches.append(Scored(*(column.ravel() for column in columns)))
    batches = sorted((batch for ranks in gather(batches) for batch in ranks), key=lambda batch: batch.row[0])
    scored = Scored(*map(np.concatenate, zip(*batches, strict=True)))
    scored = scored._replace(document=scored.document.cumsum())  # until now, whether it opens one
    if not (scored.token >= 0).any():
        raise UserError(f"none of the first {limit} tokens is a target: raise --eval_tokens")
    return Scored(*(column[scored.token >= 0] for column in scored))


def token_rates(run: Checkpoint, scored: Scored) -> tuple[np.ndarray, str]:
    """How common each scored token is, and where: in the run's training data if that is still there."""
    tokens, source = scored.token, "the scored text"
    if folder := run.facts["train"].get("data"):
        with suppress(UserError):
            data = open_dataset(folder)
            if data.fingerprint == run.facts["data_fingerprint"]:
                tokens, source = np.concatenate(list(data.train.sample())), "the training data"
    return np.bincount(tokens, minlength=run.config.vocab_size)[scored.token] / len(tokens), source


def by_position(position: np.ndarray) -> dict[str, np.ndarray]:
    last = int(position.max())
    edges = [0, *(4**power for power in range(1, 16) if 4**power < last), last]
    return {f"{low + 1:,} to {high:,}": (low < position) & (position <= high) for low, high in pairwise(edges)}


def summary(scored: Scored, rates: np.ndarray, rates_from: str) -> dict[str, Any]:
    """The gain is the control's mean loss minus the run's. A split's `part`s add up to it."""
    gains = scored.gain
    unit, numbers = choose_units(scored.document, scored.row, np.ones(len(gains)))

    def measure(chosen: np.ndarray) -> dict[str, Any]:
        gain = float(gains[chosen].mean())
        margin = text_margin(np.bincount(numbers, gains * chosen), np.bincount(numbers, chosen))
        interval = None if margin is None else [gain - margin, gain + margin]
        losses = dict(loss=float(scored.loss[chosen].mean()), control_loss=float(scored.control_loss[chosen].mean()))
        return dict(gain=gain, interval=interval, **losses, tokens=int(chosen.sum()))

    splits = {
        "by_position": by_position(scored.position),
        "by_frequency": {name: (low <= rates) & (rates < high) for name, (low, high) in RATES.items()},
        "by_repetition": {"occurred before": scored.repeated, "new": ~scored.repeated},
    }
    result = measure(np.ones(len(gains), bool)) | dict(paired_by=unit, frequency_in=rates_from)
    for split, groups in splits.items():
        result[split] = [
            dict(group=name, **measure(chosen), part=float(gains[chosen].sum() / len(gains)))
            for name, chosen in groups.items()
            if chosen.any()
        ]
    return result


def sentences(result: dict[str, Any]) -> list[str]:
    """What a summary says, and how to read its tables."""
    gain, losses = with_interval(result["gain"], result["interval"]), [result["control_loss"], result["loss"]]
    trust = f"In brackets is a 95% interval over {result['paired_by']}."
    if result["interval"] is None:
        trust = "The text is too short for an interval."
    return [
        f"The gain is {gain} nats a token, on {result['tokens']:,} tokens.",
        f"That is the control's loss, {losses[0]:.4f}, minus the run's, {losses[1]:.4f}, so positive is better.",
        f"{trust} These are two single runs, so seeds were not tested.",
        f"Position and repetition start again where a row cuts a document. Frequency is in {result['frequency_in']}.",
    ]


def split_table(result: dict[str, Any], split: str) -> list[dict[str, str]]:
    return [
        {
            SPLITS[split]: group["group"],
            "Tokens": f"{group['tokens']:,}",
            "Control's loss": f"{group['control_loss']:.4f}",
            "Gain": with_interval(group["gain"], group["interval"]),
            "Part of the whole gain": f"{group['part']:+.4f}",
        }
        for group in result[split]
    ]


def as_text(result: dict[str, Any]) -> str:
    return "\n\n".join(["\n".join(sentences(result)), *(table_of(split_table(result, split)) for split in SPLITS)])
