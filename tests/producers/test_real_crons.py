"""`reaper cron` beside Debian's cron and cronie: it accuses just the jobs that the real program does not start.

Each cron runs in a mount namespace that has none of this machine's crontabs, on a clock that libfaketime speeds up.
"""

import json
import os
import shlex
from typing import NamedTuple

import pytest
from support import REAPER, ROOT, put, until

CRONIE = ROOT / "build/cronie/crond"
PRIVATE_HOST = """
for d in /etc /usr/sbin; do
    mkdir -p up$d work$d; mount -n -t overlay -o lowerdir=$d,upperdir=$PWD/up$d,workdir=$PWD/work$d x $d; done
for d in /run /var/spool /usr/local/bin; do mount -n -t tmpfs -o mode=755 x $d; done
rm -rf /etc/cron* /etc/anacrontab /usr/sbin/sendmail; mkdir -p /etc/cron.d /etc/cron.daily $SPOOL
"""
# A Monday, so that each schedule below holds for the first hour or not at all.
FAST_CLOCK = "env NO_FAKE_STAT=1 LD_PRELOAD={} FAKETIME='@2024-01-01 00:00:55 x20'"


class Case(NamedTuple):
    """In each text, {job} is a program that shows that it ran, {d} a directory for this case and {user} its user."""

    line: str = "{job}"
    schedule: str = "* * * * *"
    setup: str = ""  # shell code, in which $F is the crontab
    before: str = ""
    after: str = "\n"
    file: str = "/etc/cron.d/{name}"
    user: str = "root"


def of_a_user(line="{job}", **options):
    return Case(line, **{"file": "$SPOOL/{user}", "user": "", **options})


def with_script(text, line="{d}/s", mode=755):
    return Case(line, setup=f"printf {shlex.quote(text)} > {{d}}/s; chmod {mode} {{d}}/s")


SCHEDULES = [
    "* * * * mon-sun", "* * * * mon-7", "* * * * 1-0", "* * 1 * mon-sun", "* * */1 * 5-1", "* * * * Mon,sat-sun",
    "* * * * 1#1", "* 0~0 * * *", "* ~0 * * *", "* * * * 1~0", "*x * * * *", "* * 1L * *", "* * L * *", "* * ? * *",
    "* * 31 2 *", "* * * * monday", "* * * JAN-mar *", "0/1 * * * *", "*/0 * * * *", "*/1 * * * *", "0-59/1x * * * *",
    "0-60 * * * *", "* 24 * * *", "*,,1 * * * *", "* 0, * * *", "* 0- * * *", "-* * * * *", "@reboot", "@REBOOT",
    "* * * *", "* * * * * *", "00-059 * * * *",
]  # fmt: skip
SETTINGS = ["MAILTO=", 'MAILTO=""', "A = b c", "A='b' # c", 'A="b', "export A=b", "words", "\r", "\ufeffA=b", "A=b\r"]
FILES = [
    Case(),
    *(Case(file=f"/etc/cron.d/{{name}}{end}") for end in (".cron", ".swp", "~", ".rpmsave", ".dpkg-old", ",v")),
    *(Case(setup=f"chmod {mode} $F") for mode in (755, 664, 600, 444, 200, 4644)),
    Case(setup="chown nobody $F"),
    Case(setup="ln $F /etc/{name}"),
    Case(setup="mv $F {d}/f; ln -s {d}/f $F"),
    Case(setup="mv $F {d}/f; ln -s {d}/f $F; chown -h nobody $F"),
    Case(setup="sed -i '1s/^/\\xef\\xbb\\xbf/' $F"),
    Case(user="nosuchuser"),
    Case(after=""),
    Case(after="\n# no line end"),
    Case(after="\nA=b"),
    Case(after="\n61 * * * * root true\n"),
    Case(before="* * * * * nosuchuser true\n"),
    Case(before="* * * * * root\n"),
    Case(before="* * * * * root \n"),
    Case("{job} " + "x" * 2000),
    Case("-n {job}"),
    Case(after="\r\n"),
    Case("{job} 2>&1", after="\r\n"),
    Case("{job} argument", after="\r\n"),
    of_a_user(),
    *(of_a_user(setup=f"chmod {mode} $F") for mode in (644, 400, 700, 660)),
    of_a_user(setup="chown root $F"),
    of_a_user(setup="chown nobody $F"),
    of_a_user(setup="ln $F /var/spool/{name}"),
    of_a_user(setup="mv $F {d}/f; ln -s {d}/f $F"),
    of_a_user(setup="sed -i '/^{user}:/d' /etc/passwd"),
    of_a_user(file="/var/spool/cron/tabs/{user}"),
    of_a_user(file="/var/spool/cron/{user}"),
    of_a_user(schedule="-* * * * *"),
    of_a_user(schedule="* * * * * *"),
    of_a_user(before="@daily\n"),
]
STARTS = [
    Case("{d}/missing"),
    Case("{d}"),
    Case("{name}", setup="cp {job} /usr/local/bin/{name}"),
    Case("{name}", setup="cp {job} /usr/sbin/{name}"),
    Case("{name}", setup="cp {job} /usr/local/bin/{name}", before="PATH=/usr/local/bin:/usr/bin\n"),
    Case("PATH={d}:$PATH job"),
    Case("export PATH={d}:$PATH; job"),
    Case("job", before="PATH={d}/x:$PATH\n"),
    Case(". {d}/profile; job", setup="echo 'PATH={d}:$PATH' > {d}/profile"),
    Case("source {d}/profile && {job}", setup="touch {d}/profile"),
    Case("source {d}/profile; {job}", setup="touch {d}/profile"),
    Case("source {d}/profile && {job}", setup="touch {d}/profile", before="SHELL=/bin/bash\n"),
    Case(before="SHELL=/no/shell\n"),
    Case(before="HOME=/no/home\n"),
    Case("cd {d} && ./job"),
    Case("cd {d} && job"),
    Case("cd {d}/missing && {job}"),
    Case("cd {d}/missing; {job}"),
    Case("{d}/missing || {job}"),
    Case("{d}/missing; echo done"),
    Case("nice -n 5 timeout 1h {d}/missing"),
    Case("nice -n 5 timeout 1h {job}"),
    Case("time {job}", before="SHELL=/bin/bash\n"),
    Case("no-such-wrapper {job}"),
    Case("env A=b {d}/missing"),
    Case("sh {d}/missing"),
    Case("sh -c 'cd {d} && ./missing'"),
    Case("bash -c 'cd {d} && ./job'"),
    with_script("{job}", mode=644),
    with_script("{job}", "sh {d}/s", mode=644),
    with_script("{job}"),
    with_script("#!/bin/sh\\r\\n{job} \\r\\n"),
    with_script("#!/bin/sh -e\\r\\n{job} \\r\\n"),
    with_script("#!/usr/bin/env bash\\r\\n{job} \\r\\n"),
    with_script('#!/usr/bin/perl -w\\r\\nsystem "{job}";\\r\\n'),
    with_script("#!/no/shell\\n{job}\\n"),
    with_script("#!/usr/bin/env nosuchshell\\n{job}\\n"),
    with_script("#!/usr/bin/env -S sh -e\\n{job}\\n"),
    Case("{job} >> {d}/no/log 2>&1"),
    Case("{job} 2> {d}/no/$(date +\\%F).log"),
    Case("{job} &> {d}/no/log"),
    Case("{job} &> {d}/no/log", before="SHELL=/bin/bash\n"),
    Case("mkdir -p {d}/new && {job} > {d}/new/log"),
    Case("{job} > /dev/null 2>&1"),
    of_a_user("{job} >> {d}/log"),
    of_a_user("{job} >> {d}/log", setup="touch {d}/log"),
    of_a_user("{job} >> {d}/log", setup="touch {d}/log; chown {user} {d}/log"),
    of_a_user(setup="chmod 744 {job}"),
    of_a_user("flock -n {d}/lock {job}", setup="touch {d}/lock"),
    of_a_user("flock -n {d}/lock {job}"),
    Case("flock -n {d}/lock {job}"),
    Case("flock -n {d} {job}"),
    Case("flock -n {d}/no/lock {job}"),
    Case("flock {d}/lock -n {job}"),
    Case("flock {d}/lock -- {job}"),
    Case("flock -n -- {d}/lock {job}"),
    Case("flock -n {d}/lock '{job} --all'"),
    Case("flock -n {d}/lock cd {d} && {job}"),
    Case("flock -n {d}/lock -c 'cd {d} && ./job'"),
    Case("flock -n {d}/lock -c {d}/missing"),
    Case("{job} $(date +%F)"),
    Case("{job} $(date +\\%F)"),
    Case("{job} '100%'"),
    Case("sleep $((1 % 1)); {job}"),
    Case("{job}%its input"),
    Case("{job} # it's 100% done"),
]
CASES = [
    *(Case(schedule=schedule) for schedule in SCHEDULES),
    *(Case(before=f"{setting}\n") for setting in SETTINGS),
    *FILES,
    *STARTS,
]
SCRIPTS = {"plain": 755, "dotted.sh": 755, "idle": 644, "saved.dpkg-old": 755}


def setup_of(number, case, scratch):
    """Return the shell code that installs the case."""
    name = f"case{number}"
    directory = scratch / name
    put(directory / "job", f"#!/bin/sh\n: > {scratch}/ran/{name}\n").chmod(0o755)
    values = {"name": name, "user": name, "d": directory, "job": directory / "job"}
    put(directory / "table", f"{case.before}{case.schedule} {case.user} {case.line}{case.after}".format(**values))
    steps = [f"F={case.file}", "mkdir -p ${{F%/*}}", "cp {d}/table $F", "chmod 644 $F"]
    if not case.user:
        steps += [f"echo {name}:*:{40000 + number}:65534::/:/bin/sh >> /etc/passwd", f"chown {name} $F; chmod 600 $F"]
    return "\n".join([*steps, case.setup]).format(**values)


def start(scratch, spawn, cron, setup):
    """Return what `reaper cron` says of a host with that setup, once its cron has started its jobs twice."""
    (library,) = ROOT.glob("build/faketime/usr/lib/*/faketime/libfaketime.so.1")
    (scratch / "ran").mkdir()
    (scratch / "ran").chmod(0o777)
    if cron == "cronie":
        host = f"SPOOL=/var/spool/cron {PRIVATE_HOST} rm /usr/sbin/cron; cp {CRONIE} /usr/sbin"
        daemon = "/usr/sbin/crond -n -m off"
    else:
        host = f"SPOOL=/var/spool/cron/crontabs {PRIVATE_HOST}"
        daemon = "/usr/sbin/cron -f"
    ticks = put(scratch / "ticks")
    steps = [
        f"cd {scratch}",
        host,
        setup,
        f"echo '* * * * * root sleep .5; echo >> {ticks}' > /etc/crontab",
        f"(cd {ROOT}; {shlex.join(REAPER)} cron --json) > said",
        f"exec {FAST_CLOCK.format(library)} {daemon} > /dev/null 2>&1",
    ]
    process = spawn("unshare", "--mount", "sh", "-e", put(scratch / "host", "\n".join(steps)))
    until(lambda: len(ticks.read_text()) >= 2 or process.poll() is not None)
    assert process.poll() is None
    return list(map(json.loads, (scratch / "said").read_text().splitlines()))


@pytest.mark.root
@pytest.mark.parametrize("cron", ["debian", "cronie"])
def test_it_accuses_just_the_jobs_that_do_not_start(scratch, spawn, cron):
    setup = [setup_of(number, case, scratch) for number, case in enumerate(CASES)]
    for name, mode in SCRIPTS.items():
        put(scratch / name, f"#!/bin/sh\n: > {scratch}/ran/{name}\n").chmod(mode)
        setup.append(f"cp -p {name} /etc/cron.daily")
    setup.append("echo '* * * * * root run-parts /etc/cron.daily' > /etc/cron.d/daily")
    jobs = start(scratch, spawn, cron, "\n".join(setup))
    cases = {f"case{number}": case for number, case in enumerate(CASES)} | {name: name for name in SCRIPTS}
    ran = set(os.listdir(scratch / "ran"))
    said_to_run = set()
    for job in jobs:
        name = os.path.basename(job["file"])
        if job["problem"] not in ("ignored", "cannot-start") and job["command"] != "true":
            said_to_run.add(name if name in SCRIPTS else name.partition(".")[0].partition(",")[0].rstrip("~"))
    accused_wrongly = [cases[name] for name in ran - said_to_run]
    missed = [cases[name] for name in (said_to_run & cases.keys()) - ran]
    print(f"{cron}: {len(cases)} cases, {len(ran)} ran, {len(accused_wrongly)} accused wrongly, {len(missed)} missed")
    assert (accused_wrongly, missed) == ([], [])
