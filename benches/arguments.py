"""Records the launches of real models, which `calls.cu` repeats with kernels that only count.

It prints a line for each: its kernel's number, and its shape and arguments in hexadecimal.
"""

import ctypes
import itertools
from collections.abc import Callable, Iterator
from ctypes import POINTER, byref, c_int, c_size_t, c_uint, c_void_p

import torch
import torchvision
from models import on_gpu

DRIVER = ctypes.CDLL("libcuda.so.1")
KERNEL_NODE = 0


class KernelNode(ctypes.Structure):
    """CUDA_KERNEL_NODE_PARAMS_v2"""

    _fields_ = (
        ("function", c_void_p),
        ("shape", c_uint * 7),
        ("parameters", POINTER(c_void_p)),
        ("extra", POINTER(c_void_p)),
        ("kernel", c_void_p),
        ("context", c_void_p),
    )


def arguments(node: KernelNode) -> bytes:
    if not node.parameters:
        extra = {node.extra[at]: node.extra[at + 1] for at in (0, 2)} if node.extra else {}
        return ctypes.string_at(extra[1], c_size_t.from_address(extra[2]).value) if extra else b""
    packed = b""
    offset, size = c_size_t(), c_size_t()
    for index in itertools.count():
        function = c_void_p(node.function)
        if DRIVER.cuFuncGetParamInfo(function, c_size_t(index), byref(offset), byref(size)):
            break
        packed = packed.ljust(offset.value, b"\0")
        packed += ctypes.string_at(node.parameters[index], size.value)
    return packed


def launches(work: Callable[[], None]) -> Iterator[tuple[int, bytes]]:
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        work()
    graph = torch.cuda.CUDAGraph(keep_graph=True)
    with torch.cuda.graph(graph, stream=stream):
        work()
    handle, count = c_void_p(graph.raw_cuda_graph()), c_size_t()
    assert not DRIVER.cuGraphGetNodes(handle, None, byref(count))
    nodes = (c_void_p * count.value)()
    assert not DRIVER.cuGraphGetNodes(handle, nodes, byref(count))
    for each in map(c_void_p, nodes):
        kind, node = c_int(), KernelNode()
        assert not DRIVER.cuGraphNodeGetType(each, byref(kind))
        if kind.value == KERNEL_NODE:
            assert not DRIVER.cuGraphKernelNodeGetParams_v2(each, byref(node))
            yield node.function, bytes(node.shape) + arguments(node)


def main() -> None:
    resnet = on_gpu(torchvision.models.resnet50)
    optimiser = torch.optim.SGD(resnet.parameters(), 0.01, momentum=0.9)
    layer = on_gpu(torch.nn.TransformerEncoderLayer, 768, 12, batch_first=True)
    transformer = torch.nn.TransformerEncoder(layer, 12).half().eval().requires_grad_(False)

    def work() -> None:
        """A step of training, and a text that grows by 16 tokens."""
        optimiser.zero_grad()
        resnet(torch.ones(8, 3, 224, 224, device="cuda")).sum().backward()
        optimiser.step()
        for tokens in range(32, 48):
            transformer(torch.ones(1, tokens, 768, device="cuda", dtype=torch.half))

    numbers: dict[tuple[int, int], int] = {}
    for function, packed in launches(work):
        print(numbers.setdefault((function, len(packed)), len(numbers)), packed.hex())


if __name__ == "__main__":
    main()
