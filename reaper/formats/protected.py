"""Names that are never removed, under any format or TTL, and what to use instead."""

from reaper.rules import matcher

_DEPENDENCY_FILES = (
    "Cargo yarn composer poetry uv pdm pixi Pipfile Gemfile gems flake mix pubspec Podfile Chart deno bun "
    "Berksfile Gopkg glide renv conan paket shard stack.yaml symfony requirements"
)
_ADVICE = {
    ("postmaster.pid", ".s.pgsql.*.lock"): "PostgreSQL's own: it checks for survivors when it starts; use pg_ctl",
    (".parentlock",): "Firefox's own: it takes the file over when it starts",
    ("*.tfstate*",): "Terraform's own: use `terraform force-unlock`",
    ("agent_disabled.lock",): "Puppet was disabled on purpose: use `puppet agent --enable`",
    ("lock.exclusive", "lock.roster"): "borg's own: use `borg break-lock`",
    (".nfs*",): "the NFS client's own: it goes when its last user closes it",
    (".reaper.*", "pause"): "the reaper's own file",
    tuple(f"{name.lower()}.lock" for name in _DEPENDENCY_FILES.split()): "a dependency list, not a lock",
}
_NAMES = frozenset(pattern for patterns in _ADVICE for pattern in patterns)
_fits_a_wildcard = matcher(tuple(pattern for pattern in _NAMES if "*" in pattern))


def protection(real_directory: str, name: str) -> str:
    """Why this entry is protected, or "" if it is not."""
    if "/lock/subsys" in real_directory and f"{real_directory}/".startswith(("/run/lock/subsys/", "/var/lock/subsys/")):
        return "the init system's record of a running service: stop the service"
    folded = name.lower()
    if folded not in _NAMES and not _fits_a_wildcard(folded):
        return ""
    return next(advice for patterns, advice in _ADVICE.items() if matcher(patterns)(folded))
