"""Run `on_reap` commands beside the reaping, a few at a time."""

from __future__ import annotations

import os
import signal
import threading
from collections import deque

from reaper.compat import OWN_PROCESS_GROUP
from reaper.model import Rule
from reaper.report import journal
from reaper.report.journal import Event
from reaper.text import duration

MAX_RUNNING = 4
MAX_WAITING = 10_000
_MAX_CONTENT = 4096
_SYSTEMD_ONLY = ("NOTIFY_SOCKET", "WATCHDOG_USEC", "WATCHDOG_PID")


class Hooks:
    def __init__(self, echo: bool = False) -> None:
        self.failures = 0
        self._echo = echo
        self._waiting: deque[tuple[Rule, dict[str, str]]] = deque()
        self._running = 0
        self._changed = threading.Condition()

    def submit(self, rule: Rule, entry: dict[str, str]) -> None:
        """Never waits for a command."""
        with self._changed:
            if len(self._waiting) >= MAX_WAITING:
                self._fail(rule, entry, f"was not run: {MAX_WAITING} are waiting already")
                return
            self._waiting.append((rule, entry))
            if self._running < MAX_RUNNING:
                self._running += 1
                threading.Thread(target=self._work, name="on_reap", daemon=True).start()

    def wait(self, timeout: float | None = None) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._running, timeout)
            while self._waiting:
                self._fail(*self._waiting.popleft(), "was not run: the reaper is stopping")

    def _work(self) -> None:
        while True:
            with self._changed:
                if not self._waiting:
                    self._running -= 1
                    self._changed.notify_all()
                    return
                rule, entry = self._waiting.popleft()
            if failure := _run(rule, entry):
                self._fail(rule, entry, failure)

    def _fail(self, rule: Rule, entry: dict[str, str], failure: str) -> None:
        self.failures += 1
        lock = entry["REAPER_LOCK"]
        message = f"on_reap command {rule.on_reap[0]} for {lock} {failure}"
        journal.log(Event.HOOK_FAILED, message, {"LOCK": lock, "ID": entry["REAPER_ID"]}, self._echo)


def _run(rule: Rule, entry: dict[str, str]) -> str:
    import subprocess

    environment = {name: value for name, value in os.environ.items() if name not in _SYSTEMD_ONLY}
    environment |= {name: value[:_MAX_CONTENT] if name == "REAPER_CONTENT" else value for name, value in entry.items()}
    environment.pop("REAPER_REMOVED", None)  # the kernel limits the size of an environment
    try:
        # Its output goes to standard error, so that --json stays JSON.
        hook = subprocess.Popen(rule.on_reap, env=environment, stdin=subprocess.DEVNULL, stdout=2, **OWN_PROCESS_GROUP)
    except (OSError, ValueError) as error:
        return f"could not start: {getattr(error, 'strerror', error)}"
    try:
        status = hook.wait(rule.on_reap_timeout)
    except subprocess.TimeoutExpired:
        try:
            os.killpg(hook.pid, signal.SIGKILL)
        except OSError as error:
            return f"is still running after {duration(rule.on_reap_timeout)}, and cannot be killed: {error.strerror}"
        hook.wait()
        return f"timed out after {duration(rule.on_reap_timeout)} and was killed"
    return "" if status == 0 else f"exited with status {status}" if status > 0 else f"died of signal {-status}"
