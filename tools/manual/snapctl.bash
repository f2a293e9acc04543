# shellcheck shell=bash
# Completes snapctl in bash. It works with or without the bash-completion package.

# Describes a command, in $commands, $options, $operands, $rest and $program.
_snapctl_describe() {
    : @BASH_COMMANDS@
}

# Succeeds if the option takes a value, and describes that in $kind and $choices.
_snapctl_takes_value() {
    : @BASH_VALUES@
}

# _snapctl_ask COMMAND KEYS: prints the values of those keys in that command's JSON.
_snapctl_ask() {
    "${words[0]/#\~\//$HOME/}" "$1" --json ${store:+"--store=${store/#\~\//$HOME/}"} 2>/dev/null |
        sed -nE 's/^    "('"$2"')": ("([^"\\]+)"|([0-9]+)),?$/\3\4/p'
}

# Offers the lines of its input that start with $current. A tag may hold anything, so none is
# expanded, as `compgen -W` would do.
_snapctl_offer() {
    local line
    while IFS= read -r line; do
        printf -v line %q "$line"
        [[ $line != "$current"* ]] || COMPREPLY+=("$line")
    done
}

_snapctl_offer_kind() {
    case $1 in
    snapshot) _snapctl_offer < <(echo latest && _snapctl_ask list 'id|tag' && _snapctl_ask tag name) ;;
    tag) _snapctl_offer < <(_snapctl_ask list tag && _snapctl_ask tag name) ;;
    pid) _snapctl_offer < <(_snapctl_ask ps pid) ;;
    command) _snapctl_offer <<<"${commands// /$'\n'}" ;;
    option) _snapctl_offer <<<"${options// /$'\n'}" ;;
    choice) _snapctl_offer <<<"${choices// /$'\n'}" ;;
    program) compopt -o filenames && mapfile -t COMPREPLY < <(compgen -c -- "$current") ;;
    folder) compopt -o dirnames ;;
    file) compopt -o default ;;
    esac
}

# Fills $words up to the cursor. bash cuts words at = and :, and this joins them again.
_snapctl_split() {
    local word line=${COMP_LINE:0:COMP_POINT}
    for word in "${COMP_WORDS[@]:0:COMP_CWORD+1}"; do
        if [[ $line == [[:space:]]* ]] || ((${#words[@]} == 0)); then
            words+=("")
            line=${line#"${line%%[![:space:]]*}"}
        fi
        words[-1]+=${line:0:${#word}}
        line=${line:${#word}}
    done
}

_snapctl() {
    local commands options operands rest program kind choices
    local current=$2 words=() name='' store='' count=0 at word
    COMPREPLY=()
    _snapctl_split
    _snapctl_describe ''
    local last=$((${#words[@]} - 1))

    for ((at = 1; at <= last; at++)); do
        word=${words[at]}
        if [[ $word != -* && $program == at-once ]]; then
            break
        elif ((at == last)); then
            if [[ $word == --*=* ]]; then
                _snapctl_takes_value "${word%%=*}" || return 0
            elif [[ $word == -* ]]; then
                kind=option
            elif [[ $name ]]; then
                kind=${operands[count]-$rest}
            else
                kind='command'
            fi
            _snapctl_offer_kind "$kind"
            return
        elif [[ $word == -- && $program != none ]]; then
            ((++at))
            break
        elif _snapctl_takes_value "$word"; then
            if ((++at == last)); then
                _snapctl_offer_kind "$kind"
                return
            fi
            [[ $word != --store ]] || store=${words[at]}
        elif [[ $word == -* ]]; then
            [[ $word != --store=* ]] || store=${word#*=}
        elif [[ $name ]]; then
            ((++count))
        else
            name=$word
            _snapctl_describe "$name"
        fi
    done

    # The program to start is the word at $at.
    if ((at == last)); then
        _snapctl_offer_kind program
    else
        _snapctl_offer_kind file
    fi
}

complete -F _snapctl snapctl
