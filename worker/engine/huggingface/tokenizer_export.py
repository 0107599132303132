"""The tokenizer's part of an exported folder."""

import json
import shutil
from itertools import count
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from stagewatch.config.spec import TrainerSpec

from ..data.tokenizer import BYTES, BYTES_END, BYTES_END_TEXT, HubTokenizer
from .files import tokenizer_files


def write_tokenizer(trainer: TrainerSpec, folder: Path) -> dict[str, int | None]:
    """Returns the token ids for config.json. A text starts after the end of the one before."""
    name = trainer.data.tokenizer or BYTES
    end = None
    if name != BYTES:
        for filename, path in tokenizer_files(name).items():
            shutil.copyfile(path, folder / filename)
        end = HubTokenizer(name).end_id
    elif trainer.model.vocab_size == BYTES_END + 1:
        # With another size, `bytes` is only the default beside data that came tokenized.
        _write_byte_tokenizer(folder)
        end = BYTES_END
    return {"bos_token_id": end, "eos_token_id": end}


def _write_byte_tokenizer(folder: Path) -> None:
    """A byte-level BPE with no merges, in which each byte's id is its value."""
    # Byte-level tokenizers show a printable byte as itself, and the others from U+0100 on.
    alphabet, stand_ins = set(pre_tokenizers.ByteLevel.alphabet()), count(256)
    vocabulary = {
        chr(byte if chr(byte) in alphabet else next(stand_ins)): byte for byte in range(256)
    }
    tokenizer = Tokenizer(models.BPE(vocabulary, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([BYTES_END_TEXT])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": BYTES_END_TEXT,
        "eos_token": BYTES_END_TEXT,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config, indent=2) + "\n")
