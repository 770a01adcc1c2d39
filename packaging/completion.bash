# bash completion for reaper(1). Made by `make generated`; do not edit.
_reaper() {
    local word=${COMP_WORDS[COMP_CWORD]} choices=
    case ${COMP_WORDS[COMP_CWORD - 1]} in
        --log-format) choices="text json" ;;
        --format) choices="auto pid dir metadata host-pid marker flock symlink singleton-command filelock flufl qt git pacman unison" ;;
        --if-alive) choices="reap keep" ;;
        --shared) choices="auto true false" ;;
        --owner) choices="auto creator content" ;;
        --children) choices="wait ignore" ;;
        --) mapfile -t COMPREPLY < <(compgen -c -- "$word"); return ;;
    esac
    if [[ -z $choices && $word == -* ]]; then
        case ${COMP_WORDS[1]} in
            setup) choices="--help --yes --mail --config --send-mail" ;;
            cron) choices="--help --json --suggest --config" ;;
            scan) choices="--help --json --suggest --config --timeout" ;;
            status) choices="--help --health --json --hosts --config --watch --match --exclude --depth --format --ttl --ownerless-ttl --if-alive --min-age --warn-after --expect-every --shared --owner --children --max-reaps --before-reap --on-reap --on-problem --on-reap-timeout --interval --host-alias --metrics-file --timeout" ;;
            explain) choices="--help --config --watch --match --exclude --depth --format --ttl --ownerless-ttl --if-alive --min-age --warn-after --expect-every --shared --owner --children --max-reaps --before-reap --on-reap --on-problem --on-reap-timeout --interval --host-alias --metrics-file" ;;
            clear) choices="--help --force --yes --host --config --watch --match --exclude --depth --format --ttl --ownerless-ttl --if-alive --min-age --warn-after --expect-every --shared --owner --children --max-reaps --before-reap --on-reap --on-problem --on-reap-timeout --interval --host-alias --metrics-file" ;;
            check) choices="--help --syntax-only --config --watch --match --exclude --depth --format --ttl --ownerless-ttl --if-alive --min-age --warn-after --expect-every --shared --owner --children --max-reaps --before-reap --on-reap --on-problem --on-reap-timeout --interval --host-alias --metrics-file --timeout" ;;
            report) choices="--help --since --json --config" ;;
            pause) choices="--help --for --config --watch --match --exclude --depth --format --ttl --ownerless-ttl --if-alive --min-age --warn-after --expect-every --shared --owner --children --max-reaps --before-reap --on-reap --on-problem --on-reap-timeout --interval --host-alias --metrics-file" ;;
            resume) choices="--help --config --watch --match --exclude --depth --format --ttl --ownerless-ttl --if-alive --min-age --warn-after --expect-every --shared --owner --children --max-reaps --before-reap --on-reap --on-problem --on-reap-timeout --interval --host-alias --metrics-file" ;;
            run) choices="--help --lock --mkdir --ttl --wait --min-interval --expect-every --timeout --kill-after --slots --children --busy-exit --stop-file --log --config" ;;
            *) choices="--help --version --once --dry-run --json --quiet --log-format --config --watch --match --exclude --depth --format --ttl --ownerless-ttl --if-alive --min-age --warn-after --expect-every --shared --owner --children --max-reaps --before-reap --on-reap --on-problem --on-reap-timeout --interval --host-alias --metrics-file --timeout" ;;
        esac
    elif [[ $COMP_CWORD == 1 ]]; then
        choices="setup cron scan status explain clear check report pause resume run"
    fi
    mapfile -t COMPREPLY < <(compgen -W "$choices" -- "$word")
}
complete -o default -F _reaper reaper
