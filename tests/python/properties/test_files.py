"""No damaged file meets a bug, or leaves anything behind when it is refused."""

import random

import pytest
from properties.damage import damage
from properties.models import sound_models
from properties.outcomes import attempt
from serving import serve
from tenside.v1 import service_pb2
from wire import connect

MODELS = sound_models()
FILES_OF_EACH_MODEL = 200
OPTIONS = [
    {},
    {},
    dict(include=["w*", "x"]),
    dict(dtype="DTYPE_BF16"),
    dict(dtype="DTYPE_Q8_0", fallback_dtype="DTYPE_F16"),
]


@pytest.fixture(scope="module")
def mounted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("damaged")
    volumes = [f"--volume=plain={folder}", f"--volume=mapped={folder},mmap"]
    with serve("--memory-limit=64MiB", *volumes) as server, connect(server.address) as caller:
        yield caller, folder


@pytest.mark.parametrize("model", MODELS)
def test_a_damaged_model_loads_or_is_refused(mounted, model, seed):
    (caller, folder), rng = mounted, random.Random(f"{seed} {model}")
    files, loaded = MODELS[model], 0
    with caller.session() as session:
        for _ in range(FILES_OF_EACH_MODEL):
            victim = rng.choice(list(files))
            for name, content in files.items():
                # A file that may be mapped is replaced, never changed.
                (folder / name).unlink(missing_ok=True)
                (folder / name).write_bytes(damage(rng, content) if name == victim else content)
            volume, options = rng.choice(["plain", "mapped"]), rng.choice(OPTIONS)
            request = service_pb2.LoadRequest(volume=volume, path=list(files)[-1], **options)
            if reply := attempt(session, "Load", request):
                loaded += 1
                names = [handle.name for handle in reply.tensors.values()]
                attempt(session, "Run", service_pb2.RunRequest(fetch=names))
                session.call("Release", names=names)
            assert session.call("GetSession").session.memory_used_bytes == 0
    assert 0.02 < loaded / FILES_OF_EACH_MODEL < 0.8
