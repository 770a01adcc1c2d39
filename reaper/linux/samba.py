"""The directories that this host's Samba server lets its clients write to."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import suppress

from reaper.linux import machine, snapshots

_CONFIG = "/etc/samba/smb.conf"
_USER_SHARES = "/var/lib/samba/usershares"
_SERVER = "/usr/sbin/smbd"
_HOMES = "/home"
_HERE = -100  # AT_FDCWD
_YES = ("yes", "true", "on", "1")
_SYNONYMS = {"directory": "path", "printok": "printable", "writeable": "writable", "writeok": "writable"}
_SECTION_OR_SETTING = r"(?m)^[ \t]*(?:\[(.*?)\]|(\w[\w \t]*)=(.*))"

Share = dict[str, str]


def writable_directories() -> list[str]:
    sections = _sections()
    defaults = sections.pop("global")
    if not os.path.exists(_SERVER):  # Fedora's stock config has writable homes, and comes with the client too
        sections.pop("homes", None)
    found = []
    for name, own in sections.items():
        share = defaults | sections.get(own.get("copy", "").lower(), {}) | own
        path = share.get("path") or ("%H" if name == "homes" else "")
        if _is_writable(share):
            found.append(_before_any_variable(path))
    return [path for path in (*found, *_user_shares()) if path.startswith("/") and "\0" not in path]


def _is_writable(share: Share) -> bool:
    if share.get("printable", "no").lower() in _YES or share.get("available", "yes").lower() not in _YES:
        return False
    return share.get("writable", "no").lower() in _YES or bool(share.get("writelist"))


def _before_any_variable(path: str) -> str:
    """`/srv/%U` can be any directory in /srv."""
    fixed, variable, _ = path.replace("%H", f"{_HOMES}/%U").partition("%")
    return os.path.dirname(fixed) if variable else fixed


def _sections() -> dict[str, Share]:
    section: Share = {}
    sections = {"global": section}
    for heading, key, value in _settings(_CONFIG):
        if heading:
            section = sections.setdefault(heading, {})
        elif key == "readonly":
            section["writable"] = "no" if value.lower() in _YES else "yes"
        else:
            section[_SYNONYMS.get(key, key)] = value
    return sections


def _settings(file: str, including: tuple[str, ...] = ()) -> Iterator[tuple[str, str, str]]:
    """Each heading, or key and value, with those of an included file in its place. configparser cannot do that."""
    try:
        text = os.fsdecode(machine.read(file))
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError, PermissionError):
        return
    for heading, key, value in re.findall(_SECTION_OR_SETTING, re.sub(r"\\\r?\n[ \t]*", "", text)):
        key = "".join(key.lower().split())
        value = value.strip().strip('"')
        if key != "include":
            yield heading.strip().lower(), key, value
        elif value.startswith("/") and value not in including:
            yield from _settings(value, (*including, value))


def _user_shares() -> Iterator[str]:
    """Those of `net usershare`, which a file manager makes."""
    try:
        names = os.listdir(_USER_SHARES)
    except (FileNotFoundError, PermissionError):
        return
    for name in names:
        with suppress(FileNotFoundError, PermissionError):
            # Users write here, so it is read with the same care as a lock.
            content = snapshots.take(_HERE, f"{_USER_SHARES}/{name}", snapshots.any_links).content
            if with_full_access := re.search(rb"(?m)^path=(.*)$(?s:.*)^usershare_acl=.*:[Ff]", content):
                yield os.fsdecode(with_full_access[1])
