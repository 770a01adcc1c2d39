"""Which problems are open. The daemon and `--once` both learn here what has begun and what has ended."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from reaper import journal
from reaper.compat import NamedTuple
from reaper.journal import Event
from reaper.status.problems import About, Problem, ProblemKind

Place = tuple[About, str]  # and the path

_ENDINGS = {
    About.LOCK: "{path} is in order again",
    About.JOB: "{path}: its job is in order again",
    About.WATCH: "{path}: resolved: {sentence}",
    About.ACCESS: "{path} is watched again",
}


class Changes(NamedTuple):
    begun: Sequence[Problem] = ()
    ended: Sequence[Problem] = ()

    def log(self, ending: str = "") -> None:
        """`ending` replaces the usual words. A problem that gives way to another in its place is not called over."""
        for problem in self.ended:
            about = problem.kind.traits.about
            if about is About.WATCH or not self.begun:
                message = (ending or _ENDINGS[about]).format(path=problem.path, sentence=problem.sentence)
                journal.log(Event.RESOLVED, message, problem.key_fields)
        for problem in self.begun:
            problem.log()

    def __bool__(self) -> bool:
        return bool(self.begun or self.ended)


_NO_CHANGES = Changes()


def place_of(problem: Problem) -> Place:
    return problem.kind.traits.about, problem.path


def _identity(problem: Problem) -> tuple[ProblemKind, str, str]:
    """The words about a lock change as time passes. Those about a watch tell one cause from another."""
    return problem.kind, problem.holder_key, problem.sentence if problem.is_of_a_watch else ""


class OpenProblems:
    def __init__(self, problems: Iterable[Problem] = ()) -> None:
        self._by_place: dict[Place, list[Problem]] = {}
        for problem in problems:
            self._by_place.setdefault(place_of(problem), []).append(problem)

    def update(self, place: Place, found: Sequence[Problem]) -> Changes:
        """Make these the problems of that place."""
        if not found and place not in self._by_place:
            return _NO_CHANGES
        before = {_identity(problem): problem for problem in self._by_place.get(place, ())}
        now = {_identity(problem): problem for problem in found}
        if now:
            self._by_place[place] = [before.get(identity, problem) for identity, problem in now.items()]
        else:
            del self._by_place[place]
        begun = [problem for identity, problem in now.items() if identity not in before]
        ended = [problem for identity, problem in before.items() if identity not in now]
        return Changes(begun, ended)

    def has(self, path: str, kind: ProblemKind, holder_key: str) -> bool:
        """Ask this first, to spare the work of putting a lock's problem into words."""
        known = self._by_place.get((kind.traits.about, path), ())
        return any(problem.kind is kind and problem.holder_key == holder_key for problem in known)

    def places(self) -> list[Place]:
        return list(self._by_place)

    def all(self) -> list[Problem]:
        """Another thread may ask for this."""
        return [problem for problems in self._by_place.copy().values() for problem in problems]
