"""Arrays on the GPU, and the little that Triton asks of PyTorch, over HIP alone."""

import ctypes
import sys
import types

import ml_dtypes
import numpy as np

# Triton's name for each format.
FORMATS = {
    "fp64": np.float64,
    "fp32": np.float32,
    "fp16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "fp8e4b8": ml_dtypes.float8_e4m3fnuz,
    "fp8e5b16": ml_dtypes.float8_e5m2fnuz,
    "fp8e4nv": ml_dtypes.float8_e4m3fn,
    "fp8e5": ml_dtypes.float8_e5m2,
    "i32": np.int32,
    "i8": np.int8,
    "u8": np.uint8,
}


def call(name, *arguments):
    if status := getattr(ctypes.CDLL("libamdhip64.so.7"), name)(*arguments):
        raise RuntimeError(f"{name} gave {status}")


class Array:
    def __init__(self, values):
        self.host = np.ascontiguousarray(values)
        self.dtype = next(name for name, it in FORMATS.items() if it == self.host.dtype)
        self.pointer = ctypes.c_void_p()
        call("hipMalloc", ctypes.byref(self.pointer), self.size())
        call("hipMemcpyHtoD", self.pointer, ctypes.c_void_p(self.host.ctypes.data), self.size())

    def size(self):
        return ctypes.c_size_t(self.host.nbytes)

    def data_ptr(self):
        return self.pointer.value

    def ptr_range(self):
        """Lets Triton use buffer instructions, as it does for a small tensor."""
        return self.host.nbytes

    def read(self):
        values = np.empty_like(self.host)
        call("hipMemcpyDtoH", ctypes.c_void_p(values.ctypes.data), self.pointer, self.size())
        return values


def stand_in_for_torch():
    torch = types.ModuleType("torch")
    torch.Tensor = type("Tensor", (), {})
    torch.version = types.SimpleNamespace(hip="7")
    torch.cuda = types.SimpleNamespace(
        is_available=lambda: True,
        current_device=lambda: 0,
        current_stream=lambda _: types.SimpleNamespace(cuda_stream=0),
        get_device_capability=None,
        set_device=None,
    )
    sys.modules["torch"] = torch
