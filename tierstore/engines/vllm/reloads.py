"""Notices `reload_weights`, of which vLLM tells no connector."""

import logging
from collections.abc import Iterable

import torch
from vllm.config import VllmConfig
from vllm.model_executor.model_loader.reload.types import WeightReloadValidator

from tierstore.engines.vllm.identity import Scope

log = logging.getLogger("tierstore")


class Reloads(torch.nn.Module, WeightReloadValidator):
    """An empty module among the model's own, which vLLM asks before it writes any weight.

    Only an external reset gives the new weights a namespace. It may come just before the reload, if no step is between.
    """

    def __init__(self, config: VllmConfig, layers: Iterable[str]) -> None:
        super().__init__()
        self.resets = self._resets_needed = 0  # The first is the scheduler's count, as of the last step.
        for name in layers:
            if layer := config.compilation_config.static_forward_context.get(name):
                layer.add_module("tierstore_reloads", self)

    def validate_weight_reload(self) -> None:
        self._resets_needed = self.resets + 1
        log.warning("tierstore: the weights are being reloaded, and are cached only after an external reset")

    def outdate(self, scope: Scope) -> bool:
        return scope.resets < self._resets_needed
