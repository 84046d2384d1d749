"""Builds the wheel: the scripts go inside the package `nanopause`, and their imports of each other follow them."""

import re
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

FOLDERS = ("benchmarks", "config", "data", "evaluation", "serving")


class IntoPackage(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":
            return
        root, self.scratch = Path(self.root), tempfile.TemporaryDirectory()
        scripts = [path for path in root.glob("*.py") if path.name != "hatch_build.py"]
        names = "|".join([*(path.stem for path in scripts), *FOLDERS])
        for index, path in enumerate([*scripts, *(path for folder in FOLDERS for path in root.glob(f"{folder}/*.py"))]):
            code = re.sub(rf"(?m)^( *)from ({names})\b", r"\1from nanopause.\2", path.read_text("utf-8"))
            code = re.sub(rf"(?m)^( *)import ({names})\b", r"\1from nanopause import \2", code)
            copy = Path(self.scratch.name, str(index))
            copy.write_text(code, "utf-8")
            build_data["force_include"][str(copy)] = f"nanopause/{path.relative_to(root).as_posix()}"
