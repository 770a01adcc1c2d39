"""`reaper cron`: find the scheduled jobs, and how each is guarded. It reads their text, and runs nothing.

    tables            finds the crontabs and splits them into jobs; `schedules` checks and measures their times
    guards            follows one job from its line into the scripts that it calls, which `files` reads
    shell             reads shell code, with `shell_syntax`, `shell_words` and the wrapper programs in `tools`
    languages         reads PHP, Python and Perl
    file_operations   tells from what either reader found which files are locks
    copies            counts a job's running copies
    wrapping          writes the line that would guard a job

A value that is not certain before the job runs is None throughout, so a lock that is named is never a guess.
"""
