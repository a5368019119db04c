"""A simulated GPU. It counts waits and operations, and says nothing about speed.

Inside `simulated_gpu()`, every tensor really lives on the CPU. Those whose memory was moved to
or made on "cuda" say so, and refuse to mix with the others. DALI runs the graph that a GPU gets,
with CPU operators. The machine has two CUDA devices, each with a random generator, of which one
is used; or it has Apple's, which lacks float64. Autocast, the order of work in streams, nvJPEG
and NCCL are not simulated.
"""

import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from unittest.mock import Mock, patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from imgtoolkit.data.loading import dali, loader

CPU = torch.device("cpu")
# Their result, or its shape, depends on values, so the program waits for the device.
READ_VALUES = {"_local_scalar_dense", "equal", "nonzero", "_unique2", "masked_select", "bincount"}


def tensors_in(value):
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []


def place_of(tensor):
    """One of "gpu", "pinned" and None. Views share it, since it is noted on the storage."""
    with torch._C.DisableTorchFunction():
        return getattr(tensor.untyped_storage(), "place", None)


def put(tensor, place):
    with torch._C.DisableTorchFunction():
        tensor.untyped_storage().place = place
    return tensor


def caller():
    """The innermost function of the toolkit that is running."""
    frame = sys._getframe()
    while frame and not frame.f_globals.get("__name__", "").startswith("imgtoolkit."):
        frame = frame.f_back
    return f"{Path(frame.f_code.co_filename).stem}.{frame.f_code.co_name}" if frame else "outside"


def launches(operation, arguments):
    """Nothing for a view. A foreach operation falls back on a loop if its lists are unlike."""
    if operation.is_view or operation.namespace != "aten":
        return 0
    if not operation.__name__.startswith("_foreach"):
        return 1

    def layout(x):
        return [(size, step) for size, step in zip(x.shape, x.stride(), strict=True) if size > 1]

    lists = [own for own in arguments if isinstance(own, list) and tensors_in(own)]
    alike = all([*map(layout, own)] == [*map(layout, lists[0])] for own in lists)
    one_type = len({x.dtype for x in tensors_in(lists)}) == 1 or "copy" in operation.__name__
    return 1 if alike and one_type else len(lists[0])


@contextmanager
def drawing_from(generator):
    host = torch.get_rng_state()
    torch.set_rng_state(generator.get_state())
    try:
        yield
    finally:
        generator.set_state(torch.get_rng_state())
        torch.set_rng_state(host)


class Operations(TorchDispatchMode):
    """Counts the operations on tensors that are `on_gpu`, and puts their results there too."""

    def __init__(self, counts, on_gpu=lambda tensor: place_of(tensor) == "gpu"):
        super().__init__()
        self.counts, self.on_gpu = counts, on_gpu

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        given, name = tensors_in([arguments, *(keywords or {}).values()]), operation._opname
        draws = torch.Tag.nondeterministic_seeded in operation.tags and any(map(self.on_gpu, given))
        with drawing_from(self.counts.generator) if draws else nullcontext():
            result = operation(*arguments, **keywords or {})
        if any(map(self.on_gpu, given)):
            on_host = [x for x in given if x.ndim and not self.on_gpu(x)]
            if on_host and not name.startswith(("copy_", "index")):
                raise RuntimeError(f"{operation} mixes the GPU and the CPU in {caller()}")
            masked = name.startswith("index") and any(x.dtype == torch.bool for x in given[1:])
            if on_host or masked or name in READ_VALUES:
                self.counts.waits[caller()] += 1
            self.counts.operations[caller()] += launches(operation, arguments)
            for x in [] if name == "copy_" else tensors_in(result):
                self.counts.put(x, "gpu")
        return result


class Devices(TorchFunctionMode):
    """Answers where a tensor is, and moves it."""

    def __init__(self, counts):
        super().__init__()
        self.counts = counts

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        keywords, name = dict(keywords or {}), getattr(function, "__name__", "")
        if name == "__get__":
            name = getattr(function.__self__, "__name__", "")
        own = arguments[0] if arguments and isinstance(arguments[0], Tensor) else None
        on_gpu = own is not None and place_of(own) == "gpu"
        if on_gpu and name in ("device", "is_cuda", "is_cpu"):
            gpu = self.counts.device
            return {"device": gpu, "is_cuda": gpu.type == "cuda", "is_cpu": False}[name]
        if on_gpu and name in ("numpy", "pin_memory"):
            raise TypeError(f"{name} needs a CPU tensor, in {caller()}")
        if name == "pin_memory":
            self.counts.contexts |= set() if self.counts.contexts else {self.counts.current.index}
            return put(own.clone(), "pinned")
        if name in ("to", "cpu") and own is not None:
            return self.moved(own, arguments[1:] if name == "to" else [CPU], keywords)
        if on_gpu and name == "tolist":
            self.counts.waits[caller()] += 1
        if keywords.get("device") is None:
            return function(*arguments, **keywords)
        to_gpu = self.counts.is_gpu(keywords["device"])
        result = function(*arguments, **keywords | {"device": CPU} if to_gpu else keywords)
        if to_gpu and name in ("tensor", "as_tensor"):
            self.counts.waits[caller()] += 1
        place = "gpu" if to_gpu else None
        return self.counts.put(result, place) if isinstance(result, Tensor) else result

    def moved(self, tensor, arguments, keywords):
        copy, source = keywords.pop("copy", False), place_of(tensor)
        if arguments and isinstance(like := arguments[0], Tensor):
            device = self.counts.device if place_of(like) == "gpu" else CPU
            arguments = [device, like.dtype, *arguments[1:]]
        device, dtype, non_blocking, layout = torch._C._nn._parse_to(*arguments, **keywords)
        to_gpu = source == "gpu" if device is None else self.counts.is_gpu(device)
        crosses = to_gpu != (source == "gpu")
        options = {"dtype": dtype, "memory_format": layout or torch.preserve_format}
        result = tensor.to(**options, copy=copy or crosses)
        if crosses and non_blocking and not to_gpu:
            raise RuntimeError(f"{caller()} could read a tensor before it has left the GPU")
        if crosses and not (non_blocking and source == "pinned"):
            self.counts.waits[caller()] += 1
        return self.counts.put(result, "gpu" if to_gpu else None) if crosses else result


class Current(threading.local):
    index = 0  # each thread starts on GPU 0


class Counts:
    """Waits and operations by the function that caused them, and the pipelines that were built.

    `contexts` are the numbers of the CUDA devices on which the program has taken memory.
    """

    def __init__(self, device="cuda:0"):
        self.device, self.current, self.contexts = torch.device(device), Current(), set()
        self.generators = (torch.Generator(), torch.Generator())
        self.generator = self.generators[self.device.index or 0]
        self.clear()

    def clear(self):
        self.waits, self.operations, self.pipelines, self.handed_over = Counter(), Counter(), 0, []

    def is_gpu(self, device):
        device = torch.device(device)
        if device.type == "cuda":
            self.contexts.add(self.current.index if device.index is None else device.index)
        return device.type in ("cuda", "mps")

    def set_device(self, device):
        self.current.index = device if isinstance(device, int) else device.index
        self.contexts.add(self.current.index)

    def put(self, tensor, place):
        if place == "gpu" and self.device.type == "mps" and tensor.dtype == torch.float64:
            raise TypeError(f"MPS has no float64, in {caller()}")
        return put(tensor, place)


@contextmanager
def simulated_gpu(capability=(7, 5), device="cuda:0"):
    """Yields the `Counts`. By default it is a T4, which trains in fp16."""
    counts, define = Counts(device), dali.define_pipeline
    group = torch._C._group_tensors_by_device_and_dtype

    def inside(job, *arguments):
        with Devices(counts), Operations(counts):
            return job(*arguments)

    class Workers(ThreadPoolExecutor):  # modes belong to a thread
        def submit(self, job, *arguments):
            return super().submit(inside, job, *arguments)

    def counted_pipeline(*arguments, **keywords):
        counts.pipelines += 1
        return define(*arguments, **keywords)

    def take_buffer(tensor):
        x = put(torch.from_dlpack(tensor), "gpu")
        counts.handed_over.append(x.data_ptr())
        return x

    def grouped(lists, *arguments):
        on_gpu = place_of(lists[0][0]) == "gpu"
        found = group(lists, *arguments).items()
        return {(counts.device if on_gpu else d, t): own for (d, t), own in found}

    def wait(*_):
        counts.waits[caller()] += 1

    def current_stream(device=None):
        index = None if device is None else device.index
        own = torch.device("cuda", counts.current.index if index is None else index)
        return Mock(synchronize=wait, device=own)

    cuda = {
        "is_available": lambda: True,
        "is_bf16_supported": lambda *_, **__: True,
        "is_current_stream_capturing": lambda: False,
        "_lazy_init": lambda: None,
        "is_initialized": lambda: True,
        "current_device": lambda: counts.current.index,
        "device_count": lambda: 2,
        "default_generators": counts.generators,
        "set_device": counts.set_device,
        "get_device_capability": lambda *_, **__: capability,
        "get_device_name": lambda *_: "a simulated GPU",
        "current_stream": current_stream,
        "set_stream": lambda stream: counts.set_device(stream.device),
        "synchronize": wait,
    }
    on_cpu = {"device_id": lambda _: None, "TensorCPU": (), "from_dlpack": take_buffer}
    with ExitStack() as stack:
        if counts.device.type == "cuda":
            stack.enter_context(patch.multiple(torch.cuda, **cuda))
            imported = {name: cuda[name] for name in cuda.keys() & vars(torch.cuda.random)}
            stack.enter_context(patch.multiple(torch.cuda.random, **imported))
        else:
            mps = {"_default_mps_generator": counts.generator, "synchronize": wait}
            stack.enter_context(patch.multiple(torch.mps, **mps))
            stack.enter_context(patch.object(torch._C, "_has_mps", True))
            stack.enter_context(patch.object(torch.backends.mps, "is_available", lambda: True))
        stack.enter_context(
            patch.object(torch.accelerator, "current_accelerator", Mock(return_value=None))
        )
        stack.enter_context(patch.multiple(dali, define_pipeline=counted_pipeline, **on_cpu))
        stack.enter_context(patch.object(torch._C, "_group_tensors_by_device_and_dtype", grouped))
        stack.enter_context(patch.object(loader, "ThreadPoolExecutor", Workers))
        stack.enter_context(Devices(counts))
        stack.enter_context(Operations(counts))
        yield counts
