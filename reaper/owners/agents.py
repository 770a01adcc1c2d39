"""The known agents. An agent only serves its clients, so it does no work once they have gone, and keeps no lock."""

from __future__ import annotations

import re

from reaper.linux import processes

# The guard of `reaper.hold` only sends heartbeats. It has this in its command line, as a shell and as Python.
GUARD_CODE = ".guard import stand_in"

_ANY = ".*"
# By executable: what its command line must be, for a program that can also do work.
_AGENTS = {
    "gpg-agent": _ANY,
    "scdaemon": _ANY,
    "dirmngr": _ANY,
    "keyboxd": _ANY,
    "tpm2daemon": _ANY,
    "ssh-agent": _ANY,
    "ssh": r"ssh: .* \[(stopped )?mux\]",
    "dbus-daemon": _ANY,
    "git": r"\S*git credential-cache--daemon .*",
    "git-credential-cache--daemon": _ANY,
}


def is_an_agent(pid: int) -> bool:
    command = " ".join(processes.command_of(pid)).strip()
    if GUARD_CODE in command and "from reaper." in command:
        return True
    pattern = _AGENTS.get(processes.installed_program_of(pid))
    return pattern is not None and re.fullmatch(pattern, command) is not None
