# bash completion for reaper(1). Flags and formats come from the command's own help, so they cannot fall behind.
_reaper() {
    local word=${COMP_WORDS[COMP_CWORD]} previous=${COMP_WORDS[COMP_CWORD - 1]} command= choices=
    local commands="status explain clear check run"
    [[ $COMP_CWORD -gt 1 && " $commands " == *" ${COMP_WORDS[1]} "* ]] && command=${COMP_WORDS[1]}
    case $previous in
        --format) choices=$("${COMP_WORDS[0]}" --help | tr -s ' \n' ' ' | sed -E 's/- /-/g; s/.*auto \(default\), ([^:]*), or regex.*/auto \1/; s/,//g') ;;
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
