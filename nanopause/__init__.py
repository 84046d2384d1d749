"""nanopause as an installed package.

In a clone the scripts lie one folder up and import each other by plain names. A wheel has them in this folder, with
`nanopause.` put before those names by hatch_build.py, so that it installs no top-level `model` or `data`.
"""

from pathlib import Path

if not Path(__file__).with_name("model.py").exists():
    __path__.append(str(Path(__file__).parent.parent))
