#!/bin/sh
# usage: on_problem: [/usr/local/bin/webhook.sh, URL]
# Posts each problem, and its end, as a form. curl encodes the values, which come from whoever wrote the lock.
exec curl --fail --silent --show-error --max-time 10 --output /dev/null \
    --data-urlencode "host=$(uname -n)" \
    --data-urlencode "event=$REAPER_EVENT" \
    --data-urlencode "problem=$REAPER_PROBLEM" \
    --data-urlencode "text=$MESSAGE" "$1"
