"""Loading a 2 GiB safetensors file from a volume, against the safetensors package."""

import functools
import zlib
from pathlib import Path

import numpy as np
import safetensors.numpy
from tenside.v1 import service_pb2

from bench.peer import Work, start_peer
from bench.report import print_section, with_version
from bench.subject import start_subject
from bench.turns import Settings, Turn, best_of_three, compare

TENSORS = 128
SHAPE = (1024, 4096)
FILE = "model.safetensors"
VOLUMES = {"Tenside, `mmap` volume": ",mmap", "Tenside, plain volume": ""}

METHOD = f"""
The file holds {TENSORS} f32 matrices and is in the page cache. Each load is the first call to a new
server, so no buffer is reused. Private memory is the most that the server's RssAnon grew. A turn
is the best of three in a row.
"""

Checksums = dict[str, int]


def write_model(path: Path) -> Checksums:
    noise = np.random.default_rng(0).standard_normal(SHAPE, np.float32)
    tensors = {f"layers.{i}.weight": noise + np.float32(i) for i in range(TENSORS)}
    safetensors.numpy.save_file(tensors, path)
    return {name: zlib.crc32(tensor.data) for name, tensor in tensors.items()}


def safetensors_work(path: Path, expected: Checksums) -> Work:
    work = functools.partial(safetensors.numpy.load_file, path)
    if {name: zlib.crc32(tensor.data) for name, tensor in work().items()} != expected:
        raise RuntimeError("safetensors gave other bytes back")
    return work


class VolumeLoads:
    """Loads the file on new servers, and notes the private memory that it takes."""

    def __init__(self, settings: Settings, options: str) -> None:
        self.settings = settings
        self.flag = f"--volume=models={settings.folder}{options}"
        self.private_bytes = 0

    def turn(self, expected: Checksums | None = None) -> float:
        request = service_pb2.LoadRequest(volume="models", path=FILE, prefix="shared/")
        with start_subject(self.settings, self.flag) as subject:
            before = subject.private_bytes()
            seconds = subject.turn("load", request.SerializeToString().hex(), seconds=0)
            self.private_bytes = max(self.private_bytes, subject.private_bytes() - before)
            for name, checksum in (expected or {}).items():
                if zlib.crc32(subject.session[f"shared/{name}"].tobytes()) != checksum:
                    raise RuntimeError(f"Tenside gave other bytes back for {name}")
        return seconds


def run(settings: Settings) -> None:
    path = settings.folder / FILE
    expected = write_model(path)
    loads = {name: VolumeLoads(settings, options) for name, options in VOLUMES.items()}
    for load in loads.values():
        load.turn(expected)
    library = with_version("`safetensors.numpy.load_file`", "safetensors")
    with start_peer() as peer:
        turns: dict[str, Turn] = {name: load.turn for name, load in loads.items()}
        turns[library] = peer.prepare(safetensors_work, path, expected)
        turns = {name: best_of_three(turn) for name, turn in turns.items()}
        seconds = compare(turns, settings.rounds)
    private = {name: f"{load.private_bytes / 2**20:.1f}" for name, load in loads.items()}
    rows = (
        [name, f"{time * 1e3:.1f}", private.get(name, ""), f"{seconds[library] / time:.2f}"]
        for name, time in seconds.items()
    )
    head = ["", "ms", "private MiB", "speed / `load_file`"]
    print_section("Loading 2 GiB of safetensors", METHOD, head, rows)
