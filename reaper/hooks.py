"""Run the admin's commands. Those of `on_reap` run beside the reaping, a few at a time."""

from __future__ import annotations

import os
import signal
import threading
from collections import deque
from contextlib import suppress
from typing import Any

from reaper import journal
from reaper.background import Call
from reaper.compat import OWN_PROCESS_GROUP, NamedTuple
from reaper.journal import Event
from reaper.linux import machine
from reaper.model import HOOK_NAME, Rule
from reaper.text import duration

MAX_RUNNING = 4
MAX_WAITING = 10_000
_MAX_CONTENT = 4096
_LONGEST_POLL = 20 * 86400.0
# Through a pipe, since whoever else collects our children would take the status, and a failure would pass for success.
# The command's own output goes to standard error, so that --json stays JSON.
_TELLS_ITS_STATUS = ("/bin/sh", "-c", '(exec "$@") >&2; echo $?', HOOK_NAME)
_SYSTEMD_ONLY = ("NOTIFY_SOCKET", "WATCHDOG_USEC", "WATCHDOG_PID")


class _Hook(NamedTuple):
    command: tuple[str, ...]
    timeout: float
    entry: dict[str, str]


class Hooks:
    def __init__(self, echo: bool = False) -> None:
        self.failures = 0
        self._echo = echo
        self._waiting: deque[_Hook] = deque()
        self._running = 0
        self._changed = threading.Condition()

    def submit(self, rule: Rule, entry: dict[str, str]) -> None:
        """Never waits for a command."""
        hook = _Hook(rule.on_reap, rule.on_reap_timeout, entry)
        with self._changed:
            if len(self._waiting) >= MAX_WAITING:
                self._fail(hook, f"was not run: {MAX_WAITING} are waiting already")
                return
            self._waiting.append(hook)
            if self._running < MAX_RUNNING:
                with suppress(OSError):  # short of threads, it waits for the next
                    Call(self._work)
                    self._running += 1

    def wait(self, timeout: float | None = None) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._running, timeout)
            while self._waiting:
                self._fail(self._waiting.popleft(), "was not run: the reaper is stopping")
            COMMANDS.end_all()  # nobody would be left to enforce their timeout
            self._changed.wait_for(lambda: not self._running, 1)

    def _work(self) -> None:
        while hook := self._take_one():
            if failure := COMMANDS.run(hook.command, hook.timeout, hook.entry):
                self._fail(hook, failure)

    def _take_one(self) -> _Hook | None:
        with self._changed:
            if self._waiting:
                return self._waiting.popleft()
            self._running -= 1
            self._changed.notify_all()
            return None

    def _fail(self, hook: _Hook, failure: str) -> None:
        self.note_failure("on_reap", hook.command, hook.entry, failure)

    def note_failure(self, key: str, command: tuple[str, ...], entry: dict[str, str], failure: str) -> None:
        self.failures += 1
        fields = {name: entry.get(f"REAPER_{name}") for name in ("LOCK", "WATCH", "ID")}
        path = fields["LOCK"] or fields["WATCH"]
        journal.log(Event.HOOK_FAILED, f"{key} command {command[0]} for {path} {failure}", fields, self._echo)


class Commands:
    """Those that are running, so that a reaper that stops can end them."""

    def __init__(self) -> None:
        self._groups: dict[int, object] = {}  # and for whom each runs

    def run(
        self,
        command: tuple[str, ...],
        timeout: float,
        entry: dict[str, str],
        keeps: tuple[int, ...] = (),
        client: object = None,
    ) -> str:
        """Returns how it failed, or "". It inherits the descriptors in `keeps`."""
        import shutil
        import subprocess

        environment = {name: value for name, value in os.environ.items() if name not in _SYSTEMD_ONLY}
        environment |= {
            name: value[:_MAX_CONTENT] if name == "REAPER_CONTENT" else value for name, value in entry.items()
        }
        environment.pop("REAPER_REMOVED", None)  # the kernel limits the size of an environment
        try:
            if not shutil.which(command[0]):
                return "could not start: it is not an executable"
            streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "pass_fds": keeps}
            hook = subprocess.Popen([*_TELLS_ITS_STATUS, *command], env=environment, **streams, **OWN_PROCESS_GROUP)
        except (OSError, ValueError) as error:
            return f"could not start: {getattr(error, 'strerror', error)}"
        with hook:
            assert hook.stdout
            self._groups[hook.pid] = client
            has_ended = machine.readable([hook.stdout.fileno()], min(timeout, _LONGEST_POLL))
            if not has_ended:
                _kill(hook.pid)
            del self._groups[hook.pid]
            status = hook.stdout.read().strip().decode()
        if not has_ended:
            return f"timed out after {duration(timeout)} and was killed"
        if not status:
            return "was killed"
        return "" if status == "0" else f"exited with status {status}"

    def end_all(self, client: object = None) -> None:
        """Those of one client, or everyone's."""
        for group, runs_for in list(self._groups.items()):
            if client is None or client is runs_for:
                _kill(group)


def _kill(group: int) -> None:
    with suppress(OSError):
        os.killpg(group, signal.SIGKILL)


COMMANDS = Commands()
