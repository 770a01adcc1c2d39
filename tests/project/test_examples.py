"""Each `console` block of the README and the manual prints what it shows.

The blocks under one heading are typed into one shell, on a host called web1 that has its own /etc/reaper, crontabs,
lock directories and journal. `STAGES` has what happened on that host before the reader came.
"""

import os
import re
import sys
import time
from pathlib import Path
from textwrap import dedent

import pytest
from support import PATIENCE, ROOT, put, until

pytestmark = [pytest.mark.root, pytest.mark.host]

OWN_HOST = r"""
set -e
hostname web1
mkdir -p "$TOP"/{etc/reaper,etc/cron.d,mnt/locks,srv/shop,tmp} /run/lock /run/systemd
touch "$TOP/etc/crontab"
for top in /etc /mnt /srv; do mount -t overlay -o "lowerdir=$TOP$top:$top" x $top; done
for path in /etc/reaper /etc/cron.{d,*ly} /var/spool /run/lock /mnt/locks /srv/shop; do
    mount -t tmpfs -o mode=755 x $path
done
mkdir -p /run/reaper && mount -t tmpfs -o mode=755 x /run/reaper
mkdir /etc/reaper/reaper.d
echo watch: > /etc/reaper/reaper.yaml
cd /srv/shop

sudo() { "$@"; }
await() { until "$@"; do sleep 0.05; done; }
script() { printf '#!/bin/sh\n%s\n' "$2" > "$1"; chmod +x "$1"; }
start() { (setsid "$@" > /dev/null 2>&1 &); }
configured() { journalctl -q REAPER_EVENT=configured | wc -l; }
more_than() { test "$(configured)" -gt "$1"; }
daemon() { local before=$(configured); start "$@"; await more_than "$before"; }
"""

# There is no systemd here, and the search of `reaper setup` must stay off the machine's directories.
SETUP = r"""
mkdir "$TOP/journal"
mount --bind /run/systemd/journal "$TOP/journal"
mount -t tmpfs x /run/systemd
mkdir /run/systemd/{system,journal} "$TOP/bin"
mount --bind "$TOP/journal" /run/systemd/journal
script "$TOP/bin/systemctl" 'case $1 in show) echo loaded;; is-*) exit 1;; start) setsid reaper > /dev/null 2>&1 & esac'
PATH=$TOP/bin:$PATH
sudo() { if [ "$2" = setup ]; then "$@" /run/lock; else "$@"; fi; }

script import.sh 'L=/run/lock/import.lock; [ -e $L ] && exit; touch $L; php import.php; rm $L'
script backup.sh 'tar cf /var/backups/shop.tar /srv/shop'
script report.sh 'php report.php'
cat > /etc/cron.d/shop << END
*/5 * * * * root /srv/shop/import.sh
0 3 * * * root flock -n /run/lock/backup.lock /srv/shop/backup.sh
0 6 * * * root /srv/shop/report.sh
END
"""

TROUBLED_JOBS = r"""
echo 'watch: [{path: /run/lock/rates.lock, warn_after: 2s}, {path: /run/lock, owner: creator}]' \
    > /etc/reaper/reaper.yaml
daemon reaper
start sh -c 'echo $$ > /run/lock/rates.lock; sleep 600; :'
start sh -c 'echo $$ > /run/lock/backup.lock; sleep 600; :'
setsid --wait sh -c 'touch /run/lock/feed.lock; sleep 0.3; :'
for run in 1 2 3; do
    setsid --fork --wait sh -c 'echo $$ > /run/lock/reindex.lock; sleep 0.3; kill -9 $$' || true
    await test ! -e /run/lock/reindex.lock
done
"""

BROKEN_CRONTAB = r"""
script backup.sh 'tar cf /var/backups/shop.tar /srv/shop'
chmod -x backup.sh
script import.sh 'php import.php'
cat > /etc/cron.d/shop << END
0 3 * * * root /srv/shop/backup.sh
*/5 * * * * root flock -n /run/lock/import.lock /srv/shop/import.sh
END
"""

TWO_HOSTS = r"""
cp "$TOP/config" /etc/reaper/reaper.yaml
echo 'defaults: {shared: true}' >> /etc/reaper/reaper.yaml  # as NFS would be
daemon reaper
daemon unshare --uts sh -c 'hostname web2; exec reaper'
start sh -c 'echo web1:$$ > /mnt/locks/backup.lock; exec sleep 600'
start sh -c 'echo web2:$$ > /mnt/locks/import.lock; exec sleep 600'
"""

STAGES = {
    "README.md#A lock that holds no PID": 'mkdir "$TOP/tmp/locks"; daemon reaper -w "$TOP/tmp/locks"',
    "getting-started.md#2. Set it up": SETUP,
    "troubleshooting.md#Ask the reaper": TROUBLED_JOBS,
    "troubleshooting.md#Ask whether cron can start it": BROKEN_CRONTAB,
    "hosts.md#Share a lock directory": TWO_HOSTS,
}
NEED_THE_KERNELS_EVENTS = ("README.md#A lock that holds no PID", "troubleshooting.md#Ask the reaper")
# A reader types slowly, so these are repeated until what was started before them has got that far.
ONLY_LOOKS = re.compile(r"(sudo )?(ls|journalctl|reaper (status|report|scan))\b")


def examples():
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]:
        for heading, section in re.findall(r"(?ms)^#+ ([^\n]*)(.*?)(?=^#+ |\Z)", page.read_text()):
            name = f"{page.name}#{heading}"
            if "```console\n" in section:
                marks = [pytest.mark.machine] if name in NEED_THE_KERNELS_EVENTS else []
                yield pytest.param(name, section, id=name, marks=marks)


def blocks(kind, section):
    return dedent("".join(re.findall(rf"(?s)```{kind}\n(.*?) *```", section)))


def words(output):
    """Without the PIDs, times and versions, which differ from run to run."""
    output = re.sub(r"\b[A-Z][a-z]{2} \d\d:\d\d\b", "TIME", output)
    output = re.sub(r"\b(\d+m)?\d[\d.]*m?s\b", "DURATION", output)
    output = re.sub(r"\b\d+\.\d+\.\d+\b", "VERSION", output)
    output = re.sub(r"\b\d{3,}\b", "PID", output)
    return output.replace("[y/N] y", "[y/N]").split()


class Terminal:
    """The reader answers yes to every question. The examples' /tmp is a directory in `top`."""

    def __init__(self, spawn, top):
        self._top = top
        self._count = 0
        path = f"{Path(sys.executable).parent}:/usr/sbin:/usr/bin:/sbin:/bin"
        env = os.environ | {"PATH": path, "COLUMNS": "200", "TOP": str(top), "LC_ALL": "C.UTF-8"}
        self._shell = spawn("unshare", "--mount", "--uts", "bash", env=env)

    def type(self, command):
        self._count += 1
        output = self._top / f"output{self._count}"
        done = self._top / f"done{self._count}"
        self._shell.stdin.write(f"{{ {command}\n}} <<< y > {output} 2>&1; : > {done}\n")
        self._shell.stdin.flush()
        until(lambda: done.exists() or self._shell.poll() is not None)
        assert done.exists(), output.read_text()
        shown = output.read_text().replace(f"{self._top}/tmp/", "/tmp/")
        shown = re.sub("reaper: note: other schedulers.*\n", "", shown)  # the machine's own timers
        return re.sub(r"(?m)^bash: line \d+: +\d+ Killed .*", "Killed", shown)  # as at a prompt


@pytest.mark.parametrize(("name", "section"), list(examples()))
def test_an_example_prints_what_it_shows(name, section, scratch, spawn, journal):
    put(scratch / "config", blocks("yaml", section))
    terminal = Terminal(spawn, scratch)
    terminal.type(f"{OWN_HOST}\n{STAGES.get(name, '')}\nset +e")
    for command, expected in re.findall(r"(?ms)^\$ ([^\n]*)\n(.*?)(?=^\$ |\Z)", blocks("console", section)):
        typed = command.replace("/tmp/", f"{scratch}/tmp/")
        shown = terminal.type(typed)
        deadline = time.monotonic() + PATIENCE
        while words(shown) != words(expected) and ONLY_LOOKS.match(command) and time.monotonic() < deadline:
            time.sleep(0.1)
            shown = terminal.type(typed)
        print(f"$ {command}\n{shown}", end="")
        assert words(shown) == words(expected), command


def test_each_guide_has_an_example_and_each_stage_is_used():
    names = {example.id for example in examples()}
    assert {*STAGES, *NEED_THE_KERNELS_EVENTS} <= names
    guides = {"README.md", "getting-started.md", "troubleshooting.md", "jobs.md", "hosts.md"}
    assert guides <= {name.partition("#")[0] for name in names}
