"""`nanopause train ...` and `torchrun -m nanopause train ...` run train.py, and likewise the other scripts."""

import importlib
import sys

COMMANDS = ("prepare", "train", "sample", "eval", "compare", "bench", "convert")


def main() -> None:
    command = sys.argv.pop(1) if len(sys.argv) > 1 else ""
    if command not in COMMANDS:
        asked = command in ("-h", "--help")
        print(f"usage: nanopause {'|'.join(COMMANDS)} [--help] ...", file=sys.stdout if asked else sys.stderr)
        sys.exit(0 if asked else 2)
    sys.argv[0] = f"nanopause {command}"
    importlib.import_module(f"nanopause.{command}").main()


if __name__ == "__main__":
    main()
