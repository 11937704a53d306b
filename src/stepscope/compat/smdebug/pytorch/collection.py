"""PyTorch's collections."""

from __future__ import annotations

import functools
from typing import Any

from stepscope.compat.smdebug.core import collection, collection_manager
from stepscope.compat.smdebug.core.collection import CollectionKeys

__all__ = ["Collection", "CollectionKeys", "CollectionManager"]


class Collection(collection.Collection):
    @functools.cached_property
    def modules(self) -> dict[Any, tuple[bool, bool]]:
        return {}

    def add_module_tensors(self, module: Any, inputs: bool = False, outputs: bool = True) -> None:
        """The module's name is known only once its model is registered, so it is looked up at the first step."""
        self.modules[module] = inputs, outputs


class CollectionManager(collection_manager.CollectionManager):
    _kind = Collection
    _built_in = collection_manager.NETWORK_COLLECTIONS
