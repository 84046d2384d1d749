import os
import re
import shlex
import zipfile
from graphlib import TopologicalSorter

import pytest
from hatchling.builders.wheel import WheelBuilder
from helpers import ROOT, TINY, finish, run, spawn

from nanopause import source
from nanopause.__main__ import COMMANDS
from nanopause.runs.log import read_log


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
    assert "from .train_kernels import" in (work / "hf/model.py").read_text()


@pytest.mark.parametrize("command", COMMANDS)
def test_help_shows_usage_and_keys(command):
    text = run(command, "--help")
    assert f"python {command}.py" in text and re.search(r"Keys:\n    \w+: ", text)


def test_the_docs_name_only_flags_and_files_that_exist():
    pages = {path: path.read_text("utf-8") for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}
    keys = {command: {*re.findall(r"(?m)^    (\w+):", run(command, "--help")), "help"} for command in COMMANDS}
    keys["bench"].add("logit_cap")  # which the forking page's patch adds
    for path, text in pages.items():
        for link in re.findall(r"\]\((?!http)([^)#]+)", text):
            assert (path.parent / link).exists(), (path, link)
        for command, rest in re.findall(
            r"(?m)^(?:python|torchrun|nanopause).*? (\w+)\.py(.*)", text.replace("\\\n", "")
        ):
            for word in shlex.split(rest, comments=True) if command in keys else ():
                assert not word.startswith("--") or word[2:].split("=")[0] in keys[command], (path, word)
                assert not word.startswith("config/") or (ROOT / word).exists(), (path, word)


def test_imports_run_one_way_and_only_scripts_import_scripts():
    scripts, imports = {f"{command}.py" for command in COMMANDS}, {}
    paths = [
        *ROOT.glob("*.py"),
        *(
            path
            for path in ROOT.glob("nanopause/**/*.py")
            if not (ROOT / path.name).exists() or path.parent.name != "nanopause"
        ),
    ]
    for path in paths:
        name = path.relative_to(ROOT).as_posix()
        files = (source.file_of(module, ROOT) for module in source.modules_named(name, path))
        imports[name] = {file[0] for file in files if file and not file[0].endswith("__init__.py")}
        assert name in scripts or not imports[name] & scripts, name
    assert "train.py" in imports["compare.py"] and len(list(TopologicalSorter(imports).static_order())) == len(paths)


def test_a_clone_has_one_copy_of_each_class():
    import model
    import nanopause.model
    import nanopause.sample
    import sample

    assert nanopause.model.GPT is model.GPT and nanopause.sample.generate is sample.generate
    assert {path.stem for path in ROOT.glob("*.py")} == {"model", "train_kernels", *COMMANDS}
