"""Checkpoints on the Hugging Face Hub."""

import functools
import re

from jaxres import files
from jaxres.errors import JaxresError, brief
from jaxres.formats import detect
from jaxres.formats.common import shards

_ID = re.compile(r"(?:hf[_-]hub:|hf:)?(\w[\w.-]*/\w[\w.-]*)(?:@([\w./-]+))?")
_FILE_ENDING = re.compile(
    r"\.(safetensors|pt|pth|pth\.tar|th|bin|pkl|ckpt|pb|h5|hdf5|keras|onnx|npz|caffemodel|msgpack|index\.json)$"
)
_WEIGHT_NAMES = (*detect.WEIGHT_NAMES, "pytorch_model.bin" + shards.INDEX)
_IMAGENET_NAMES = "microsoft/resnet-50"
_TIMEOUT_SECONDS = 15


def is_id(text: str) -> bool:
    """Whether text has the form `owner/name` or `owner/name@revision`, and does not name a file."""
    return bool(_ID.fullmatch(text)) and not _FILE_ENDING.search(text.lower())


def download(text: str) -> files.Path:
    """The local path of a model's weights, with its config files beside it. A whole cached copy is used."""
    import huggingface_hub

    match = _ID.fullmatch(text)
    assert match
    repo, revision = match.groups()
    weights = next(filter(_is_whole, (_cached(repo, name, revision) for name in _WEIGHT_NAMES)), None)
    config, processor = (_cached(repo, name, revision) for name in detect.SIDECARS.values())
    if weights and config and (processor or "architecture" in files.read_json(config)):
        return weights
    try:
        info = huggingface_hub.model_info(repo, revision=revision, timeout=_TIMEOUT_SECONDS)
        present = [sibling.rfilename for sibling in info.siblings or ()]
        name = next((name for name in _WEIGHT_NAMES if name in present), None)
        if name is None:
            raise JaxresError(
                f"The hub's {repo} has no {' or '.join(detect.WEIGHT_NAMES)}. "
                "Download its checkpoint and give that file's path."
            )
        names = [*(sidecar for sidecar in detect.SIDECARS.values() if sidecar in present), name]
        fetch = functools.partial(huggingface_hub.hf_hub_download, repo, revision=revision)
        found = files.Path([fetch(name) for name in names][-1])
        for shard in _shards(found):
            if shard not in present:
                raise JaxresError(f"The hub's {repo} lacks its shard {shard}. Use another revision.")
            fetch(shard)
        return found
    except JaxresError:
        raise
    except Exception as error:  # The HTTP library, and with it the errors, differ between the hub's versions.
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status in (401, 403, 404) or isinstance(error, huggingface_hub.errors.HFValidationError):
            raise JaxresError(
                f"'{text}' is not a local file or folder, and the Hugging Face Hub has no such model or does "
                "not give it to you. Check the spelling (an id looks like timm/resnet50.a1_in1k); "
                "for a private model, run `hf auth login`."
            ) from error
        if weights and config:
            return weights
        raise JaxresError(
            f"'{text}' is not a local file or folder or a cached model, and the Hugging Face Hub cannot be "
            f"reached ({brief(error)}). Check the network, or download the model elsewhere and give its folder."
        ) from error


@functools.cache
def imagenet_names() -> list[str] | None:
    """ImageNet's 1,000 class names, which timm's configs leave out; None if they cannot be had now."""
    import huggingface_hub

    try:
        config = _cached(_IMAGENET_NAMES, "config.json", None)
        if not config:
            # Without a network this fails at once, where a download would retry for minutes.
            huggingface_hub.model_info(_IMAGENET_NAMES, timeout=_TIMEOUT_SECONDS)
            config = files.Path(huggingface_hub.hf_hub_download(_IMAGENET_NAMES, "config.json"))
        labels = files.read_json(config)["id2label"]
        return [labels[str(index)] for index in range(1000)]
    except Exception:  # The model works without names, and the caller says that it has none.
        return None


def _shards(weights: files.Path) -> list[str]:
    return shards.names(weights) if weights.name.endswith(shards.INDEX) else []


def _is_whole(weights: files.Path | None) -> bool:
    return weights is not None and all((weights.parent / name).exists() for name in _shards(weights))


def _cached(repo: str, name: str, revision: str | None) -> files.Path | None:
    import huggingface_hub

    try:
        found = huggingface_hub.try_to_load_from_cache(repo, name, revision=revision)
    except huggingface_hub.errors.HFValidationError:
        return None
    return files.Path(found) if isinstance(found, str) else None
