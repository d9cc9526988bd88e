"""The lifetime of the libraries' opaque handles, and of the objects that own one."""

import ctypes
import os
import sys
from collections.abc import Callable
from typing import Any


class Handle(ctypes.c_void_p):
    """Destroys its object when the last reference goes. A call in progress holds one, as an
    argument, so no thread can lose the object while it is inside the library.
    """

    def __init__(self, destroy: Callable[[int], None]) -> None:
        self._destroy, self._process = destroy, os.getpid()

    def __copy__(self) -> "Handle":
        """A second owner would destroy the object again."""
        return self

    def __del__(self, exiting: Any = sys.is_finalizing, process: Any = os.getpid) -> None:
        # At exit, daemon threads may hold the library's locks; in a forked child, they are gone
        # and so is the GPU's context. The defaults outlast the module's globals.
        if exiting() or process() != self._process:
            return
        # Another finaliser in the same cycle of garbage may yet make a call. NULL is refused.
        pointer, self.value = self.value, None
        if pointer:
            self._destroy(pointer)


class Owner:
    """An object around a handle. A copy or a pickle is made anew, from the same arguments."""

    handle: Handle
    _fixed: frozenset[str] = frozenset()

    def _made_from(self, **arguments: Any) -> None:
        """Ends `__init__`. The library trusts sizes that follow from the attributes, so they are
        read-only from here on.
        """
        self._arguments = arguments
        self._fixed = frozenset(vars(self))

    def __setattr__(self, name: str, value: object) -> None:
        if name in self._fixed:
            raise AttributeError(f"{type(self).__name__}.{name} is read-only; make another")
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        return self._arguments

    def __setstate__(self, state: dict[str, Any]) -> None:
        type(self).__init__(self, **state)
