"""What does a model's config.json say of its size?

`model_config` reads only that file, from a folder or from huggingface.co. It is all that `dsrepro memory`
needs to build the model at its real size. The config may be a stranger's, so it is limited in size and
stripped of what runs code.
"""

import json
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from dsrepro.system.errors import BadInput, DownloadFailed

Model = str | PathLike[str] | Mapping[str, Any]
"""A name on huggingface.co, a config.json or its folder, or the config itself."""
_MOST_CONFIG_BYTES = 4_000_000
_MOST_LAYERS = 1000
# These keys of a config would have transformers fetch and run code, or they say nothing of sizes.
_DROPPED_KEYS = ("auto_map", "custom_pipelines", "_name_or_path", "transformers_version")
_DROPPED_ENDINGS = ("attn_implementation", "attn_implementation_internal", "experts_implementation")
_DTYPE_KEYS = ("dtype", "torch_dtype")
_PRECISIONS = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}


def model_config(model: Model) -> dict[str, Any]:
    """The model's config.json, without the keys that would have transformers fetch and run code."""
    name = "The model's config" if isinstance(model, Mapping) else f"The config of {model!s:.200}"
    try:
        text = json.dumps(dict(model)) if isinstance(model, Mapping) else _read_config(model, name)
        config = json.loads(text, object_hook=_without_code)
    except (ValueError, TypeError, RecursionError) as error:
        raise BadInput(f"{name} is not JSON: {error!s:.200}.") from None
    if not isinstance(config, dict) or not isinstance(config.get("model_type"), str):
        raise BadInput(f"{name} has no model_type, so it is not one that transformers wrote.")
    if max(_layer_counts(config), default=0) > _MOST_LAYERS:
        raise BadInput(f"{name} has more than {_MOST_LAYERS} layers, which is the limit.")
    return config


def width_of(config: Mapping[str, Any]) -> int | None:
    """The hidden size, under any of the names that config.json files have for it."""
    # A vision-language model keeps its language model's sizes in a section of their own.
    section = config.get("text_config") or config
    widths = [section.get(name) for name in ("hidden_size", "n_embd", "d_model", "n_embed")]
    widths.append(max(section.get("hidden_sizes") or [0]))
    return next((width for width in widths if type(width) is int and width > 0), None)


def precision_of(config: Mapping[str, Any]) -> str | None:
    """The precision in which the model's weights are saved, if its config says."""
    for section in (config, config.get("text_config")):
        if not isinstance(section, dict):
            continue
        for key in _DTYPE_KEYS:
            dtype = str(section.get(key))
            if dtype in _PRECISIONS:
                return _PRECISIONS[dtype]
    return None


def config_without_dtypes(config: Mapping[str, Any]) -> dict[str, Any]:
    """The config without what the run decides: each part's dtype, and how the weights are quantized."""
    return {
        key: config_without_dtypes(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key not in (*_DTYPE_KEYS, "quantization_config")
    }


def _read_config(model: str | PathLike[str], name: str) -> bytes:
    path = Path(model).expanduser()
    try:
        # What neither exists here nor looks like a path is taken for a name on the hub.
        if not path.exists() and isinstance(model, str) and not model.startswith((".", "/", "~")):
            path = _config_from_hub(model)
        if path.is_dir():
            path = path / "config.json"
        with path.open("rb") as file:
            content = file.read(_MOST_CONFIG_BYTES + 1)
    except OSError as error:
        raise BadInput(f"{name} cannot be read: {error.strerror}. Give a folder with config.json.") from None
    if len(content) > _MOST_CONFIG_BYTES:
        raise BadInput(f"{name} is larger than {_MOST_CONFIG_BYTES // 10**6} MB, which is the limit.")
    return content


def _config_from_hub(repository: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repository, "config.json"))
    except Exception as error:  # The hub client's errors share no base but this.
        raise DownloadFailed(
            f"{repository:.200} is no folder here, and its config.json cannot be fetched from huggingface.co "
            f"({type(error).__name__}). You can save that one file in a folder, and give the folder."
        ) from None


def _without_code(section: dict[str, Any]) -> dict[str, Any]:
    return {
        key: value
        for key, value in section.items()
        if not (key in _DROPPED_KEYS or key.endswith(_DROPPED_ENDINGS))
    }


def _layer_counts(section: dict[str, Any]) -> list[int]:
    """Every number of layers that the config states, under any name and in any of its sections."""
    counts = []
    for key, value in section.items():
        if isinstance(value, dict):
            counts += _layer_counts(value)
        elif key.endswith(("layer", "layers")) and type(value) is int:
            counts.append(value)
    return counts
