#!/bin/bash
# The real daemon and real jobs, in a scratch directory. Run it with `make demo`.
# Freeing a `touch` lock needs the kernel's word on who made it, which only root gets.
set -eu
cd "$(mktemp -d -t demo.XXXX)"
sessions=()
clean_up() {
    for session in "${sessions[@]}"; do pkill -KILL --session "$session" || true; done
    rm -rf "$PWD"
}
trap clean_up EXIT
export REAPER_STATE_DIRECTORY=$PWD/state

say() { sleep 1; printf '\n== %s\n' "$*" | fold -s; }
await() { for _ in {1..1000}; do "$@" && return; sleep 0.01; done; echo "gave up waiting for: $*" >&2; exit 1; }
start() { setsid sh -c "$1" > /dev/null 2>&1 & disown; sessions+=($!); }
show_the_reap_of() { await grep -qs "$1" reaps; grep "$1" reaps | fold -s; }
status() { echo '$ reaper status'; reaper status -c reaper.yaml; }

mkdir locks
cat > reaper.yaml << END
defaults:
  on_reap: [sh, -c, 'echo "\$MESSAGE" >> $PWD/reaps']
watch:
  - {path: $PWD/locks/rates.lock, warn_after: 5s}
  - $PWD/locks
END
start "exec reaper -c reaper.yaml"
feed='[ -e locks/feed.lock ] && exit; touch locks/feed.lock; sleep $T; rm locks/feed.lock'

say "The daemon watches a directory, and four jobs take their locks there."
start 'echo $$ > locks/rates.lock; sleep 600'
start 'echo $$ > locks/import.lock; sleep 600'
import=$!
start 'echo $$ > locks/backup.lock; sleep 600'
backup=$!
sleep 1
T=0.2 setsid --wait sh -c "$feed"
T=600 start "$feed"
feed_job=$!
sleep 1
status

say "The import job is killed. Its lock holds its PID, and goes at once."
pkill -KILL --session "$import"
show_the_reap_of import.lock

if reaper status --json -c reaper.yaml | grep -q '/feed.lock.*"owner-alive"'; then
    say "The feed job is killed. Its lock is an empty file, but the daemon saw who made it, and has seen that job remove it before."
    pkill -KILL --session "$feed_job"
    show_the_reap_of feed.lock
else
    say "The feed job's lock is an empty file. Run this as root to see it freed too."
fi

say "The backup script is killed, but its child works on, so its lock stays. The rates job hangs. Its limit here is 5 seconds, and with no setting it would be an hour or more."
kill -KILL "$backup"
sleep 1
status
