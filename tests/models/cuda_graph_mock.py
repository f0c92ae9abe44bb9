"""A CPU mock of CUDA graphs, which records operators and replays them in place."""

from contextlib import contextmanager, nullcontext

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only


class MockGraph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.buffers = [], []

    def __torch_dispatch__(self, operator, _types, arguments=(), keywords=None):
        if operator is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("operation not permitted when stream is capturing")
        result = operator(*arguments, **(keywords or {}))
        if not operator.is_view and operator is not torch.ops.aten._unsafe_view.default:
            call = arguments, keywords or {}, result
            detached_call = tree_map_only(torch.Tensor, lambda tensor: tensor.data, call)
            self.calls.append((operator, *detached_call))
            if not operator._schema.is_mutable:
                leaves = tree_leaves(detached_call[-1])
                outputs = (tensor for tensor in leaves if tensor is not None)
                self.buffers += [tensor for tensor in outputs if tensor.is_floating_point()]
        return result

    def replay(self):
        """Simulate worst-case memory reuse: a forward graph overwrites every buffer in its pool."""
        for graph in self.pool if self.is_forward else ():
            for buffer in graph.buffers:
                buffer.fill_(torch.nan)
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for operator, arguments, keywords, result in self.calls:
                outputs = tree_leaves(operator(*arguments, **keywords))
                for buffer, output in zip(tree_leaves(result), outputs, strict=True):
                    if buffer is not None:
                        buffer.copy_(output)


@contextmanager
def capture_graph(graph, pool, stream, capture_error_mode):
    with graph:
        yield
    graph.pool = pool
    graph.is_forward = not any("backward" in str(operator) for operator, *_ in graph.calls)
    pool.append(graph)


def install_mock(monkeypatch):
    replacements = {
        "CUDAGraph": MockGraph,
        "graph": capture_graph,
        "graph_pool_handle": list,
        "synchronize": lambda: None,
        "get_rng_state": lambda device: None,
        "set_rng_state": lambda state, device: None,
        "Stream": lambda device: None,
        "stream": lambda stream: nullcontext(),
    }
    for name, replacement in replacements.items():
        monkeypatch.setattr(torch.cuda, name, replacement)
    monkeypatch.setattr(torch._C, "_cuda_clearCublasWorkspaces", lambda: None, raising=False)
    monkeypatch.setattr("dapt.models.cuda_capture._reset_capture_state", lambda device, pool: None)
