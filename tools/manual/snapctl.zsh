#compdef snapctl

# Describes a command, in $summaries, $specs and $program.
_snapctl_describe() {
    : @ZSH_TABLE@
}

# _snapctl_ask COMMAND KEYS: adds the values of those keys in that command's JSON to $found.
_snapctl_ask() {
    local folder=${(Q)${opt_args[--store]:-$store}}
    found+=(${(f)"$(${snapctl/#\~\//$HOME/} $1 --json ${folder:+--store=${folder/#\~\//$HOME/}} 2>/dev/null |
        sed -nE 's/^    "('$2')": ("([^"\\]+)"|([0-9]+)),?$/\3\4/p')"})
}

_snapctl_snapshot() { _snapctl_ask list 'id|tag'; _snapctl_ask tag name; compadd "$@" -- latest $found }
_snapctl_tag() { _snapctl_ask list tag; _snapctl_ask tag name; compadd "$@" -- $found }
_snapctl_pid() { _snapctl_ask ps pid; compadd "$@" -- $found }
_snapctl_command() { _describe command summaries }
_snapctl_folder() { _files -/ }
_snapctl_file() { _files }
_snapctl_other() { return 1 }

_snapctl() {
    local curcontext=$curcontext context state state_descr line
    local snapctl=${(Q)words[1]} program=none store
    local -a summaries specs found
    local -A opt_args

    _snapctl_describe ''
    _arguments -C $specs '(-):COMMAND:_snapctl_command' '(-)*:: :->rest' && return
    [[ $state == rest ]] || return 1

    store=$opt_args[--store]
    _snapctl_describe $words[1]
    local dashes=$words[(i)--]
    if [[ $program != none ]] && ((dashes < CURRENT)); then
        shift dashes words
        ((CURRENT -= dashes))
        _normal
    elif [[ $program == at-once ]]; then
        _arguments $specs '(-):program:_command_names -e' '*::argument:_normal'
    else
        _arguments -S $specs
    fi
}

_snapctl "$@"
