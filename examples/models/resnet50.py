"""Finds a pretrained ResNet-50's fragile layers with `sensitivity`, and freezes the rest.

    pip install timm scikit-image
    python examples/models/resnet50.py [PHOTO ...]

Crops of every other photograph choose the layers; crops of the rest test the choice.
"""

import argparse
from pathlib import Path

import timm
import torch
from agreement import add_device_option, compare_with_float32
from photos import bundled_photos
from PIL import Image
from torchvision import transforms

from archfit_ops import sensitivity

NAME = "timm/resnet50.a1_in1k"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("photos", nargs="*", type=Path)
    add_device_option(parser)
    args = parser.parse_args()
    if len(args.photos) == 1:
        parser.error("give two photographs or more, so that one can be held out")
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False  # or the reference would not be float32
    model = timm.create_model(f"hf-hub:{NAME}", pretrained=True).to(args.device)
    config = timm.data.resolve_model_data_config(model)
    crop = transforms.Compose(
        [
            transforms.RandomResizedCrop(config["input_size"][1:], scale=(0.4, 1)),
            transforms.ToTensor(),
            transforms.Normalize(config["mean"], config["std"]),
        ]
    )
    photos = [Image.open(path).convert("RGB") for path in args.photos or bundled_photos()]

    def crops(photos: list[Image.Image], each: int) -> torch.Tensor:
        return torch.stack([crop(photo) for photo in photos for _ in range(each)]).to(args.device)

    choosing, held_out = crops(photos[::2], 2), crops(photos[1::2], 6)
    ranking = sensitivity(model, [choosing])
    print(ranking)
    compare_with_float32(NAME, model, lambda: model(held_out), goal=0.025, skip=ranking.skip)


if __name__ == "__main__":
    main()
