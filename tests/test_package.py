import os
import re
import shlex
import shutil
import subprocess
import zipfile

import pytest
from hatchling.builders.wheel import WheelBuilder
from helpers import ROOT, TINY, finish, run, spawn
from safetensors.torch import load_file

from nanopause.__main__ import COMMANDS
from nanopause.runs.folder import read_log


def test_the_wheel_holds_one_package_and_works_from_any_folder(tmp_path):
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        assert {name.split("/")[0].split("-")[0] for name in archive.namelist()} == {"nanopause"}
        archive.extractall(tmp_path / "site")
    (work := tmp_path / "work").mkdir()
    for path in ROOT.iterdir():  # the user's own files, with the names of ours
        if (path.suffix == ".py" or (path / "__init__.py").exists()) and path.name != "nanopause":
            (work / f"{path.stem}.py").write_text("raise ImportError('this is not a file of nanopause')")
    commands = [
        ["prepare"],
        ["train", "config/full_pause.py", *TINY],
        ["sample", "out/demo"],
        ["convert", "out/demo", "--export=hf"],
    ]
    code = (
        "import importlib, sys, nanopause.__main__ as cli\n"
        f"for words in {commands}: sys.argv[1:] = words; cli.main()\n"
        "for name in cli.COMMANDS: importlib.import_module('nanopause.' + name)\n"
        "print(sys.modules['nanopause.model'].__file__)"
    )
    out, _ = finish(spawn("-c", code, cwd=work, env=os.environ | {"PYTHONPATH": str(tmp_path / "site")}))
    assert str(tmp_path / "site") in out and len(read_log(work / "out/demo")) == 12
    assert "from .cache import" in (work / "hf/model.py").read_text()


@pytest.mark.parametrize("command", COMMANDS)
def test_help_shows_usage_and_keys(command):
    text = run(command, "--help")
    assert f"python {command}.py" in text and re.search(r"Keys:\n    \w+: ", text)


def test_the_docs_name_only_flags_and_files_that_exist():
    pages = {path: path.read_text("utf-8") for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}
    keys = {command: {*re.findall(r"(?m)^    (\w+):", run(command, "--help")), "help"} for command in COMMANDS}
    for path, text in pages.items():
        for link in re.findall(r"\]\((?!http)([^)#]+)", text):
            assert (path.parent / link).exists(), (path, link)
        for command, rest in re.findall(
            r"(?m)^(?:python|torchrun|nanopause).*? (\w+)\.py(.*)", text.replace("\\\n", "")
        ):
            for word in shlex.split(rest, comments=True) if command in keys else ():
                assert not word.startswith("--") or word[2:].split("=")[0] in keys[command], (path, word)
                assert not word.startswith("config/") or (ROOT / word).exists(), (path, word)


def test_the_forking_pages_patch_applies_and_branches_from_an_older_control(trained, flags, tmp_path):
    for path in [*ROOT.glob("*.py"), *ROOT.glob("data/*.py"), *ROOT.glob("evaluation/*.py")]:
        (tmp_path / path.relative_to(ROOT)).parent.mkdir(exist_ok=True)
        shutil.copy(path, tmp_path / path.relative_to(ROOT))
    patch = (ROOT / "docs/forking.md").read_text("utf-8").split("```diff\n")[1].split("```")[0]
    subprocess.run(["git", "apply"], input=patch, text=True, cwd=tmp_path, check=True)
    finish(spawn("train.py", *flags, "--second_token=0.2", f"--resume_from={trained}/step_000006", cwd=tmp_path))
    assert "ahead.weight" in load_file(tmp_path / "out/demo/step_000012/model.safetensors")
    assert read_log(tmp_path / "out/demo")[6]["loss"] > read_log(trained)[6]["loss"] + 0.5
