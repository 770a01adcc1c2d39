"""`reaper cron`: find the scheduled jobs, whether each can run, and how it is guarded. It reads, and runs nothing.

    installed         tells which cron this host has, since their rules differ
    tables            finds the crontabs, of which `ignored_files` knows those that cron passes over
    crontab_lines     splits one into `jobs`; `schedules` checks and measures their times
    starting          finds why a job cannot start
    guards            follows one job from its line into the scripts that it calls, which `files` reads
    shell             reads shell code, with the other `shell_` modules and the wrapper programs in `tools`
    languages         reads PHP, Python and Perl
    file_operations   tells from what either reader found which files are locks
    conflicts         finds jobs that run twice or share a lock, and `copies` counts a job's running copies
    job_status        puts all of that together with the state of each lock
    wrapping          writes the line that would guard a job

A value that is not certain before the job runs is None throughout, so neither a lock nor a fault is ever a guess.
"""
