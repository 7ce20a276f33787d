"""The three magics, and how their errors show: the only part that needs an IPython shell."""

import sys
from collections.abc import Callable
from functools import wraps
from itertools import zip_longest
from types import TracebackType
from typing import Any

from tpu_magic.backends import choose_backend
from tpu_magic.common.errors import TpuMagicError
from tpu_magic.common.spellings import hint_for
from tpu_magic.magics import commands
from tpu_magic.magics.edits import edits_after

_MAGICS = (
    ("line", "tpu", commands.tpu_line),
    ("cell", "tpu", commands.tpu_cell),
    ("cell", "tpu_scan", commands.tpu_scan_cell),
)
# Its frame stands between the user and each error of an optimizer's arguments, and only looks on.
_ONLOOKER = "tpu_magic.fitting.keras_patches"


def register(shell: Any) -> None:
    unregister(shell)
    for kind, name, command in _MAGICS:
        shell.register_magic_function(_as_magic(command, shell), kind, name)
    shell.events.register("post_run_cell", _show_hint)
    choose_backend()


def unregister(shell: Any) -> None:
    for kind, name, _ in _MAGICS:
        shell.magics_manager.magics[kind].pop(name, None)
    # By module, as a reload may have left an older copy of the function behind.
    for callback in list(shell.events.callbacks["post_run_cell"]):
        if getattr(callback, "__module__", None) == __name__:
            shell.events.unregister("post_run_cell", callback)


def _as_magic(command: Callable[..., None], shell: Any) -> Callable[..., None]:
    @wraps(command)
    def magic(*text: str) -> None:
        __tracebackhide__ = True
        try:
            command(shell, *text)
        except BaseException as error:
            _drop_our_frames(error, shell.user_global_ns)
            raise

    return magic


def _show_hint(result: Any) -> None:
    import IPython

    error = getattr(result, "error_in_exec", None)
    hint = hint_for(error) if error is not None else None
    # Colab's IPython does not show the notes of an exception.
    in_traceback = IPython.version_info >= (9,) and hint in getattr(error, "__notes__", ())
    if hint and not in_traceback:
        print(hint, file=sys.stderr, flush=True)
    if error is not None and (edits := edits_after(error, IPython.get_ipython().user_global_ns)):
        print(edits, file=sys.stderr, flush=True)


def _drop_our_frames(error: BaseException, notebook_globals: dict[str, Any]) -> None:
    """Unlink the frames of ours that only lead to the notebook's code, or to a refusal.

    Those below the notebook's last line stay for any other error, which may be a bug of ours.
    An interrupt keeps only the notebook's own frames: where a library was at that moment is chance.
    """
    entries: list[TracebackType] = []
    entry = error.__traceback__
    while entry is not None:
        entries.append(entry)
        entry = entry.tb_next

    # The first entry is the frame that is handling the error, and cannot be unlinked.
    kept, below = entries[:1], entries[1:]
    dropping = isinstance(error, TpuMagicError | SyntaxError)
    if isinstance(error, KeyboardInterrupt):
        below = [entry for entry in below if entry.tb_frame.f_globals is notebook_globals]
        error.__cause__ = error.__context__ = None
    for entry in reversed(below):
        dropping |= entry.tb_frame.f_globals is notebook_globals
        module = str(entry.tb_frame.f_globals.get("__name__"))
        if not (module == _ONLOOKER or (dropping and module.partition(".")[0] == "tpu_magic")):
            kept.insert(1, entry)
    for outer, inner in zip_longest(kept, kept[1:]):
        outer.tb_next = inner
