"""A loader in front of this machine's driver, as on WSL, which can refuse what containers do."""

import ctypes
import os
import subprocess
import tempfile
from functools import cache
from pathlib import Path

BUILD = Path(__file__).resolve().parents[1] / "c-tests/clients/build-loader"


def driver_path() -> str:
    address = ctypes.cast(ctypes.CDLL("libcuda.so.1").cuInit, ctypes.c_void_p).value or 0
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(it, 16) for it in line.split()[0].split("-"))
        if start <= address < end:
            return line.split(maxsplit=5)[5]
    raise FileNotFoundError("the CUDA driver's file was not found")


@cache
def built() -> tempfile.TemporaryDirectory[str]:
    folder = tempfile.TemporaryDirectory()
    subprocess.run([BUILD, driver_path(), folder.name], check=True)
    return folder


def behind_loader(env: dict[str, str]) -> dict[str, str]:
    """Adds the loader to the variables of a case that asks for it."""
    if "LOADER_REFUSES" not in env:
        return env
    folders = [built().name, os.environ.get("LD_LIBRARY_PATH")]
    return {**env, "LD_LIBRARY_PATH": ":".join(filter(None, folders))}
