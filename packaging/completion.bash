# bash completion for reaper(1). Flags come from the command's own help, so they cannot fall behind.
_reaper() {
    local word=${COMP_WORDS[COMP_CWORD]} previous=${COMP_WORDS[COMP_CWORD - 1]} command= choices=
    local commands="status explain clear check run"
    [[ $COMP_CWORD -gt 1 && " $commands " == *" ${COMP_WORDS[1]} "* ]] && command=${COMP_WORDS[1]}
    case $previous in
        --format) choices="auto pid dir metadata host-pid marker singleton-command flock filelock flufl symlink qt git" ;;
        --if-alive) choices="reap keep" ;;
        --shared) choices="auto true false" ;;
        --owner) choices="content creator" ;;
        --) mapfile -t COMPREPLY < <(compgen -c -- "$word"); return ;;
        *) if [[ $word == -* ]]; then
               choices=$("${COMP_WORDS[0]}" $command --help | grep -E '^  -' | sed -E 's/^  //; s/  .*//' | grep -oE -- '--[a-z-]+')
           elif [[ $COMP_CWORD == 1 ]]; then
               choices=$commands
           fi ;;
    esac
    mapfile -t COMPREPLY < <(compgen -W "$choices" -- "$word")
}
complete -o default -F _reaper reaper
