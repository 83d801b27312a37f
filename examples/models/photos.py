"""Finds scikit-image's photographs for the image examples. `skimage.data` credits them."""

from pathlib import Path

BUNDLED = (
    "astronaut.png",
    "chelsea.png",
    "coffee.png",
    "rocket.jpg",
    "camera.png",
    "coins.png",
    "motorcycle_left.png",
    "brick.png",
)


def bundled_photos() -> list[Path]:
    import skimage

    return [Path(skimage.__file__).parent / "data" / name for name in BUNDLED]
