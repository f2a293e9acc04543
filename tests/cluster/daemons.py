"""Starts the servers of a cluster, each with a log in /var/log."""

import signal
import subprocess
import time
from pathlib import Path

PATIENCE_S = 120


def run(*words, **options):
    done = subprocess.run([*map(str, words)], capture_output=True, text=True, **options)
    assert done.returncode == 0, f"{words}: {done.stdout}{done.stderr}"
    return done.stdout


def succeeds(*words):
    return subprocess.run([*map(str, words)], capture_output=True).returncode == 0


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def await_value(get, what):
    deadline = time.monotonic() + PATIENCE_S
    while not (value := get()):
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(0.25)
    return value


class Daemons:
    def __init__(self):
        self.processes = {}

    def start(self, name, *words, **options):
        with open(f"/var/log/{Path(name).name}.log", "ab") as log:
            self.processes[name] = subprocess.Popen(
                [name, *map(str, words)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd="/",
                **options,
            )

    def await_value(self, get, what):
        """Gives up at once if one of them has ended."""

        def get_while_running():
            assert not [name for name, each in self.processes.items() if each.poll() is not None]
            return get()

        return await_value(get_while_running, what)

    def stop(self, name, number=signal.SIGKILL):
        process = self.processes.pop(name)
        process.send_signal(number)
        process.wait()

    def close(self):
        for name in list(self.processes):
            self.stop(name)
            print(
                name,
                *Path(f"/var/log/{Path(name).name}.log").read_text().splitlines()[-8:],
                sep="\n  ",
            )
