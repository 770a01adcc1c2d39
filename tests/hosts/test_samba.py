"""A directory that Samba's clients write to is shared."""

import os

import pytest
from support import ALICE, as_user, dead_pid, put, sweep
from support.inprocess import sweep_here

from reaper.linux import samba

pytestmark = pytest.mark.host
SHARED, LOCAL = {"a.lock": "kept owner-unknown"}, {"a.lock": "reaped owner-exited"}
DEBIAN = """
[global]
   workgroup = WORKGROUP
   log file = /var/log/samba/log.%m
   usershare allow guests = yes
[homes]
   browseable = no
   read only = yes
   valid users = %S
;[netlogon]
;   path = /home/samba/netlogon
;   read only = no
[printers]
   path = /var/tmp
   printable = yes
   read only = yes
[print$]
   path = /var/lib/samba/printers
   read only = yes
;   write list = root, @lpadmin
"""


@pytest.fixture
def smb_conf(scratch, locks, monkeypatch):
    put(locks / "a.lock", dead_pid())
    monkeypatch.setattr(samba, "_CONFIG", f"{scratch}/smb.conf")
    monkeypatch.setattr(samba, "_USER_SHARES", f"{scratch}/usershares")
    monkeypatch.setattr(samba, "_SERVER", f"{scratch}/smbd")
    return scratch / "smb.conf"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("[a]\n  path = {locks}\n    read only = no", SHARED),
        ('[a]\r\nPath="{scratch}/"\r\nWrite OK = True\r\n', SHARED),
        ("[a]\ndirectory = \\\n {locks}\nwrite list = @staff", SHARED),
        ("[Global]\nwriteable = yes\n[a]\npath = {scratch}/%U", SHARED),
        ("[a]\npath = {scratch}/link\nno setting\n[b]\n[a]\nwritable = yes", SHARED),
        ("[a]\nwritable = yes\n[b]\ncopy = a\npath = {locks}", SHARED),
        ("[global]\ninclude = {scratch}/more.conf", SHARED),
        ("[a]\npath = {locks}", LOCAL),
        ("[global]\nread only = no\n[a]\npath = {locks}\nwritable = no", LOCAL),
        ("[a]\npath = {locks}\nwritable = yes\nprintable = yes", LOCAL),
        ("[a]\npath = {locks}\nwritable = yes\navailable = no", LOCAL),
        ("[a]\npath = {locks}2\nwritable = yes\n[b]\nwritable = yes", LOCAL),
    ],
)
def test_a_share(scratch, locks, smb_conf, text, expected):
    (scratch / "link").symlink_to(locks)
    put(scratch / "more.conf", f"include = {scratch}/more.conf\n[a]\npath = {locks}\nread only = no")
    put(smb_conf, text.format(scratch=scratch, locks=locks))
    assert sweep_here(locks) == expected


def test_debians_stock_config_shares_nothing(scratch, smb_conf):
    put(scratch / "smbd")
    put(smb_conf, DEBIAN)
    assert samba.writable_directories() == []


def test_writable_homes_count_where_the_server_is_installed(scratch, smb_conf):
    put(smb_conf, "[homes]\nread only = No")
    assert samba.writable_directories() == []
    put(scratch / "smbd")
    assert samba.writable_directories() == ["/home"]


@pytest.mark.parametrize(("access", "expected"), [("F", SHARED), ("R", LOCAL)])
def test_a_users_share(scratch, locks, smb_conf, access, expected):
    put(scratch / "usershares/a", f"#VERSION 2\npath={locks}\ncomment=\nusershare_acl=S-1-1-0:{access}\nguest_ok=n\n")
    os.mkfifo(scratch / "usershares/fifo")
    assert sweep_here(locks) == expected


@pytest.mark.root
def test_a_config_that_the_user_may_not_read_shares_nothing(scratch, locks, installed):
    put(locks / "a.lock", dead_pid(), uid=ALICE)
    locks.chmod(0o777)
    put(scratch / "etc/samba/smb.conf", f"[a]\npath = {locks}\nread only = no").chmod(0o600)
    script = f'mount -t overlay overlay -o lowerdir={scratch}/etc:/etc /etc && exec "$@"'
    with_samba = ["unshare", "-m", "sh", "-c", script, "sh"]
    assert sweep(locks, command=with_samba + installed) == SHARED
    assert sweep(locks, command=with_samba + as_user(ALICE) + installed) == LOCAL
