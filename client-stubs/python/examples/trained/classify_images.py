"""Classifies images with a trained ResNet-18, 32 at a time, through one lease.

    python classify_images.py [IMAGE...]

Without files it draws 32 pictures of its own. Each image is normalised straight into the memory
that Triton reads. Every result is compared with what torch gives when it is run directly.
"""

import sys
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
import torch
import torchvision
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from PIL import Image, ImageOps
from safetensors.torch import load_file

import tensorlease

BATCH, SIDE = 32, 224
MEAN = np.array([0.485, 0.456, 0.406], np.float32).reshape(3, 1, 1) * 255
DEVIATION = np.array([0.229, 0.224, 0.225], np.float32).reshape(3, 1, 1) * 255
CLASSES = torchvision.models.ResNet18_Weights.DEFAULT.meta["categories"]

Pictures = Iterator[tuple[str, Image.Image]]


def read_pictures(paths: list[str]) -> Pictures:
    for path in paths:
        try:
            with Image.open(path) as image:
                picture = ImageOps.exif_transpose(image).convert("RGB")
        except OSError as error:
            sys.exit(f"cannot read the image {path}: {error}")
        yield path, picture


def draw_pictures() -> Pictures:
    """Ever closer views of the Mandelbrot set."""
    x, y = -0.7436, 0.1318
    for step in range(BATCH):
        radius = 1.5 * 0.8**step
        extent = (x - radius, y - radius, x + radius, y + radius)
        grey = Image.effect_mandelbrot((SIDE, SIDE), extent, 255)
        yield f"fractal-{step}", ImageOps.colorize(grey, black="navy", white="orange")


def normalise(picture: Image.Image, out: NDArray[np.float32]) -> None:
    pixels = np.asarray(ImageOps.fit(picture, (SIDE, SIDE))).transpose(2, 0, 1)
    np.subtract(pixels, MEAN, out=out)
    out /= DEVIATION


def load_directly() -> Any:
    network = torchvision.models.resnet18().eval().requires_grad_(False)
    weights = hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    network.load_state_dict(load_file(weights))
    return network


def main() -> None:
    pictures = read_pictures(sys.argv[1:]) if sys.argv[1:] else draw_pictures()
    direct = load_directly()

    count = 0
    with tensorlease.connect(name="classify-images") as client:
        with client.model("resnet18").lease(shapes={"images": (BATCH, 3, SIDE, SIDE)}) as io:
            while batch := list(islice(pictures, BATCH)):
                io.reshape({"images": (len(batch), 3, SIDE, SIDE)})  # The last may be short.
                for (_, picture), slot in zip(batch, io["images"], strict=True):
                    normalise(picture, out=slot)
                logits = io.infer()["logits"]

                expected = direct(torch.from_numpy(io["images"])).numpy()
                np.testing.assert_allclose(logits, expected, rtol=0, atol=1e-4)
                for (name, _), scores in zip(batch, logits, strict=True):
                    print(f"{name}: {CLASSES[scores.argmax()]}")
                count += len(batch)
    print(f"{count} images: the same through the lease as run directly")


if __name__ == "__main__":
    main()
