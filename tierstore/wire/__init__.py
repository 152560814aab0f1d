"""The wire contract. `make stubs` generates the tierstore_pb2 modules from proto/tierstore.proto."""
