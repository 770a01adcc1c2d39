#!/bin/bash
# The real daemon and real PHP jobs, in a scratch directory. Run it with `make demo`.
set -eu
locks=$(mktemp -d -t reaper-demo.XXXX)
trap 'kill $(jobs -pr) 2> /dev/null || true; wait; rm -rf "$locks" "$locks.log"' EXIT

say() { printf '\n== %s\n' "$*"; sleep 1; }
await() { for _ in {1..500}; do "$@" && return; sleep 0.01; done; echo "gave up waiting for: $*" >&2; exit 1; }
job() { php -r "\$lock = '$locks/$1'; $2; sleep(60);" & await test -e "$locks/$3"; }
mkdir_lock='mkdir($lock); file_put_contents("$lock/pid", getmypid())'
watch=(--watch "$locks" --shared false)

say "Three PHP jobs take their locks. Another host and a project have left files here too."
job import.lock "$mkdir_lock" import.lock/pid
victim=$!
job backup.lock "$mkdir_lock" backup.lock/pid
job report.lock 'flock($file = fopen($lock, "c"), LOCK_EX)' report.lock
echo web2.example:4182 > "$locks/sync.lock"
echo '{"packages": []}' > "$locks/composer.lock"
touch -d '3 days ago' "$locks"/*.lock
echo "All five are backdated by three days, so 'find -mmin +60 -delete' would go for every one."

say "The daemon starts: reaper ${watch[*]}"
script -qefc "exec reaper ${watch[*]}" "$locks.log" < /dev/null > /dev/null 2>&1 &
await grep -qs 'started, watching' "$locks.log"
reaper status "${watch[@]}"

say "The import job crashes: kill -9 $victim"
{ kill -9 "$victim"; wait "$victim"; } 2> /dev/null || true
await grep -q 'reaper: reaped' "$locks.log"
grep -o 'reaper: reaped [^[]*[^[ ]' "$locks.log"

say "What was kept, and why"
script -qec "reaper --once --dry-run ${watch[*]}" /dev/null < /dev/null
