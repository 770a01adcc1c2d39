#!/bin/sh
# usage: on_problem: [/usr/local/bin/webhook.sh, URL]
# Posts each problem, and its end, as a form. curl encodes the values, which come from whoever wrote the lock.
# Only a 2xx answer counts: a redirect, as to a login page, has delivered nothing.
status=$(curl --write-out '%{http_code}' --silent --show-error --max-time 10 --output /dev/null \
    --data-urlencode "host=$(uname -n)" \
    --data-urlencode "event=$REAPER_EVENT" \
    --data-urlencode "problem=$REAPER_PROBLEM" \
    --data-urlencode "text=$MESSAGE" "$1") || exit
case $status in
    2??) ;;
    *) echo "webhook.sh: the server answered $status" >&2; exit 1 ;;
esac
