"""How to make each program of the catalogue take its lock. The scripts run in /w of a throw-away root."""

from typing import NamedTuple


class Recipe(NamedTuple):
    lock: str  # a pattern, from the root
    hold: str  # runs until it is killed
    again: str = ""  # succeeds only if the program works; without it, `hold` must take the lock anew
    setup: str = ""
    ready: str = "true"  # beyond the lock's existence
    unlock: str = "{}"  # how to aim the catalogue's unlock command at this lock
    needs: str = "/"
    is_blocked: bool = True  # `again`, if the catalogue says that the lock blocks
    names: str = ""  # the row, if the key is not its name


BIG = "mkdir a b; head -c 20M /dev/urandom > a/big"
STALLED = "strace -o /dev/null -e inject=unlink:delay_enter=600s -P"  # just before it deletes this file
BISYNC = "rclone bisync a b"
MICROMAMBA = "/opt/micromamba/bin/micromamba create -y -r /w/mamba -n e --override-channels -c /w/c p"
PACKAGE = '"name": "p", "version": "1", "build": "0", "build_number": 0, "depends": []'
PACMAN = "pacman --config /w/pacman.conf -U p.pkg.tar"
RESTIC = "restic -r repo"
SVN_BLOCKS = "printf '#!/bin/sh\\ntouch /w/in; [ -e /w/go ] || exec sleep 600' > repo/hooks/pre-commit"
OFFLINEIMAP = """[general]
accounts = a
metadata = ~/.offlineimap
[Account a]
localrepository = l
remoterepository = r
[Repository l]
type = Maildir
localfolders = /w/m
[Repository r]
type = IMAP
ssl = no
remotehost = 127.0.0.1
remoteport = 8080
remoteuser = a
remotepass = b"""
MBSYNC = """IMAPStore far
Tunnel "echo '* PREAUTH hi'; sh /w/imap"

MaildirStore near
Inbox /w/mail

Channel c
Far :far:
Near :near:
SyncState *
Create Near"""
MBSYNC_SERVER = r"""while read tag what rest; do case $what in
CAPA*) printf '* CAPABILITY IMAP4rev1\r\n';;
LIST*) printf '* LIST () "/" INBOX\r\n';;
SELECT*) printf '* 1 EXISTS\r\n* OK [UIDVALIDITY 1] a\r\n* OK [UIDNEXT 2] a\r\n';;
UID*) touch /w/in; sleep 600;;
esac; printf '%s OK done\r\n' $tag; done"""
RAILS = """require 'rails'; require 'action_controller/railtie'
class App < Rails::Application; config.eager_load = false; config.secret_key_base = 'x'; end"""
POSTGRES = "setpriv --reuid postgres --regid postgres --clear-groups /usr/lib/postgresql/15/bin"
MYSQL = "/opt/mysql-server/bin/mysqld --no-defaults --user=root --datadir=/w/db --innodb-redo-log-capacity=8M"
APACHE = """ServerName localhost
Listen 127.0.0.1:8080
LoadModule mpm_prefork_module /usr/lib/apache2/modules/mod_mpm_prefork.so
User www-data
ErrorLog /w/log
PidFile /run/apache2/apache2.pid"""
CHROMIUM = "chromium --no-sandbox --disable-gpu --no-first-run --disable-background-networking --user-data-dir=/w/p"
DNF = "dnf --releasever=1 --repofrompath=r,http://127.0.0.1:8080 --setopt=timeout=600 makecache"
SILENT_SERVER = """python3 -c 'import socket, time; s = socket.create_server(("127.0.0.1", 8080)); time.sleep(600)' &"""


def file(name, content):
    return f"mkdir -p $(dirname {name}); cat > {name} <<'END'\n{content}\nEND\n"


RECIPES = {
    "rclone": Recipe(
        "root/.cache/rclone/bisync/*.lck",
        f"{BISYNC} --bwlimit 10k",
        BISYNC,
        f"mkdir a b; echo 1 > a/f; {BISYNC} --resync; head -c 20M /dev/urandom > a/big",
        unlock="rm -f b/big*; {}",  # the half-copied file first, as the next step says
    ),
    "pacman": Recipe(
        "var/lib/pacman/db.lck",
        f"sleep 600 | {PACMAN}",
        f"{PACMAN} --noconfirm",
        file(".PKGINFO", "pkgname = p\npkgver = 1-1\narch = any")
        + file("pacman.conf", "[options]\nSigLevel = Never")
        + "tar cf p.pkg.tar .PKGINFO; mkdir -p /var/lib/pacman",
    ),
    "unison": Recipe(
        "root/.unison/lk*",
        f"{STALLED} $(ls /root/.unison/ar* | head -1 | sed s,/ar,/lk,) unison a b -batch",
        "unison a b -batch",
        "mkdir a b; echo 1 > a/f; unison a b -batch; echo 22 > a/f",
    ),
    "snakemake": Recipe(
        "w/.snakemake/locks/0.output.lock",
        "snakemake -c1",
        "touch go; snakemake -c1 --rerun-incomplete",
        file("Snakefile", "rule a:\n  output: '2024'\n  shell: 'touch in; [ -e go ] || sleep 600; touch 2024'"),
        "test -e in",
    ),
    "restic": Recipe(
        "w/repo/locks/" + "?" * 64,
        f"sleep 600 | {RESTIC} backup --stdin",
        f"{RESTIC} check",
        f"{RESTIC} init",
        unlock="{} -r repo",
    ),
    "svn": Recipe(
        "w/c/.svn/wc.db",
        "svn commit -m x c",
        "touch go; svn commit -m x c",
        f"svnadmin create repo; svn co file:///w/repo c; touch c/f; svn add c/f; {SVN_BLOCKS}; chmod +x repo/hooks/*",
        "test -e in",
        "cd c; {}",
    ),
    "vim": Recipe(
        "w/.f.swp",
        "(printf 'iunsaved\\033:preserve\\n:!touch in\\n'; sleep 600) | script -qc 'vim.tiny -u NONE f' /dev/null",
        'script -qc "vim.tiny -u NONE -r f -c wq" /dev/null; grep unsaved f',
        "echo text > f",
        "test -e in",
        names="editor",
    ),
    "nano": Recipe(
        "w/.f.swp",
        "sleep 600 | script -qc 'nano --locking f' /dev/null",
        "(sleep 1; printf 'y'; sleep 1; printf 'more\\030y\\r'; sleep 1) | script -qc 'nano --locking f' /dev/null;"
        "grep more f",
        "echo text > f",
        names="editor",
    ),
    "emacs": Recipe(
        "w/.#f",
        """LOGNAME=user@corp emacs -Q --batch f --eval '(progn (insert "x") (lock-buffer) (sleep-for 600))'""",
        """emacs -Q --batch f --eval '(progn (insert "more") (save-buffer))'; grep more f""",
        "echo text > f",
    ),
    "rdiff-backup": Recipe(
        "w/b/rdiff-backup-data/current_mirror.*.data",
        "rdiff-backup --current-time 1700000100 backup a b",
        "rm -f a/big; rdiff-backup backup a b",
        "mkdir a; echo 1 > a/f; rdiff-backup --current-time 1700000000 backup a b; echo 22 > a/f;"
        "rdiff-backup --current-time 1700000050 backup a b; truncate -s 2G a/big",
        "test $(ls b/rdiff-backup-data/current_mirror.* | wc -l) = 2",
        "{} b || test $? = 2",  # which is a warning
    ),
    "dpkg": Recipe(
        "var/lib/dpkg/lock",
        "dpkg -i p.deb",
        "touch go; dpkg -i p.deb",
        file("p/DEBIAN/control", "Package: p\nVersion: 1\nArchitecture: all\nMaintainer: p\nDescription: p")
        + file("p/DEBIAN/postinst", "#!/bin/sh\ntouch /w/in; [ -e /w/go ] || sleep 600")
        + "chmod +x p/DEBIAN/postinst; dpkg-deb -b p",
        "test -e in",
    ),
    "duplicity": Recipe(
        "root/.cache/duplicity/*/lockfile",
        "duplicity --no-encryption a file://b",
        "rm a/big; duplicity --no-encryption full a file://b",
        "mkdir a b; truncate -s 2G a/big",
    ),
    "mbsync": Recipe(
        "w/mail/.mbsyncstate.lock",
        "mbsync -c rc c",
        "",
        file("rc", MBSYNC) + file("imap", MBSYNC_SERVER),
        "test -e in",
    ),
    "offlineimap": Recipe(
        "root/.offlineimap/a.lock",
        f"{SILENT_SERVER} sleep 1; offlineimap -c rc -u quiet",
        "",
        file("rc", OFFLINEIMAP),
    ),
    "micromamba": Recipe(
        "w/mamba/pkgs/cache/cache.lock",
        f"strace -o /dev/null -e inject=fcntl:delay_exit=600s -P /w/mamba/pkgs/cache/cache.lock {MICROMAMBA}",
        MICROMAMBA,
        file("info/index.json", f"{{{PACKAGE}}}")
        + file("c/noarch/repodata.json", f'{{"packages": {{"p-1-0.tar.bz2": {{{PACKAGE}}}}}}}')
        + file("c/linux-64/repodata.json", "{}")
        + "touch info/files; python3 -m tarfile -c c/noarch/p-1-0.tar.bz2 info",
        needs="/opt/micromamba",
    ),
    "anacron": Recipe(
        "var/spool/anacron/job", "anacron -d -n -t /w/tab", "", file("tab", "1 0 job sleep 600"), "pgrep -x sleep"
    ),
    "logrotate": Recipe(
        "var/lib/logrotate/status",
        "logrotate -f conf",
        "touch go; logrotate -f conf",
        file("conf", "/w/log {\nrotate 1\ncreate\nprerotate\ntouch /w/in; [ -e /w/go ] || sleep 600\nendscript\n}")
        + "echo 1 > log",
        "test -e in",
    ),
    "rsnapshot": Recipe(
        "run/rsnapshot.pid",
        "rsnapshot -c conf daily",
        "rm -f a/big; rsnapshot -c conf daily || test $? = 2",  # which is a warning
        file(
            "conf",
            "config_version\t1.2\nsnapshot_root\t/w/b/\ncmd_rsync\t/usr/bin/rsync\nretain\tdaily\t2\n"
            "lockfile\t/run/rsnapshot.pid\nrsync_long_args\t--relative --bwlimit=10\nbackup\t/w/a/\ta/",
        )
        + BIG,
    ),
    "nginx": Recipe("run/nginx.pid", "nginx -g 'daemon off;'"),
    "gunicorn": Recipe("w/gunicorn.pid", "gunicorn -p gunicorn.pid wsgiref.simple_server:demo_app"),
    "supervisord": Recipe("run/supervisord.pid", "supervisord -n -c /etc/supervisor/supervisord.conf"),
    "redis": Recipe("run/redis-server.pid", "redis-server --pidfile /run/redis-server.pid"),
    "celery": Recipe("w/celerybeat.pid", "celery -b memory:// beat --pidfile celerybeat.pid"),
    "fetchmail": Recipe(
        "root/.fetchmail.pid",
        "fetchmail -N -d 600 --pidfile /root/.fetchmail.pid -f rc",
        "",
        file("rc", "poll localhost protocol pop3 user a password b") + "chmod 600 rc",
    ),
    "useradd": Recipe(
        "etc/passwd.lock",
        f"{STALLED} /etc/passwd.lock useradd a",
        "useradd b",
        names="shadow",
    ),
    "gnupg": Recipe(
        "root/.gnupg/*.lock",
        "mkfifo /root/.gnupg/pubring.kbx.tmp; gpg --batch --import /w/two",
        "rm -f /root/.gnupg/pubring.kbx.tmp; gpg --batch --import /w/two",
        "mkdir -m 700 g; gpg --homedir g --batch --passphrase '' --quick-gen-key a ed25519;"
        "gpg --homedir g --export > two; gpgconf --homedir g --kill all; gpg -k",
    ),
    "xvfb": Recipe("tmp/.X99-lock", "Xvfb :99", names="x11"),
    "ccache": Recipe(
        "root/.cache/ccache/*/stats.lock",
        "ccache -z; rm /root/.cache/ccache/0/stats; mkfifo /root/.cache/ccache/0/stats; ccache -z",
        "rm /root/.cache/ccache/0/stats; ccache -z",
        ready="test -p /root/.cache/ccache/0/stats",
    ),
    "dnf": Recipe("var/cache/dnf/metadata_lock.pid", f"{SILENT_SERVER} sleep 1; {DNF}"),
    "rails": Recipe(
        "w/tmp/pids/server.pid",
        "ruby bin/rails server -u webrick",
        "",
        file("config/application.rb", RAILS)
        + file("config.ru", "require_relative 'config/application'; run App.initialize!")
        + file("bin/rails", "APP_PATH = '/w/config/application'; require 'rails/commands'"),
    ),
    "chromium": Recipe("w/p/SingletonLock", f"Xvfb :9 -nolock & sleep 1; DISPLAY=:9 {CHROMIUM} about:blank"),
    "firefox": Recipe("w/p/lock", "firefox-esr --headless --profile p about:blank", "", "mkdir p"),
    "libreoffice": Recipe(
        "w/.~lock.f.txt#",
        "soffice --headless --norestore f.txt",
        "soffice --headless --convert-to pdf f.txt; ls f.pdf",
        "echo text > f.txt",
        is_blocked=False,  # only another user's edit is
    ),
    "mysql": Recipe(
        "w/mysql.sock.lock",
        f"{MYSQL} --socket=/w/mysql.sock --mysqlx=OFF",
        "",
        f"{MYSQL} --initialize-insecure",
        "test -S mysql.sock",
        needs="/opt/mysql-server",
    ),
    "mysqlx": Recipe(
        "w/mysqlx.sock.lock",
        f"{MYSQL} --socket=/w/mysql.sock --mysqlx-socket=/w/mysqlx.sock",
        "",
        f"{MYSQL} --initialize-insecure",
        "test -S mysqlx.sock",
        needs="/opt/mysql-server",
        names="mysql",
    ),
    "mongodb": Recipe("w/mongod.lock", "/opt/mongodb/bin/mongod --dbpath /w", needs="/opt/mongodb"),
    "postgresql": Recipe(
        "w/db/postmaster.pid", f"{POSTGRES}/postgres -D db -k /w", "", f"chmod 777 .; {POSTGRES}/initdb --no-sync db"
    ),
    "apache": Recipe(
        "run/apache2/apache2.pid", "apache2 -DFOREGROUND -f /w/c", "", file("c", APACHE) + "mkdir /run/apache2"
    ),
    "gradle": Recipe(
        "w/.gradle/*/fileHashes/fileHashes.lock",
        "gradle --offline --no-daemon t",
        "touch go; gradle --offline --no-daemon t",
        file(
            "build.gradle",
            "task t { inputs.file 'build.gradle'; outputs.file 'o'\n"
            "doLast { file('in').text = ''; if (!file('go').exists()) Thread.sleep(600000) } }",
        ),
        "test -e in",
    ),
}
