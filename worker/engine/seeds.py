"""Seeds derived from what they are for, so that no generator's state is ever stored."""

import hashlib


def derive_seed(*purpose: int | str) -> int:
    digest = hashlib.blake2b(repr(purpose).encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1
