"""A standing problem is logged when it begins and when it ends, not on every sweep."""

from reaper.report import journal
from reaper.report.journal import Event
from reaper.report.problems import Problem


class Standing:
    def __init__(self) -> None:
        self.open: dict[str, tuple[Problem, object]] = {}

    def begin(self, key: str, problem: Problem, subject: object = None) -> None:
        """Another `subject` under the same key, such as the next holder of a lock, is a new problem."""
        known = self.open.get(key)
        if known is None or (known[0].event, known[1]) != (problem.event, subject):
            self.open[key] = problem, subject
            problem.log()

    def end(self, key: str, message: str) -> None:
        known = self.open.pop(key, None)
        if known and known[0].event is not Event.WOULD_REAP:
            where = {name: value for name, value in known[0].fields.items() if name in ("LOCK", "WATCH")}
            journal.log(Event.RESOLVED, message, where)

    def forget(self, key: str) -> None:
        self.open.pop(key, None)
