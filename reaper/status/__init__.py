"""One status for a lock: the facts, the gate's verdict, the problem if there is one, and the next step.

Tables, JSON, the journal, hooks, metrics and the health line only read a `LockStatus`, so they cannot disagree.

    inspection.py      from a path to its status
    lock_status.py     the status itself, and that of a job that is expected to run
    watch_status.py    what a sweep has found in a whole watch
    problems.py        the kinds of problem, with the severity and the sentence of each
    time_limits.py     for how long a lock may block others before that is a problem
    next_steps.py      what to do about a lock or a job
    freeing_rules.py   the keys that would have a lock freed after the next crash
    wording.py         why a lock stays or goes, in words
    journal_fields.py  the same, as the fields of a journal entry
    appearance.py      what a file seems to be that the gate could not read as a lock
    empty_files.py     whether an empty file has been seen to come and go
"""
