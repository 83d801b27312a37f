"""Freezes a pretrained ResNet-18 and compares its logits with float32's, on real photographs.

    pip install timm scikit-image
    python examples/models/resnet18.py [PHOTO ...]

Without arguments it takes the photographs that ship with scikit-image; `skimage.data` credits them.
"""

import argparse
from pathlib import Path

import timm
import torch
from agreement import add_device_option, compare_with_float32
from photos import bundled_photos
from PIL import Image

NAME = "timm/resnet18.a1_in1k"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("photos", nargs="*", type=Path)
    add_device_option(parser)
    args = parser.parse_args()
    model = timm.create_model(f"hf-hub:{NAME}", pretrained=True).to(args.device)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    photos = [Image.open(path).convert("RGB") for path in args.photos or bundled_photos()]
    batch = torch.stack(list(map(transform, photos))).to(args.device)
    compare_with_float32(NAME, model, lambda: model(batch), goal=0.06)


if __name__ == "__main__":
    main()
