"""tierstore as a KV connector of vLLM."""


def register() -> None:
    """vLLM's plugin hook, which gives the connector its short name. Nothing is imported until that name is used."""
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    KVConnectorFactory.register_connector(
        "TierstoreConnector", "tierstore.engines.vllm.connector", "TierstoreConnector"
    )
