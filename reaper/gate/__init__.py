"""The one gate before every removal.

A stale lock stops a job for ever, and a wrongly removed one runs it twice. So nothing outside this package is trusted
to say that a lock may go. A sweep, the daemon, a job or an administrator only nominates a name, on some grounds.

    nomination.py   what a nominator may say
    case.py         the lock, read afresh, and each fact about it
    proving.py      whether the grounds hold
    verdict.py      the vetoes, which grounds waive which, and the verdict
    removing.py     take the claim, come to the verdict under it, and move what may go

A command that removes nothing calls `verdict.judge`, which is the same without the claim.
"""
