"""`reaper setup` on a host without systemd. The guest's tests have the unit and real mailers."""

import email
import os
import shutil
from email import policy

import pytest
from support import dead_pid, gone, later, put, reaper, run, tree, until
from support.crontabs import script

from reaper.config import paths
from reaper.config.files import load

pytestmark = pytest.mark.root
DAY = 86400


def rules_in(config):
    watches = paths.expanded(load(str(config)), 10).watches
    return {name: rule._replace(source="") for watch in watches for rule in watch.rules for name in rule.match}


def touching(lock):
    return f"[ -e {lock} ] && exit; touch {lock}; work; rm {lock}"


def test_it_asks_and_then_writes_one_file(host, locks):
    host.jobs(f"@daily root {touching(locks / 'a.lock')}", "@daily root true")
    before = tree(host.root)
    for answer in ("n\n", ""):
        done = host.setup(input=answer, check=False)
        assert (done.returncode, tree(host.root)) == (1, before)
    assert f"{locks}/a.lock" in done.stdout
    assert "1 job with no lock" in done.stdout
    assert "-c /etc/reaper/reaper.yaml --once" in host.setup(input="y\n").stdout
    changed = {path for path, state in tree(host.root).items() if before.get(path) != state}
    assert changed == {host.drop_in, host.drop_in.parent}


def test_a_second_run_shows_what_changed_and_forgets_no_lock(host, locks):
    odd = "it's [1] \"é😀\udcff\n#\\"
    passing = put(locks / odd / f"{odd}.lock", os.getpid())
    host.jobs(f"@daily root flock {locks}/a true", f"@daily root flock {locks}/b true")
    host.setup("--yes")
    first = host.drop_in.read_text()
    passing.unlink()
    assert "stay as they are" in host.setup().stdout
    assert host.drop_in.read_text() == first
    host.jobs(f"@hourly root flock {locks}/b true", f"@daily root flock {locks}/c true")
    shown = host.setup("--yes").stdout
    assert all(f"{sign} {locks}/{name} " in shown for sign, name in ("-a", "~b", "+c"))
    assert len(rules_in(host.config)) == 3


def test_it_names_a_job_that_cron_has_come_to_ignore(host, locks):
    host.jobs(f"@daily root flock {locks}/a true")
    host.setup("--yes")
    shutil.copy("/usr/sbin/cron", host.root / "sbin")  # the rules are those of the cron that is installed
    (host.root / "cron.d/jobs").chmod(0o666)
    assert "/etc/cron.d/jobs:1: cron ignores it, since its file is writable" in host.setup("--yes").stdout


def test_what_the_admin_wrote_stays_in_force(host, locks):
    (locks / "app").mkdir()
    own = f"[{{path: {locks}, match: a.lock, exclude: [b.lock, found1.lock], min_age: 7s}}, '{locks}/a*']"
    put(host.config, f"defaults: {{ttl: 1m, format: marker}}\nwatch: {own}")
    before = rules_in(host.config)
    host.jobs(*(f"@daily root {touching(locks / name)}" for name in ("a.lock", "b.lock", "c.lock", "app/busy")))
    put(locks / "found2.lock")
    assert "would replace that of" in host.setup("--yes").stdout
    after = rules_in(host.config)
    assert {name: after.pop(name) for name in before} == before
    assert {name: (rule.format, rule.ttl) for name, rule in after.items()} == {
        "c.lock": ("marker", None),
        "found2.lock": ("auto", None),
    }

    edited = put(host.drop_in, host.drop_in.read_text().replace("2d2h", "3d")).read_text()
    done = host.setup("--yes", check=False)
    assert (done.returncode, "has been edited" in done.stderr, host.drop_in.read_text()) == (1, True, edited)


def test_bad_input_changes_nothing(host):
    for flags in (["--mail", "a@b\nBcc: c"], ["--mail=-oQ/x"], ["/no/such"]):
        assert host.setup("--yes", *flags, check=False).returncode == 2
    put(host.config, "wacth: []")
    assert host.setup("--yes", check=False).returncode == 2
    assert not host.drop_in.exists()


@pytest.mark.host
def test_a_lock_gets_the_same_rule_from_each_command(host, locks, scratch):
    host.jobs(f"@daily root {touching(locks / 'job1.lock')}", f"@hourly root flock {locks}/f.lock true")
    for name, content in {"job1.lock": "", "f.lock": "", "job2.lock": dead_pid()}.items():
        put(locks / name, content)
    by_cron = rules_in(put(scratch / "a.yaml", host.reaper("cron", "--suggest").stdout))
    by_scan = rules_in(put(scratch / "b.yaml", host.reaper("scan", "--suggest", locks).stdout))
    assert f"{locks}/job1.lock is there already" in host.setup("--yes").stdout
    assert rules_in(host.config) == by_scan == by_scan | by_cron
    assert (list(by_scan)[-1], len(by_cron)) == ("job[0-9]*.lock", 2)


def test_no_user_changes_the_rule_for_anothers_lock(host, locks):
    locks.chmod(0o1777)
    shutil.chown(put(locks / "owned.lock", os.getpid()), "daemon")
    host.jobs(
        f"@daily root {touching(locks / 'roots.lock')}",
        f"@daily daemon {touching(locks / 'daemons.lock')}",
        f"@daily root mkdir {locks}/dir.lock || exit; work; rmdir {locks}/dir.lock",
    )
    host.setup("--yes")
    before = host.drop_in.read_text().partition("\n\n")[0]
    (locks / "link").symlink_to(locks)
    names = ("roots.lock", "link/roots.lock", "daemons.lock", "owned.lock", "dir.lock/inner")
    host.jobs(*(f"* * * * * flock -n {locks}/{name} true" for name in names), user="nobody")
    assert "is root's lock" in host.setup("--yes").stdout
    assert host.drop_in.read_text().partition("\n\n")[0] == before


def test_a_healthy_host_is_quiet_and_nothing_goes_on_a_guess(host, locks):
    host.jobs(f"@daily root mkdir -p {locks}/later; {touching(locks / 'later/a.lock')}")
    kept = [put(locks / "install.lock", "done\n"), put(locks / "idle.lock")]
    passing = put(locks / "session/a.pid.lock", os.getpid())
    host.setup("--yes")
    shutil.rmtree(passing.parent)
    for command in (["--once"], ["status", "--health"]):
        reaper(*command, "-c", host.config, command=later(9 * DAY), check=True)
    assert all(path.exists() for path in kept)
    assert [(rule.format, rule.owner) for rule in rules_in(host.config).values()] == [("auto", "auto")]


@pytest.mark.machine
@pytest.mark.host
def test_each_kind_of_lock_is_freed_at_its_first_crash(host, locks, scratch, daemon, spawn):
    ways = {
        "touched": "[ -e $L ] && exit; touch $L; WORK; rm $L",
        "made.lock": "mkdir $L || exit; WORK; rmdir $L",
        "pid": "[ -e $L ] && exit; echo $$ > $L; WORK; rm $L",
        "no-pid-yet": "mkdir $L || exit; WORK; echo $$ > $L/pid; rm -r $L",
    }
    jobs = [
        script(scratch, f"L={locks}/{name}; {way}".replace("WORK", "echo in; read x")) for name, way in ways.items()
    ]
    host.jobs(*(f"@daily root {job}" for job in jobs))
    host.setup("--yes")
    watcher = daemon("-c", host.config)
    for name, job in zip(ways, jobs):
        process = spawn(job, ready=True)
        until(watcher.says(locks / name, "kept owner-alive"))
        process.kill()
        process.wait()
        gone(locks / name)


def test_mail_covers_the_admins_rules_and_is_remembered(host, locks, scratch):
    done = host.setup("--yes", "--mail", "ops", check=False)
    assert (done.returncode, "no sendmail" in done.stderr, host.drop_in.exists()) == (1, True, False)
    host.sendmail(f"cat >> {scratch}/mail")
    own = f"{{path: {locks}, match: a.lock, warn_after: 1ms}}, {{path: {locks}, match: b.lock, on_problem: []}}"
    put(host.config, f"watch: [{own}]")
    assert "No mail comes from 1 rule" in host.setup("--yes", "--mail", "ops").stdout
    host.setup("--yes")
    lock = put(locks / "a.lock", "prose")
    host.reaper("--once")
    lock.unlink()
    host.reaper("--once")
    subjects = [line.split(": ", 2)[2] for line in (scratch / "mail").read_text().split("\n") if "Subject:" in line]
    assert subjects == ["test mail", "blocked: a", "resolved: a"]
    host.setup("--yes", "--mail", "none")
    assert not rules_in(host.config)["a.lock"].on_problem


def test_the_hook_keeps_a_name_out_of_the_headers_and_fails_with_sendmail(host, scratch):
    host.sendmail(f'echo "$@" > {scratch}/arguments; cat > {scratch}/mail')
    name = "/é\nBcc: x\r\n.\n=?utf-8?q?=0ABcc:_y?= %h $HOME `id`\udcff"
    fields = os.environ | {"MESSAGE": name, "REAPER_LOCK": name, "REAPER_CAUSE": "hung", "REAPER_WHY": "It sleeps."}
    host.reaper("setup", "--send-mail", "ops", env=fields, check=True)
    mail = email.message_from_bytes((scratch / "mail").read_bytes(), policy=policy.default)
    assert (mail["To"], mail["Bcc"], (scratch / "arguments").read_text()) == ("ops", None, "-i -t\n")
    assert mail["Subject"].isprintable()
    assert all(part in mail.get_content() for part in ("%h $HOME `id`", "Why: It sleeps."))
    host.sendmail("echo the queue is full; exit 75")
    done = host.reaper("setup", "--send-mail", "ops", env=fields)
    assert (done.returncode, "the queue is full" in done.stderr) == (1, True)


def test_an_empty_lock_that_cron_calls_stuck_fails_health(host, locks):
    host.jobs(f"@daily root L={locks}/d; mkdir $L || exit; echo $$ > $L/pid; work; rm -r $L")
    host.setup("--yes")
    run("mkdir", locks / "d")
    assert "1 stuck lock" in reaper("status", "--health", "-c", host.config, command=later(2 * DAY)).stdout
