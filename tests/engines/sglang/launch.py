"""`sglang.launch_server` on a CPU, with PyTorch in place of the CUDA copies between the device and the host pool.

Each of SGLang's processes imports this module again, and so has the same stand-ins.
"""

from tests.engines.sglang.cpu import Done, l2_transfer

# isort: split

import sys
from unittest.mock import MagicMock

from sglang.launch_server import load_plugins, prepare_server_args, run_server

for unused in ("sglang.srt.multimodal.exact_gpu_image_preprocess", "vllm._custom_ops"):
    sys.modules[unused] = MagicMock()


def _sides(transfer):
    """K and V of each layer, on the host and on the device, a row for each token."""
    pool = transfer.host_pool
    assert pool.layout in ("layer_first", "page_first"), pool.layout
    return zip(pool.k_data_refs + pool.v_data_refs, [*pool.device_k_buffers, *pool.device_v_buffers], strict=True)


def to_host(self, transfers, after_stream=None):
    for transfer in transfers:
        for host, device in _sides(transfer):
            host[transfer.host_indices] = device[transfer.device_indices]
    return l2_transfer.TransferCompletion(Done(), Done(), False)


def to_device(self, transfers, *, transfer_layer_id_max, start_event=None, on_layer_done=None):
    for transfer in transfers:
        for host, device in _sides(transfer):
            device[transfer.device_indices] = host[transfer.host_indices]
    for layer in range(transfer_layer_id_max if on_layer_done else 0):
        on_layer_done(layer)
    return l2_transfer.TransferCompletion(Done(), Done(), False)


l2_transfer.L2TransferEngine.submit_device_to_host = to_host
l2_transfer.L2TransferEngine.submit_host_to_device = to_device

if __name__ == "__main__":
    load_plugins()
    run_server(prepare_server_args(sys.argv[1:]))
