"""Whether a host name means this host. No DNS: a look-up can hang, and can be wrong."""

from reaper.linux import machine


def canonical(host: str | None) -> str | None:
    name = (host or "").lower().rstrip(".")
    return None if name in ("", "localhost", "localhost.localdomain") else name


def own_names(aliases: tuple[str, ...]) -> frozenset[str]:
    return frozenset(filter(None, map(canonical, (machine.host_name(), *aliases))))


def may_be_same(one: str, other: str) -> bool:
    """Equal, or a short name and a full name that begins with it."""
    return one in (other, other.partition(".")[0]) or other == one.partition(".")[0]


def is_ours(host: str, names: frozenset[str], shared: bool) -> bool:
    # Among several hosts, `web1` could be web1.example or web1.other.
    return host in names or (not shared and any(may_be_same(host, name) for name in names))
