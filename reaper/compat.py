"""All that differs between the versions and builds of Python that we run on, and stand-ins for parts of its library."""

from __future__ import annotations

import _blake2
import errno
import os
import re
import signal
import sys
from collections import namedtuple
from collections.abc import Callable
from enum import Enum
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Any

# A Python that was built for an old C library, as conda's is, lacks these names. Their values are fixed in the kernel.
F_OFD_GETLK = 36
F_SETSIG = 10
F_SETLEASE = 1024
CLOCK_BOOTTIME = 7


def _missing(*arguments: object) -> int:
    raise OSError(errno.ENOSYS, "this Python was built without it")


pidfd_open: Callable[[int], int] = getattr(os, "pidfd_open", _missing)
pidfd_send_signal: Callable[[int, int], object] = getattr(signal, "pidfd_send_signal", _missing)

# For subprocess.Popen. A hook in a session of its own has no terminal, which it seldom misses.
OWN_PROCESS_GROUP: dict[str, Any] = {"process_group": 0} if sys.version_info >= (3, 11) else {"start_new_session": True}


def digest(data: bytes) -> str:
    """Return a short hash. Names in shared directories hold it, so every release must compute it alike."""
    # Under FIPS, hashlib has OpenSSL's function, which knows no digest_size, and Python's own must be told its use.
    return _blake2.blake2b(data, digest_size=16, usedforsecurity=False).hexdigest()


@cache
def own_sha256() -> Any:
    """Return Python's own function where it has one, since hashlib loads OpenSSL, which takes 2 ms."""
    try:
        return import_module("_sha2" if sys.version_info >= (3, 12) else "_sha256").sha256
    except ImportError:  # Red Hat leaves it out
        return import_module("hashlib").sha256


class StrEnum(str, Enum):
    __str__ = str.__str__
    __format__ = str.__format__  # type: ignore[assignment]


if TYPE_CHECKING:
    from functools import cached_property as cached_property
    from typing import NamedTuple as NamedTuple
else:

    class _MakesNamedTuples(type):
        def __new__(cls, name: str, bases: tuple[type, ...], body: dict[str, Any]) -> type:
            if not bases:
                return super().__new__(cls, name, bases, body)
            fields = body.get("__annotations__", {})
            defaults = [body.pop(field) for field in fields if field in body]
            named_tuple = namedtuple(name, fields, defaults=defaults)
            for attribute, value in body.items():
                setattr(named_tuple, attribute, value)
            return named_tuple

    class NamedTuple(metaclass=_MakesNamedTuples):
        """Like typing's, which compiles the annotation of every field and so takes a tenth of the time to start."""

    class cached_property:
        """Before 3.12, functools has one lock for all instances, with which a hung mount would hold up every watch."""

        def __init__(self, compute: Callable[[Any], Any]) -> None:
            self._compute = compute
            self._name = compute.__name__

        def __get__(self, instance: object, owner: object = None) -> Any:
            value = self._compute(instance)
            setattr(instance, self._name, value)  # to ask for its __dict__ would make Python build one
            return value


def extended_iso(text: str) -> str:
    """An ISO 8601 time in the one spelling that `datetime.fromisoformat` takes before 3.11."""
    clock = r"(?:[T _](\d\d)(?::?(\d\d)(?::?(\d\d)(?:[.,](\d+))?)?)? ?(Z|[+-]\d\d(?::?\d\d)?)?)?"
    found = re.fullmatch(rf"(\d{{4}})-?(\d\d)-?(\d\d){clock}", text)
    if not found:
        raise ValueError(text)
    year, month, day, hour, minute, second, fraction, zone = found.groups("")
    digits = zone.replace("Z", "+00").replace(":", "").ljust(5, "0")
    offset = f"{digits[:3]}:{digits[3:]}" if zone else ""
    return f"{year}-{month}-{day}T{hour or '00'}:{minute or '00'}:{second or '00'}.{fraction[:6]:0<6}{offset}"
