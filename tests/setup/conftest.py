import shutil

import pytest
from support import REAPER, put, reaper

# Our own /etc, /var/spool and sendmail. The tests' /run has no systemd.
_ON_ITS_OWN_HOST = """mount -t overlay -o "lowerdir=$0/etc:/etc" x /etc
    for name in reaper cron.d; do mount --bind "$0/$name" "/etc/$name"; done
    for path in /etc/cron.*ly; do mount -t tmpfs x "$path"; done
    mount --bind "$0/spool" /var/spool
    mount --bind "$0/sbin" /usr/sbin
    exec "$@" """


class Host:
    """Its scan looks only at `locks`."""

    def __init__(self, root, locks):
        self.root = root
        self.locks = locks
        for name in ("etc/reaper", "etc/cron.d", "reaper/reaper.d", "cron.d", "spool/cron/crontabs", "sbin"):
            (root / name).mkdir(parents=True)
        put(root / "etc/crontab")
        self.config = put(root / "reaper/reaper.yaml", "watch:\n")
        self.drop_in = root / "reaper/reaper.d/zz-setup.yaml"
        self.command = [shutil.which("unshare"), "--mount", "sh", "-ec", _ON_ITS_OWN_HOST, root, *REAPER]

    def jobs(self, *lines, user=None):
        file = self.root / (f"spool/cron/crontabs/{user}" if user else "cron.d/jobs")
        put(file, "".join(f"{line}\n" for line in lines))
        if user:
            shutil.chown(file, user)
            file.chmod(0o600)

    def reaper(self, *arguments, **options):
        return reaper(*arguments, command=self.command, **options)

    def setup(self, *flags, check=True, **options):
        return self.reaper("setup", self.locks, *flags, check=check, **options)

    def sendmail(self, code):
        put(self.root / "sbin/sendmail", f"#!/bin/sh\n{code}\n").chmod(0o755)


@pytest.fixture
def host(scratch, locks):
    return Host(scratch / "host", locks)
