"""What the scheduler's side knows of one request."""

from concurrent.futures import Future
from dataclasses import asdict, dataclass
from typing import Any

from vllm.v1.request import Request

from tierstore.client.results import Usage
from tierstore.engines.vllm.asks import Ask
from tierstore.engines.vllm.errands import Errand
from tierstore.engines.vllm.finder import Match, Shortfall
from tierstore.engines.vllm.keys import RequestKeys


@dataclass
class Track:
    request: Request
    keys: RequestKeys
    ask: Ask
    error: str | None  # What was wrong with the ask
    errand: tuple[Errand, Future[dict[str, Any]], float] | None = None  # With its reply, and until when that is awaited
    announced: bool = False
    lookup: Future[Match] | None = None
    local: int = 0  # The engine's own hit, at the last lookup
    asked: float = 0  # When that lookup began
    passed_over: float | None = None  # Since when the request has waited for a lookup
    loading: int | None = None  # Where the load under way ends, as far as the workers have said
    running: bool = False  # Whether a step has had it since it last got its pages
    saved: int = 0
    unproven: int = 0  # Nothing is saved until it has more tokens than this
    prefill: tuple[float, int, int] | None = None  # When it began, with how many tokens to compute, of how many
    read: int | None = None  # The tokens that were cached anywhere when it first ran
    written: int = 0  # Where its saves have reached
    miss: Shortfall | None = None

    @property
    def match(self) -> Match:
        return self.lookup.result() if self.lookup and self.lookup.done() else Match(None)

    @property
    def errand_reply(self) -> dict[str, Any]:
        if not self.errand:
            return {}
        return self.errand[1].result() if self.errand[1].done() else {"pending": True}

    def result(self) -> dict[str, Any]:
        """Its part of the response."""
        prompt = self.request.num_prompt_tokens
        read = min(self.read or 0, prompt)
        written = max(0, min(self.written, prompt) - read)
        usage = Usage(read, written, prompt - read - written)
        return {
            "usage": usage.as_provider(self.ask.provider) if self.ask.provider else asdict(usage),
            "miss": self.miss and asdict(self.miss),
            **({"error": self.error} if self.error else self.errand_reply),
        }
