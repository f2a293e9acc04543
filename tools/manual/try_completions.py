"""Presses Tab in a real bash and zsh, and fails unless each line is completed as expected.

Usage: try_completions.py PREFIX PID
PREFIX/bin must be on PATH, and the process must run under it, with a snapshot tagged "warm one".
"""

import os
import pty
import re
import select
import shlex
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

PATIENCE_S = 60
SHOW_LINE = "\x14"  # Ctrl-T

SHELLS = {
    "bash --norc -i": "source {prefix}/share/bash-completion/completions/snapctl; "
    """bind -x '"\\C-t": printf "<%s>\\n" "<$READLINE_LINE>"; READLINE_LINE='""",
    "zsh -f -i": "fpath=({prefix}/share/zsh/site-functions $fpath); "
    """autoload compinit; compinit -uD; show() {{ printf "<%s>\\n" "<$BUFFER>"; BUFFER= }}; """
    "zle -N show; bindkey -e; bindkey '^T' show",
}


def cases(pid: str) -> list[tuple[str, str]]:
    """What is typed after `snapctl`, and what Tab adds."""
    return [
        ("susp", "end "),
        ("--json susp", "end "),
        ("help doc", "tor "),
        ("suspend --wake", "-on-use "),
        ("resume --wake", ""),
        ("suspend --engine rep", "lay "),
        ("snapshot --compress=fl", "oats "),
        (f"suspend --timeout 5 {pid}", " "),
        ("show wa", r"rm\ one "),
        ("show latest wa", ""),
        ("show pr", "od "),
        ("tag --remove pr", "od "),
        ("show --store nowhere wa", ""),
        ("--store=nowhere show wa", ""),
        ("diff latest lat", "est "),
        ("list --store a-fo", "lder/"),
        ("run --tag x snapct", "l "),
        ("run cat a-fi", "le "),
        ("restore latest -- snapct", "l "),
    ]


def read_until(terminal: int, pattern: str) -> re.Match[str]:
    screen = ""
    while not (found := re.search(pattern, screen)):
        if not select.select([terminal], [], [], PATIENCE_S)[0]:
            sys.exit(f"the shell did not print {pattern!r}, but {screen!r}")
        screen += os.read(terminal, 4096).decode(errors="replace")
    return found


def mistakes_of(shell: str, prefix: str, pid: str) -> list[str]:
    child, terminal = pty.fork()
    if child == 0:
        environment = os.environ | {"TERM": "xterm", "HISTFILE": "", "INPUTRC": os.devnull}
        os.execvpe(shell.split()[0], shell.split(), environment)
    try:
        set_up = SHELLS[shell].format(prefix=shlex.quote(prefix))
        os.write(terminal, f"{set_up}; PS1=ready$((1 + 1))\n".encode())
        read_until(terminal, "ready2")
        mistakes = []
        for typed, added in cases(pid):
            os.write(terminal, f"snapctl {typed}\t{SHOW_LINE}".encode())
            line = read_until(terminal, "<<(.*)>>")[1]
            if line != f"snapctl {typed}{added}":
                mistakes.append(f"{shell}: {typed!r} became {line!r}; it should add {added!r}")
        return mistakes
    finally:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
        os.close(terminal)


def main() -> None:
    prefix, pid = sys.argv[1:]
    subprocess.run(["snapctl", "tag", "warm one", "prod"], check=True)
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        Path("a-folder").mkdir()
        Path("a-file").touch()
        mistakes = [mistake for shell in SHELLS for mistake in mistakes_of(shell, prefix, pid)]
    subprocess.run(["snapctl", "tag", "--remove", "prod"], check=True)
    sys.exit("\n".join(mistakes) or None)


if __name__ == "__main__":
    main()
