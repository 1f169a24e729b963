"""A CUDA graph's rules, on a CPU: record the kernels once, then run them again with no Python of the step's."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
# Each of these makes the host wait for the device, or copies from the host.
FORBIDDEN = {aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal, aten.is_nonzero, aten.lift_fresh}
FORBIDDEN.add(aten._grouped_mm)  # except on the newest GPUs


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.overwritten = [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert func.overloadpacket not in FORBIDDEN, f"{func} cannot be captured"
        if func._schema.is_mutable:
            self.overwritten.append((args[0], args[0].clone()))
        result = func(*args, **(kwargs or {}))
        self.calls.append((func, args, kwargs or {}, result))
        return result


def capture(step):
    with Recorder() as recorder:
        step()
    for tensor, before in reversed(recorder.overwritten):  # a capture runs nothing
        tensor.copy_(before)

    def replay():
        now = {}
        for func, args, kwargs, recorded in recorder.calls:
            args, kwargs = tree_map_only(torch.Tensor, lambda each: now.get(id(each), each), (args, kwargs))
            now.update(zip(map(id, tree_leaves(recorded)), tree_leaves(func(*args, **kwargs)), strict=True))

    return replay
