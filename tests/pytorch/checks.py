"""Deterministic GPU work whose results must be the same natively and under `evenbeat run`.

Commands:
    checks.py run FOLDER [CHECK...]     saves each check's results there
    checks.py compare FOLDER FOLDER     compares two runs: bit for bit, or with --close
"""

import argparse
import os
import sys
import time
from pathlib import Path

os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"

import torch
import torch.nn.functional as F

# With other numbers of SMs the libraries choose other kernels, which sum in another order. The
# error is the largest difference over the largest value. Integers must still be equal.
TOLERANCE = 0.02
CHECKS = {}


def check(function):
    CHECKS[function.__name__] = function
    return function


def noise(*shape, dtype=torch.float32):
    """The GPU's generator gives other numbers on other numbers of SMs, so this uses the CPU's."""
    return torch.randn(*shape).to(dtype).cuda()


@check
def resnet50():
    import torchvision

    net = torchvision.models.resnet50(zero_init_residual=True).cuda()
    optimizer = torch.optim.SGD(net.parameters(), 0.001, momentum=0.9)
    images = torch.randint(0, 255, (32, 3, 224, 224), dtype=torch.uint8).pin_memory()
    labels = torch.randint(0, 1000, (32,)).cuda()
    losses = []
    for _ in range(6):
        optimizer.zero_grad()
        loss = F.cross_entropy(net(images.cuda(non_blocking=True).float() / 255), labels)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0], losses
    return {"losses": torch.tensor(losses), "weights": net.fc.weight}


@check
def gpt2():
    import transformers

    model = transformers.GPT2LMHeadModel(transformers.GPT2Config()).cuda().half().eval()
    prompt = torch.randint(0, 50000, (1, 32)).cuda()
    tokens = model.generate(
        prompt, max_new_tokens=32, min_new_tokens=32, no_repeat_ngram_size=1, pad_token_id=0
    )
    return {"tokens": tokens, "logits": model(tokens).logits[0, -1]}


@check
def products():
    results = {}
    for dtype in torch.float16, torch.bfloat16, torch.float32:
        for m, k, n in (2048, 2048, 2048), (1, 768, 3072), (333, 4097, 129):
            a, b, bias = (noise(*shape, dtype=dtype) for shape in [(m, k), (k, n), (n,)])
            results[f"{dtype} {m}x{k}x{n}"] = a @ b
            results[f"{dtype} {m}x{k}x{n} with bias"] = torch.addmm(bias, a, b)
        results[f"{dtype} batched"] = noise(8, 64, 96, dtype=dtype) @ noise(8, 96, 32, dtype=dtype)
    return results


@check
def attention():
    from torch.nn.attention import SDPBackend, sdpa_kernel

    # cuDNN's attention is refused in deterministic mode, though its forward pass repeats exactly.
    torch.use_deterministic_algorithms(False)
    q, k, v = (noise(2, 8, 512, 64, dtype=torch.bfloat16) for _ in range(3))
    results = {}
    for name in "FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION", "MATH":
        with sdpa_kernel(getattr(SDPBackend, name)):
            results[name] = F.scaled_dot_product_attention(q, k, v, is_causal=True)
    return results


@check
def mixed_precision():
    from torch import nn

    data = torch.utils.data.TensorDataset(torch.randn(256, 3, 32, 32), torch.randint(10, (256,)))
    layers = [nn.Conv2d(3, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.Flatten()]
    net = nn.Sequential(*layers, nn.Linear(32 * 30 * 30, 10)).cuda()
    optimizer, scaler = torch.optim.SGD(net.parameters(), 0.001), torch.amp.GradScaler()
    losses = []
    for images, labels in torch.utils.data.DataLoader(data, 32, num_workers=2, pin_memory=True):
        assert images.is_pinned()
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.float16):
            scores = net(images.cuda(non_blocking=True))
            loss = F.cross_entropy(scores, labels.cuda(non_blocking=True))
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        losses.append(loss.detach())
    return {"losses": torch.stack(losses), "weights": net[0].weight}


@check
def graph():
    net = torch.nn.TransformerEncoderLayer(256, 4, dropout=0.0).cuda().half().eval()
    given = noise(16, 4, 256, dtype=torch.float16)
    side, recorded = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.no_grad():
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            net(given)
        torch.cuda.current_stream().wait_stream(side)
        with torch.cuda.graph(recorded):
            output = net(given)
        results = {}
        for replay in range(3):
            given.copy_(noise(*given.shape))
            recorded.replay()
            assert torch.equal(output, net(given))
            results[f"replay {replay}"] = output.clone()
    return results


@check
def triton_kernels():
    from kernels_in_triton import softmax, transpose
    from triton.tools.tensor_descriptor import TensorDescriptor

    rows, result = noise(256, 1000), torch.empty(256, 1000, device="cuda")
    softmax[(256,)](result, rows, 1000, BLOCK=1024)
    torch.testing.assert_close(result, rows.softmax(1))
    square, turned = noise(256, 256), torch.empty(256, 256, device="cuda")
    transpose[(4, 4)](*(TensorDescriptor.from_tensor(it, [64, 64]) for it in (turned, square)))
    assert torch.equal(turned, square.T)
    return {"softmax": result, "transposed through tensor maps": turned}


@check
def compiled():
    def function(x, w):
        return (F.gelu(x @ w) * x.sin()).sum(1)

    x, w = noise(512, 512).requires_grad_(), noise(512, 512)
    result = torch.compile(function)(x, w)
    result.sum().backward()
    return {"result": result, "gradient": x.grad}


@check
def cupy_reduction():
    import cupy

    values = torch.randn(1000, 3000, dtype=torch.float64)
    on_gpu = cupy.asarray(values.numpy())
    squares = cupy.ReductionKernel("T x", "T y", "x * x", "a + b", "y = a", "0", "squares")
    found = {"sum": on_gpu.sum(), "max": on_gpu.max(0), "squares": squares(on_gpu, axis=1)}
    found = {name: torch.as_tensor(value.get()) for name, value in found.items()}
    torch.testing.assert_close(found["sum"], values.sum())
    return found


@check
def libraries():
    matrix = noise(128, 128, dtype=torch.float64)
    # cuSPARSE sums in no fixed order, which changes nothing for whole numbers.
    whole = (matrix * 10).round()
    return {
        "fft": torch.fft.rfft(noise(8, 4096)).abs(),
        "solve": torch.linalg.solve(matrix, noise(128, 4, dtype=torch.float64)),
        "sparse": whole.relu().to_sparse_csr() @ whole,
        "sort": noise(100_000).sort().values,
    }


@check
def one_rank():
    """Needs `torchrun`."""
    torch.distributed.init_process_group("nccl")
    net = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64).cuda())
    net(noise(8, 64)).square().sum().backward()
    total = net.module.weight.grad.clone()
    torch.distributed.all_reduce(total)
    torch.distributed.destroy_process_group()
    return {"gradient": total}


@check
def out_of_memory():
    held = []
    try:
        while True:
            held.append(torch.empty(16 << 30, dtype=torch.uint8, device="cuda"))
    except torch.OutOfMemoryError as error:
        assert "CUDA out of memory" in str(error)
    held.clear()
    torch.cuda.empty_cache()
    return {"afterwards": noise(1000).cumsum(0, dtype=torch.int64)}


def run(folder, names):
    folder.mkdir(parents=True, exist_ok=True)
    for name in names or CHECKS:
        torch.manual_seed(0)
        torch.use_deterministic_algorithms(True)
        torch.utils.deterministic.fill_uninitialized_memory = False
        start = time.perf_counter()
        results = {key: value.detach().cpu() for key, value in CHECKS[name]().items()}
        torch.save(results, folder / f"{name}.pt")
        print(f"{name}: ran in {time.perf_counter() - start:.1f} s", flush=True)
    if "EVENBEAT_SESSION" in os.environ:
        maps = Path("/proc/self/maps").read_text().splitlines()
        real = [
            it
            for it in maps
            if "/dev/nvidia" in it or ("libcuda.so" in it and "evenbeat" not in it)
        ]
        assert not real, f"NVIDIA's driver is in the process: {real[0]}"
    return True


def error(ours, theirs):
    if torch.equal(ours, theirs):
        return 0.0
    if not ours.is_floating_point():
        return float("inf")
    return ((ours.double() - theirs.double()).abs().max() / theirs.abs().max()).nan_to_num(1).item()


def compare(folders, close):
    passed = True
    for name in CHECKS:
        files = [folder / f"{name}.pt" for folder in folders]
        if not all(file.exists() for file in files):
            print(f"{name}: MISSING")
            passed = False
            continue
        ours, theirs = map(torch.load, files)
        worst, key = max((error(ours[key], theirs[key]), key) for key in theirs)
        good = worst <= (TOLERANCE if close else 0)
        found = f"off by {worst:.1e} in {key}" if worst else "equal"
        print(f"{name}: {found}" + ("" if good else ", WRONG"))
        passed &= good
    return passed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("action", choices=["run", "compare"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("rest", nargs="*")
    parser.add_argument("--close", action="store_true")
    args = parser.parse_args()
    if args.action == "run":
        sys.exit(not run(args.folder, args.rest))
    sys.exit(not compare([args.folder, Path(args.rest[0])], args.close))
