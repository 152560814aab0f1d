"""tierstore as a storage back end of SGLang's hierarchical cache, HiCache. docs/sglang.md says how to attach it."""

from tierstore.engines.sglang.backend import TierstoreStorage

__all__ = ["TierstoreStorage"]
