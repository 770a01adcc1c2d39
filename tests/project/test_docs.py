"""The reference stays in step with the code."""

import re
from importlib import import_module

import pytest
from support import ROOT, reaper, run

from reaper.cli.parsing import COMMANDS
from reaper.config.keys import FALLBACK, GLOBAL_KEYS, RULE_KEYS
from reaper.cron.jobs import JobProblem
from reaper.formats import PARSERS
from reaper.formats.fields import Leftover
from reaper.formats.programs import catalogue
from reaper.gate.verdict import VETOES, WAIVED
from reaper.journal import WARNING, Event
from reaper.metrics import METRICS
from reaper.model import METADATA_NAMES, Reason
from reaper.state import own_files
from reaper.status.causes import Condition
from reaper.status.problems import ProblemKind


def text(name):
    return (ROOT / name).read_text()


def quoted(name):
    return set(re.findall(r"`([^`\s]+)[^`]*`", text(name).replace("```", "")))


def first_column(name):
    cells = re.findall(r"(?m)^\| (`[^|]*) \|", text(name))
    return {word for cell in cells for word in re.findall(r"`([^`\s]+)[^`]*`", cell)}


def test_config_keys():
    keys = {*GLOBAL_KEYS, *RULE_KEYS, "watch", "path", "defaults", FALLBACK}
    assert first_column("docs/config.md") == keys
    assert all(f"{key}:" in text("config/reaper.yaml") for key in keys)


def test_flags_and_reasons():
    parsers = [import_module(f"reaper.cli.{command}").parser() for command in ("watch", *COMMANDS)]
    flags = {flag for parser in parsers for flag in parser._option_string_actions} - {"-h", "--help"}
    named = {word for page in ("commands", "jobs", "run", "config") for word in quoted(f"docs/{page}.md")}
    assert {word for word in named if word.startswith("-")} <= flags
    assert flags <= set(re.findall(r"-[\w-]+", text("docs/man/reaper.1").replace("\\-", "-")))
    assert set(Reason) - {Reason.RELEASED} <= quoted("docs/commands.md")


def test_events_fields_and_metrics():
    page = text("docs/monitoring.md")
    assert re.findall(r"\| `([a-z-]+)` \| `([0-9a-f]{32})`", page) == [
        (event.label, event.message_id) for event in Event
    ]
    assert set(re.findall(r"(?m)^-- (\w+)", text("systemd/reaper.catalog"))) <= {event.message_id for event in Event}
    modules = [path for path in ROOT.glob("reaper/**/*.py") if path.parent.name not in ("cron", "programs")]
    modules.remove(ROOT / "reaper/cli/status_tables.py")  # its capitals are headings
    source = "".join(path.read_text() for path in modules)
    fields = {f"REAPER_{name}" for name in re.findall(r'(?<!named\[)"(?!REAPER_)([A-Z_]{2,})"(?:: |\] = )', source)}
    documented = {word for word in first_column("docs/monitoring.md") if word.startswith("REAPER_")}
    assert documented == fields | {"REAPER_EVENT"}
    assert {word for word in first_column("docs/monitoring.md") if word.startswith("reaper_")} == set(METRICS)
    assert set(re.findall(r"reaper_\w+", text("config/alerts.yml"))) <= set(METRICS)


def test_formats():
    assert {*PARSERS, *METADATA_NAMES} <= quoted("docs/formats.md")
    assert {row.name for row in catalogue.ROWS if row.leftover is not Leftover.NO_LOCK} <= quoted("docs/programs.md")


@pytest.mark.parametrize("page", ["reaper.1", "reaper.yaml.5"])
def test_man_pages_render_cleanly(page):
    assert run("groff", "-man", "-ww", "-z", "-Tutf8", ROOT / "docs/man" / page, check=True).stderr == ""


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), (page, file)
            assert not anchor or anchor in anchors_of(target), (page, file, anchor)


def anchors_of(page):
    return {
        re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-")
        for title in re.findall("(?m)^#+ (.*)", page.read_text())
    }


@pytest.mark.parametrize("command", COMMANDS)
def test_a_commands_help_has_its_own_flags_and_one_example(command):
    shown = reaper(command, "--help", check=True).stdout
    assert "--ownerless-ttl" not in shown
    assert len(shown.partition("example:\n")[2].partition("\n\n")[0].splitlines()) == 1


def test_the_gate():
    page = text("docs/gate.md")
    rows = re.findall(r"(?m)^\| `(\w+)` \| [^|]* \|([^|]*)\|$", page)
    assert [name for name, _ in rows] == [each.__name__ for each in (*WAIVED, *(veto for veto, _ in VETOES))]
    words = {"force": ["Forced"], "any order": ["Ordered", "HostIsGone", "Forced"], "a release": ["Released"]}
    for name, said in rows[len(WAIVED) :]:
        waivers = {grounds.__name__ for grounds, waived in WAIVED.items() if name in (v.__name__ for v in waived)}
        assert waivers == {each for word in words if word in said for each in words[word]}, name


def test_the_architecture_names_every_package_and_no_missing_file():
    page = text("docs/architecture.md")
    assert all((ROOT / "reaper" / name).exists() for name in re.findall(r"`(\w+/[\w./]*)`", page))
    assert all(f" {package.parent.name}/" in page for package in ROOT.glob("reaper/*/__init__.py"))


def test_own_files():
    documented = re.findall(r"(?m)^\| `(\.reaper\.[^`<]*)<?([\w.]*)", text("docs/own-files.md"))
    assert documented == [(kind.prefix, kind.named_after) for kind in own_files.TABLE]


def rows(name, heading):
    """The cells of the tables under that heading, without their heads."""
    section = text(name).partition(f"# {heading}\n")[2].partition("\n#")[0]
    lines = re.findall(r"(?m)^\| (.*) \|$(?!\n\|-)", section)
    return [[cell.strip() for cell in line.split("|")] for line in lines]


def remedies(heading):
    found = rows("docs/troubleshooting.md", heading)
    assert all(row[-1] for row in found)
    return found


def source_of(pattern):
    return "".join(path.read_text() for path in ROOT.glob(pattern))


def test_each_state_and_each_kind_of_problem_has_its_row():
    states = [f"`{each.replace('-', ' ').upper()}`" for each in set(Condition) - {Condition.RUNNING, Condition.IDLE}]
    not_counted = {
        ProblemKind.NOT_FREED_HERE: "`KEPT`",
        ProblemKind.LEFT_BEHIND: "`left it behind`",
        ProblemKind.SETUP: "Any other warning",
    }
    assert set(not_counted) == {kind for kind in ProblemKind if not kind.traits.counted_as}
    assert "left it behind" in source_of("reaper/**/*.py")
    shown = [row[0] for row in remedies("In `reaper status`, a mail or the journal")]
    assert sorted(shown) == sorted({*states, *not_counted.values()})

    counted = [f"`{kind.traits.counted_as}`" for kind in ProblemKind if kind.traits.counted_as]
    shown = [row[0] for row in remedies("In `reaper status --health`")]
    assert sorted(shown) == sorted([*counted, "An error in the config"])


def test_each_problem_of_a_cron_job_has_its_row():
    found = remedies("In `reaper cron`")
    assert {row[1].strip("`") for row in found} - {""} == set(JobProblem)
    source = source_of("reaper/cron/*.py")
    shown = {row[0].split("`")[1] for row in found}
    assert set(re.findall(r'Finding\((?!Severity\.OK)[\w.]+, "([^"]+)"', source)) <= shown
    assert set(re.findall(r'state = f?"(?:\{.*?\} )?([^"]+)"', source_of("reaper/cron/[cj]o*.py"))) <= shown
    assert [words for words in shown if words not in source] == []


def test_each_other_warning_in_the_journal_has_its_row():
    found = rows("docs/problems.md", "Warnings")
    of_a_kind = {kind.traits.event for kind in ProblemKind}
    others = {event.label for event in Event if event.priority <= WARNING and event not in of_a_kind}
    shown = {words for row in found for words in re.findall("`([^`]+)`", row[0])}
    assert others <= shown

    source = source_of("reaper/**/*.py")
    shown -= {event.label for event in Event}
    assert [words for words in shown if words not in source] == []
    for warning in re.findall(r'warnings\.append\(f?"(.*)"\)', source):
        assert "{_NOT_FOR_ALL}" in warning or any(words in warning for words in shown), warning


def test_the_readme_leads_to_every_page():
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in text("README.md")] == []
