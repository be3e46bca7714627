"""PyTorch's work for `run.py`: reads the name of a step from each line, and prints its seconds."""

import functools
import sys
import time
from collections.abc import Callable

import torch
import torchvision

BATCH = 64
# Does some steps, and says how many.
Steps = Callable[[], int]


def images(size: int, count: int = BATCH) -> torch.Tensor:
    return torch.randint(0, 255, (count, 3, size, size), dtype=torch.uint8).pin_memory()


def trainer(model: str) -> Callable[[torch.Tensor, torch.Tensor], torch.Tensor]:
    """Its step uploads whatever is not yet on the GPU, just before it is needed."""
    options = {"aux_logits": False, "init_weights": False} if model == "inception_v3" else {}
    with torch.device("cuda"):
        net = torchvision.models.get_model(model, **options)
    optimiser = torch.optim.SGD(net.parameters(), 0.01, momentum=0.9)

    def learn(pixels: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        optimiser.zero_grad()
        scores = net(pixels.cuda(non_blocking=True).float() / 255)
        loss = torch.nn.functional.cross_entropy(scores, labels.cuda())
        loss.backward()
        optimiser.step()
        return loss

    return learn


def plain_training() -> Steps:
    """Each step uploads its batch, and then waits for its labels' upload and for its loss."""
    learn, pixels, labels = trainer("resnet50"), images(224), torch.randint(0, 1000, (BATCH,))

    def steps() -> int:
        learn(pixels, labels).item()
        return 1

    return steps


def prefetched_training(model: str, size: int) -> Steps:
    """The next batch goes up on a stream of its own, and every tenth loss is read."""
    learn, side = trainer(model), torch.cuda.Stream()
    batch = images(size), torch.randint(0, 1000, (BATCH,)).pin_memory()

    def fetch() -> list[torch.Tensor]:
        with torch.cuda.stream(side):
            return [part.cuda(non_blocking=True) for part in batch]

    ahead = fetch()

    def steps() -> int:
        nonlocal ahead
        for _ in range(10):
            torch.cuda.current_stream().wait_stream(side)
            present, ahead = ahead, fetch()
            for part in present:
                part.record_stream(torch.cuda.current_stream())
            loss = learn(*present)
        loss.item()
        return 10

    return steps


def inference() -> Steps:
    with torch.device("cuda"):
        net = torchvision.models.resnet50().eval()
    pixels = images(224, 1)

    @torch.no_grad()
    def steps() -> int:
        net(pixels.cuda(non_blocking=True).float() / 255).argmax().item()
        return 1

    return steps


def generation() -> Steps:
    import transformers

    with torch.device("cuda"):
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config()).half().eval()
    prompt = torch.randint(0, 50000, (1, 32)).cuda()

    def steps() -> int:
        model.generate(
            prompt, max_new_tokens=32, min_new_tokens=32, do_sample=False, pad_token_id=0
        ).tolist()
        return 1

    return steps


def read() -> Steps:
    word = torch.zeros(1, device="cuda")

    def steps() -> int:
        word.add_(1).item()
        return 1

    return steps


WORK: dict[str, Callable[[], Steps]] = {
    "add-item": read,
    "resnet50": plain_training,
    "resnet50-batch-1": inference,
    "gpt2": generation,
    "resnet50-prefetched": lambda: prefetched_training("resnet50", 224),
    "inception3-prefetched": lambda: prefetched_training("inception_v3", 299),
    "densenet121-prefetched": lambda: prefetched_training("densenet121", 224),
}


@functools.cache
def prepared(name: str) -> Steps:
    return WORK[name]()


def seconds(name: str) -> float:
    """The mean of as many steps as begin in 0.3 s. The first time, it includes setting them up."""
    start, count = time.perf_counter(), 0
    while count == 0 or time.perf_counter() < start + 0.3:
        count += prepared(name)()
    return (time.perf_counter() - start) / count


if __name__ == "__main__":
    torch.manual_seed(0)
    for line in sys.stdin:
        print(seconds(line.strip()), flush=True)
