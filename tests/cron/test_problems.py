"""What `reaper cron` says is wrong with a job. tests/producers/test_real_crons.py has real crons start the jobs."""

import json
import os
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import REAPER, dead_pid, put, reaper, run, until
from support.admin import commands_in, paste
from support.crontabs import jobs_in, script, table

from reaper.cron import starting
from reaper.cron.crontab_lines import Crontab
from reaper.linux import processes


def in_order(file):
    return sorted(jobs_in(file), key=lambda job: job["line"])


def problems(scratch, *commands):
    return [job["problem"] for job in in_order(table(scratch, *commands))]


def test_a_job_that_cannot_start_gets_its_cause_and_a_command_that_mends_it(scratch):
    idle = script(scratch, "true")
    idle.chmod(0o644)
    causes = {
        f"{idle}": "is not executable",
        f"nice {script(scratch, '#!/bin/sh' + chr(13) + chr(10))}": "CRLF",
        f"echo a | cat >> {scratch}/logs/a.log": "the directory of its output",
        f"flock -n '{scratch}/my locks/a' true": "the directory of its lock",
    }
    file = table(scratch, *causes)
    for job in in_order(file):
        assert (job["problem"], causes[job["command"]] in job["message"]) == ("cannot-start", True)
        assert run("sh", "-c", job["command"]).returncode
        assert paste(commands_in(job["next_step"])[-1]).returncode == 0
        run("sh", "-c", job["command"], check=True)
    assert {job["problem"] for job in jobs_in(file)} == {None}


def test_a_job_that_may_start_is_not_accused(scratch):
    lines = [
        "test -x /no/job && /no/job",
        "command -v nosuchjob > /dev/null && nosuchjob",
        ". /etc/profile; nosuchjob",
        "PATH=$PATH:$APP nosuchjob",
        "bash -lc nosuchjob",
        "$APP/job",
        "/no/*/job",
        "cd /no; curl -s http://localhost/cron",
        "sudo -i -u app nosuchjob",
        "timeout $OPTIONS 5 true",
        "ionice -c 3 -p 4194304",
        "J='nice true'; $J",
        "true > /dev/tcp/localhost/1",
        "true $(mkdir /no) > /no/log",
        "if true; then /no/job; fi",
        "cat%100% input",
    ]
    assert dict(zip(lines, problems(scratch, *lines))) == dict.fromkeys(lines)


@pytest.mark.root
def test_a_users_crontab_does_not_have_root_change_a_file(scratch):
    roots = put(scratch / "roots")
    file = put(scratch / "crontabs/nobody", f"@daily {roots}\n@daily true > {scratch}/new/log\n")
    assert [(job["problem"], commands_in(job["next_step"])) for job in jobs_in(file)] == [("cannot-start", [])] * 2


def test_two_lines_that_start_one_command_in_the_same_minute(scratch):
    lines = {
        "*/5 * * * * true a": "runs-twice",
        "@hourly true a": "runs-twice",
        "0 1 * * 1-5 true b": None,
        "0 1 * * 6,7 true b": None,
        "@reboot true b": None,
        "@daily true c": None,
        "SITE=other\n@daily true c": None,
    }
    jobs = in_order(put(scratch / "saved", "".join(f"{line}\n" for line in lines)))
    assert [job["problem"] for job in jobs] == list(lines.values())


def test_two_jobs_with_one_lock(scratch, locks):
    inside = script(scratch, f"exec 9>{locks}/a; flock -n 9 || exit")
    lines = [f"flock -n {locks}/a true", inside, f"flock -n {locks}/b true", f"flock -n {locks}/b /no/job"]
    assert problems(scratch, *lines) == ["shares-lock", "shares-lock", None, "cannot-start"]
    at_two_times = put(scratch / "saved", f"0 1 * * * {inside}\n0 2 * * * {inside}\n")
    assert [job["problem"] for job in jobs_in(at_two_times)] == [None, None]


def test_work_outside_the_lock(scratch, locks):
    work = script(scratch, "true")
    lines = {
        "flock -n {lock} {work} && {work}": "partly-guarded",
        "{work}; flock -n {lock} {work}": "partly-guarded",
        "flock -n {lock} {work} && tar -c /srv": "partly-guarded",
        "sh -c 'flock -n {lock} {work}; {work}'": "partly-guarded",
        "flock -n {lock} -c '{work} && {work}'": None,
        "flock -n {lock} sh -c '{work}; {work}'": None,
        "(flock -n 9 && {work} && {work}) 9>{lock}": None,
        "cd / && flock -n {lock} {work} | gzip && echo done || {work}": None,
    }
    commands = [line.format(lock=locks / str(number), work=work) for number, line in enumerate(lines)]
    assert dict(zip(lines, problems(scratch, *commands))) == lines


@pytest.mark.host
def test_one_free_lock_does_not_make_a_job_safe(scratch, locks, spawn):
    crashed = put(locks / "crashed.pid", dead_pid())
    spawn("flock", locks / "held", "sh", "-c", "echo in; exec sleep 600", ready=True)
    programs = [
        script(scratch, f"[ -e {crashed} ] && exit; echo $$ > {crashed}; rm {crashed}"),
        script(scratch, f"flock -n {locks}/held true"),
        script(scratch, "L=$(settings); [ -e $L ] && exit; echo $$ > $L; rm $L"),
        script(scratch, "take_lock || exit"),
        "git gc",
    ]
    lines = [f"flock -n {locks}/{number} {program}" for number, program in enumerate(programs)]
    stale, held, unnamed, *unread = in_order(table(scratch, *lines))
    assert (stale["problem"], stale["verdict"], held["verdict"]) == ("lock", "STALE: owner-exited", "keep: held")
    assert "path is not known" in unnamed["next_step"]
    assert all("may have another lock" in job["next_step"] for job in unread)


@pytest.mark.host
def test_each_of_many_locks_in_one_directory_gets_its_own_verdict_even_with_few_descriptors(scratch, locks):
    alive, dead = os.getpid(), dead_pid()
    verdicts = {}
    for number in range(100):
        lock = locks / f"{number}.pid"
        owner, verdict = [(alive, "keep: owner-alive"), (dead, "STALE: owner-exited"), (None, "free")][number % 3]
        if owner:
            put(lock, owner)
        verdicts[f"[ -e {lock} ] && exit; echo $$ > {lock}; rm {lock}"] = verdict
    verdicts[f"flock -n {locks}/1.pid true"] = "keep: kernel-managed"
    verdicts[f"flock -n {locks}/{'long' * 70} true"] = "unreadable"
    file = table(scratch, *verdicts)
    done = reaper("cron", "--json", file, command=["prlimit", "--nofile=40", *REAPER], check=True)
    assert {job["command"]: job["verdict"] for job in map(json.loads, done.stdout.splitlines())} == verdicts


@pytest.mark.root
def test_a_program_that_its_user_reaches_only_later_on_the_path_can_start(scratch):
    hidden = script(scratch, "true", "job")
    hidden.parent.chmod(0o700)
    (scratch / "open").mkdir()
    os.link(hidden, scratch / "open/job")
    file = put(scratch / "cron.d/jobs", f"PATH={hidden.parent}:{scratch}/open\n* * * * * nobody job\n")
    assert [job["problem"] for job in jobs_in(file)] == [None]


@pytest.mark.root
def test_copies_in_the_background_and_beside_a_guard(scratch, locks, spawn):
    detached, started, twice, common = (script(scratch, "echo in; sleep 600") for _ in range(4))
    starter = script(scratch, f"nohup {started} &")
    copies = [spawn(program, ready=True) for program in (detached, started, twice, twice, common, common)]
    until(lambda: processes.age_of(copies[-1].pid) > 1)
    lines = {
        f"pgrep -x job || nohup {detached} &": (1, None),
        f"{starter}": (1, None),
        f"flock -n {locks}/a {twice}": (2, "runs-twice"),
        f"cd / && {common}": (2, None),  # each of them may be another line's
        f"cd /tmp && {common}": (2, None),
    }
    assert {job["command"]: (job["running"], job["problem"]) for job in jobs_in(table(scratch, *lines))} == lines


def test_the_text_has_a_line_for_each_job_and_commands_to_paste(scratch, locks):
    idle = script(scratch, "true", "a-script-with-a-very-long-name-" * 3)
    idle.chmod(0o644)
    file = table(scratch, f"flock -n {locks}/a true", "cp\t/a /b", idle)
    shown = reaper("cron", file, check=True, env=os.environ | {"COLUMNS": "80"}).stdout
    rows, advice, total = shown.split("\n\n")
    assert [re.search(r":([0-9]) ", row)[1] for row in rows.splitlines()[1:]] == ["3", "2", "1"]
    commands = [line.strip() for line in advice.splitlines() if line.startswith("    ")]
    assert (commands[0].endswith(f"chmod +x {idle}"), commands[1:]) == (True, [jobs_in(file)[1]["next_step"]])
    assert max(len(line) for line in shown.splitlines() if not line.startswith("    ")) <= 80
    assert total.startswith("3 jobs: 1 with a problem")


def test_thousands_of_settings_take_little_memory(scratch):
    lines = "".join(f"A{number}=/l/{number}\n@daily root true\n" for number in range(1500))
    file = put(scratch / "cron.d/many", f"{lines}@daily root flock $A1 flock ${{A1400:-/l/wrong}} true\n")
    done = reaper("cron", "--json", file, command=["prlimit", f"--data={150 * 2**20}", *REAPER], check=True)
    assert re.findall(r'"locks": \[(.+?)\], "v', done.stdout.replace("[]", "")) == ['"/l/1"']


PIECES = [*"*-/,~#@%=\"'\\$(){}`&|;<> \t\r\n\ufeff\udce9", "1", "sun", "\n* * * * * ", "flock ", "cd ", "sh -c ", "a"]


@given(st.lists(st.sampled_from(PIECES), max_size=25).map("".join))
def test_any_text_is_a_crontab(text):
    for job in Crontab("jobs", f"* * * * * {text}\n", "root", is_for_this_host=True).jobs:
        fault = job.ignored or starting.why_it_cannot_start(job)
        assert fault is None or fault.why
