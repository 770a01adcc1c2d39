import pytest


def long_after(quick, cases):
    """Only the first few of these cases run in `make test`. The rest run in `make test-long`."""
    cases = list(cases)
    values = (case if isinstance(case, tuple) else (case,) for case in cases[quick:])
    return [*cases[:quick], *(pytest.param(*each, marks=pytest.mark.long) for each in values)]
