"""The tokens that name a history's blocks.

Every key is chained from a history's first token. Its lowest bit says whether the caller gave
tokens, so a history with tokens never shares a key with one without.
"""

import hashlib
import secrets

import numpy as np
from numpy.typing import NDArray

import reckv


def _first_token(value: int, domain: int, salt: bytes = b"") -> int:
    digest = hashlib.blake2b((value % 2**64).to_bytes(8, "little") + salt, digest_size=8).digest()
    return int.from_bytes(digest, "little") & ~1 | domain


def of_user(user: int, length: int) -> NDArray[np.uint64]:
    tokens = np.full(length, user % 2**64, np.uint64)
    tokens[:1] = _first_token(user, 1)
    return tokens


def of_tokens(given: NDArray[np.uint64], salt: bytes = b"") -> NDArray[np.uint64]:
    """`salt` stands for whatever else the history's K and V depend on."""
    tokens = given.copy()
    if len(tokens):
        tokens[0] = _first_token(int(given[0]), 0, salt)
    return tokens


def unmatched(history: reckv.History) -> reckv.History:
    """A history of the same length that matches no block."""
    return history._replace(tokens=of_user(secrets.randbits(64), np.size(history.tokens)))
