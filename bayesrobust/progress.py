"""A progress bar that appears only after a delay, so that short runs print nothing."""

import sys
import time
from typing import Any, Self

_DELAY_SECONDS = 2.0
# These replace stderr with a stream that can redraw a line although it is not a TTY.
_NOTEBOOK_MODULES = ("ipykernel", "marimo", "pyodide_kernel")


def _is_stderr_interactive() -> bool:
    """Return whether stderr is a terminal or a notebook, rather than a file or a pipe."""
    stream = sys.stderr
    if any(cls.__module__.startswith(_NOTEBOOK_MODULES) for cls in type(stream).__mro__):
        return True
    return hasattr(stream, "isatty") and not getattr(stream, "closed", False) and stream.isatty()


class Progress:
    """A step counter for the stages of a run, displayed on stderr if that is interactive."""

    def __init__(self, enabled: bool) -> None:
        is_visible = enabled and _is_stderr_interactive()
        self._display_time = time.monotonic() + _DELAY_SECONDS if is_visible else float("inf")
        self._bar: Any = None
        self._label, self._total, self._completed = "", 0, 0

    def start_stage(self, label: str, total: int) -> None:
        self._label, self._total, self._completed = label, total, 0
        if self._bar is not None:
            self._bar.set_description(label, refresh=False)
            self._bar.initial = 0  # reset() keeps `initial`, which would make the rate negative
            self._bar.reset(total)

    def add_steps(self, steps: int = 1) -> None:
        self._completed += steps
        if self._bar is not None:
            self._bar.update(steps)
        elif time.monotonic() > self._display_time:
            from tqdm import tqdm

            self._bar = tqdm(
                desc=self._label, total=self._total, initial=self._completed, leave=False
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()
