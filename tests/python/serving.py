"""Starts the real binary on loopback for a test."""

import contextlib
import dataclasses
import os
import pathlib
import subprocess
import tempfile

ROOT = pathlib.Path(__file__).resolve().parents[2]
BINARY = pathlib.Path(os.environ.get("TENSIDE_TEST_BINARY", ROOT / "target/debug/tenside"))


@dataclasses.dataclass
class Server:
    process: subprocess.Popen
    addresses: list

    @property
    def address(self):
        return self.addresses[0]

    def memory(self, field):
        """A figure of /proc/PID/status in bytes, such as VmRSS, VmHWM or RssAnon."""
        status = pathlib.Path(f"/proc/{self.process.pid}/status").read_text()
        fields = dict(line.split(":", 1) for line in status.splitlines())
        return int(fields[field].split()[0]) * 1024


@contextlib.contextmanager
def serve(*flags, listen=("127.0.0.1:0",), env=None, **popen):
    """Its store is a new folder, unless the flags or `env` name one."""
    command = [BINARY, "serve", *(f"--listen={address}" for address in listen), *map(str, flags)]
    with contextlib.ExitStack() as stack:
        env = dict(os.environ if env is None else env)
        if env.get("TENSIDE_STORE") == os.environ.get("TENSIDE_STORE"):
            env["TENSIDE_STORE"] = stack.enter_context(tempfile.TemporaryDirectory())
        process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=env, **popen)
        stack.enter_context(process)
        try:
            lines = [process.stdout.readline() for _ in listen]
            assert all(line.startswith("listening on ") for line in lines), (
                "the server did not start"
            )
            yield Server(process, [line.removeprefix("listening on ").strip() for line in lines])
        finally:
            process.kill()
