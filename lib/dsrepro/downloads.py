"""Where do data sets, pretrained weights and models' configs come from?

`fetch` and `resnet_weights` download a file into the cache once, and check it against its checksum.
`pretrained` gives the folder of a Hugging Face model. While a pack is in use, weights come from it and not
from the network. Notebooks call these three.
"""

import shutil
import urllib.request
from contextlib import suppress
from http.client import HTTPException
from pathlib import Path

from filelock import FileLock
from tqdm import tqdm

from dsrepro.system import files
from dsrepro.system.cache import cache_folder
from dsrepro.system.errors import DownloadFailed, unknown, writing_to
from dsrepro.system.files import written_whole
from dsrepro.system.folders import PACK_VARIABLE, pack_in_use

# Each model has a repository and a SHA-256. These are timm's ImageNet weights (Apache-2.0), which load into
# torchvision's models as they are.
_RESNET_WEIGHTS = {
    "resnet18": ("timm/resnet18.a1_in1k", "80c49dee3da4822c009c5a7fe591e9223c5a2cfcf95a4067ca4dfb5a7b89c612"),
    "resnet50": ("timm/resnet50.a1_in1k", "773525d5821de224f8f30c33377b7a795d7863e08522698200d3217d3f2a41bb"),
}
# Beside its weights, a model on the hub has these for its config and its vocabulary.
MODEL_FILES = ("*.json", "*.txt", "*.model")
_HUB_TIMEOUT_SECONDS = 5


def fetch(url: str, md5: str | None) -> Path:
    """The cache's copy of `url`, which is downloaded if it is missing or does not match `md5`."""
    target = cache_folder("downloads") / url.rpartition("/")[2]
    with FileLock(f"{target}.lock"):
        if target.exists() and (md5 is None or files.hash_of_file(target, "md5") == md5):
            return target
        try:
            with written_whole(target, only_writer=True) as partial:
                _download(url, partial, md5)
        except (OSError, HTTPException) as error:
            raise DownloadFailed(f"Cannot fetch {url}: {error}. You can put a copy at {target}.") from None
    return target


def _download(url: str, path: Path, md5: str | None) -> None:
    with urllib.request.urlopen(url, timeout=60) as response, path.open("wb") as stream:
        size = int(response.headers.get("Content-Length") or 0) or None
        with tqdm.wrapattr(response, "read", size, desc=path.stem, leave=False, disable=None) as source:
            shutil.copyfileobj(source, stream, 1 << 20)
    # Reading in chunks raises no error when the server closes the connection early.
    if size and path.stat().st_size != size:
        raise DownloadFailed(f"The download of {url} stopped early. Run again to fetch it anew.")
    if md5:
        actual_md5 = files.hash_of_file(path, "md5")
        if actual_md5 != md5:
            raise DownloadFailed(f"{url} has MD5 {actual_md5}, not {md5}. Run again to fetch it anew.")


def pretrained(repository: str) -> Path:
    """The folder with a Hugging Face model's config, vocabulary and weights. A folder is given back."""
    from huggingface_hub import snapshot_download

    if Path(repository).is_dir():
        return Path(repository)
    pack = pack_in_use()
    if pack and pack.model(repository).is_dir():
        return pack.model(repository)

    def snapshot(weights_pattern: str) -> Path:
        patterns = [*MODEL_FILES, weights_pattern]
        return Path(snapshot_download(repository, allow_patterns=patterns, local_files_only=bool(pack)))

    try:
        # Many repositories hold their weights in both formats, and one copy is enough.
        folder = snapshot("*.safetensors")
        return folder if any(folder.glob("*.safetensors")) else snapshot("*.bin")
    except Exception as error:  # The hub client's errors share no base but this.
        if pack:
            raise DownloadFailed(
                f"{repository} is not in the pack, and the network is not used while {PACK_VARIABLE} is set."
            ) from None
        raise DownloadFailed(
            f"Cannot fetch {repository} from huggingface.co ({type(error).__name__})."
        ) from None


def revision_of(repository: str) -> str | None:
    """Identifies what `pretrained` would give now, without fetching it. None if it would give nothing."""
    from huggingface_hub import model_info, try_to_load_from_cache

    pack = pack_in_use()
    if pack and pack.model(repository).is_dir():
        return files.hash_of_path(pack.model(repository))
    if not pack:
        with suppress(Exception):  # Without the hub, its client takes the copy that it has.
            return model_info(repository, timeout=_HUB_TIMEOUT_SECONDS).sha
    # The hub's cache keeps each snapshot in a folder that is named after its commit.
    config = try_to_load_from_cache(repository, "config.json")
    return Path(config).parent.name if isinstance(config, str) else None


def resnet_weights(model: str) -> Path:
    """Pretrained weights for torchvision's `resnet18` or `resnet50`."""
    if model not in _RESNET_WEIGHTS:
        raise unknown("pretrained model", model, _RESNET_WEIGHTS)
    repository, sha256 = _RESNET_WEIGHTS[model]
    target = cache_folder("downloads") / f"{model}.safetensors"
    with FileLock(f"{target}.lock"):
        if _has_checksum(target, sha256):
            return target
        pack = pack_in_use()
        if pack:
            fetched = pack.weights(model)
            if not _has_checksum(fetched, sha256):
                raise DownloadFailed(
                    f"The pack has no whole copy of {model}'s weights. "
                    f"You can put the model.safetensors of {repository} at {target}."
                )
        else:
            fetched = _weights_from_hub(repository, sha256, target)
        with writing_to(target.parent), written_whole(target, only_writer=True) as partial:
            shutil.copyfile(fetched, partial)
    return target


def _has_checksum(path: Path, sha256: str) -> bool:
    return path.exists() and files.hash_of_file(path) == sha256


def _weights_from_hub(repository: str, sha256: str, target: Path) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        fetched = Path(hf_hub_download(repository, "model.safetensors"))
        if not _has_checksum(fetched, sha256):
            # The copy in the hub's own cache may be damaged.
            fetched = Path(hf_hub_download(repository, "model.safetensors", force_download=True))
    except Exception as error:  # The hub client's errors share no base but this.
        raise DownloadFailed(
            f"Cannot fetch {repository} from huggingface.co ({type(error).__name__}). "
            f"You can put its model.safetensors at {target}."
        ) from None
    if not _has_checksum(fetched, sha256):
        raise DownloadFailed(f"{repository} does not have the checksum of the weights that were tested.")
    return fetched
