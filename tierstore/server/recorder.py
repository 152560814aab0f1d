"""Keeps the latest requests for `tierstore record`, only while someone is collecting them."""

import hashlib
import secrets
import threading
import time
from collections import deque

from tierstore.core.prompt import Prompt
from tierstore.wire import tierstore_pb2 as pb

_LISTEN_SECONDS = 10.0
_KEPT_BLOCKS = 1 << 21
_REPLY_BLOCKS = 1 << 17
_REQUEST_BLOCKS = 16  # What a request counts as beside its keys


class Recorder:
    """`_lock` guards the queue, whose first request has the number `_first`."""

    def __init__(self, boot_id: str) -> None:
        self._boot_id, self._secret = boot_id, secrets.token_bytes(32)
        self._queue: deque[Prompt] = deque()
        self._first, self._blocks, self._until = 1, 0, 0.0
        self._lock = threading.Lock()

    def add(self, prompt: Prompt) -> None:
        if self._until:
            with self._lock:
                self._queue.append(prompt)
                self._blocks += len(prompt.keys) + _REQUEST_BLOCKS
                if time.monotonic() > self._until:
                    self._until = 0
                while self._blocks > (_KEPT_BLOCKS if self._until else 0):
                    self._blocks -= len(self._queue.popleft().keys) + _REQUEST_BLOCKS
                    self._first += 1

    def since(self, request: pb.RecordRequest) -> pb.RecordReply:
        with self._lock:
            self._until, end = time.monotonic() + _LISTEN_SECONDS, self._first + len(self._queue)
            asked = min(request.cursor or end, end)
            first = max(asked, self._first)
            prompts = list(self._queue)[first - self._first :]
        reply, blocks = pb.RecordReply(lost=first - asked, boot_id=self._boot_id), 0
        for prompt in prompts:
            reply.requests.append(self._disguised(prompt))
            if (blocks := blocks + len(prompt.keys) + _REQUEST_BLOCKS) > _REPLY_BLOCKS:
                break
        reply.cursor = first + len(reply.requests)
        return reply

    def _disguised(self, prompt: Prompt) -> pb.Recorded:
        """A key would let whoever has the trace test a guess at a prompt."""
        namespace = prompt.owner.namespace
        secret = self._secret + namespace.id
        digests = (hashlib.blake2b(key, key=secret, digest_size=8).digest() for key in map(bytes, prompt.keys))
        return pb.Recorded(
            seconds=prompt.time / 1e6,
            prompt_tokens=prompt.tokens,
            block_tokens=namespace.block_tokens,
            block_bytes=namespace.block_bytes,
            ids=[int.from_bytes(digest) >> 1 for digest in digests],
        )
