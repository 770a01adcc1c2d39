import asyncio
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from support import HOST, dead_pid, gone, is_running, names, put, run, stays, sweep, until, wait_for_heartbeats
from support.inprocess import before, sweep_here
from support.processes import children_and_orphans, kill
from support.tries import refused

import reaper


def test_the_public_names():
    assert sorted(reaper.__all__) == ["Lock", "LockBusy", "LockError", "LockLost", "hold"]


def test_it_holds_beats_and_releases(locks):
    path = put(locks / "a.lock", dead_pid())
    with reaper.hold(path, ttl=timedelta(seconds=5)) as lock:
        wait_for_heartbeats(path, 3)
        assert (lock.path, lock.lost, sweep(locks)) == (str(path), False, {"a.lock": "kept owner-alive"})
    assert names(locks) == []


@given(ttl=st.floats(min_value=0) | st.floats(0.5, 600), command=st.text())
@example(ttl=700 * 0.001, command="job")
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=100)
def test_every_lock_that_it_writes_can_be_read(locks, monkeypatch, ttl, command):
    monkeypatch.setattr(sys, "argv", [command])
    if not 0.5 <= ttl <= 3650 * 86400:
        with pytest.raises(ValueError, match="from 500ms to 3650d"), reaper.hold(locks / "a.lock", ttl=ttl):
            pass
        return
    with reaper.hold(locks / "a.lock", ttl=ttl):
        assert sweep_here(locks) == {"a.lock": "kept owner-alive"}


def test_busy_names_the_holder(lock, start):
    holder, began = start("echo $$; sleep 600"), time.monotonic()
    with pytest.raises(reaper.LockBusy) as busy, reaper.hold(lock, wait="300ms"):
        pass
    assert (busy.value.pid, busy.value.host) == (int(holder.said), HOST)
    assert time.monotonic() - began >= 0.3


def test_re_entry_is_a_clear_error_but_another_thread_waits(lock, scratch):
    (scratch / "alias").symlink_to(lock.parent)
    with ThreadPoolExecutor() as pool:
        with reaper.hold(lock):
            for path in (lock, scratch / "alias" / lock.name):
                with pytest.raises(reaper.LockBusy, match="not re-entrant"), reaper.hold(path, wait=None):
                    pass
            waiter = pool.submit(reaper.hold(lock, wait=None)(lock.exists))
            stays(lambda: not waiter.done(), refused(lock.parent), 0.3)
        assert waiter.result(20)


def test_min_interval(lock):
    with pytest.raises(KeyError), reaper.hold(lock, min_interval="1h"):
        raise KeyError
    with (
        pytest.raises(reaper.LockBusy, match="minimum interval of 1h"),
        reaper.hold(lock, min_interval=3600, wait=None),
    ):
        pass
    assert not lock.exists()


def test_as_a_decorator_it_is_held_while_the_body_runs(lock):
    @reaper.hold(lock)
    def generator():
        return (yield lock.exists())

    @reaper.hold(lock)
    async def coroutine():
        await asyncio.sleep(0)
        return lock.exists()

    @reaper.hold(lock)
    async def async_generator():
        yield (yield lock.exists())
        yield lock.exists()

    async def drive():
        items = async_generator()
        return [await items.asend(None), await items.asend("sent"), *[item async for item in items]]

    for _ in range(2):
        assert (list(generator()), asyncio.run(coroutine()), asyncio.run(drive())) == (
            [True],
            True,
            [True, "sent", True],
        )
        assert not lock.exists()


def test_tasks_take_turns_without_blocking_their_loop(lock):
    inside = []

    async def work():
        async with reaper.hold(lock, wait=None) as held:
            inside.append(1)
            await asyncio.sleep(0.05)
            with pytest.raises(reaper.LockBusy, match="not re-entrant"):
                async with reaper.hold(lock, wait=None):
                    pass
            return inside.pop(), len(inside), held.lost

    async def several():
        return await asyncio.gather(*(work() for _ in range(4)))

    assert (asyncio.run(several()), names(lock.parent)) == ([(1, 0, False)] * 4, [])


def test_a_task_that_is_cancelled_as_it_takes_the_lock_gives_it_back(lock, monkeypatch):
    async def work():
        loop, task = asyncio.get_running_loop(), asyncio.current_task()
        before(monkeypatch, os, "link", lambda: loop.call_soon_threadsafe(task.cancel))
        async with reaper.hold(lock):
            await asyncio.sleep(20)

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(work())
    assert names(lock.parent) == []


def holding(spawn, lock, body, *prefix, setup=""):
    script = f"import os, reaper, signal, subprocess, sys, time\n{setup}\n"
    script += f"with reaper.hold('{lock}', ttl=5) as lock:\n {body}"
    return spawn(*prefix, sys.executable, "-c", script, "--password=secret", ready=True)


@pytest.mark.parametrize("obstacle", [False, True], ids=["free", "after a reap"])
def test_a_fork_inside_prints_nothing(lock, obstacle):
    if obstacle:
        put(lock, dead_pid())
    script = f"import os, reaper\nwith reaper.hold('{lock}'):\n os.write(2, b'fork:')\n"
    script += " os.wait() if os.fork() else os._exit(0)"
    done = run(sys.executable, "-Wignore::DeprecationWarning", "-c", script, check=True)  # Python's own, about threads
    assert done.stderr.partition("fork:")[2] == ""


@pytest.mark.parametrize("setup", ["", "signal.signal(15, lambda *_: sys.exit(1))"], ids=["killed", "unwinding"])
@pytest.mark.parametrize(
    "child",
    [
        "print(subprocess.Popen(['sleep', '600']).pid)",
        "print(subprocess.Popen(['sleep', '600'], start_new_session=True).pid)",
        "print(os.fork() or time.sleep(600))",
    ],
    ids=["subprocess", "a session of its own", "fork"],
)
def test_its_children_keep_the_lock_and_its_heartbeat(lock, spawn, setup, child):
    holder = holding(spawn, lock, f"{child}; sys.stdout.flush(); time.sleep(600)", setup=setup)
    assert "secret" not in lock.read_text()
    holder.terminate()
    holder.wait()
    wait_for_heartbeats(lock, 3)  # which is all that other hosts can see
    assert sweep(lock.parent) == {"job.lock": "kept children-running"}
    kill(holder.said)
    until(lambda: not any(map(is_running, children_and_orphans())))  # the guard ends too
    assert sweep(lock.parent) == {"job.lock": "reaped owner-exited"}


def test_a_program_that_survives_its_interrupt_releases_after_its_children(lock, spawn):
    with pytest.raises(KeyboardInterrupt), reaper.hold(lock, ttl=5):
        child = spawn()
        raise KeyboardInterrupt
    wait_for_heartbeats(lock, 2)
    child.kill()
    gone(lock)


def test_a_forked_worker_learns_of_a_loss(lock, spawn):
    worker = "print(lock.lost, flush=True); input(); print(lock.lost, flush=True); input()"
    body = f"if os.fork(): os.wait()\n else:\n  {worker}\n  while not lock.lost: time.sleep(0.01)\n  print('lost')"
    holder = holding(spawn, lock, body)
    wait_for_heartbeats(lock, 7)  # longer than a heartbeat may be missing
    print(file=holder.stdin, flush=True)
    assert (holder.said, holder.stdout.readline()) == ("False", "False\n")
    lock.unlink()
    print(file=holder.stdin, flush=True)
    assert holder.communicate(timeout=60)[0] == "lost\n"


@pytest.mark.root
@pytest.mark.host
def test_in_a_pid_namespace_with_the_hosts_proc(lock, spawn):
    holding(spawn, lock, "print('in', flush=True); input()", "unshare", "--pid", "--fork", "sh", "-c", '"$@"; :', "sh")
    assert sweep(lock.parent) == {"job.lock": "kept owner-alive"}


def test_it_learns_of_a_loss_and_leaves_the_successor(locks):
    path = locks / "a.lock"
    with reaper.hold(path) as lock:
        path.unlink()
        put(path, "successor:7")
        until(lambda: lock.lost)
        with pytest.raises(reaper.LockLost):
            lock.check()
    assert path.read_text() == "successor:7"


def test_an_exception_releases_but_a_forked_child_does_not(locks):
    with pytest.raises(KeyError), reaper.hold(locks / "a.lock"):
        raise KeyError
    with reaper.hold(locks / "a.lock"):
        if child := os.fork():
            os.waitpid(child, 0)
            assert names(locks) == ["a.lock"]
    if not child:
        os._exit(0)


def test_errors(locks):
    with pytest.raises(reaper.LockError, match="does not exist"), reaper.hold(locks / "missing/a.lock"):
        pass
    with pytest.raises(ValueError, match="not a duration"), reaper.hold(locks / "a.lock", ttl="soon"):
        pass
