"""The PyTorch work that is timed. The weights are random, so nothing is downloaded."""

from collections.abc import Callable
from typing import Any

import torch
import torchvision
import transformers

BATCH = 64
TOKENS = 16
# Does some steps, and says how many.
Steps = Callable[[], int]


def images(size: int, count: int = BATCH) -> torch.Tensor:
    return torch.randint(0, 255, (count, 3, size, size), dtype=torch.uint8).pin_memory()


def on_gpu(build: Callable[..., Any], *args: Any, **options: Any) -> Any:
    with torch.device("cuda"):
        return build(*args, **options)


def single(step: Callable[[], object]) -> Steps:
    def steps() -> int:
        step()
        return 1

    return steps


def classifier(model: str) -> Callable[[torch.Tensor, torch.Tensor], torch.Tensor]:
    """Its step uploads whatever is not yet on the GPU, just before it is needed."""
    options = {"aux_logits": False, "init_weights": False} if model == "inception_v3" else {}
    net = on_gpu(torchvision.models.get_model, model, **options)
    optimiser = torch.optim.SGD(net.parameters(), 0.01, momentum=0.9)

    def learn(pixels: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        optimiser.zero_grad()
        scores = net(pixels.cuda(non_blocking=True).float() / 255)
        loss = torch.nn.functional.cross_entropy(scores, labels.cuda())
        loss.backward()
        optimiser.step()
        return loss

    return learn


def plain_training(model: str, count: int) -> Steps:
    """Each step uploads its batch, and then waits for its labels' upload and for its loss."""
    learn = classifier(model)
    pixels = images(224, count)
    labels = torch.randint(0, 1000, (count,))
    return single(lambda: learn(pixels, labels).item())


def prefetched_training(model: str, size: int) -> Steps:
    """The next batch goes up on a stream of its own, and every tenth loss is read."""
    learn = classifier(model)
    side = torch.cuda.Stream()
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


def training(
    net: torch.nn.Module, loss_of: Callable[..., torch.Tensor], *batch: torch.Tensor
) -> Steps:
    """Each step uploads a batch from pageable memory, and reads its loss."""
    optimiser = torch.optim.AdamW(net.parameters(), 1e-5)

    def step() -> None:
        optimiser.zero_grad()
        loss = loss_of(*[part.cuda() for part in batch])
        loss.backward()
        optimiser.step()
        loss.item()

    return single(step)


def text_training() -> Steps:
    net = on_gpu(transformers.BertForSequenceClassification, transformers.BertConfig())
    batch = torch.randint(0, 30_000, (32, 128)), torch.randint(0, 2, (32,))
    return training(net, lambda words, labels: net(words, labels=labels).loss, *batch)


def recurrent_training() -> Steps:
    words = 10_000
    embed = on_gpu(torch.nn.Embedding, words, 512)
    lstm = on_gpu(torch.nn.LSTM, 512, 1024, 2, batch_first=True)
    head = on_gpu(torch.nn.Linear, 1024, words)

    def loss_of(text: torch.Tensor) -> torch.Tensor:
        scores = head(lstm(embed(text[:, :-1]))[0])
        return torch.nn.functional.cross_entropy(scores.flatten(0, 1), text[:, 1:].flatten())

    text = torch.randint(0, words, (BATCH, 129))
    return training(torch.nn.ModuleList([embed, lstm, head]), loss_of, text)


def inference(model: str) -> Steps:
    net = on_gpu(torchvision.models.get_model, model).eval().requires_grad_(False)
    pixels = images(224, 1)
    return single(lambda: net(pixels.cuda(non_blocking=True).float() / 255).argmax().item())


def generation(build: Callable[..., Any], config: Any, prompt: torch.Tensor) -> Steps:
    model = on_gpu(build, config).half().eval()
    options = {"max_new_tokens": TOKENS, "min_new_tokens": TOKENS, "pad_token_id": 0}
    return single(lambda: model.generate(prompt.cuda(), do_sample=False, **options).tolist())


def text_generation(build: Callable[..., Any], config: Any) -> Steps:
    return generation(build, config, torch.randint(0, 30_000, (1, 32)))


def llama() -> Steps:
    config = transformers.LlamaConfig(
        hidden_size=1024, intermediate_size=2816, num_hidden_layers=12, num_attention_heads=16
    )
    return text_generation(transformers.LlamaForCausalLM, config)


def transcription() -> Steps:
    build = transformers.WhisperForConditionalGeneration
    return generation(build, transformers.WhisperConfig(), torch.randn(1, 80, 3000).half())


def read() -> Steps:
    word = torch.zeros(1, device="cuda")
    return single(lambda: word.add_(1).item())


WORK: dict[str, Callable[[], Steps]] = {
    "add-item": read,
    "resnet50": lambda: plain_training("resnet50", BATCH),
    "vit": lambda: plain_training("vit_b_16", 16),
    "bert": text_training,
    "lstm": recurrent_training,
    "resnet50-batch-1": lambda: inference("resnet50"),
    "gpt2": lambda: text_generation(transformers.GPT2LMHeadModel, transformers.GPT2Config()),
    "llama": llama,
    "whisper": transcription,
    "resnet50-prefetched": lambda: prefetched_training("resnet50", 224),
    "inception3-prefetched": lambda: prefetched_training("inception_v3", 299),
    "densenet121-prefetched": lambda: prefetched_training("densenet121", 224),
}
