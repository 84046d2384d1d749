"""Which runs a comparison is made of: its arms, times the points of its sweep, times its seeds."""

import itertools
import re
import shlex
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

from nanopause.configurator import checked, declared, parse_flags
from nanopause.errors import UserError
from nanopause.model import PAUSE_KEYS
from nanopause.runs.record import FREE_KEYS

SHARED_KEYS = ("data", "seq_len", "batch_tokens", "eval_tokens", "seed", "out")  # or losses would not be comparable
Keys = dict[str, Any]


@dataclass(frozen=True)
class Trial:
    arm: str
    seed: int
    overrides: Keys  # the arm's own
    point: Keys | None  # the swept values; None while it waits for the sweep to say which are best

    @property
    def name(self) -> str:
        if self.point is None:
            return f"{self.arm}@best_seed{self.seed}"
        swept = "".join(f"@{key}={quote(str(value), safe='+')}" for key, value in self.point.items())
        return f"{self.arm}{swept}_seed{self.seed}"


def schedule_arms(schedules: list[float], with_shared_ffn: bool) -> dict[str, Keys]:
    names: dict[float, str] = {}
    for start in dict.fromkeys(schedules):
        name = f"switch_{int(round(100 * start, 6))}" if start else "full"
        names[start] = f"switch_{start}" if name in names.values() else name
    arms = {name: {"pause_start": start, "shared_ffn": False} for start, name in names.items()}
    if with_shared_ffn:
        arms |= {f"{name}_shared": {"pause_start": start, "shared_ffn": True} for start, name in names.items()}
    return arms


def parse_arm(text: str, taken: list[str], schemas: list[type]) -> tuple[str, Keys]:
    """From "NAME: key=value key=value"."""
    name, _, overrides = text.partition(":")
    try:
        flags = ["--" + word.removeprefix("--") for word in shlex.split(overrides)]
    except ValueError as error:
        raise UserError(f'cannot read --arm "{text}": {error}') from None
    # Some file systems take names that differ only in case for one folder.
    if not re.fullmatch(r"\w[\w.-]*", name) or name.casefold() in map(str.casefold, taken) or not flags:
        raise UserError(f'an arm needs a new name and overrides, as in --arm "late: pause_start=0.9", not "{text}"')
    keys = parse_flags(None, *schemas, argv=flags)[1]
    if shared := [key for key in keys if key in SHARED_KEYS]:
        raise UserError(f"arm {name} sets {', '.join(shared)}, which all arms must share: make it a plain flag")
    if keys.keys() & set(PAUSE_KEYS) and "pause_start" not in keys:
        raise UserError(f"arm {name} starts from the control and would never use the pause: add pause_start to it")
    return name, keys


def parse_sweeps(texts: list[str], schemas: list[type]) -> list[Keys]:
    """Every combination of the values in each "KEY=A,B,C". With no sweep there is one, and it is empty."""
    instead = {"seed": "use --seeds", "pause_start": "use --schedules", "steps": "use --longer, or an --arm"}
    instead = dict.fromkeys(SHARED_KEYS, "all runs must share it") | instead
    instead = dict.fromkeys((*FREE_KEYS, "init_from", "vocab_size"), "make it a plain flag, or an --arm") | instead
    values: dict[str, list[Any]] = {}
    for text in texts:
        key, _, listed = text.partition("=")
        key, words = key.strip().replace("-", "_"), listed.replace(",", " ").split()
        if not words:
            raise UserError(f'a sweep needs a key and its values, as in --sweep lr=0.005,0.01,0.02, not "{text}"')
        if key in instead:
            raise UserError(f"{key} cannot be swept: {instead[key]}")
        parsed = [checked(key, word, declared(schemas)) for word in words]
        values[key] = list(dict.fromkeys(values.get(key, []) + parsed))
    return [dict(zip(values, point, strict=True)) for point in itertools.product(*values.values())]


@dataclass(frozen=True)
class Design:
    arms: dict[str, Keys]  # each arm's overrides, the control's first
    points: list[Keys]
    seeds: list[int]
    control_seeds: list[int]
    confirm_seeds: list[int]
    once: list[str]

    def __post_init__(self) -> None:
        if self.confirm_seeds and not self.points[0]:
            raise UserError("--confirm_seeds repeats the best of a sweep: add --sweep, or use --seeds")
        if used := set(self.confirm_seeds).intersection(self.seeds + self.control_seeds):
            raise UserError(f"the sweep itself runs on seed {min(used)}: give --confirm_seeds others")
        for name in self.once:
            if name not in list(self.arms)[1:]:
                raise UserError(f"--once cannot take {name}: choose among {', '.join(list(self.arms)[1:])}")
        for name in self.repeated:
            if both := [key for key in self.points[0] if key in self.arms[name]]:
                raise UserError(f"arm {name} sets {both[0]}, which is swept: drop one, or add --once {name}")

    @property
    def repeated(self) -> list[str]:
        return [name for name in self.arms if name not in self.once]

    def trial(self, arm: str, seed: int, point: Keys | None) -> Trial:
        """A run without the pause is the same at every value of one of the pause's keys, so it has just one."""
        overrides = self.arms[arm]
        unused = {*overrides, *(PAUSE_KEYS if overrides.get("pause_start", 1) == 1 else ())}
        if point is not None:
            point = {key: value for key, value in point.items() if key not in unused}
        return Trial(arm, seed, overrides, point)

    def sweep(self) -> list[Trial]:
        """The runs that wait for no result."""
        trials = []
        for seed, point in itertools.product(self.seeds + self.control_seeds, self.points):
            trials += [self.trial(arm, seed, point) for arm in (self.repeated if seed in self.seeds else ["control"])]
        return list({trial.name: trial for trial in trials}.values())

    def sequel(self, best: dict[str, Keys]) -> list[Trial]:
        """The runs at each arm's best point, of which `best` has those that are known."""
        trials = [self.trial(arm, self.seeds[0], best.get("control")) for arm in self.arms if arm in self.once]
        for seed in dict.fromkeys(self.confirm_seeds):
            trials += [self.trial(arm, seed, best.get(arm)) for arm in self.repeated]
        return trials
