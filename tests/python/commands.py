"""Runs the client commands of the real binary."""

import json
import subprocess

from serving import BINARY


class Commands:
    """`tenside COMMAND` against a caller's server, and in its session if it has one."""

    def __init__(self, caller, address, wrapper=()):
        self.wrapper = wrapper
        self.flags = [f"--server={address}"]
        if caller.session_id:
            self.flags.append(f"--session={caller.session_id}")

    def words(self, command, *arguments):
        """`command` may have two words, as in "table create"."""
        return [*self.wrapper, BINARY, *command.split(), *self.flags, *map(str, arguments)]

    def attempt(self, *arguments, **options):
        words = self.words(*arguments)
        return subprocess.run(words, capture_output=True, text=True, timeout=60, **options)

    def text(self, *arguments, **options):
        """The output of a command that succeeds, and says nothing else."""
        done = self.attempt(*arguments, **options)
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout

    def json(self, *arguments, **options):
        return json.loads(self.text(*arguments, "--json", **options))

    def error(self, *arguments, **options):
        """The message of a command that fails."""
        done = self.attempt(*arguments, **options)
        assert (done.returncode, done.stdout) == (1, ""), done.stderr
        assert done.stderr.startswith("error: ")
        return done.stderr
