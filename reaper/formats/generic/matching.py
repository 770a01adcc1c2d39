"""Match the admin's regex in a process of its own. In ours, one slow match would stop every thread and every signal."""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from typing import Any

from reaper.background import shared_lock
from reaper.model import MATCHER_NAME

TOO_SLOW = "too slow"
# It counts processor time, so a busy machine changes nothing. It leaves when idle, or `reaper run` would wait for it.
_MATCHER = f"""import json, re, select, signal, sys
def give_up(*_):
    raise TimeoutError
signal.signal(signal.SIGVTALRM, give_up)
signal.pthread_sigmask(signal.SIG_SETMASK, ())
while select.select([0], [], [], 0.1)[0]:
    line = sys.stdin.readline()
    if not line:
        break
    pattern, texts = json.loads(line)
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.2)
        found = next(filter(None, (re.fullmatch(pattern, text) for text in texts)), None)
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        print(json.dumps(found and found.groupdict()), flush=True)
    except TimeoutError:
        print('"{TOO_SLOW}"', flush=True)"""
_matcher_lock = shared_lock()
_matchers: dict[int, Any] = {}  # by the PID that started it, since a forked child needs its own


def fullmatch(pattern: str, texts: tuple[str, ...]) -> object:
    """The groups in the first text that fits, or None, or TOO_SLOW."""
    import json
    import subprocess

    with _matcher_lock:
        for _ in range(3):  # it may just be leaving
            matcher: Any = _matchers.get(os.getpid())
            if matcher is None:
                command = [sys.executable, "-I", "-S", "-c", _MATCHER, MATCHER_NAME]
                matcher = subprocess.Popen(
                    command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
                )
                _matchers[os.getpid()] = matcher
            with suppress(BrokenPipeError):
                matcher.stdin.write(json.dumps([pattern, texts]).encode() + b"\n")
                matcher.stdin.flush()
                if answer := matcher.stdout.readline():
                    return json.loads(answer)
            with suppress(BrokenPipeError):
                _matchers.pop(os.getpid()).communicate()
    raise OSError("the process that matches the regex does not answer")
