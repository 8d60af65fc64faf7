"""Points a process at lavapipe, Mesa's Vulkan driver for the CPU, and at no other.

Run as a script, this prints the variables as `export` lines.
"""

import functools
import json
import os
import pathlib
import shlex
import subprocess

ROOT = pathlib.Path(__file__).resolve().parents[3]
LIBRARIES = ROOT / ".tools/vulkan/lib"
BUILD = ROOT / "target/lavapipe"

# The variables that hide every Vulkan driver.
HIDDEN = {"VK_DRIVER_FILES": str(BUILD / "none.json")}


def environment(faults=None):
    """The variables to add to a process.

    faults: a folder, whose file `log` gains a line for each submission, allocation and free.
        While it holds a file `lost` or `lost-at-submit`, a wait or a submission loses the device.
        While it holds `dropped-submission` or `dropped-passes`, all commands or all dispatches
        are left out, and the driver reports success. `dropped-uploads` does that to the copies
        that lie between a submission's opening commands and its first dispatch.
        While it holds `full`, the driver has no more memory.
        While it holds `no-int64`, the adapter lacks 64-bit integers.
    """
    variables = {
        "LD_LIBRARY_PATH": str(_loader()),
        "VK_DRIVER_FILES": str(_manifest(_faulty() if faults else LIBRARIES / "libvulkan_lvp.so")),
        "MESA_SHADER_CACHE_DIR": str(BUILD / "cache"),
    }
    return variables | ({"VULKAN_FAULTS": str(faults)} if faults else {})


def beside(others):
    """The variables for a process that is to find other libraries too."""
    own = environment()
    folders = os.pathsep.join(each["LD_LIBRARY_PATH"] for each in (own, others))
    return others | own | {"LD_LIBRARY_PATH": folders}


def _place(path, make):
    """Other processes may be using the file, or making it too."""
    draft = path.with_suffix(f".{os.getpid()}")
    make(draft)
    draft.replace(path)
    return path


@functools.cache
def _loader():
    """A folder with nothing else, so that the system's other libraries stay in use."""
    loader = LIBRARIES / "libvulkan.so.1"
    if not loader.exists():
        raise FileNotFoundError("lavapipe is missing: run scripts/install-tools vulkan")
    BUILD.mkdir(parents=True, exist_ok=True)
    return _place(BUILD / loader.name, lambda draft: draft.symlink_to(loader)).parent


@functools.cache
def _manifest(driver):
    icd = {"library_path": str(driver), "api_version": "1.4.0"}
    text = json.dumps({"file_format_version": "1.0.0", "ICD": icd})
    return _place(BUILD / f"{driver.stem}.json", lambda draft: draft.write_text(text))


@functools.cache
def _faulty():
    command = ["cc", "-shared", "-fPIC", "-Wall", "-Wextra", ROOT / "tests/vulkan_faults/driver.c"]
    command += [f'-DREAL_DRIVER="{LIBRARIES / "libvulkan_lvp.so"}"', "-ldl", "-o"]
    return _place(BUILD / "faulty.so", lambda draft: subprocess.run([*command, draft], check=True))


if __name__ == "__main__":
    for variable, setting in environment().items():
        print(f"export {variable}={shlex.quote(setting)}")
