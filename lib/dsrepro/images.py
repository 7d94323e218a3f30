"""Packs a folder or archive of images into arrays, so that each is decoded once and not once per run."""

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

# As torchvision gives them: 1.2 GB, 30,607 images in 257 classes.
CALTECH_256_URL = "https://data.caltech.edu/records/nyy15-4j048/files/256_ObjectCategories.tar"
CALTECH_256_MD5 = "67b4f42ca05d46448c6bb8ecd2220f6d"
SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".ppm", ".pgm", ".tif", ".tiff", ".webp")
FEWEST_IMAGES = 8

Readers = dict[PurePosixPath, Callable[[], bytes]]


def caltech256(size: int, url: str = CALTECH_256_URL, md5: str = CALTECH_256_MD5) -> Path:
    return pack(fetch(url, md5), size)


def pack(source: Path | str, size: int) -> Path:
    """Packs a folder or tar archive with one subfolder per class, for the `resnet` workload's `images`."""
    source = Path(source).expanduser()
    with _opened(source) as readers:
        labels = _labels(source, list(readers))
        contents = files.of_file(source) if source.is_file() else [files.of_file(source / p) for p in labels]
        key = files.of_value([contents, list(labels.values()), size, files.of_file(Path(__file__))])
        return made_once(cache_folder("images") / key[:24], lambda to: _write(to, readers, labels, size))


@contextmanager
def _opened(source: Path) -> Iterator[Readers]:
    """A reader for each file. An archive is never unpacked, so the paths in it can do no harm."""
    if source.is_dir():
        # Class folders are often links, which a recursive glob would not enter.
        files = [path for top in source.iterdir() for path in [top, *top.rglob("*")] if path.is_file()]
        yield {PurePosixPath(path.relative_to(source)): path.read_bytes for path in files}
    elif not source.exists():
        raise BadInput(f"There is no folder or archive of images at {source}.")
    else:
        try:
            with tarfile.open(source) as archive:
                members = [member for member in archive if member.isfile()]
                yield {PurePosixPath(member.name): partial(_read, archive, member) for member in members}
        except (tarfile.TarError, EOFError):
            raise BadInput(f"{source} is not a folder or a whole tar archive. Unpack it first.") from None


def _read(archive: tarfile.TarFile, member: tarfile.TarInfo) -> bytes:
    stream = archive.extractfile(member)
    assert stream
    return stream.read()


def _labels(source: Path, paths: list[PurePosixPath]) -> dict[PurePosixPath, int]:
    """An image's class is the folder that holds it. Hidden and stray files are passed over."""
    images = sorted(
        path
        for path in paths
        if path.suffix.lower() in SUFFIXES
        and len(path.parts) > 1
        and not any(part.startswith((".", "__MACOSX")) for part in path.parts)
    )
    depths = {len(path.parts) for path in images}
    if len(depths) > 1:
        shallow, deep = min(images, key=lambda p: len(p.parts)), max(images, key=lambda p: len(p.parts))
        raise BadInput(
            f"{source} has images at different depths, such as {shallow} and {deep}, so their classes are "
            "unclear. Put each image directly in its class's folder."
        )
    classes = {name: label for label, name in enumerate(sorted({path.parent.name for path in images}))}
    if len(classes) < 2 or len(images) < FEWEST_IMAGES:
        raise BadInput(
            f"{source} has {len(images)} images in {len(classes)} class folders. It needs one subfolder for "
            f"each class, at least 2 classes, and at least {FEWEST_IMAGES} images."
        )
    return {path: classes[path.parent.name] for path in images}


def _write(target: Path, readers: Readers, labels: dict[PurePosixPath, int], size: int) -> None:
    needed, free = len(labels) * 3 * size * size, shutil.disk_usage(target.parent).free
    if needed > free:
        raise BadInput(
            f"The packed images need {needed / 1e9:.1f} GB, and the cache has {free / 1e9:.1f} GB free."
        )
    print(f"  packing {len(labels)} images", file=sys.stderr)
    target.mkdir()
    pixels = np.lib.format.open_memmap(target / "pixels.npy", "w+", np.uint8, (len(labels), 3, size, size))
    position = {path: index for index, path in enumerate(labels)}
    # In the archive's own order, since going back in a compressed one starts from its beginning.
    for path in (path for path in readers if path in position):
        pixels[position[path]] = _decode(path, readers[path](), size)
    pixels.flush()
    np.save(target / "labels.npy", np.array(list(labels.values())))


def _decode(path: PurePosixPath, data: bytes, size: int) -> np.ndarray:
    try:
        with Image.open(io.BytesIO(data)) as opened:
            image = ImageOps.exif_transpose(opened)
            if image.mode.startswith("I"):
                # Pillow would clip 16-bit grey at 255.
                image = Image.fromarray((np.asarray(image) // 257).astype(np.uint8))
            return np.asarray(ImageOps.fit(image.convert("RGB"), (size, size))).transpose(2, 0, 1)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        raise BadInput(f"The image {path} is damaged or too large to read. Replace or remove it.") from None
