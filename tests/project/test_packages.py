"""The packages, and the files that are generated for them."""

import json
import re
import sys

import jsonschema
import pytest
import yaml
from support import ROOT, dead_pid, put, reaper, run

from reaper import __version__

SCHEMA = json.loads((ROOT / "config/reaper.schema.json").read_text())


def test_the_generated_files_are_current(scratch):
    run(sys.executable, ROOT / "packaging/generate.py", scratch, check=True)
    made = [path.relative_to(scratch) for path in scratch.rglob("*") if path.is_file()]
    assert len(made) == 5
    assert [name for name in made if (ROOT / name).read_text() != (scratch / name).read_text()] == [], "make generated"


def test_the_schema_takes_every_config_in_the_docs():
    example = (ROOT / "config/reaper.yaml").read_text()
    pages = "".join(page.read_text() for page in ROOT.glob("docs/*.md"))
    configs = [
        example,
        re.sub(r"(?m)^#(?! \S)", "", example),
        *re.findall(r"(?s)```yaml\n( *(?:watch|defaults):.*?)```", pages),
    ]
    assert len(configs) > 5
    for config in configs:
        jsonschema.validate(yaml.safe_load(config), SCHEMA)


@pytest.mark.parametrize("rule", ["tll: 1h", "ttl: soon", "if_alive: maybe", "depth: 0", "format: flcok", "shared: 3"])
def test_the_schema_refuses(rule):
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(yaml.safe_load(f"watch: [{{path: /a, {rule}}}]"), SCHEMA)


def test_the_changelog_has_this_version():
    assert f"\n## {__version__}\n" in (ROOT / "docs/changelog.md").read_text()


def test_one_file_uses_watchdog_and_one_asks_for_the_python_version():
    def having(words):
        return [path.name for path in ROOT.glob("reaper/**/*.py") if re.search(words, path.read_text())]

    assert (having("(from|import) watchdog"), having("version_info")) == (["inotify.py"], ["compat.py"])


def test_the_units_run_nothing_but_the_reaper_and_a_shell():
    units = "".join(path.read_text() for path in ROOT.glob("systemd/*.service"))
    assert set(re.findall(r"(?m)^Exec\w+=(\S+)", units)) == {"/usr/local/bin/reaper", "/bin/sh"}


@pytest.mark.host
@pytest.mark.long
def test_the_deb_passes_lintian_and_the_rpm_has_the_same_files(scratch, locks):
    run("make", "-C", ROOT, "deb", "rpm", check=True)
    (deb,), (rpm,) = ROOT.glob("dist/*.deb"), ROOT.glob("dist/*.rpm")
    run("lintian", "--allow-root", "--fail-on", "error", deb, check=True)
    run("dpkg-deb", "--extract", deb, scratch / "deb", check=True)
    (scratch / "rpm").mkdir()
    run("sh", "-ec", f"rpm2archive - < {rpm} | tar -xzC {scratch}/rpm", check=True)
    files = [
        {str(path.relative_to(top)).removeprefix("usr/") for path in top.rglob("*") if path.is_file()}
        for top in (scratch / "deb", scratch / "rpm")
    ]
    assert files[0] ^ files[1] == {"share/doc/lock-reaper/changelog.gz"}
    assert {"lib/reaper/watchdog-6.0.0.dist-info/LICENSE", "share/doc/lock-reaper/copyright"} <= files[1]
    put(locks / "a.lock", dead_pid())
    assert reaper("--once", "-w", locks, command=[scratch / "rpm/usr/bin/reaper"]).stdout.startswith("reaped")
