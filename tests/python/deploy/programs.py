"""Runs other people's programs, to their end or in the background."""

import contextlib
import subprocess
import time


class Refused(Exception):
    """A program failed. The message has what it printed."""


def output(*command, timeout=60, **options):
    words = list(map(str, command))
    done = subprocess.run(words, capture_output=True, text=True, timeout=timeout, **options)
    if done.returncode:
        raise Refused(f"{words} exited with {done.returncode}:\n{done.stdout}{done.stderr}")
    return done.stdout


@contextlib.contextmanager
def background(command, log, **options):
    """A process that prints to the file `log`, whose end a failed test shows."""
    with (
        open(log, "w") as file,
        subprocess.Popen(list(map(str, command)), stdout=file, stderr=file, **options) as process,
    ):
        try:
            yield process
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(0.5)
            process.kill()
            print(f"--- {log}\n{log.read_text()[-3000:]}")


def wait_for(look, what, seconds=30):
    """The first true value that `look` gives."""
    deadline = time.monotonic() + seconds
    while not (found := look()):
        assert time.monotonic() < deadline, f"waited {seconds} s for {what}"
        time.sleep(0.05)
    return found
