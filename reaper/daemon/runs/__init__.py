"""Follow the runs of the jobs in one watch, and keep what became of each.

tracker.py    sees a run begin and end, and finds the process whose exit status tells how it went
flock.py      does the same for a file that jobs flock, which neither comes nor goes
recorder.py   passes each run on to the store, to `expect_every` and to the journal
"""
