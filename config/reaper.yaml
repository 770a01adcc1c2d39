# The reaper's config; see reaper.yaml(5). Nothing is watched until you name a directory, here or in reaper.d/*.yaml.
# After a change: reaper check && systemctl reload reaper

interval: 30s                     # between two sweeps; file events and process exits act sooner
#host_aliases: [web1-old]         # other names of this host
#metrics_file: /var/lib/prometheus/node-exporter/reaper.prom
#fallback_on_problem: [/usr/local/bin/notify]   # for every rule that has no on_problem

#defaults:                        # keys for all rules
#  if_alive: keep

watch:
#  - /run/lock/myapp              # reap when the owner is dead, or when a TTL written in the lock runs out

#  - /home/*/locks                # wildcards work, and so does a single file

#  - path: /srv/app/cron          # `mkdir .lock`, then the PID in .lock/pid
#    format: dir
#    ownerless_ttl: 1m            # for a job that was killed before it wrote its PID

#  - path: /srv/app/var           # files that jobs flock: shown by `reaper status`, never removed
#    format: flock
#    warn_after: 2h               # warn of a holder that has blocked others this long

#  - path: /run/lock/backup.lock  # one lock
#    expect_every: 30h            # its job is overdue once the daemon has not seen it run for this long

#  - path: /mnt/shared/locks      # every other key, with its default where it has one
#    match: ["*.lock", "*.pid", "*.lockdir", "*.lck", "LCK..*", "lock"]
#    exclude: ["keep-*"]
#    depth: 1                     # 1 is the path itself; never into a lock or across a mount
#    format: auto
#    ttl: 30m                     # no default; counted from the last sign of life
#    ownerless_ttl: 30m           # for a lock that names no owner; default: the ttl
#    if_alive: reap               # past its ttl with a live owner: reap or keep
#    min_age: 0s                  # a lock must have been untouched this long before any reap
#    warn_after: 2h               # default: only a stuck lock, after a day; `none` for never
#    shared: auto                 # do other hosts write here? auto, true or false
#    owner: auto                  # creator: the files are locks; content: never ask who made them
#    children: wait               # or ignore: reap although a dead owner's children still run
#    dry_run: false
#    max_reaps: 3/1h              # no default; past it the lock stays as a crash loop
#    before_reap: [/usr/local/bin/clean-up]   # no default; if it fails, the lock stays
#    on_reap: [/usr/local/bin/notify]   # no default, and no shell
#    on_problem: [/usr/local/bin/notify]   # when a problem begins, and when it ends
#    on_reap_timeout: 30s
