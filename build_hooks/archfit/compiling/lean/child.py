"""`child.py FOLDER... -- FILE...` prunes each file, and keeps what it held as FILE.full.

Each source gets a process, since threads would take turns.
"""

import gc
import sys
from pathlib import Path


def main(arguments: list[str]) -> None:
    from archfit.compiling.lean.pruning import prune
    from archfit.compiling.lean.splitting import CannotPruneError

    middle = arguments.index("--")
    files = list(map(Path, arguments[middle + 1 :]))
    try:
        texts = prune([f.read_bytes().decode("latin-1") for f in files], tuple(arguments[:middle]))
    except CannotPruneError as reason:
        sys.exit(str(reason))
    for file, text in zip(files, texts, strict=True):
        file.replace(f"{file}.full")
        file.write_bytes(text.encode("latin-1"))


if __name__ == "__main__":
    gc.disable()  # it makes no garbage, and the search for some takes a fifth of the time
    sys.path.append(str(Path(__file__).parents[3]))
    main(sys.argv[1:])
