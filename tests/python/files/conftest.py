"""The ways in which files get into a server and out of it, which must all agree."""

import pathlib
import tempfile

import pytest
from commands import Commands
from serving import serve
from wire import connect, dtype_code, refused


class Way:
    """Moves files of one folder. Names on the server are those in the file."""

    def __init__(self, session, address, folder, volume):
        self.session, self.folder, self.volume = session, folder, volume
        self.commands = Commands(session, address)

    def names(self):
        return [tensor.name for tensor in self.session.call("List").tensors]

    def arrays(self):
        return {name: self.session.download(name) for name in self.names()}

    def handle(self, name):
        return self.session.call("GetTensor", name=name).tensor

    def refusal(self, path, reason="INVALID_FILE", code="INVALID_ARGUMENT", **options):
        """The message with which a file is refused. Nothing is bound or held afterwards."""
        held = self.session.call("GetSession").session.memory_used_bytes
        message = self.failure(self.load, reason, code, path, **options)
        assert self.names() == []
        assert self.session.call("GetSession").session.memory_used_bytes == held
        return message


class ByServer(Way):
    def load(self, path, **options):
        options |= {key: dtype_code(value) for key, value in options.items() if "dtype" in key}
        path = f"{self.folder.name}/{path}"
        return self.session.call("Load", volume=self.volume, path=path, **options)

    def save(self, path, metadata=None):
        path = f"{self.folder.name}/{path}"
        return self.session.call("Save", volume="rw", path=path, prefix="", metadata=metadata)

    def failure(self, action, reason, code, *arguments, **options):
        with refused(reason, code) as caught:
            action(*arguments, **options)
        return caught.value.details()


class ByCommand(Way):
    def load(self, path, include=(), run=Commands.text, **options):
        flags = [f"--{key.replace('_', '-')}={value}" for key, value in options.items()]
        flags += [f"--include={pattern}" for pattern in include]
        return run(self.commands, "upload", self.folder / path, "--prefix=", *flags)

    def save(self, path, metadata=None, run=Commands.text):
        flags = [f"--metadata={key}={value}" for key, value in (metadata or {}).items()]
        return run(self.commands, "download", "--prefix=", "-o", self.folder / path, *flags)

    def failure(self, action, _reason, _code, *arguments, **options):
        return action(*arguments, run=Commands.error, **options)


@pytest.fixture(scope="session")
def mounted(tmp_path_factory):
    """A server with one folder as three volumes. No test changes a file that it has mapped."""
    root = tmp_path_factory.mktemp("volume")
    volumes = [f"--volume=plain={root}", f"--volume=mapped={root},mmap", f"--volume=rw={root},rw"]
    with serve(*volumes) as server, connect(server.address) as caller:
        yield caller, server.address, root


@pytest.fixture
def folder(mounted):
    return pathlib.Path(tempfile.mkdtemp(dir=mounted[2]))


def open_way(mounted, folder, name):
    caller, address, _ = mounted
    with caller.session() as session:
        yield (ByCommand if name == "command" else ByServer)(session, address, folder, name)


@pytest.fixture(params=["plain", "mapped", "command"])
def way_in(request, mounted, folder):
    yield from open_way(mounted, folder, request.param)


@pytest.fixture(params=["rw", "command"])
def way_out(request, mounted, folder):
    yield from open_way(mounted, folder, request.param)


@pytest.fixture
def by_server(mounted, folder):
    yield from open_way(mounted, folder, "plain")


@pytest.fixture
def by_mapping(mounted, folder):
    yield from open_way(mounted, folder, "mapped")
