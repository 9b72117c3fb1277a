"""An engine of a published model's size on fake CUDA tensors, which have a shape and no values.

Triton's launches are noted and not run. What reaches the host is all the token of one letter.
"""

from collections import Counter
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch
import transformers
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.jit import KernelInterface

from tests.support.shapes import describe_shape
from warmroute_workers.config import EngineConfig
from warmroute_workers.engine import device as devices
from warmroute_workers.engine.gpu import attention_check, support
from warmroute_workers.loading import load_engine

GPU = torch.device("cuda", 0)
LETTER_A = 66
H100 = {"multi_processor_count": 132, "shared_memory_per_block_optin": 227 * 2**10}
SMALL_GPU = {"multi_processor_count": 80, "shared_memory_per_block_optin": 99 * 2**10}
_ALLOCATIONS = ("empty", "new_empty", "empty_like", "empty_strided", "_unsafe_view", "device", "detach", "lift_fresh")


class _WithoutCuda(TorchFunctionMode):
    """Gets around the two things for which even a fake tensor needs a CUDA build of torch."""

    GUARDED = ("__getitem__", "__setitem__", "contiguous", "copy_")

    def __init__(self, fake):
        super().__init__()
        self.pinned_addresses = set()
        self._fake = fake

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if kwargs.pop("pin_memory", False):
            result = function(*args, **kwargs)
            self.pinned_addresses.add(result.data_ptr())
            return result
        if function.__name__ not in self.GUARDED or not isinstance(args[0], FakeTensor):
            return function(*args, **kwargs)
        indices = args[1] if args[1:] and isinstance(args[1], tuple) else args[1:2]
        assert not any(isinstance(index, list) for index in indices), "a list as an index is a copy up, and a wait"
        with _reporting_meta(self._fake, True):  # These first select their tensor's device.
            return function(*args, **kwargs)


@contextmanager
def _reporting_meta(fake, is_meta):
    before, fake.in_kernel_invocation = fake.in_kernel_invocation, is_meta
    try:
        yield
    finally:
        fake.in_kernel_invocation = before


class FakeGpu(TorchDispatchMode):
    """Counts "operations", "copies up", "copies down" and "waits". The host's own tensors stay real."""

    def __init__(self, monkeypatch, properties=H100):
        super().__init__()
        self.counts, self.launches = Counter(), []
        self._monkeypatch = monkeypatch
        self._fake = FakeTensorMode(allow_non_fake_inputs=True)
        self._functions = _WithoutCuda(self._fake)

        def wait(*_):
            self.counts["waits"] += 1

        stream = SimpleNamespace(record_event=lambda: SimpleNamespace(synchronize=wait))
        for owner, name, value in (
            (torch.cuda, "_lazy_init", lambda: None),
            (torch.cuda, "get_device_capability", lambda _: (9, 0)),
            (torch.cuda, "get_device_properties", lambda _: SimpleNamespace(**properties)),
            (torch.cuda, "current_stream", lambda _: stream),
            (torch.cuda, "synchronize", wait),
            (devices, "choose_device", lambda _: GPU),
            (devices, "selected", lambda _: nullcontext()),
            (devices, "free_bytes", lambda _: 80 * 2**30),
            (support, "_KERNEL_DEVICES", ("cuda",)),
            (attention_check, "_largest_difference", lambda *_: 0),
            (KernelInterface, "__getitem__", lambda kernel, _: lambda *a, **k: self._launch(kernel, a, k)),
        ):
            monkeypatch.setattr(owner, name, value)

    def __enter__(self):
        self._functions.__enter__()
        return super().__enter__()

    def __exit__(self, *error):
        super().__exit__(*error)
        self._functions.__exit__(*error)
        support.chip_of.cache_clear()
        support._can_launch.cache_clear()

    def load(self, folder, shape, dtype="bfloat16", cache_tokens=2**16, adapters=(), **settings):
        config = describe_shape(folder, shape, **settings)
        (folder / "model.safetensors").touch()

        def make(_, *, dtype, attn_implementation, **loading):
            self.loading = loading
            with torch.device("meta"):
                model = transformers.AutoModelForCausalLM.from_config(
                    config, dtype=dtype, attn_implementation=attn_implementation
                )
            for module in model.modules():
                for name, tensor in list(module.named_parameters(recurse=False)):
                    setattr(module, name, torch.nn.Parameter(torch.empty_like(tensor, device=GPU), False))
                for name, tensor in list(module.named_buffers(recurse=False)):
                    setattr(module, name, torch.empty_like(tensor, device=GPU))
            return model, {"missing_keys": []}

        self._monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", make)
        return load_engine(EngineConfig(str(folder), dtype=dtype, cache_tokens=cache_tokens, adapters=adapters)).core

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, operation.overloadpacket.__name__
        if name == "device" and self._fake.in_kernel_invocation:
            return torch.device("meta")
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        target = kwargs.get("device") and kwargs["device"].type
        if target != "cuda" and not any(isinstance(tensor, FakeTensor) for tensor in tensors):
            return operation(*args, **kwargs)
        if target == "cpu":
            self.counts.update(["copies down"] if kwargs.get("non_blocking") else ["copies down", "waits"])
            return torch.full(args[0].shape, LETTER_A, dtype=kwargs.get("dtype", args[0].dtype))
        on_host = [t for t in tensors if not isinstance(t, FakeTensor) and not t.is_meta and t.dim()]
        for tensor in on_host:
            is_queued = (
                name == "copy_" and args[2:] == (True,) and tensor.data_ptr() in self._functions.pinned_addresses
            )
            self.counts.update(["copies up"] if is_queued else ["copies up", "waits"])
        if not operation.is_view and name not in _ALLOCATIONS:
            self.counts["operations"] += 1
        with _reporting_meta(self._fake, False), self._fake:  # Asking for a value raises.
            return operation(*args, **kwargs)

    def _launch(self, kernel, args, kwargs):
        self.counts["operations"] += 1
        self.launches.append((kernel, args, kwargs))
