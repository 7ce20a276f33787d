"""`python -m tpu_magic follow DIR --data FILE.npz`: `follow`, from a shell."""

import argparse
import json
import os
import sys
import warnings
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tpu_magic.common.errors import TpuMagicError
from tpu_magic.common.notices import notify
from tpu_magic.storage.values import with_named_floats
from tpu_magic.training.follower import follow

_SAVE = "Write it with `numpy.savez(FILE, x=x, y=y)`, from numeric arrays."


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: print(message, file=sys.stderr)
            rows = follow(
                options.directory,
                *_read_data(options.data.expanduser()),
                every=options.every,
                delay=options.delay,
                timeout=options.timeout,
            )
            for row in rows:
                print(json.dumps(with_named_floats(row)), flush=True)
    except TpuMagicError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # The reader has left, as `head` does. Python would fail again on flushing at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m tpu_magic")
    command = parser.add_subparsers(dest="command", required=True).add_parser(
        "follow",
        help="evaluate each checkpoint of a folder as it arrives",
        description="Evaluate each checkpoint of a folder on the CPU, and print a line of JSON.",
        allow_abbrev=False,
    )
    command.add_argument("directory", metavar="DIR", help="the folder; it need not exist yet")
    command.add_argument(
        "--data", metavar="FILE.npz", type=Path, required=True, help="arrays named x and y"
    )
    for flag, default, text in [
        ("--every", 1.0, "between two looks at the folder (default: 1)"),
        ("--delay", 0.0, "before the first look (default: 0)"),
        ("--timeout", None, "without news, after which to end (default: no limit)"),
    ]:
        command.add_argument(flag, metavar="SECONDS", type=float, default=default, help=text)
    return parser


def _read_data(path: Path) -> tuple[Any, Any]:
    try:
        with path.open("rb") as file:
            if not zipfile.is_zipfile(file):
                raise TpuMagicError(f"{path} is not a whole .npz file. {_SAVE}")
            file.seek(0)
            arrays = np.load(file, allow_pickle=False)
            names = {name.lower(): name for name in sorted(arrays.files)}
            if arrays.files == ["arr_0", "arr_1"]:  # From `savez(FILE, x, y)`.
                names = {"x": "arr_0", "y": "arr_1"}
            if not {"x", "y"} <= names.keys():
                found = ", ".join(arrays.files) or "no arrays"
                raise TpuMagicError(f"{path} holds {found}, and needs x and y. {_SAVE}")
            x, y = names["x"], names["y"]
            if unused := [name for name in arrays.files if name not in (x, y)]:
                notify(f"Only {x} and {y} are read from {path}, not {', '.join(unused)}.")
            return arrays[x], arrays[y]
    except OSError as error:
        raise TpuMagicError(f"Cannot read {path}: {error.strerror}. Check `--data`.") from None
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise TpuMagicError(f"Cannot read {path}: {error}. {_SAVE}") from None


if __name__ == "__main__":
    sys.exit(main())
