import pytest


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def restart(start, folder):
    """Kills the server that it last started, and gives a caller on a new one with that store."""
    running = []

    def restart(*flags, **options):
        for caller in running:
            caller.server.process.kill()
            caller.server.process.wait()
        running[:] = [start(f"--store={folder}", "--threads=2", *flags, **options)]
        return running[0]

    return restart
