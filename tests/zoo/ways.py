"""How people write lock code. $L is the lock, and $W the work that it must keep from running twice."""

import shlex
from typing import NamedTuple

from support.jobs import DAEMONISERS, LIKE_TINI, NEED_ROOT, START_AN_AGENT

AS_CRON_DOES = "$JOB; :"  # every launcher runs in a session of its own
STAYING_SHELL = "$JOB; exec sleep 600"
NOBODY = "su -s /bin/sh nobody -c"
# A real cron that sees none of this machine's tables.
CRON = """exec unshare -m sh -ec 'for d in /run /etc/cron.d /var/spool/cron; do mount -n -t tmpfs -o mode=755 x $d; done
    mount -n --bind /dev/null /etc/crontab; echo "@reboot root $JOB; :" > /etc/cron.d/zoo; exec cron -f'"""
UNIT = "systemd-run --quiet --collect"
AS_RUN_PARTS_DOES = "$JOB & sleep .03; (nohup sleep 600 &); wait; exec sleep 600"  # another job leaves a helper
UNDER_TINI = f"exec {shlex.join(LIKE_TINI)} sh -c '$JOB; :'"


class Way(NamedTuple):
    code: str
    language: str = "sh"
    launcher: str = AS_CRON_DOES
    needs: str = ""  # root, or a guest with systemd
    also_in_the_guest: bool = False
    daemonises: bool = False  # so it is also tried with a delay before the signal
    names_nobody: bool = False
    locks_late: bool = False  # it writes its lock after it has started the work


def pid_file(work="$W", **options):
    return Way(f"[ -e $L ] && exit; echo $$ > $L; {work}; rm $L", **options)


def noclobber(work="$W", **options):
    return Way(f"set -C; echo $$ > $L || exit; {work}; rm $L", **options)


def ownerless(take, **options):
    return Way(f"{take} || exit; $W; rm -r $L", names_nobody=True, **options)


def in_the_background(start, **options):
    """The script starts its work as a daemon, and waits for it. A run that got in beside the first does not wait."""
    wait = "until [ $first = no -o -e $D/finish ]; do sleep .02; done"
    return noclobber(f"first=yes; [ -s $D/log ] && first=no; {start}; {wait}", daemonises=True, **options)


TAKE = "set -C; echo $$ > $L || exit"
TAKE_IN_PYTHON = "with open(L, 'x') as f: f.write(str(os.getpid()))"

WAYS = {
    "pid file": pid_file(),
    "pid file, as a session": pid_file(launcher="exec $JOB"),
    "pid file, from a shell that stays": pid_file(launcher=STAYING_SHELL),
    "pid file, job control and a pipe": pid_file(launcher="exec bash -c 'set -m; $JOB | cat; exec sleep 600'"),
    "pid file, piped work": pid_file("$W | cat"),
    "pid file, work in the background": pid_file("nohup $W & wait"),
    "pid file, work in $( )": pid_file("result=$($W)"),
    "pid file, work under timeout": pid_file("timeout 600 $W"),
    "pid file, all under timeout": pid_file(launcher="timeout 600 $JOB; :"),
    "pid file, exec": pid_file("exec $W"),
    "pid file, trap": Way("[ -e $L ] && exit; echo $$ > $L; trap 'rm -f $L' EXIT; $W", "bash"),
    "pid file, in a subshell": Way("[ -e $L ] && exit; ( echo $$ > $L; $W; rm $L ) &"),
    "pid file, of the child": Way("[ -e $L ] && exit; $W & echo $! > $L; wait; rm $L", locks_late=True),
    "pid file, kill -0": Way("kill -0 $(cat $L) && exit; echo $$ > $L; $W; rm $L"),
    "pid file, host and heartbeat": Way(
        "[ -e $L ] && exit; echo $(hostname):$$ > $L; $W & while kill -0 $!; do touch $L; sleep .02; done; rm $L",
        "bash",
    ),
    "noclobber": noclobber(),
    "noclobber, timeout, a shell that stays": noclobber("timeout 600 $W", launcher=STAYING_SHELL),
    "mkdir": Way("mkdir $L || exit; echo $$ > $L/pid; $W; rm -r $L"),
    "mkdir, trap and xargs": Way("mkdir $L || exit; echo $$ > $L/pid; trap 'rm -r $L' EXIT; echo | xargs $W", "bash"),
    "mkdir, no pid": ownerless("mkdir $L"),
    "touch": ownerless("[ ! -e $L ] && touch $L"),
    "date >": ownerless("[ ! -e $L ] && date > $L"),
    "a noclobber subshell": ownerless("(set -C; : > $L)"),
    "a helper script": ownerless("sh -c 'mkdir $L && :'"),
    "touch, under cron": ownerless("[ ! -e $L ] && touch $L", launcher=CRON, needs="root", also_in_the_guest=True),
    "setsid": Way(f"{TAKE}; setsid $W & wait; rm $L"),
    "under tini -s": noclobber(launcher=UNDER_TINI),
    "under tini -s, timeout": noclobber("timeout 600 $W", launcher=UNDER_TINI),
    "under reaper run, timeout": noclobber("timeout 600 $W", launcher="exec $REAPER run --lock $JOB.outer -- $JOB"),
    "in one session with other jobs": noclobber(launcher=AS_RUN_PARTS_DOES),
    "after starting an agent": noclobber(f"{START_AN_AGENT}; $W", needs="root"),
    "Python, start_new_session": Way(
        f"{TAKE_IN_PYTHON}\nsubprocess.run(W.split(), start_new_session=True); os.unlink(L)", "python"
    ),
    "Python, a PID and then a daemon": Way(
        f"{TAKE_IN_PYTHON}\nif os.fork(): os._exit(0)\nos.setsid(); subprocess.run(W.split()); os.unlink(L)", "python"
    ),
    "Python, CLONE_PARENT": Way(
        f"{TAKE_IN_PYTHON}\nimport ctypes, platform, time; first = not os.path.getsize(D + '/log'); time.sleep(.1)\n"
        "if not ctypes.PyDLL(None).syscall({'x86_64': 56}.get(platform.machine(), 220), 0x8011, 0, 0, 0, 0):\n"
        "    os.execvp('perl', W.split())\n"
        "while first and not os.path.exists(D + '/finish'): time.sleep(.02)\nos.unlink(L)",
        "python",
    ),
    **{
        f"a daemon by {name}": in_the_background(start, needs="root" if name in NEED_ROOT else "")
        for name, start in DAEMONISERS.items()
    },
    "hard link": Way("echo $$ > $L.$$; ln $L.$$ $L || { rm $L.$$; exit; }; rm $L.$$; $W; rm $L"),
    "symlink": Way("ln -s $(hostname):$$ $L || exit; $W; rm $L"),
    "flock(1)": Way("exec flock -n $L $W"),
    "flock and a pid": Way("exec 9>>$L; flock -n 9 || exit; echo $$ > $L; $W"),
    "flock(1) around a pid": Way("exec flock -n $L sh -c 'echo $$ > $L; $W; :'"),
    "PHP, pid file and system()": Way(
        "if (file_exists($L)) exit; file_put_contents($L, getmypid()); system($W); unlink($L);", "php"
    ),
    "PHP, fopen x and proc_open()": Way(
        "$f = @fopen($L, 'x') or exit; fwrite($f, getmypid()); proc_close(proc_open($W, [], $p)); unlink($L);", "php"
    ),
    "PHP, mkdir and exec()": Way(
        '@mkdir($L) or exit; file_put_contents("$L/pid", getmypid()); exec($W); unlink("$L/pid"); rmdir($L);', "php"
    ),
    "PHP, flock and a pid": Way(
        "flock($f = fopen($L, 'c'), LOCK_EX | LOCK_NB) or exit; ftruncate($f, 0); fwrite($f, getmypid()); system($W);",
        "php",
    ),
    "Python, O_EXCL and subprocess": Way(
        "with open(L, 'x') as f: f.write(str(os.getpid()))\nsubprocess.run(W, shell=True); os.unlink(L)", "python"
    ),
    "Python, link and JSON": Way(
        "d = f'{L}.{os.getpid()}'\nwith open(d, 'w') as f: f.write('{\"pid\": %d}' % os.getpid())\n"
        "try: os.link(d, L)\nfinally: os.unlink(d)\nos.system(W); os.unlink(L)",
        "python",
    ),
    "Python, lockf and a pid": Way(
        "f = open(L, 'a'); fcntl.lockf(f, fcntl.LOCK_EX | fcntl.LOCK_NB); f.truncate(0)\n"
        "print(os.getpid(), file=f, flush=True); subprocess.run(W.split())",
        "python",
    ),
    "Python, a daemon that forks": Way(
        "f = open(L, 'x'); print(os.getpid(), file=f, flush=True)\nif os.fork(): os._exit(0)\n"
        "os.setsid(); f.seek(0); print(os.getpid(), file=f); f.close(); subprocess.run(W.split()); os.unlink(L)",
        "python",
    ),
    "Perl, sysopen and system": Way(
        "sysopen F, $L, O_WRONLY | O_CREAT | O_EXCL or exit; print F $$; close F; system $W; unlink $L;", "perl"
    ),
    "Perl, mkdir and backticks": Way(
        'mkdir $L or exit; open F, ">$L/pid"; print F $$; close F; `$W`; unlink "$L/pid"; rmdir $L;', "perl"
    ),
    "Perl, flock and a pid": Way(
        'open F, ">>$L"; flock F, LOCK_EX | LOCK_NB or exit; truncate F, 0; syswrite F, $$; system $W;', "perl"
    ),
    "work under sudo": noclobber("sudo -u nobody $W", needs="root"),
    "all under sudo": noclobber(launcher="sudo -u nobody $JOB; :", needs="root"),
    "work under su": noclobber(f'{NOBODY} "$W"', needs="root"),
    "all under su": noclobber(launcher=f'{NOBODY} "$JOB; :"', needs="root"),
    "under cron": pid_file(launcher=CRON, needs="root"),
    "under cron, timeout": noclobber("timeout 600 $W", launcher=CRON, needs="root"),
    "under cron, work under su": noclobber(f'{NOBODY} "$W"', launcher=CRON, needs="root", also_in_the_guest=True),
    "reaper run": Way("exec $REAPER run --lock $L -- sh -c '$W; :'"),
    "reaper run, work under timeout": Way("exec $REAPER run --lock $L -- sh -c 'timeout 600 $W; :'"),
    "reaper run, work under su": Way(f'exec $REAPER run --lock $L -- {NOBODY} "$W"', needs="root"),
    "reaper.hold and subprocess": Way("import reaper\nwith reaper.hold(L): subprocess.run(W.split())", "python"),
    "a systemd unit": pid_file(launcher=f"{UNIT} $JOB", needs="systemd"),
    "a systemd unit, KillMode=process": pid_file(launcher=f"{UNIT} -p KillMode=process $JOB", needs="systemd"),
}

# Three of each run in a loop at once. Nothing is killed: the danger is a reap between an open and its flock.
CONTENDERS = {
    "retrying flock -n": "exec 9>>$L; until flock -n 9; do sleep .03; done; echo $$ > $L; $W",
    "a pause before one flock -n": "exec 9>>$L; sleep .02; flock -n 9 || exit; echo $$ > $L; $W",
    "waiting in flock(1)": "exec flock $L sh -c 'echo $$ > $L; $W'",
}
