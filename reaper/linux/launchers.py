"""Recognise what systemd, a login or a container runtime has started, and tell when that was."""

from __future__ import annotations

import os

from reaper.linux import boot, machine, processes

# By the names of their processes and of their PAM services. `su` and `sudo` are missing on purpose: a job can run them.
_LOGINS = ("sshd", "login", "remote", "cron", "crond", "atd", "gdm-password", "lightdm", "sddm", "cockpit")
_RUNTIMES = ("containerd-shim", "conmon", "lxc-start", "systemd-nspawn")
_BATCH_RUNNERS = ("run-parts", "anacron")
_REGISTRATION = 30.0  # a login begins a little before logind hears of it
_UNITS = "/run/systemd/units"
_SESSIONS = "/run/systemd/sessions"


def starts_sessions_or_containers(pid: int) -> bool:
    name = processes.name_of(pid)
    return name in _LOGINS or name.startswith(_RUNTIMES)


def is_a_runtime(pid: int) -> bool:
    return processes.installed_program_of(pid).startswith(_RUNTIMES)


def starts_jobs(pid: int) -> bool:
    """Whether it starts one job after another, and is part of none."""
    return starts_sessions_or_containers(pid) or processes.name_of(pid) in _BATCH_RUNNERS


def launch_time(pid: int, start_ticks: int, audit_session: int) -> float | None:
    """Return when its service, login or container was started, or None if it may have come about in another way."""
    began = boot.start_time(start_ticks)
    if audit_session != processes.NO_AUDIT_SESSION:  # which a cron job hands on to any runtime that it starts
        recorded = _login_time(audit_session) or _service_start(pid, began=None)
    elif is_a_runtime(pid):
        return began
    else:
        recorded = _service_start(pid, began)
    # A record from before the clock was set back would seem later than a lock that was written afterwards.
    if recorded is None or recorded > began + _REGISTRATION:
        return None
    return recorded - boot.set_back_by()


def _service_start(pid: int, began: float | None) -> float | None:
    """Under KillMode=process, as with cron, the jobs from before a restart are still in the service.

    The environment tells them apart. Where that is gone, `began` does, for a process that has no audit session.
    """
    service = _current_invocation(pid)
    if service is None:
        return None
    invocation, started = service
    its_invocation = processes.environment_variable(pid, "INVOCATION_ID")
    if its_invocation is not None:
        return started if its_invocation == invocation else None
    return started if began is not None and began > started - boot.RESOLUTION else None


def _current_invocation(pid: int) -> tuple[str, float] | None:
    """Return the id and the time of its service's latest start. `su` can move a process, but only into a scope."""
    try:
        link = f"{_UNITS}/invocation:{_service_of(pid)}"
        return os.readlink(link), os.lstat(link).st_mtime
    except OSError:
        return None


def _service_of(pid: int) -> str:
    for line in os.fsdecode(machine.read(f"/proc/{pid}/cgroup")).splitlines():
        _, controller, path = line.split(":", 2)
        units = [part for part in path.split("/") if part and not part.endswith(".slice")]
        if controller in ("", "name=systemd") and units and units[0].endswith(".service"):
            is_below_a_users_manager = units[0].startswith("user@") and units[1:] != ["init.scope"]
            return "" if is_below_a_users_manager else units[0]
    return ""


def _login_time(audit_session: int) -> float | None:
    """logind names a login after its audit session, and keeps the record for as long as a process is left of it."""
    try:
        lines = os.fsdecode(machine.read(f"{_SESSIONS}/{audit_session}")).splitlines()
        record = dict(line.split("=", 1) for line in lines if "=" in line)
        return int(record["REALTIME"]) / 1e6 if record["SERVICE"] in _LOGINS else None
    except (OSError, KeyError, ValueError):
        return None
