"""Another connector, to put beside tierstore's: its loads are synchronous, and they all fail."""

from dataclasses import dataclass

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, KVConnectorMetadata


@dataclass
class Pages(KVConnectorMetadata):
    ids: set


class Faulty(KVConnectorBase_V1):
    _ids = frozenset()

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        return (request.kv_transfer_params or {}).get("faulty_tokens", 0), False

    def update_state_after_alloc(self, request, blocks, num_external_tokens):
        if num_external_tokens:
            self._ids |= {blocks.get_block_ids()[0][0]}

    def build_connector_meta(self, scheduler_output):
        ids, self._ids = self._ids, frozenset()
        return Pages(set(ids))

    def get_block_ids_with_load_errors(self):
        return self._get_connector_metadata().ids

    def _nothing(self, *_, **__):
        pass

    start_load_kv = wait_for_layer_load = save_kv_layer = wait_for_save = _nothing
