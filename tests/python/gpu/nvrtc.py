"""Compiles CUDA source with the real NVRTC from NVIDIA's wheel, which needs no GPU."""

import ctypes
import functools
import importlib.metadata
import pathlib

OPTIONS = ("--std=c++17", "--fmad=false")


class CompileError(Exception):
    """NVRTC refused a source. The message holds its log."""


def version():
    return importlib.metadata.version("nvidia-cuda-nvrtc")


def toolkit():
    """The folder in which NVIDIA's wheels put `include` and `lib`."""
    wheel = importlib.metadata.distribution("nvidia-cuda-nvrtc")
    return pathlib.Path(wheel.locate_file("nvidia/cu13"))


@functools.cache
def _library():
    folder = toolkit() / "lib"
    # NVRTC opens its built-ins by name alone, which finds a library that is already loaded.
    (builtins,) = folder.glob("libnvrtc-builtins.so.*")
    ctypes.CDLL(str(builtins))
    return ctypes.CDLL(str(folder / "libnvrtc.so.13"))


def compile_cubin(source, architecture):
    """The machine code of `source` for an architecture such as "sm_90"."""
    return compile_with(_library(), source, [f"--gpu-architecture={architecture}", *OPTIONS])


def compile_with(library, source, options):
    """The cubin that `library`, which is any NVRTC, makes of `source`."""
    library.nvrtcGetErrorString.restype = ctypes.c_char_p
    program = ctypes.c_void_p()

    def check(status, log=""):
        if status != 0:
            raise CompileError(f"{library.nvrtcGetErrorString(status).decode()}\n{log}")

    def fetch(part):
        size = ctypes.c_size_t()
        check(getattr(library, f"nvrtcGet{part}Size")(program, ctypes.byref(size)))
        buffer = ctypes.create_string_buffer(size.value)
        check(getattr(library, f"nvrtcGet{part}")(program, buffer))
        return buffer

    text = source.encode()
    check(library.nvrtcCreateProgram(ctypes.byref(program), text, b"kernel.cu", 0, None, None))
    try:
        array = (ctypes.c_char_p * len(options))(*(option.encode() for option in options))
        status = library.nvrtcCompileProgram(program, len(options), array)
        check(status, fetch("ProgramLog").value.decode(errors="replace"))
        return fetch("CUBIN").raw
    finally:
        library.nvrtcDestroyProgram(ctypes.byref(program))
