"""Tell a signal to `reaper run` alone, which it must pass on, from one to its process group, which the job has had too.

The kernel does not say whether a signal was sent to a whole process group. So an idle `cat` stays in the group with the
signals blocked, and /proc shows which have come for it.
"""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Collection
from contextlib import suppress

from reaper.linux import machine, processes

_SI_KERNEL = 0x80
_FROM_THE_TERMINAL = (signal.SIGINT, signal.SIGQUIT, signal.SIGWINCH)
_STOPPING = (signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU)  # we wait for its exec, so it must not stop before that
_ONE_AFTER_THE_OTHER = 0.05  # timeout(1) signals its child and then the group, and systemd each process in turn


class SignalWitness:
    def __init__(self, signals: Collection[int]) -> None:
        self._blocked = {*signals, *_STOPPING}
        self._lifeline, _ = os.pipe()  # the other end closes when we die, and that ends `cat`
        self._received: set[int] = set()
        self.pid = self._start()

    def _start(self) -> int | None:
        nowhere = [(os.POSIX_SPAWN_OPEN, fd, os.devnull, os.O_WRONLY, 0) for fd in (1, 2)]
        streams = [(os.POSIX_SPAWN_DUP2, self._lifeline, 0), *nowhere]
        with suppress(OSError):
            if machine.proc_is_ours():
                return os.posix_spawn("/bin/cat", ["cat"], {}, file_actions=streams, setsigmask=self._blocked)
        return None

    def also_received(self, received: signal.struct_siginfo) -> bool:
        """Without a witness, a job may get a signal twice, and never misses one."""
        deadline = time.monotonic() + _ONE_AFTER_THE_OTHER
        while received.si_signo not in self._received and self.pid and time.monotonic() < deadline:
            if pending := processes.signals(self.pid, b"ShdPnd"):
                self._received |= pending
                self.dismiss()  # a signal stays pending for good
                self.pid = self._start()
            else:
                time.sleep(0.002)
        was_received = received.si_signo in self._received
        self._received.discard(received.si_signo)
        return was_received or (received.si_code == _SI_KERNEL and received.si_signo in _FROM_THE_TERMINAL)

    def dismiss(self) -> None:
        if self.pid:
            os.kill(self.pid, signal.SIGKILL)
            os.waitpid(self.pid, 0)
        self.pid = None
