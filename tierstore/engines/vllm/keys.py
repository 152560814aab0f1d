"""The keys of a request's blocks.

vLLM's own block hashes will not do: they follow PYTHONHASHSEED and an adapter's path, and may be XXH3.
"""

import hashlib
from array import array

import numpy as np
from vllm.v1.core.kv_cache_utils import generate_lookahead_block_hash_extra_keys
from vllm.v1.request import Request

from tierstore.keys import KEY_BYTES


class RequestKeys:
    """A rolling hash of the salt, the tokens, and the images and embeddings among them, read every `unit` tokens.

    An EAGLE or MTP drafter's KV depends on the `lookahead` tokens after a block, so the block's key does too.
    """

    def __init__(self, request: Request, unit: int, lookahead: int) -> None:
        self._request, self._unit, self._lookahead = request, unit, lookahead
        self._rolling = hashlib.sha256(_framed(request.cache_salt or ""))
        self._keys = bytearray()
        self._media_at = 0

    def extend(self, tokens: int) -> None:
        request, unit, lookahead = self._request, self._unit, self._lookahead
        first = len(self._keys) // KEY_BYTES * unit
        ids = array("I", request.all_token_ids[first : tokens + lookahead])
        plain, extra = not request.mm_features and request.prompt_embeds is None, _framed([])
        for start in range(first, tokens - unit + 1, unit):
            if not plain:
                found, self._media_at = generate_lookahead_block_hash_extra_keys(
                    request, start, start + unit, start + unit + lookahead, self._media_at
                )
                extra = _framed([key for key in found or () if key[0] not in ("lora", "cache_salt")])
            self._rolling.update(ids[start - first : start - first + unit + lookahead].tobytes() + extra)
            self._keys += self._rolling.digest()

    def up_to(self, tokens: int, block_tokens: int) -> bytes:
        """For a cache group whose blocks have so many tokens."""
        self.extend(tokens)
        stride = block_tokens // self._unit
        keys = np.frombuffer(self._keys, np.uint8).reshape(-1, KEY_BYTES)
        return keys[stride - 1 : tokens // self._unit : stride].tobytes()


def _framed(value: object) -> bytes:
    text = ascii(value).encode()
    return len(text).to_bytes(8, "little") + text
