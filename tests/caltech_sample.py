"""A small stand-in for Caltech-256, with the same layout and the same oddities."""

import hashlib
import tarfile

import numpy as np
from PIL import Image


def write_folder(parent):
    root = parent / "256_ObjectCategories"
    generator = np.random.default_rng(0)
    for channel, name in enumerate(["001.ak47", "002.flag", "257.clutter"]):
        (root / name).mkdir(parents=True)
        for number in range(16):
            pixels = generator.integers(0, 100, (30 + number, 40, 3), dtype=np.uint8)
            pixels[..., channel] += 150
            image = Image.fromarray(pixels).convert("RGB" if number else "L")
            image.save(root / name / f"{name[:3]}_{number:04}.jpg")
    (root / "002.flag/RENAME2").write_text("not an image")
    (root / "002.flag/._002_0001.jpg").write_text("not an image either")
    (root / "001.ak47/stray").mkdir()
    return root


def write_archive(parent):
    root = write_folder(parent)
    with tarfile.open(parent / "256_ObjectCategories.tar", "w") as archive:
        archive.add(root, root.name)
    return parent / "256_ObjectCategories.tar"


def md5_of(path):
    return hashlib.md5(path.read_bytes()).hexdigest()
