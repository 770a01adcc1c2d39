"""`hold` gives its lock back however many signals arrive, also if the program exits at once."""

import signal
import subprocess
import sys

import pytest
from support import names, run

PRELUDE = "import asyncio, contextlib, os, reaper, signal, sys, time\nL = sys.argv[1]\n"
BLOCKS = {
    "with": "with reaper.hold(L): pass",
    "decorator": "reaper.hold(L)(lambda: None)()",
    "ExitStack": "with contextlib.ExitStack() as stack: stack.enter_context(reaper.hold(L))",
    "async with": "async def work():\n async with reaper.hold(L): pass\nasyncio.run(work())",
}
# The thread that takes or releases the lock stops before this call, and interrupts the main thread again and again.
INTERRUPTS = """import threading
real = os.{call}
def interrupting(*arguments, **options):
    os.{call} = real
    os.write(1, b"interrupted")
    for _ in range(50):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        time.sleep(0.001)
    return real(*arguments, **options)
os.{call} = interrupting
"""


@pytest.mark.parametrize("call", ["unlink", "rename"], ids=["as it enters", "as it leaves"])
@pytest.mark.parametrize("block", BLOCKS.values(), ids=list(BLOCKS))
def test_the_exit_waits_for_the_release(lock, spawn, block, call):
    script = PRELUDE + INTERRUPTS.format(call=call) + block
    program = spawn(sys.executable, "-c", script, lock, stderr=subprocess.DEVNULL)
    assert program.communicate()[0] == "interrupted"
    assert program.returncode != 0
    assert names(lock.parent) == []


def test_the_callers_signal_mask_is_restored(lock):
    script = f"""{PRELUDE}signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
open(L, "w").write(str(os.getppid()))
with contextlib.suppress(reaper.LockBusy), reaper.hold(L): pass
print(*map(int, signal.pthread_sigmask(signal.SIG_BLOCK, [])))"""
    assert run(sys.executable, "-c", script, lock).stdout == f"{signal.SIGUSR1:d}\n"


def test_sigint_in_a_tight_loop(lock, spawn):
    script = f"{PRELUDE}while True:\n with reaper.hold(L): print('in', flush=True)"
    for _ in range(10):
        program = spawn(sys.executable, "-c", script, lock, stderr=subprocess.DEVNULL, ready=True)
        while program.poll() is None:
            program.send_signal(signal.SIGINT)
        assert names(lock.parent) == []
