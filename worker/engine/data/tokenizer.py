"""Text to token ids and back, by bytes or with a Hugging Face tokenizer."""

import json
from collections.abc import Sequence
from hashlib import sha256
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from stagewatch.config import hub

BYTES = "bytes"
BYTES_END = 256
BYTES_END_TEXT = "<|endoftext|>"
_USUAL_ENDS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>")

Ids = Sequence[int] | NDArray[Any]


class Tokenizer(Protocol):
    size: int
    ending: list[int]
    """What follows each document."""
    identity: str
    """Changes whenever the ids of some text would."""

    def encode(self, texts: list[str]) -> Sequence[Ids]: ...

    def decode(self, ids: list[int]) -> str: ...


def open_tokenizer(name: str | None) -> Tokenizer:
    return ByteTokenizer() if name is None or name == BYTES else HubTokenizer(name)


class ByteTokenizer:
    def __init__(self) -> None:
        self.size = BYTES_END + 1
        self.ending = [BYTES_END]
        self.identity = BYTES

    def encode(self, texts: list[str]) -> Sequence[Ids]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]

    def decode(self, ids: list[int]) -> str:
        pieces = (
            BYTES_END_TEXT.encode() if value == BYTES_END else bytes([value]) for value in ids
        )
        return b"".join(pieces).decode(errors="replace")


class HubTokenizer:
    def __init__(self, name: str) -> None:
        self._tokenizer = hub.load_tokenizer(name)
        # A saved tokenizer keeps these settings, and would cut or pad every document.
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self.size: int = max(self._tokenizer.get_vocab().values()) + 1
        self.end_id = self._find_end(name)
        self.ending = list(self.encode(["\n\n"])[0]) if self.end_id is None else [self.end_id]
        self.identity = sha256(f"{self._tokenizer.to_str()}{self.ending}".encode()).hexdigest()

    def encode(self, texts: list[str]) -> Sequence[Ids]:
        encodings = self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        return [encoding.ids for encoding in encodings]

    def decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=False))

    def _find_end(self, name: str) -> int | None:
        """tokenizer.json does not say which token ends a text; the files beside it may."""
        declared = []
        for filename in ("tokenizer_config.json", "special_tokens_map.json"):
            path = hub.fetch(name, filename)
            token = json.loads(path.read_bytes()).get("eos_token") if path else None
            if token:
                declared.append(token["content"] if isinstance(token, dict) else token)
        ids = (self._tokenizer.token_to_id(token) for token in (*declared, *_USUAL_ENDS))
        return next((found for found in ids if found is not None), None)
