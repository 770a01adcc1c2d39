"""How a job is guarded, by its text. A lock that is named is never the wrong one."""

import json
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import HOST, REAPER, put, reaper, run
from support.crontabs import jobs_in, script, table
from zoo.trials import HEADS
from zoo.ways import CONTENDERS, WAYS, Way

from reaper.cron import languages, shell
from reaper.cron.files import Unreadable
from reaper.cron.guards import JobInspection
from reaper.cron.jobs import CronJob

FLOCK = ("flock", ["/l/a"])
FILE = ("lock-file", ["/l/a"])
NONE = ("none", [])
UNKNOWN = ("unknown", [])
SOME_FLOCK = ("flock", [])
SOME_FILE = ("lock-file", [])
PHP = "#!/usr/bin/env php\n<?php\n"
PYTHON = "#!/usr/bin/python3\n"
PERL = "#!/usr/bin/perl -w\n"

ON_THE_LINE = {
    "flock -n /l/a job": FLOCK,
    "/usr/bin/flock -xw 5 -E 0 '/l/a' -c 'job; more'": FLOCK,
    "nice -n 5 timeout -k 1 1h flock --timeout=5 /l//a job": FLOCK,
    "cd /l && flock a job": FLOCK,
    "L=/l; flock $L/a job": FLOCK,
    "(flock -n 9 || exit; job) 9>/l/a": FLOCK,
    "bash -lc 'flock /l/a job'": FLOCK,
    "su -s /bin/sh app -c 'flock /l/a job'": FLOCK,
    "su -lc 'flock /l/a job' app": FLOCK,
    "su - app --command='flock /l/a job'": FLOCK,
    "runuser -l app -c 'flock /l/a job'": FLOCK,
    "runuser -u app -- flock /l/a job": FLOCK,
    "sudo --user app -H flock /l/a job": FLOCK,
    "/usr/bin/time -o /t/times -f \\%e flock /l/a job": FLOCK,
    "flock --time 5 /l/a job": FLOCK,
    "setsid -c flock /l/a job": FLOCK,
    "setlock -n /l/a job": FLOCK,
    "run-one job": SOME_FLOCK,
    "flock /l/$(date +\\%F) job": SOME_FLOCK,
    "flock $NOT_SET/a job": SOME_FLOCK,
    "sudo -u app flock a job": SOME_FLOCK,
    "su app -c 'flock ~/a job'": SOME_FLOCK,
    "(cd /l; true); flock a job": SOME_FLOCK,
    "reaper run --ttl 1m --lock=/l/a -- job --lock /other": ("reaper", ["/l/a"]),
    "dotlockfile -p -r 0 /l/a job": FILE,
    "lockfile-create /l/b && job": ("lock-file", ["/l/b.lock"]),
    "mkdir /l/a && { true; rmdir /l/a; }": FILE,
    "rsync -a /a /b": NONE,
    "echo hi%flock /l/a job": NONE,
    "true # flock /l/a job": NONE,
    "echo 'flock /l/a job'": UNKNOWN,
    "pgrep -f job || true": UNKNOWN,
    "/no/such/job": UNKNOWN,
    "/usr/bin/git gc": UNKNOWN,
    "php -r 'echo 1;'": UNKNOWN,
}
IN_A_SCRIPT = {
    'D=/l\nreadonly L="${D}/a"\nexec {fd}>"$L"\nflock -n "$fd" || exit': FLOCK,
    "L=${L:-/l/a}\nf() { flock -n 200; }\nexec 200>$L\nf": FLOCK,
    ': "${L:=/l/a}"; flock "$L" job': FLOCK,
    'flock "/l/$(basename "$0" .sh)" job': FLOCK,
    'N=${0##*/}; flock "/l/${N%.sh}" job': FLOCK,
    "cat <<END\nflock /x job\nEND\nflock /l/a job": FLOCK,
    "P=/l/a\nif [ -f $P ] && kill -0 `cat $P`; then\n echo busy; exit 1\nfi\necho $$ >$P": FILE,
    "if ! (set -o noclobber; echo $$ > /l/a); then exit; fi\ntrap 'rm -f /l/a' EXIT": FILE,
    "L=/l/a; if night; then L=/l/b; fi; flock $L job": SOME_FLOCK,
    "L=/l/a; . $CONFIG; flock $L job": SOME_FLOCK,
    'L=/l/a; eval "$(settings)"; flock $L job': SOME_FLOCK,
    "L=/l/a; read L; flock $L job": SOME_FLOCK,
    "L=/l/a; L+=.x; flock $L job": SOME_FLOCK,
    "lock() { flock /l/$1 job; }; lock a": FLOCK,
    "lock() { flock /l/$1 job; }; lock a; lock b": SOME_FLOCK,
    "lock() { shift; flock /l/$1 job; }; lock b a": SOME_FLOCK,
    'lock() {\n local f="$D/$1"\n exec 9>"$f"\n flock -n 9\n}\nmain() { lock a || exit; }\nD=/l\nmain "$@"': FLOCK,
    'function take { mkdir "$1"; }\nif ! take /l/a; then exit; fi; work; rmdir /l/a': FILE,
    "LOCK=/l/a; take()\n{\n mkdir $LOCK 2>&-\n}\nfree() { rmdir $LOCK; }\ntake || exit; trap free EXIT": FILE,
    "free() { rm /l/a; }; unused() { free; }; [ -e /l/a ] && exit; touch /l/a; trap free EXIT": FILE,
    "take_lock() { helper; }; take_lock || exit": UNKNOWN,
    "( mkdir /l/a ) 2>/dev/null || exit; work; rmdir /l/a": FILE,
    "if ( mkdir /l/a ); then work; rmdir /l/a; fi": FILE,
    "mkdir /l/a\nif [ $? -ne 0 ]; then exit; fi; work; rmdir /l/a": FILE,
    "$(command -v flock) -n /l/a job": FLOCK,
    'F=`which flock`; "$F" -n /l/a job': FLOCK,
    "flock /l/$(hostname -I) job": SOME_FLOCK,
    "flock /bin/../a job": SOME_FLOCK if os.path.islink("/bin") else ("flock", ["/a"]),
    "cd /a; cd /l; flock a job": SOME_FLOCK,
    "if night; then L=/l/b; fi; flock ${L:-/l/a} job": SOME_FLOCK,
    'case "$1" in\n x) flock /l/a job;;\n y) flock /l/b job;;\nesac': SOME_FLOCK,
    "case $1 in x) D=1;; esac; flock /l/a job": FLOCK,
    "unused() {\n { flock /l/b job; }\n}\nfunction idle { flock /l/c job; }\nflock /l/a job": FLOCK,
    "flock --version": UNKNOWN,
    "LOCK=$(mktemp); [ -e $LOCK ] && exit; touch $LOCK; rm $LOCK": SOME_FILE,
    "# flock /l/a job\nwork --block-size 1": NONE,
    "[ -f /t/out ] && exit; dump > /t/out; rm /t/out": NONE,
    "mkdir /t/work || exit; cd /t/work; rm -rf /t/work": NONE,
    "[ -e /t/done ] && exit; work; touch /t/done": NONE,
    "[ -f /run/web.pid ] || exit; kill -HUP $(cat /run/web.pid)": NONE,
    "echo $$ > /run/job.pid; work; rm /run/job.pid": NONE,
    "take_lock || exit": UNKNOWN,
    "#!/usr/bin/ruby\nputs 1": UNKNOWN,
    PHP + "define('L', '/l' . '/a');\n$f = fopen(L, 'c');\nif (!flock($f, LOCK_EX | LOCK_NB)) { exit; }": FLOCK,
    PHP + '$d = "/l"; $l = "{$d}/a"; // $l = "/x";\nif (file_exists($l)) die(); touch($l); unlink($l);': FILE,
    PHP + "$l = '/l/a'; $l .= $argv[1]; flock(fopen($l, 'c'), LOCK_EX | LOCK_NB);": SOME_FLOCK,
    PHP + "$f = fopen('/var/log/a', 'a'); flock($f, LOCK_EX); fwrite($f, 'x');": UNKNOWN,
    PHP + "require __DIR__ . '/vendor/autoload.php'; run();": UNKNOWN,
    PHP + "echo 1;": NONE,
    PYTHON + "D = '/l'\nwith open('/x') as f: pass\nwith open(os.path.join(D, 'a'), 'w') as f:\n"
    "    fcntl.flock(f.fileno(), fcntl.LOCK_EX | fcntl.LOCK_NB)": FLOCK,
    PYTHON + "D = '/l'\nwith FileLock(f'{D}/a', timeout=0): work()": FLOCK,
    PYTHON + "L = Path('/l') / 'a'\nif L.exists(): sys.exit()\nL.touch()\nwork()\nL.unlink()": FILE,
    PYTHON + "L = '/l/a'\ndef take(L): return FileLock(L)\ntake('/l/b')": SOME_FLOCK,
    PYTHON + "L = '/l/a' if night else '/l/b'\nFileLock(L)": SOME_FLOCK,
    PYTHON + "L = '/l/%s' % name\nFileLock(L)": SOME_FLOCK,
    PYTHON + "L = '/l/{}'.format(name)\nFileLock(L)": SOME_FLOCK,
    PYTHON + '"""FileLock("/l/a")"""\nwith open("/t/o", "w") as f: f.write("x")': NONE,
    PERL + "my $l = '/l/a';\nopen(my $fh, '>', $l) or die;\nflock($fh, LOCK_EX|LOCK_NB) or exit;": FLOCK,
    PERL + 'my $l = "/l/a"; exit if -e $l; open my $f, ">$l"; print $f $$; unlink $l;': FILE,
    PERL + "my $l = '/l/a'; GetOptions('l=s' => \\$l); open F, '>', $l; flock F, LOCK_EX|LOCK_NB;": SOME_FLOCK,
}


def guards(scratch, commands):
    jobs = sorted(jobs_in(table(scratch, *commands)), key=lambda job: job["line"])
    return [(job["guard"], job["locks"]) for job in jobs]


def test_on_the_line(scratch):
    assert dict(zip(ON_THE_LINE, guards(scratch, ON_THE_LINE))) == ON_THE_LINE


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_in_a_script(scratch, line_end):
    files = []
    for number, code in enumerate(IN_A_SCRIPT):
        (scratch / str(number)).mkdir()
        files.append(script(scratch / str(number), code, "a.sh"))
        put(files[-1], files[-1].read_text().replace("\n", line_end))
    assert dict(zip(IN_A_SCRIPT, guards(scratch, [f"{file} x" for file in files]))) == IN_A_SCRIPT


def test_through_arguments_sourced_files_and_other_scripts(scratch):
    settings = put(scratch / "settings", "D=/l")
    inner = script(scratch, "flock /l/$1 job")
    put(scratch / "a.php", "<?php $f = fopen(__DIR__ . '/a', 'c'); flock($f, LOCK_EX | LOCK_NB);")
    lines = [
        script(scratch, f". {settings}; flock $D/a job"),
        script(scratch, f"D=/x; . {settings}; flock $D/a job"),
        script(scratch, f'"$(dirname "$0")/{inner.name}" a'),
        f"cd {scratch} && php -d x=1 a.php",
    ]
    assert guards(scratch, lines) == [FLOCK, SOME_FLOCK, FLOCK, ("flock", [f"{scratch}/a"])]


OWN_NAMES = [
    'exec 9>"{locks}/$0.lock"; flock -n 9',
    'flock "$0.lock" true',
    'flock "$(dirname "$(realpath "$0")")/a.lock" true',
    'D=$(cd "$(dirname "$0")" && pwd); cd /; flock "$D/a.lock" true',
    'cd "$(dirname "$0")" || exit; flock a.lock true',
    '. "$(dirname "$0")/helper"; take {locks}/a.lock || exit',
    'flock "{locks}/$(hostname)-$(uname -n)-$(hostname -s).lock" true',
    PHP + "$f = fopen('{locks}/' . basename($argv[0], '.sh') . '.lock', 'c'); flock($f, LOCK_EX | LOCK_NB);",
    PYTHON + "import fcntl, sys\nf = open(sys.argv[0] + '.lock', 'w')\nfcntl.flock(f, fcntl.LOCK_EX | fcntl.LOCK_NB)",
    PERL + "open(my $f, '>', \"{locks}/$0.lock\") or die; flock($f, 6);",
]


@pytest.mark.parametrize("call", ["./a.sh", "../{number}/a.sh"])
def test_the_lock_that_is_named_is_the_one_that_the_job_makes(scratch, call):
    lines = []
    for number, code in enumerate(OWN_NAMES):
        home = scratch / str(number)
        (scratch / f"locks/{number}").mkdir(parents=True)
        code = code.replace("{locks}", f"{scratch}/locks/{number}")
        put(home / "a.sh", code if code.startswith("#!") else f"#!/bin/sh\n{code}\n").chmod(0o755)
        put(home / "helper", 'take() { exec 9>"$1"; flock -n 9; }\n')
        lines.append(f"cd {home} && {call.format(number=number)}")
    for line, (_, named) in zip(lines, guards(scratch, lines)):
        before = set(scratch.rglob("*.lock"))
        run("sh", "-c", line, check=True)
        assert named == [str(lock) for lock in set(scratch.rglob("*.lock")) - before], line


def test_a_sourced_file_is_not_taken_for_the_script(scratch):
    helper = put(scratch / "helper", 'flock "${BASH_SOURCE[0]:-$0}.lock" job')
    assert guards(scratch, [script(scratch, f". {helper}")]) == [SOME_FLOCK]


@pytest.mark.root
def test_the_full_host_name_comes_from_etc_hosts(scratch):
    hosts = put(scratch / "hosts", f"127.0.1.1 web1.example.org {HOST}\n")
    file = table(scratch, "flock /l/$(hostname -f) job")
    setup = f'mount --bind {hosts} /etc/hosts; hostname -f; exec "$@"'
    done = reaper("cron", "--json", file, command=["unshare", "--mount", "sh", "-ec", setup, "sh", *REAPER])
    name, job = done.stdout.splitlines()
    assert json.loads(job)["locks"] == [f"/l/{name}"]


@pytest.mark.parametrize(
    ("code", "names_its_owner"),
    [
        ("ME=$$; [ -e /l/a ] && exit; echo $ME > /l/a; rm /l/a", True),
        ('readonly P="${BASHPID}"; N="$P on $H"; [ -e /l/a ] && exit; echo "$N" > /l/a; rm /l/a', True),
        ("ME=$$; [ -e /l/a ] && exit; echo $MESSAGE > /l/a; rm /l/a", False),
        (PHP + "$me = getmypid(); if (is_file('/l/a')) exit; file_put_contents('/l/a', $me); unlink('/l/a');", True),
        (PYTHON + "me = str(os.getpid())\nwith open('/l/a', 'x') as f: f.write(me)\nos.remove('/l/a')", True),
    ],
)
def test_a_pid_that_is_written_through_a_variable(scratch, code, names_its_owner):
    job = CronJob("jobs", 1, "root", "@daily", str(script(scratch, code)))
    assert JobInspection(job).locks["/l/a"].names_its_owner == names_its_owner


def test_each_way_in_the_zoo(scratch):
    ways = WAYS | {name: Way(code) for name, code in CONTENDERS.items()}
    codes = (f"{HEADS[way.language].format(L='/l/a.lock', W='work', D='/d')}\n{way.code}\n" for way in ways.values())
    found = guards(scratch, [script(scratch, code.replace("$REAPER", "reaper")) for code in codes])

    def truth(code):
        if "$REAPER" in code or "reaper.hold" in code:
            return "reaper"
        return "flock" if "flock" in code or "lockf" in code else "lock-file"

    expected = {name: (truth(way.code), ["/l/a.lock"]) for name, way in ways.items()}
    assert dict(zip(ways, found)) == expected | {
        "a helper script": UNKNOWN
    }  # another shell takes what this one removes


def test_a_script_is_untrusted_text(scratch):
    os.mkfifo(scratch / "fifo")
    ran = scratch / "ran"
    loop = script(scratch, ". $0; $0; $0; sh -c $0")
    bomb = "a=xxxxxxxx\n" + "".join(f"{'a' * (n + 2)}=${'a' * (n + 1)}${'a' * (n + 1)}\n" for n in range(60))
    lines = [
        scratch / "fifo",
        "sh /dev/zero",
        script(scratch, "#\n" * 600_000),
        script(scratch, f". {scratch}/fifo"),
        loop,
        script(scratch, PYTHON + "exists(" * 140_000),
        script(scratch, f"{bomb}flock /${'a' * 61} $(touch {ran})"),
        script(scratch, "flock " + "$(" * 50_000),
    ]
    assert guards(scratch, lines) == [UNKNOWN] * 6 + [SOME_FLOCK] * 2
    assert not ran.exists()


PIECES = [
    *"$(){}[]'\"`\\;&|<>#=~%!.,+/ \n",
    "flock ",
    "cd ",
    "trap ",
    "open",
    "mkdir ",
    "su ",
    "-c ",
    "L",
    "9",
    "<<",
    "-e ",
    "reaper run ",
    "f() { ",
    "function f ",
    "f ",
    "$1",
    "which",
]


@given(st.lists(st.sampled_from(PIECES), max_size=25).map("".join))
def test_any_text_can_be_read(code):
    def unreadable(path):
        raise Unreadable("is not there")

    scripts = [languages.InterpretedScript(language, code, "/a", "/", "/a") for language in ("php", "python", "perl")]
    scripts.append(shell.ShellScript(code, shell.Environment((), "/"), unreadable))
    assert all(guard.lock is None or guard.lock.startswith("/") for read in scripts for guard in read.guards)
