import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import SINGLETON

from reaper.formats import PARSERS, named, recognise
from reaper.formats.fields import ParserInput
from reaper.model import METADATA_NAMES, Contents, FileKind, Reason, Snapshot, Unrecognised

BOOT = "90e6a645373b468b85d037c2d902ef5d"
DASHED_BOOT = "90e6a645-373b-468b-85d0-37c2d902ef5d"
START = int(BOOT, 16) << 64 | 88644
NOON = 1798200000.0


def file(content, kind=FileKind.FILE):
    content = content if isinstance(content, bytes) else content.encode()
    return Snapshot(kind, 1, 2, 0, 1, len(content), NOON + 15, int(NOON * 1e9), content)


def link(target):
    return file(target, FileKind.SYMLINK)


def directory(**entries):
    return file("", FileKind.DIRECTORY)._replace(entries=tuple((name, file(text)) for name, text in entries.items()))


SAMPLES = [
    (file("25532\n"), Contents("pid", 25532)),
    (file("     25532\n"), Contents("pid", 25532)),
    (directory(pid="7\n", started="today"), Contents("dir", 7)),
    (directory(pid="7", hostname="web1\n", heartbeat="1798200000"), Contents("dir", 7, "web1", heartbeat=NOON)),
    (directory(PID="web1:7\r\n", heartbeat=""), Contents("dir", 7, "web1")),
    (directory(pid=""), Contents("dir")),
    (file('{"pid": 7, "hostname": "web1", "ttl": 90, "x": [1]}'), Contents("metadata", 7, "web1", ttl=90)),
    (file(f"pid=7\nboot_id={DASHED_BOOT}\nstart_ticks=9\n"), Contents("metadata", 7, None, BOOT, 9)),
    (file("heartbeat: 1798200000000\nttl: 5m\n"), Contents("metadata", heartbeat=NOON, ttl=300)),
    (file("pid:7"), Contents("metadata", 7)),
    (file("web-1:10739"), Contents("host-pid", 10739, "web-1")),
    (file("web1:10739:957.56"), Contents("host-pid", 10739, "web1", started_by_tick=95956)),
    (file("10739@web1"), Contents("host-pid", 10739, "web1")),
    (file("17933 web1"), Contents("host-pid", 17933, "web1")),
    (file("17385\nweb1\n"), Contents("host-pid", 17385, "web1")),
    (file("0\n"), Contents("marker")),
    (directory(), Contents("marker")),
    (file(f"28189\nweb1\n{START}\n"), Contents("filelock", 28189, "web1", BOOT, 88644)),
    (
        file(f"filelock/2\npid=9\nhost=web1?pidns-f00\nmode=lease\ntoken=ab\nduration=30.0\nstart={START}\n"),
        Contents("filelock", 9, "web1", BOOT, 88644, pid_namespace=0xF00, ttl=30),
    ),
    (
        file("/d/a.lock|web1|4359|88")._replace(links=2),
        Contents("flufl", 4359, "web1", ttl=25),
    ),
    (link("web1/effffffc:11158"), Contents("symlink", 11158, "web1", pid_namespace=0xEFFFFFFC)),
    (link("root@web1.example.11588:1798200000"), Contents("symlink", 11588, "web1.example")),
    (
        file(f"9971\napp\nweb1\n{'a' * 32}\n{DASHED_BOOT}\n"),
        Contents("qt", 9971, "web1", BOOT),
    ),
    (file(f"9971\nmy app\nweb1\n\n{DASHED_BOOT}\n"), Contents("qt", 9971, "web1", BOOT)),
]


@pytest.mark.parametrize(("snapshot", "contents"), SAMPLES)
def test_one_format_and_no_other_takes_a_sample(snapshot, contents):
    assert recognise("a.lock", snapshot, "auto") == contents
    assert recognise("a.lock", snapshot, contents.format) == contents
    assert [name for name, parse in PARSERS.items() if parse(ParserInput.of("a.lock", snapshot, False))] == [
        contents.format
    ]


@given(
    st.sampled_from([sample for sample in SAMPLES if sample[0].kind is FileKind.FILE]),
    st.sampled_from(["", "\ufeff"]),
    st.sampled_from(["\n", "\r\n", "\r", "\n\n"]),
    st.sampled_from(["", " ", "\t "]),
)
def test_a_lock_as_people_save_it_reads_like_a_clean_one(sample, bom, newline, padding):
    lines = sample[0].content.decode().splitlines()
    saved = bom + "".join(f"{padding}{line}{padding}{newline}" for line in lines)
    assert recognise("a.lock", file(saved)._replace(links=sample[0].links), "auto") == sample[1]


@pytest.mark.parametrize(
    "time",
    [
        "1798200000",
        "1798200000.0",
        "1798200000000",
        "2026-12-25T12:00:00Z",
        "2026-12-25t13:00:00+01:00",
        "2026-12-25 07:00:00 -0500",
        "2026/12/25 12:00:00 UTC",
        "20261225T120000Z",
        "Fri, 25 Dec 2026 13:00:00 +0100",
        "Fri Dec 25 12:00:00 UTC 2026",
    ],
)
def test_keys_in_any_case_and_times_in_any_clear_spelling(time):
    content = f'PID = 7\n# a note\nHostName="web1"\nHeartbeat: {time}\n'
    assert recognise("a.lock", file(content), "auto") == Contents("metadata", 7, "web1", heartbeat=NOON)


@pytest.mark.parametrize(
    ("snapshot", "cause"),
    [
        (file("503\n7\n"), "does not fit"),
        (file("-1"), "does not fit"),
        (file("1798200000"), "a time, and no PID"),
        (file("99999999"), "not a PID"),
        (file("2026-12-25 1230"), "does not fit"),
        (file("Fri Dec 25 12:00:00 UTC 2026"), "a time, and no PID"),
        (file("٧"), "not a PID"),
        (file("5788196c" * 5), "does not fit"),
        (file("2026-12-25T20:16"), "a time, and no PID"),
        (file("web1:0"), "not a PID"),
        (file("web1:7:1798200000"), "does not fit"),
        (file("filelock/3\npid=9\nhost=web1\nmode=lease\n"), "does not fit"),
        (file("pid=7\nweb2\n"), "does not fit"),
        (file("pid=7\nsome prose\nand more prose\n"), "does not fit"),
        (file("#!/bin/sh\npid=7\necho $pid\n"), "does not fit"),
        (file("pid=7\nPID=8\n"), "two values"),
        (file("pid=7\nheartbeat=01/02/2026\n"), "not a clear time"),
        (file('{"pid": true}'), "not a PID"),
        (file('{"pid": 7'), "JSON"),
        (file('{"a":' * 10_000), "nested"),
        (file("7".encode("utf-16")), "UTF-8"),
        (directory(pid="7", data="x"), "'data'"),
        (directory(pid="soon"), "no PID"),
        (directory(pid="web1:7", host="web2"), "two hosts"),
        (link("release-2024"), "does not fit"),
    ],
)
def test_what_almost_fits_is_never_guessed_at(snapshot, cause):
    unrecognised = recognise("a.lock", snapshot, "auto")
    assert unrecognised.reason is Reason.UNRECOGNISED
    assert cause in unrecognised.why


@pytest.mark.parametrize(
    ("name", "snapshot", "declared", "expected"),
    [
        ("a.lock", file(""), "auto", Reason.AMBIGUOUS),
        ("a.lock", file("\0\0\0"), "auto", Reason.AMBIGUOUS),
        ("a.lock", file(""), "pid", Contents("pid")),
        ("a.lock", file(""), "dir", Reason.UNRECOGNISED),
        ("a.lock", file("7\n"), "marker", Contents("marker", or_else=Contents("pid", 7, outlives_ttl=True))),
        ("a.lock", file("a\nlong\nshopping\nlist"), "marker", Reason.UNRECOGNISED),
        (SINGLETON, file(""), "auto", Contents("singleton-command")),
        (f"sf.{SINGLETON}", file(""), "auto", Contents("flock")),
        ("sf.job.AbC_123.lock", file(""), "auto", Contents("flock")),
        ("SingletonLock", link("web-1-9156"), "auto", Contents("symlink", 9156, "web-1")),
        ("a.lock", link("9156"), "symlink", Contents("symlink", 9156)),
        ("a.lock", file("by 7 on web1\r\n"), r"regex:by (?P<pid>\d+) on (?P<host>\S+)\n", Contents("regex", 7, "web1")),
        ("a.lock", file("by 7 and more"), r"regex:by (?P<pid>\d+)", Reason.UNRECOGNISED),
        ("a.lock", file("by x"), r"regex:by (?P<pid>.+)", Reason.UNRECOGNISED),
    ],
)
def test_what_a_name_or_a_declaration_adds(name, snapshot, declared, expected):
    contents = recognise(name, snapshot, declared, named("/", name))
    assert (contents.reason if isinstance(contents, Unrecognised) else contents) == expected


@st.composite
def damaged(draw):
    content = draw(st.sampled_from(SAMPLES))[0].content
    cut = draw(st.integers(0, len(content)))
    return content[:cut] + draw(st.binary(max_size=8)) + content[cut + draw(st.integers(0, 3)) :]


keyed = st.builds("pid=7\n{}={}".format, st.sampled_from(["heartbeat", "ttl", "host", "start_ticks"]), st.text())


@given(st.binary() | damaged() | keyed.map(str.encode), st.sampled_from(sorted(METADATA_NAMES)))
def test_no_parser_raises_or_yields_a_dangerous_pid(content, entry):
    for snapshot in (file(content), link(content), directory(**{entry: content})):
        for declared in ("auto", *PARSERS, "regex:(?s)(?P<pid>.)(?P<heartbeat>.*)"):
            contents = recognise("a.lock", snapshot, declared)
            assert isinstance(contents, Unrecognised) or contents.pid is None or 0 < contents.pid <= 2**22


@pytest.mark.parametrize(
    ("time", "expected"),
    [
        ("Fri Dec 25 20:00:00 +08 2026", NOON),
        ("Fri Dec 25 17:45:00 +0545 2026", NOON),
        ("Fri Dec 25 09:00:00 -03 2026", NOON),
        ("Fri Dec 25 20:00:00 CST 2026", None),
        ("Fri Dec 25 17:30:00 IST 2026", None),
        ("Fri Dec 25 12:00:00 AM UTC 2026", None),
        ("Fr 25. Dez 13:00:00 CET 2026", None),
        ("2026-12-25 20:00:00 CST", None),
    ],
)
def test_a_heartbeat_from_plain_date_is_read_rightly_or_ignored(time, expected):
    assert recognise("a.lock", file(f"pid=7\nheartbeat={time}"), "auto") == Contents("metadata", 7, heartbeat=expected)
