import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT, put

from reaper.config import ConfigError
from reaper.config.files import load
from reaper.model import Rule
from reaper.text import duration, parse_duration, printable

CLEAN = """\
interval: 90s
watch:
  - /a
  - path: /b
    match: ["*.lock"]
    if_alive: keep
    ttl: 1h30m
    shared: false
"""


def rules(config):
    return {watch.path: [rule._replace(source="") for rule in watch.rules] for watch in config.watches}


def test_a_clean_file(tmp_path):
    config = load(str(put(tmp_path / "r.yaml", CLEAN)))
    assert config.interval == 90
    second = Rule(match=("*.lock",), if_alive="keep", ttl=5400, shared=False, source="")
    assert rules(config) == {"/a": [Rule(source="")], "/b": [second]}


@given(
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from(["\n", "\r\n", "  \n\n", " # note\n"]),
    st.sets(
        st.sampled_from(
            [
                ("ttl", "TTL"),
                ("if_alive: keep", "If-Alive:   Keep"),
                ("1h30m", "90 Min"),
                ("90s", "90"),
                ("false", "No"),
                ("/a", "'/a/'"),
                ('["*.lock"]', "'*.lock'"),
            ]
        )
    ),
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path_factory, encoding, newline, respellings):
    text = CLEAN
    directory = tmp_path_factory.getbasetemp()
    for old, new in respellings:
        text = text.replace(old, new)
    saved = load(str(put(directory / "saved.yaml", text.replace("\n", newline).encode(encoding))))
    assert (saved.interval, rules(saved)) == (90, rules(load(str(put(directory / "clean.yaml", CLEAN)))))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("watch:\n  - path: /a\n    tll: 5m\n", ":3: tll: unknown key; did you mean ttl?"),
        ("watch:\n  - path: /a\n    ttl: 1:30\n", ":3: ttl: '1:30' is not a duration"),
        ("watch:\n  - path: /a\n    ttl: 0\n", ":3: ttl: must be longer than 0"),
        ("watch:\n  - path: /a\n    ttl: -5m\n", ":3: ttl:"),
        ("watch:\n  - path: /a\n    ttl:\n", ":3: ttl: has no value"),
        ("watch:\n  - path: /a\n    ttl: 1m\n    TTL: 2m\n", ":4: ttl: already set on line 3"),
        ("watch:\n  - path: /a\n    format: flcok\n", "did you mean flock?"),
        ("watch:\n  - path: /a\n    format: {regex: '(?P<pid>'}\n", ":3: regex: not a valid regex"),
        ("watch:\n  - path: /a\n    format: {regex: '(?P<pdi>.)'}\n", "unknown group 'pdi'"),
        ("watch:\n  - path: /a\n    format: {regex: '.*'}\n", "needs a group"),
        ("watch:\n  - path: /a\n    match: *.lock\n", "needs quotes"),
        ("watch:\n  - path: /a\n    match: a/b\n", "use depth"),
        ("watch:\n  - path: /a\n    depth: 33\n", "from 1 to 32"),
        ("watch:\n  - path: /a\n    on_reap: echo hi\n", "takes a list"),
        ("watch:\n  - ttl: 1m\n", ":2: path: missing"),
        ("watch:\n  - locks\n", ":2: watch: 'locks' is not an absolute path"),
        ('watch: ["/a\\0"]\n', "NUL"),
        ("ttl: 1m\n", ":1: ttl: belongs to one watch"),
        ("watch:\n\t- /a\n", "spaces, not tabs"),
        ("- /a\n", "must hold keys"),
        ("watch: &a [*a]\n", "a watch is a path"),
        (b"watch: [/caf\xe9]\n", "save it as UTF-8"),
        pytest.param("watch: " + "[" * 5000, "nested too deeply", id="deep"),
        pytest.param("#" * 300_000, "limit of 256 KiB", id="large"),
        pytest.param(f"watch: [&a {{path: /a, match: [{'x,' * 999}]}}{', *a' * 999}]", "50000 values", id="aliases"),
        pytest.param(f"watch: [{'/a,' * 1001}]", "limit of 1000", id="rules"),
    ],
)
def test_an_error_names_its_place_and_cause(tmp_path, text, expected):
    with pytest.raises(ConfigError) as caught:
        load(str(put(tmp_path / "r.yaml", text)))
    assert str(caught.value).startswith(str(tmp_path / "r.yaml"))
    assert expected in str(caught.value)


@given(
    st.binary() | st.builds(lambda at, text: CLEAN[:at] + text + CLEAN[at:], st.integers(0, 99), st.text(max_size=4))
)
def test_any_file_loads_or_gets_a_config_error(tmp_path_factory, content):
    try:
        assert load(str(put(tmp_path_factory.getbasetemp() / "any.yaml", content))).interval > 0
    except ConfigError as error:
        assert "any.yaml" in str(error)


def test_drop_ins_add_rules_in_the_order_of_their_names(tmp_path):
    put(tmp_path / "reaper.d/20.yaml", "watch: [{path: /a, ttl: 2}]")
    put(tmp_path / "reaper.d/10.yml", "watch: [&one {path: /a, ttl: 1}, {<<: *one, path: /b}]")
    put(tmp_path / "reaper.d/10.yaml.dpkg-old", "nonsense")
    config = load(str(put(tmp_path / "r.yaml", "watch: [/a]")))
    assert {w.path: [rule.ttl for rule in w.rules] for w in config.watches} == {"/a": [None, 1, 2], "/b": [1]}
    put(tmp_path / "reaper.d/30.yaml", "interval: 1s")
    with pytest.raises(ConfigError, match=r"30\.yaml:1: interval: a drop-in only adds watches"):
        load(str(tmp_path / "r.yaml"))


def test_the_example_watches_nothing_and_is_valid_when_uncommented(tmp_path):
    example = ROOT / "config/reaper.yaml"
    assert load(str(example)).watches == ()
    lines = [
        line if line[1:2] == " " and line[2:3] != " " else line.lstrip("#") for line in example.read_text().split("\n")
    ]
    assert len(load(str(put(tmp_path / "r.yaml", "\n".join(lines)))).watches) == 6


@pytest.mark.parametrize(("text", "seconds"), [("250ms", 0.25), ("1.5s", 1.5), ("1h30m", 5400), ("2d3h", 183600)])
def test_durations_both_ways(text, seconds):
    assert (parse_duration(text), duration(seconds)) == (seconds, text)


@given(st.binary())
def test_any_name_becomes_printable(name):
    assert printable(name.decode(errors="surrogateescape")).isprintable()
