"""`hold` under signals, cancellation, forks and as a container's first process."""

import asyncio
import contextlib
import gc
import json
import os
import random
import signal
import sys
import threading
from pathlib import Path

import pytest
from support import gone, is_running, later, names, put, run, until, wait_for_heartbeats
from support import reaper as command
from support.inprocess import before
from support.processes import kill

import reaper

PRELUDE = "import os, reaper, signal, subprocess, sys, time\nL = sys.argv[1]\n"
WORK = """subprocess.run("sh -c 'echo $$; exec sleep 600'; true", shell=True)"""


class Interrupt(Exception):
    pass


def is_busy(lock):
    return command("run", "--lock", lock, "--busy-exit", "9", "true").returncode == 9


@pytest.mark.parametrize("survives", [True, False])
@pytest.mark.parametrize("handler", ["signal.default_int_handler", "lambda *_: sys.exit(1)", "lambda *_: 1 / 0"])
def test_the_command_of_a_shell_that_subprocess_has_killed_keeps_it(lock, spawn, handler, survives):
    block = f"try:\n with reaper.hold(L, ttl=5): {WORK}\nexcept BaseException: print('left', flush=True)"
    script = f"{PRELUDE}signal.signal(2, {handler})\n{block}\n{'time.sleep(600)' * survives}"
    holder = spawn(sys.executable, "-c", script, lock, ready=True)
    until(lambda: "wait" in Path(f"/proc/{holder.pid}/wchan").read_text())
    holder.send_signal(signal.SIGINT)
    assert holder.stdout.readline() == "left\n"
    wait_for_heartbeats(lock, 2)
    assert is_busy(lock)
    kill(holder.said)
    gone(lock) if survives else until(lambda: not is_running(holder.said))


def test_also_if_that_shell_dies_between_two_looks_for_work(lock, spawn):
    """At a KeyboardInterrupt, subprocess.run does not wait for the shell that it has killed."""
    script = f"""{PRELUDE}from reaper.run.acquisition import Acquisition
def and_then_the_shell_dies(look):
    return lambda held: (look(held), shell.kill(), shell.wait())[0]
Acquisition._has_orphans = and_then_the_shell_dies(Acquisition._has_orphans)
Acquisition._has_children = and_then_the_shell_dies(Acquisition._has_children)
try:
    with reaper.hold(L, ttl=5):
        shell = subprocess.Popen("sh -c 'echo $$; exec sleep 600'; true", shell=True, stdout=subprocess.PIPE)
        work = int(shell.stdout.readline())
        raise KeyboardInterrupt
except KeyboardInterrupt:
    print(work, shell.returncode, flush=True)
    time.sleep(600)"""
    work, shells_end = spawn(sys.executable, "-c", script, lock, ready=True).said.split()
    assert (shells_end, is_busy(lock)) == ("-9", True)
    kill(work)
    gone(lock)


def test_a_lock_that_stays_held_after_an_exception_says_so(lock, spawn, journal):
    block = "try:\n with reaper.hold(L): os.system('sleep 600 &'); 1 / 0\nexcept Exception: time.sleep(600)"
    spawn(sys.executable, "-c", PRELUDE + block, lock)
    assert f"{lock} stays held" in journal.wait_for("problem")[0]["MESSAGE"]


def test_an_exception_at_any_line_leaves_nothing_held(lock):
    def interrupted_at(step):
        def trace(frame, event, argument):
            nonlocal step
            if not frame.f_code.co_filename.endswith(("run/hold.py", "run/acquisition.py")):
                return None
            step -= 1
            if step == 0:
                raise Interrupt
            return trace

        kept = []
        sys.settrace(trace)
        try:
            with reaper.hold(lock):
                pass
        except Interrupt as error:
            kept.append(error)  # with its traceback, as a logger would
        finally:
            sys.settrace(None)
        gone(lock)
        return step <= 0

    steps = 1
    while interrupted_at(steps):
        steps += 1
    assert steps > 30
    until(lambda: names(lock.parent) == [])


def test_real_signals_at_random_moments(lock):
    script = f"""{PRELUDE}import random
random.seed(1)
def interrupt(*_): raise KeyError
signal.signal(signal.SIGALRM, interrupt)
with reaper.hold(L): began = time.monotonic()
took = time.monotonic() - began
for _ in range(100):
    try:
        signal.setitimer(0, random.uniform(0.0001, 3 * took))
        with reaper.hold(L, wait=60): pass
        signal.setitimer(0, 0)
    except KeyError: pass
with reaper.hold(L, wait=60): print('free')"""
    assert run(sys.executable, "-c", script, lock).stdout == "free\n"


@pytest.mark.parametrize("moment", ["link", "rename"], ids=["as it enters", "as it leaves"])
def test_a_task_that_is_cancelled_again_and_again(lock, monkeypatch, moment):
    """As anyio does, until the task has left the scope."""

    async def work():
        async with reaper.hold(lock):
            pass

    async def cancel_it():
        has_come, may_go_on = threading.Event(), threading.Event()
        before(monkeypatch, os, moment, lambda: (has_come.set(), may_go_on.wait()))
        task = asyncio.ensure_future(work())
        await asyncio.to_thread(has_come.wait)
        while task.cancel():
            await asyncio.sleep(0)
        may_go_on.set()
        async with reaper.hold(lock, wait=60):
            return task.cancelled()

    assert (asyncio.run(cancel_it()), names(lock.parent)) == (True, [])


def test_cancellation_at_every_await(lock, caplog):
    async def work():
        async with reaper.hold(lock, wait=None):
            await asyncio.sleep(0.001)

    async def many(chance):
        for _ in range(60):
            tasks = [asyncio.ensure_future(work()) for _ in range(2)]
            for _ in range(chance.randint(1, 4)):
                await asyncio.sleep(chance.uniform(0, 0.004))
                chance.choice(tasks).cancel()
            await asyncio.wait(tasks, timeout=60)
            assert all(task.cancelled() or task.result() is None for task in tasks)

    asyncio.run(many(random.Random(1)))
    gc.collect()
    assert (names(lock.parent), caplog.records) == ([], [])


def test_it_stays_held_however_it_was_entered(lock):
    hold = reaper.hold(lock)
    hold.__enter__()
    assert hasattr(hold, "__exit__")
    gc.collect()
    assert lock.exists()
    hold.__exit__(None, None, None)
    with contextlib.ExitStack() as stack:
        stack.enter_context(reaper.hold(lock))
        gc.collect()
        assert lock.exists()
    assert not lock.exists()


@pytest.mark.parametrize(("code", "status"), [(None, 0), (0, 0), (3, 3), ("failed", 1)])
def test_sys_exit_is_recorded_with_its_status(lock, code, status):
    with pytest.raises(SystemExit), reaper.hold(lock, expect_every="1h"):
        sys.exit(code)
    gone(lock)
    job = json.loads(command("status", "--json", "-w", lock.parent).stdout)
    assert (job["exit_status"], job["last_success"] is not None) == (status, status == 0)
    assert command("status", "--health", "-w", lock.parent, command=later(3700)).returncode == 2


def test_beside_a_thread_that_forks(lock):
    script = f"""{PRELUDE}import threading
def fork():
    for _ in range(150):
        if not os.fork(): time.sleep(600)
        time.sleep(0.002)
thread = threading.Thread(target=fork); thread.start()
while thread.is_alive():
    with reaper.hold(L): pass
open(L + '.done', 'w')"""
    put(lock.parent.parent / "script", script)
    run("sh", "-c", '"$@" >/dev/null 2>&1', "sh", sys.executable, lock.parent.parent / "script", lock, timeout=100)
    assert names(lock.parent) == ["job.lock.done"]


@pytest.mark.root
@pytest.mark.parametrize("who", ["PID 1", "its worker", "a subreaper"])
def test_it_leaves_no_zombie(lock, who):
    setup = {
        "its worker": "if worker := os.fork(): os.waitpid(worker, 0); os._exit(0)",
        "a subreaper": "import ctypes; ctypes.CDLL(None).prctl(36, 1, 0, 0, 0)",
    }.get(who, "")
    holds = "for _ in range(3):\n with reaper.hold(L): pass\ntime.sleep(0.2); os.system('ps -eo stat=')"
    first = ["sh", "-c", '"$@"; :', "sh"] if who == "a subreaper" else []
    shown = run(
        "unshare", "--pid", "--fork", "--mount-proc", *first, sys.executable, "-c", f"{PRELUDE}{setup}\n{holds}", lock
    )
    assert shown.stdout and "Z" not in shown.stdout


def test_a_program_that_ends_inside_the_block_does_not_hang(lock):
    script = f"{PRELUDE}def items():\n with reaper.hold(L): yield\nunfinished = items(); next(unfinished); print('end')"
    assert run(sys.executable, "-c", script, lock, timeout=60).stdout == "end\n"
