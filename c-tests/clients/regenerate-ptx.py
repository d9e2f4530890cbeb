#!/usr/bin/env python3
"""Compiles kernels.cu, or the file given, to PTX beside it.

A second argument is the oldest architecture that is to run it; the default is 75.

Needs `pip install nvidia-cuda-nvrtc-cu12==12.4.127`, and no GPU.
"""

import ctypes
import sys
from importlib.metadata import distribution
from pathlib import Path

source = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).with_name("kernels.cu")
architecture = f"--gpu-architecture=compute_{sys.argv[2] if sys.argv[2:] else 75}"
library = distribution("nvidia-cuda-nvrtc-cu12").locate_file("nvidia/cuda_nvrtc/lib/libnvrtc.so.12")
nvrtc = ctypes.CDLL(str(library))
program = ctypes.c_void_p()


def output(kind: str) -> bytes:
    size = ctypes.c_size_t()
    getattr(nvrtc, f"nvrtcGet{kind}Size")(program, ctypes.byref(size))
    text = ctypes.create_string_buffer(size.value)
    getattr(nvrtc, f"nvrtcGet{kind}")(program, text)
    return text.value


nvrtc.nvrtcCreateProgram(
    ctypes.byref(program), source.read_bytes(), source.name.encode(), 0, None, None
)
if nvrtc.nvrtcCompileProgram(program, 1, (ctypes.c_char_p * 1)(architecture.encode())):
    sys.exit(output("ProgramLog").decode())
source.with_suffix(".ptx").write_bytes(output("PTX"))
