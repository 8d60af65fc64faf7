"""Prints the server's CPU time for each token of SmolLM2 on CUDA, as its cache grows.

The stand-in driver computes nothing here, and its calls cost less than NVIDIA's.
"""

import argparse
import ctypes
import itertools
import os
import pathlib
import sys
import time

ROOT = pathlib.Path(__file__).resolve().parents[3]


def cpu_clock(pid):
    clock = ctypes.c_int()
    if error := ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock)):
        raise OSError(error, os.strerror(error))
    return clock.value


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=pathlib.Path, help="such as target/release/tenside")
    parser.add_argument("--tokens", type=int, default=256, help="how many are timed")
    options = parser.parse_args()
    os.environ["TENSIDE_TEST_BINARY"] = str(options.binary.absolute())
    sys.path[:1] = [str(ROOT / folder) for folder in ("tests/python", "clients/python/src", ".")]

    import tenside as ts
    from gpu import stand_in
    from gpu.decoder import SMOLLM2, Decoder, GrowingDecoder
    from serving import serve

    variables = os.environ | stand_in.environment(max_blocks=0)
    with serve("--device=cuda:0", env=variables) as server, ts.connect(server.address) as client:
        clock = cpu_clock(server.process.pid)
        kinds = {"in steps": Decoder, "by one row": GrowingDecoder}
        for (how, kind), past in itertools.product(kinds.items(), [32, 1024]):
            with client.session() as session:
                decoder = kind(session, SMOLLM2, past, seeded=False)
                for _ in range(5):
                    decoder.feed([0])
                start = time.clock_gettime(clock)
                for _ in range(options.tokens):
                    decoder.feed([0])
                each = (time.clock_gettime(clock) - start) / options.tokens
            cache = f"the cache grows {how} from {past}"
            print(f"{each * 1e3:.2f} ms for a token, while {cache}", flush=True)


if __name__ == "__main__":
    main()
