"""Packs a folder or archive of images into arrays, so that each is decoded once and not once per run.

The images come in one subfolder for each class. Each is scaled and cropped to a square, and the result is a
folder in the cache, which a notebook gives to the `resnet` workload as its `images`:

    pixels.npy   uint8, [images, 3, size, size]
    labels.npy   The number of each image's class, by the classes' alphabetical order.
"""

import io
import shutil
import sys
import tarfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path, PurePosixPath

import numpy as np
from PIL import Image, ImageOps

from dsrepro.downloads import fetch
from dsrepro.system import files
from dsrepro.system.cache import cache_folder, made_once
from dsrepro.system.errors import BadInput

# The address and the checksum are torchvision's. The archive takes 1.2 GB, for 30,607 images in 257 classes.
CALTECH_256_URL = "https://data.caltech.edu/records/nyy15-4j048/files/256_ObjectCategories.tar"
CALTECH_256_MD5 = "67b4f42ca05d46448c6bb8ecd2220f6d"
_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".ppm", ".pgm", ".tif", ".tiff", ".webp")
_FEWEST_IMAGES = 8

_Readers = dict[PurePosixPath, Callable[[], bytes]]
"""For the path of each file within the source, a function that reads it."""


def caltech256(size: int, url: str = CALTECH_256_URL, md5: str = CALTECH_256_MD5) -> Path:
    """Downloads Caltech-256, and packs it as squares of `size` pixels."""
    return pack(fetch(url, md5), size)


def pack(source: Path | str, size: int) -> Path:
    """Packs a folder or tar archive with one subfolder per class, for the `resnet` workload's `images`."""
    source = Path(source).expanduser()
    with _open_files(source) as readers:
        labels = _label_images(source, list(readers))
        content_hash: str | list[str]
        if source.is_file():
            content_hash = files.hash_of_file(source)
        else:
            content_hash = [files.hash_of_file(source / path) for path in labels]
        # The key covers this file too, so that a change in how images are decoded packs them again.
        key = files.hash_of_value(
            [content_hash, list(labels.values()), size, files.hash_of_file(Path(__file__))]
        )
        target = cache_folder("images") / key[:24]
        return made_once(target, lambda folder: _write_arrays(folder, readers, labels, size))


@contextmanager
def _open_files(source: Path) -> Iterator[_Readers]:
    """Gives a reader for each file. An archive is never unpacked, so the paths in it can do no harm."""
    if source.is_dir():
        # Class folders are often links, which a recursive glob would not enter.
        paths = []
        for top in source.iterdir():
            paths += [top, *top.rglob("*")]
        yield {PurePosixPath(path.relative_to(source)): path.read_bytes for path in paths if path.is_file()}
    elif not source.exists():
        raise BadInput(f"There is no folder or archive of images at {source}.")
    else:
        try:
            with tarfile.open(source) as archive:
                members = [member for member in archive if member.isfile()]
                yield {
                    PurePosixPath(member.name): partial(_read_member, archive, member) for member in members
                }
        except (tarfile.TarError, EOFError):
            raise BadInput(f"{source} is not a folder or a whole tar archive. Unpack it first.") from None


def _read_member(archive: tarfile.TarFile, member: tarfile.TarInfo) -> bytes:
    stream = archive.extractfile(member)
    assert stream
    return stream.read()


def _label_images(source: Path, paths: list[PurePosixPath]) -> dict[PurePosixPath, int]:
    """Gives each image the number of its class, which is the folder that holds it."""
    images = sorted(filter(_is_image_in_a_folder, paths))
    depths = {len(path.parts) for path in images}
    if len(depths) > 1:
        shallow = min(images, key=lambda path: len(path.parts))
        deep = max(images, key=lambda path: len(path.parts))
        raise BadInput(
            f"{source} has images at different depths, such as {shallow} and {deep}, so their classes are "
            "unclear. Put each image directly in its class's folder."
        )
    class_names = sorted({path.parent.name for path in images})
    classes = {name: label for label, name in enumerate(class_names)}
    if len(classes) < 2 or len(images) < _FEWEST_IMAGES:
        raise BadInput(
            f"{source} has {len(images)} images in {len(classes)} class folders. It needs one subfolder for "
            f"each class, at least 2 classes, and at least {_FEWEST_IMAGES} images."
        )
    return {path: classes[path.parent.name] for path in images}


def _is_image_in_a_folder(path: PurePosixPath) -> bool:
    is_hidden = any(part.startswith((".", "__MACOSX")) for part in path.parts)
    return path.suffix.lower() in _SUFFIXES and len(path.parts) > 1 and not is_hidden


def _write_arrays(target: Path, readers: _Readers, labels: dict[PurePosixPath, int], size: int) -> None:
    needed = len(labels) * 3 * size * size
    free = shutil.disk_usage(target.parent).free
    if needed > free:
        raise BadInput(
            f"The packed images need {needed / 1e9:.1f} GB, and the cache has {free / 1e9:.1f} GB free."
        )
    print(f"  packing {len(labels)} images", file=sys.stderr)
    target.mkdir()
    pixels = np.lib.format.open_memmap(target / "pixels.npy", "w+", np.uint8, (len(labels), 3, size, size))
    position = {path: index for index, path in enumerate(labels)}
    # Files are read in the archive's own order, since going back in a compressed one starts it anew.
    for path, read in readers.items():
        if path in position:
            pixels[position[path]] = _decode(path, read(), size)
    pixels.flush()
    np.save(target / "labels.npy", np.array(list(labels.values())))


def _decode(path: PurePosixPath, data: bytes, size: int) -> np.ndarray:
    try:
        with Image.open(io.BytesIO(data)) as opened:
            image = ImageOps.exif_transpose(opened)
            if image.mode.startswith("I"):
                # Pillow would clip 16-bit grey at 255.
                image = Image.fromarray((np.asarray(image) // 257).astype(np.uint8))
            square = ImageOps.fit(image.convert("RGB"), (size, size))
            return np.asarray(square).transpose(2, 0, 1)  # torch wants the channels first.
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        raise BadInput(f"The image {path} is damaged or too large to read. Replace or remove it.") from None
