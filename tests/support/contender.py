"""usage: contender.py LOCK LAYOUT SCRATCH PACE

Starts one job after another until SCRATCH/stop exists. Each takes the lock, and most then kill themselves while they
hold it. The witness is independent of the reaper: a kernel lock on another file, which a job takes once it is inside.
"""

import ctypes
import fcntl
import os
import random
import signal
import sys
import time

lock, layout, scratch, pace = sys.argv[1], sys.argv[2], sys.argv[3], float(sys.argv[4])
owner_file = f"{lock}/pid" if layout == "dir" else lock


def report(event):
    log = os.open(f"{scratch}/witness.log", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.write(log, f"{event} {lock} {os.getpid()}\n".encode())


def acquire(content):
    try:
        if layout == "dir":
            os.mkdir(lock)
        with open(owner_file, "x") as file:
            file.write(content)
    except FileExistsError:
        return False
    return True


def is_ours(content):
    try:
        with open(owner_file) as file:
            return file.read() == content
    except OSError:
        return False


def job():
    content = f"pid={os.getpid()}\nhost={os.uname().nodename}\n" if layout == "metadata" else f"{os.getpid()}\n"
    while not acquire(content):
        if os.path.exists(f"{scratch}/stop"):
            return
        time.sleep(random.uniform(0, 2 * pace))
    witness = os.open(f"{scratch}/{os.path.basename(lock)}.witness", os.O_RDONLY | os.O_CREAT)
    try:
        fcntl.flock(witness, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        report("double-run")
    time.sleep(random.uniform(0, 2 * pace))
    if not is_ours(content):
        report("lost-its-lock")
    elif random.random() < 0.8:
        report("crashed")
        os.kill(os.getpid(), signal.SIGKILL)
    else:
        os.close(witness)
        os.unlink(owner_file)
        if layout == "dir":
            os.rmdir(lock)


PR_SET_PDEATHSIG, prctl, parent = 1, ctypes.CDLL(None).prctl, os.getpid()
while not os.path.exists(f"{scratch}/stop"):
    if not os.fork():
        try:
            prctl(PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
            if os.getppid() == parent:
                job()
        except OSError as error:
            report(f"error-{error.errno}")
        os._exit(0)
    os.wait()
