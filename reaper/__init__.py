"""Remove the locks of dead jobs, and no others.

The names in `__all__` are the whole public Python surface. Every submodule is private.
"""

from __future__ import annotations

from reaper.version import VERSION as _VERSION

TYPE_CHECKING = False  # the command imports nothing until it has put PYTHONPATH last
if TYPE_CHECKING:
    from reaper.run.errors import LockBusy, LockError, LockLost
    from reaper.run.hold import Lock, hold

__version__ = _VERSION
__all__ = ["Lock", "LockBusy", "LockError", "LockLost", "hold"]


def __getattr__(name: str) -> object:
    # Loaded on first use, so that a sweep from cron does not pay for it.
    if name not in __all__:
        raise AttributeError(f"module 'reaper' has no attribute {name!r}")
    from reaper.run import errors, hold

    module = hold if name in ("Lock", "hold") else errors
    return getattr(module, name)
