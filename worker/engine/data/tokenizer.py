"""Text to token ids and back, by bytes or with a Hugging Face tokenizer."""

from collections.abc import Iterator, Sequence
from hashlib import sha256
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from stagewatch.config import hub
from stagewatch.config.architecture import BYTES_VOCAB_SIZE

BYTES = "bytes"
BYTES_END = BYTES_VOCAB_SIZE - 1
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
        self.size = BYTES_VOCAB_SIZE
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
        ends = map(self._tokenizer.token_to_id, _end_tokens(name))
        self.end_id: int | None = next((end for end in ends if end is not None), None)
        self.ending = list(self.encode(["\n\n"])[0]) if self.end_id is None else [self.end_id]
        self.identity = sha256(f"{self._tokenizer.to_str()}{self.ending}".encode()).hexdigest()

    def encode(self, texts: list[str]) -> Sequence[Ids]:
        encodings = self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        return [encoding.ids for encoding in encodings]

    def decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=False))


def _end_tokens(name: str) -> Iterator[str]:
    """tokenizer.json does not say which token ends a text. Lazy, since a look may ask the hub."""
    yield from _declared_end(name, "tokenizer_config.json")
    yield from _USUAL_ENDS
    yield from _declared_end(name, "special_tokens_map.json")


def _declared_end(name: str, filename: str) -> Iterator[str]:
    if Path(name).is_file() or not hub.fetch(name, filename):
        return
    if token := hub.read_json(name, filename).get("eos_token"):
        yield token["content"] if isinstance(token, dict) else token
