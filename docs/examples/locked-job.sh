#!/bin/bash
# usage: locked-job.sh LOCK STEPS
# A job that writes its own lock and heartbeat, in a form that the reaper reads.
lock=$1 steps=$2

read -ra stat <<< "$(sed 's/.*) //' /proc/$$/stat)"
mine="pid=$$
host=$HOSTNAME
boot_id=$(< /proc/sys/kernel/random/boot_id)
start_ticks=${stat[19]}
ttl=5m"

# Write first and link second, so that the lock appears whole or not at all, also on NFS.
draft=$lock.$HOSTNAME.$$
echo "$mine" > "$draft" || exit 1
ln -T "$draft" "$lock" 2> /dev/null
rm "$draft"

is_mine() { [ "$(cat "$lock" 2> /dev/null)" = "$mine" ]; }
is_mine || exit 0                      # busy
trap 'is_mine && rm "$lock"' EXIT      # never a successor's

for ((step = 1; step <= steps; step++)); do
    is_mine || { echo "lost $lock" >&2; exit 1; }
    touch -c "$lock"                   # the heartbeat: each step must take well under the ttl
    echo "step $step"; sleep 0.1       # your work
done
