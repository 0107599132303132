"""Finds, and if need be downloads, the files of a model or tokenizer. Needs no torch."""

from pathlib import Path

from stagewatch.config import hub
from stagewatch.errors import StagewatchError

from ..data.tokenizer import BYTES

WEIGHTS_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
_TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "vocab.json",
    "merges.txt",
    "tokenizer.model",
)


def tokenizer_files(name: str | None) -> list[Path]:
    if name is None or name == BYTES:
        return []
    return [path for filename in _TOKENIZER_FILES if (path := hub.fetch(name, filename))]


def weight_files(name: str) -> list[Path]:
    if single := hub.fetch(name, WEIGHTS_FILE):
        return [single]
    if not hub.fetch(name, INDEX_FILE):
        raise StagewatchError(
            f"pretrained model {name} has no {WEIGHTS_FILE} and no {INDEX_FILE}; if its weights "
            "are in pytorch_model.bin, load it with transformers and call save_pretrained"
        )
    shards = []
    for filename in sorted(set(hub.read_json(name, INDEX_FILE)["weight_map"].values())):
        shard = hub.fetch(name, filename)
        if shard is None:
            raise StagewatchError(
                f"pretrained model {name} lacks {filename}, which {INDEX_FILE} names; copy it again"
            )
        shards.append(shard)
    return shards
