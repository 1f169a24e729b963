"""Counting the bytes that live tensors hold, as a GPU's allocator would."""

import gc
import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


def storage_bytes(tensors):
    """Memory that several of them share counts once."""
    storages = (tensor.untyped_storage() for tensor in tensors)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


class LiveBytes(TorchDispatchMode):
    """Follows the tensors that exist when it is entered, and each operation's results until they are freed."""

    def __init__(self):
        super().__init__()
        self.now, self.peak, self._sizes = 0, 0, {}

    def __enter__(self):
        gc.collect()
        for each in gc.get_objects():
            if issubclass(type(each), torch.Tensor):
                self._follow(each)
        return super().__enter__()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        for each in tree_leaves(result):
            if isinstance(each, torch.Tensor):
                self._follow(each)
        self.peak = max(self.peak, self.now)
        return result

    def take_peak(self):
        """The most since the last call."""
        peak, self.peak = self.peak, self.now
        return peak

    def _follow(self, tensor):
        if tensor.is_meta:
            return
        storage = tensor.untyped_storage()
        if id(storage) not in self._sizes:
            weakref.finalize(storage, self._resize, id(storage), None)
        self._resize(id(storage), storage.nbytes())

    def _resize(self, key, size):
        self.now += (size or 0) - self._sizes.pop(key, 0)
        if size is not None:
            self._sizes[key] = size
