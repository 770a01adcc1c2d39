"""`reaper cron`: which jobs there are, and what to do about each."""

import json
import os
import re

import pytest
from support import ALICE, BOB, REAPER, as_user, dead_pid, later, put, reaper, run, tree, under, until
from support.admin import commands_in, follow
from support.crontabs import jobs_in, script, table
from zoo.ways import CRON

from reaper.config.files import load
from reaper.cron import schedules

HOUR = 3600
DAY = 86400
# Our own /etc and /var/spool, in which the script $0 puts what cron is to find.
ON_A_HOST = """for d in /etc /var/spool; do
    mkdir -p {0}/up$d {0}/work$d; mount -t overlay -o lowerdir=$d,upperdir={0}/up$d,workdir={0}/work$d x $d; done
    rm -rf /etc/cron* /var/spool/cron; mkdir -p /etc/cron.d /etc/cron.daily /var/spool/cron/crontabs
    eval "$0"; exec "$@" """


def on_a_host(scratch, setup, command=REAPER):
    return reaper(
        "cron", "--json", command=["unshare", "--mount", "sh", "-ec", ON_A_HOST.format(scratch), setup, *command]
    )


def jobs_of(done):
    return list(map(json.loads, done.stdout.splitlines()))


def listed(done):
    """The jobs that cron runs."""
    return sorted((job["file"], job["user"], job["schedule"]) for job in jobs_of(done) if job["problem"] != "ignored")


def ignored(done):
    return {job["file"]: job["message"] for job in jobs_of(done) if job["problem"] == "ignored"}


@pytest.mark.root
def test_it_reads_what_debians_cron_reads_and_says_what_that_ignores(scratch, installed):
    setup = """cd /etc; for f in crontab cron.d/app cron.d/app.bak cron.d/open; do echo '1 * * * * root true' > $f; done
        chmod 666 cron.d/open
        for f in job job.sh idle .placeholder; do echo true > cron.daily/$f; done; chmod +x cron.daily/job*
        cd /var/spool/cron/crontabs; echo '@weekly true' > nobody; chmod 600 nobody; chmod 700 ."""
    done = on_a_host(scratch, setup)
    assert listed(done) == [
        ("/etc/cron.d/app", "root", "1 * * * *"),
        ("/etc/cron.daily/job", "root", "@daily"),
        ("/etc/crontab", "root", "1 * * * *"),
        ("/var/spool/cron/crontabs/nobody", "nobody", "@weekly"),
    ]
    assert ignored(done).keys() == {"/etc/cron.d/open", "/etc/cron.daily/idle", "/etc/cron.daily/job.sh"}
    assert re.findall(r"(?m)^reaper: /etc/(\S+): cron", done.stderr) == ["cron.d/app.bak"]
    steps = [command for job in jobs_of(done) for command in commands_in(job["next_step"]) if "chmod" in command]
    assert ignored(on_a_host(scratch, "\n".join([setup, *steps]))).keys() == {"/etc/cron.daily/job.sh"}
    as_alice = on_a_host(scratch, setup, as_user(ALICE) + installed)
    assert (as_alice.returncode, "nobody" in as_alice.stdout) == (0, False)
    assert "/var/spool/cron/crontabs cannot be read" in as_alice.stderr


@pytest.mark.root
def test_a_bad_line_in_etc_crontab_also_stops_the_daily_scripts(scratch):
    setup = """cd /etc; rm -f anacrontab; install /dev/null cron.daily/job
        printf '@daily root run-parts /etc/cron.daily\\n@daily nosuchuser true\\n' > crontab"""
    assert "/etc/crontab:1" in ignored(on_a_host(scratch, setup))["/etc/cron.daily/job"]
    with_anacron = f"{setup}; echo '1 5 daily run-parts /etc/cron.daily' > anacrontab"
    assert ignored(on_a_host(scratch, with_anacron)).keys() == {"/etc/crontab"}


@pytest.mark.root
def test_under_another_cron_it_accuses_no_line_and_names_what_it_does_not_read(scratch):
    setup = """mount --bind /bin/true /usr/sbin/cron; cd /etc; mkdir -p periodic/daily /var/spool/cron/tabs
        touch anacrontab periodic/daily/job; echo '@daily job' > /var/spool/cron/tabs/root
        printf '%s\\n' '-0~30 1 * * * root -n true' '@often root true' > cron.d/a.cron"""
    done = on_a_host(scratch, setup)
    assert [(job["schedule"], job["problem"]) for job in jobs_of(done)] == [("0~30 1 * * *", None), ("@daily", None)]
    assert "neither Debian's cron nor cronie" in done.stderr
    assert "not read: /etc/anacrontab, /etc/periodic" in done.stderr


@pytest.mark.root
def test_the_lists_of_red_hats_run_parts(scratch):
    """Its run-parts is not to be had on Debian, so this shows only that the rule is applied."""
    setup = f"""echo '# jobs.deny' > {scratch}/run-parts; mount --bind {scratch}/run-parts /bin/run-parts
        cd /etc/cron.daily; for f in a.cron denied b.swp; do install /dev/null $f; done; echo denied > jobs.deny"""
    done = on_a_host(scratch, setup)
    assert listed(done) == [("/etc/cron.daily/a.cron", "root", "@daily")]
    assert ignored(done).keys() == {"/etc/cron.daily/denied"}


SCHEDULES = [
    "*/5 1-3,7 * jan-MAR Mon", "0 0 31 2 *", "0 0 * * 7", "09,39 * * * *", "5-1 * * * *", "@reboot", "@annually",
    "60 * * * *", "* 24 * * *", "* * 0 * *", "* * * 13 *", "* * * * 8", "*/0 * * * *", "5/10 * * * *", "* * * *",
    "@often", "* * L * *", "a * * * *", "1,,2 * * * *", "* * * * 1#2", "0~30 * * * *",
    "~ * * * *", "1-5/2x * * * *", "1-5#/0 * * * *", "* * * * * *", "*/ * * * *", "1- * * * *", "-1 * * * *",
]  # fmt: skip


def test_a_line_is_refused_just_if_cron_refuses_it(scratch):
    file = put(scratch / "crontabs/nobody", "".join(f"{schedule} true\n" for schedule in SCHEDULES))
    done = reaper("cron", "--json", file, check=True)
    refused = [int(number) for number in re.findall(r":([0-9]+): cron refuses", done.stderr)]
    checked = [run("crontab", "-n", put(scratch / "one", f"{line} true\n")).returncode for line in SCHEDULES]
    assert refused == [number for number, status in enumerate(checked, 1) if status]
    assert listed(done) == []  # one such line spoils the file


@pytest.mark.parametrize(
    ("saved", "cause"),
    [(lambda text: text.replace("\n", "\r\n"), "CRLF"), (lambda text: "\ufeff" + text, "BOM"),
     (str.rstrip, "no line end"), (lambda text: "\n\n".join("  " + line for line in text.split("\n")), ""),
     (lambda text: text.replace(" ", "\t"), "")],
)  # fmt: skip
def test_a_table_as_people_save_it(scratch, saved, cause):
    file = put(scratch / "cron.d/a", saved("# a note\nD = '/srv'\n0 1 * * * root flock $D/a.lock true\n"))
    done = reaper("cron", "--json", file, check=True)
    assert (json.loads(done.stdout)["locks"], cause in done.stderr, bool(done.stderr)) == (
        ["/srv/a.lock"],
        True,
        bool(cause),
    )


@pytest.mark.parametrize(
    ("line", "has_a_user"),
    [("www-data php a.php", True), ("deploy /srv/job", True), ("php /srv/a.php", False), ("/srv/job root", False),
     ("source /srv/env; job", False), ("chronic /srv/job", False), ("eval /srv/job", False),
     ("cd /srv && ./job", False), ("sync -f /srv", False)],
)  # fmt: skip
def test_a_file_in_no_usual_place_shows_whether_it_has_a_user_column(scratch, line, has_a_user):
    (job,) = jobs_in(put(scratch / "saved.txt", f"@daily {line}\n"))
    assert job["command"] == (line.partition(" ")[2] if has_a_user else line)


def test_bad_paths(scratch):
    os.mkfifo(scratch / "fifo")
    for path in (scratch / "missing", scratch / "fifo", "/bin/sh", put(scratch / "big", "#\n" * 600_000)):
        done = reaper("cron", path)
        assert (done.returncode, done.stderr.count("\n"), str(path) in done.stderr) == (1, 1, True)


@pytest.mark.host
def test_problems_come_first_and_it_changes_nothing(scratch, locks):
    job = script(
        scratch, f"[ -e {locks}/a.lock ] && exit; echo $$ > {locks}/a.lock; touch {scratch}/ran; rm {locks}/a.lock"
    )
    lock = put(locks / "a.lock", dead_pid())
    file = table(scratch, f"flock {locks}/f.lock true", "cp -a /a \x1b[2J/b", job)
    before = tree(scratch)
    jobs = jobs_in(file)
    shown = reaper("cron", file, check=True).stdout
    assert [(row["line"], row["guard"]) for row in jobs] == [(3, "lock-file"), (2, "none"), (1, "flock")]
    assert jobs[0].keys() >= {"file", "line", "user", "schedule", "command", "guard", "locks", "running", "next_step"}
    assert (jobs[0]["verdict"], jobs[0]["problem"], jobs[1]["problem"]) == ("STALE: owner-exited", "lock", None)
    assert (str(lock) in shown, "\x1b" in shown, tree(scratch) == before) == (True, False, True)
    follow(jobs[0]["next_step"], "no such job")
    assert not lock.exists()


def test_an_overdue_job_of_reaper_run(scratch, locks):
    under(locks / "a.lock", "--expect-every", "1ms", "true")
    (job,) = jobs_in(table(scratch, f"reaper run --lock {locks}/a.lock -- true"))
    assert "OVERDUE" in job["verdict"]


@pytest.mark.root
def test_it_counts_the_copies_that_run(scratch, spawn):
    job = script(scratch, "echo in; (sleep 600; :) & wait")
    line = f"cd / && nice {job} --all 2>&1"
    for command in (
        ["sh", "-c", line],
        ["sh", "-c", line],
        [job, "--all"],
        [job, "--other"],
        [*as_user(BOB), job, "--all"],
    ):
        spawn(*command, ready=True)
    spawn("tail", "-f", job, "/dev/null")
    jobs = jobs_in(table(scratch, line, "/bin/true"))
    assert [(job["running"], job["problem"]) for job in jobs] == [(3, "runs-twice"), (0, None)]
    assert " run --lock " in jobs[0]["next_step"]


@pytest.mark.parametrize(
    ("schedule", "gap"),
    [("*/5 * * * *", 300), ("*/7 * * * *", 420), ("0 9-17 * * 1-5", 64 * HOUR), ("@daily", DAY),
     ("0 0,1 * * 0", 167 * HOUR), ("@monthly", 31 * DAY), ("0 0 31 * *", 61 * DAY),
     ("0 0 29 2 *", 1461 * DAY), ("0 0 1 * mon", 7 * DAY), ("0 0 30 2 *", None),
     ("@reboot", None), ("@yearly", 366 * DAY)],
)  # fmt: skip
def test_the_longest_gap(schedule, gap):
    assert schedules.longest_gap(schedule) == gap


LINES = [
    "/bin/echo a  b",
    "echo \"it's $A\" '$A' `echo b` $(pwd) $0",
    "date +\\%Y | wc -c # a comment",
    "cat; echo $LOGNAME%first line%second \\% line",
    "printf '\\%s\\n' 'a\\\\b' \\' ~ {x,y}",
    'cd /; false || echo "$PWD" >&2; A=b printenv A',
    "echo\t'a\tb' | od -c",
    "echo 'caf\udce9 \\\t' \u00a0 | od -c",
]


@pytest.mark.root
@pytest.mark.parametrize("shell", ["/bin/sh", "/bin/bash"])
def test_a_wrapped_line_does_under_the_real_cron_what_the_original_did(scratch, spawn, shell):
    mailer = script(
        scratch, f'cat > {scratch}/mail.$$; mv {scratch}/mail.$$ "{scratch}/$(echo "$@" | grep -o "to-[a-z0-9]*")"'
    )
    head = f"SHELL={shell}\nA = 'x  y'\n"
    originals = [f"@reboot root {line}" for line in LINES]
    found = jobs_in(put(scratch / "cron.d/a", os.fsencode(head + "\n".join([*originals, ""]))))
    wrapped = [job["next_step"].rpartition("no guard: ")[2] for job in sorted(found, key=lambda job: job["line"])]
    assert all(" run --lock /run/lock/" in line and line.isprintable() for line in wrapped)
    both = "".join(f"MAILTO=to-{n}\n{line}\n" for n, line in enumerate([*originals, *wrapped]))
    put(scratch / "table", os.fsencode(head + both))
    (scratch / "sbin").mkdir()
    os.symlink(mailer, scratch / "sbin/sendmail")
    setup = f"mkdir /run/lock; cp {scratch}/table /etc/cron.d/zoo;"
    setup += f"mount -t overlay -o lowerdir={scratch}/sbin:/usr/sbin x /usr/sbin;"
    spawn("sh", "-c", re.sub('echo "@reboot[^>]*> /etc/cron.d/zoo;', setup, CRON))
    mails = [scratch / f"to-{number}" for number in range(2 * len(LINES))]
    until(lambda: all(mail.exists() for mail in mails))
    bodies = [mail.read_bytes().partition(b"\n\n")[2] for mail in mails]
    assert bodies[len(LINES) :] == bodies[: len(LINES)]


def test_the_wrapped_line_expects_its_schedule_and_is_then_known_as_guarded(scratch):
    (job,) = jobs_in(put(scratch / "crontabs/nobody", "*/5 * * * * cp -a /a /b > /dev/null\n"))
    assert "--expect-every 1h -- " in job["next_step"]
    (again,) = jobs_in(put(scratch / "crontabs/nobody", job["next_step"] + "\n"))
    assert (again["guard"], again["locks"]) == ("reaper", re.findall(r"--lock (\S+)", job["next_step"]))


@pytest.mark.root
def test_a_script_in_cron_daily_can_wrap_itself(scratch):
    file = put(scratch / "cron.daily/job", '#!/bin/sh\necho "$REAPER_LOCK $1"\n')
    file.chmod(0o755)
    line = jobs_in(file.parent)[0]["next_step"].partition("line: ")[2].replace("/run/lock", str(scratch))
    put(file, file.read_text().replace("\n", f"\n{line}\n", 1))
    (lock,) = jobs_in(file.parent)[0]["locks"]
    assert run(file, "a b").stdout == f"{lock} a b\n"


@pytest.mark.root
def test_the_suggestion_is_for_locks_that_do_not_exist_now(scratch, locks):
    pid_file = script(scratch, f"L={locks}/p; [ -e $L ] && exit; echo $$ > $L; work; rm $L")
    marker = script(scratch, f"mkdir {locks}/m.lock || exit; work; rmdir {locks}/m.lock")
    file = table(scratch, f"flock -n {locks}/f.lock true", pid_file, marker, "true", schedule="0 9-17 * * 1-5")
    config = put(scratch / "r.yaml", reaper("cron", "--suggest", file, check=True).stdout)
    (watch,) = load(str(config)).watches
    assert {rule.match: (rule.format, rule.expect_every) for rule in watch.rules} == {
        ("f.lock",): ("flock", 90 * HOUR),
        ("p",): ("auto", 90 * HOUR),
        ("m.lock",): ("marker", 90 * HOUR),
    }
    run("sh", "-c", f"touch f.lock; mkdir m.lock; echo {dead_pid()} > p", cwd=locks)
    done = reaper("--once", "-c", config, command=later(2 * DAY), check=True)
    assert (sorted(os.listdir(locks)), "m.lock is stuck" in done.stderr) == (["f.lock", "m.lock"], True)
    assert "watch: []" in reaper("cron", "--suggest", file, "-c", config).stdout


@pytest.mark.root
def test_a_users_crontab_gets_nothing_of_anothers_read_or_removed(scratch, locks):
    secret = script(scratch, "flock /secret-name true")
    secret.chmod(0o700)
    file = put(scratch / "crontabs/nobody", f"@daily {secret}\n@daily dotlockfile {locks}/roots.lock\n")
    assert "secret-name" not in reaper("cron", file).stdout
    assert f"{locks}/roots.lock: nobody may not write" in reaper("cron", "--suggest", file).stdout
    locks.chmod(0o1777)
    put(locks / "roots.lock")
    assert "watch: []" in reaper("cron", "--suggest", file).stdout


def test_no_other_command_loads_cronsim(locks):
    code = "import sys; sys.modules['cronsim'] = None; import reaper.__main__"
    for command in (["--once", "-w", locks], ["scan", "--suggest", locks], ["status", locks]):
        reaper(*command, command=[REAPER[0], "-c", code], check=True)
