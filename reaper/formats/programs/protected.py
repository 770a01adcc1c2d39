"""Files that are never removed, under any format or TTL, and what to do instead."""

from reaper.formats.fields import Format

INIT_DIRECTORIES = ("/run/lock/subsys/", "/var/lock/subsys/")
INIT_ADVICE = "the init system's note that a service is running; stop the service instead"

_DEPENDENCY_LISTS = (
    "Cargo yarn composer poetry uv pdm pixi Pipfile Gemfile gems flake mix pubspec Podfile Chart deno bun "
    "Berksfile Gopkg glide renv conan paket shard stack.yaml symfony requirements"
)


def _row(program: str, names: str, advice: str) -> Format:
    return Format(program, names=tuple(names.lower().split()), protected=True, advice=advice)


ROWS = (
    _row(
        "postgresql", "postmaster.pid .s.PGSQL.*.lock", "PostgreSQL's lock, which it checks when it starts; use pg_ctl"
    ),
    _row("firefox", ".parentlock", "Firefox's lock, which it takes over when it starts"),
    _row("terraform", "*.tfstate*", "Terraform's state or its lock; use `terraform force-unlock`"),
    _row("puppet", "agent_disabled.lock", "the sign that Puppet was disabled on purpose; use `puppet agent --enable`"),
    _row("borg", "lock.exclusive lock.roster", "borg's lock; use `borg break-lock`"),
    _row("mongodb", "mongod.lock WiredTiger.lock", "how MongoDB learns that it crashed; start mongod, which recovers"),
    _row(
        "snakemake",
        "[0-9]*.input.lock [0-9]*.output.lock",
        "snakemake's list of files in use; use `snakemake --unlock`",
    ),
    _row("nfs", ".nfs*", "a deleted file that is still open over NFS; it goes when its last user closes it"),
    _row("reaper", ".reaper.* PAUSE", "one of the reaper's own files"),
    _row("dependencies", _DEPENDENCY_LISTS.replace(" ", ".lock ") + ".lock", "a dependency list, not a lock"),
)
