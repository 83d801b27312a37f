"""Trains a small transformer and a small CNN twice, in bf16 and converted, and compares them.

    pip install scikit-learn
    python examples/models/train.py

The transformer predicts the next byte of Python's own help texts. The CNN reads noisy copies of
the UCI handwritten digits (Alpaydin and Kaynak) that ship with scikit-learn. Both runs start from
the same weights and see the same batches.
"""

import argparse
import copy
import statistics
from collections.abc import Callable, Iterator
from pydoc_data.topics import topics

import torch
from agreement import add_device_option
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn import functional

from archfit_ops import conversion_report, convert

Batches = Callable[[torch.Generator], tuple[Tensor, Tensor]]
WIDTH, CONTEXT = 256, 128


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.out = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.RMSNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.ReLU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(256, WIDTH)
        self.position = nn.Parameter(torch.randn(CONTEXT, WIDTH))
        self.layers = nn.Sequential(Block(), Block(), nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))

    def forward(self, tokens: Tensor) -> Tensor:
        return self.layers(self.embedding(tokens) + self.position)


def cnn() -> nn.Module:
    def stage(inputs: int, outputs: int, stride: int) -> Iterator[nn.Module]:
        yield nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
        yield from (nn.BatchNorm2d(outputs), nn.ReLU())

    layers = [*stage(1, 32, 1), *stage(32, 64, 2), *stage(64, 64, 1)]
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(64 * 4 * 4, 10))
    return model.to(memory_format=torch.channels_last)


def text_batches(device: str) -> Batches:
    text = torch.tensor(list("".join(topics.values()).encode()), device=device)
    windows = text.unfold(0, CONTEXT + 1, 1)

    def draw(generator: torch.Generator) -> tuple[Tensor, Tensor]:
        rows = windows[torch.randint(len(windows), (32,), generator=generator, device=device)]
        return rows[:, :-1], rows[:, 1:]

    return draw


def digit_batches(device: str) -> Batches:
    pixels, digits = (torch.tensor(part, device=device) for part in load_digits(return_X_y=True))
    images = pixels.float().view(-1, 1, 8, 8) / 16

    def draw(generator: torch.Generator) -> tuple[Tensor, Tensor]:
        chosen = torch.randint(len(images), (256,), generator=generator, device=device)
        # Without noise the loss goes to zero, where a relative difference means nothing.
        noise = 0.5 * torch.randn(256, 1, 8, 8, generator=generator, device=device)
        return images[chosen] + noise, digits[chosen]

    return draw


def train(model: nn.Module, batches: Batches, steps: int, device: str) -> float:
    """Trains the model, and returns the mean loss over the last fifth of the steps."""
    generator = torch.Generator(device).manual_seed(0)
    optimizer = torch.optim.AdamW(model.parameters(), 2e-3)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, total_steps=steps)
    losses = []
    for _ in range(steps):
        x, target = batches(generator)
        with torch.autocast(x.device.type, torch.bfloat16):
            loss = functional.cross_entropy(model(x).flatten(0, -2), target.flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
    return statistics.mean(losses[-max(steps // 5, 1) :])


def saved_bytes(model: nn.Module, names: list[str], x: Tensor) -> int:
    """Returns the bytes of activations that the named layers of a bf16 copy save for backward."""
    model, x = copy.deepcopy(model).bfloat16(), x.bfloat16() if x.is_floating_point() else x
    sizes, inside = {}, []
    for name in names:
        model.get_submodule(name).register_forward_pre_hook(lambda *_: inside.append(True))
        model.get_submodule(name).register_forward_hook(lambda *_: inside.clear())

    def note(tensor: Tensor) -> Tensor:
        if inside:  # by storage, since a ReLU's output is also the next layer's input
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        model(x)
    weights = {tensor.data_ptr() for tensor in model.state_dict().values()}
    return sum(size for address, size in sizes.items() if address not in weights)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--int8-backward", action="store_true")
    add_device_option(parser)
    args = parser.parse_args()
    passed = True
    for name, make, data in (
        ("transformer", Transformer, text_batches),
        ("cnn", cnn, digit_batches),
    ):
        torch.manual_seed(0)
        original, batches = make().to(args.device), data(args.device)
        converted = convert(copy.deepcopy(original), int8_backward=args.int8_backward)
        names = list(conversion_report(converted).converted)
        x, _ = batches(torch.Generator(args.device))
        memory = saved_bytes(converted, names, x) / saved_bytes(original, names, x)
        bf16, int8 = (
            train(model, batches, args.steps, args.device) for model in (original, converted)
        )
        print(
            f"{name}: loss {bf16:.4f} in bf16, {int8:.4f} converted ({int8 / bf16 - 1:+.2%}); "
            f"saved activations {memory:.2f}x"
        )
        passed &= int8 <= 1.02 * bf16 and memory <= 0.65
    if not passed:
        raise SystemExit("over the limits: 2% more loss, 0.65x the memory")


if __name__ == "__main__":
    main()
