"""A simulated CUDA device. It counts waits and operations, and says nothing about speed.

Inside `simulated_gpu()`, every tensor really lives on the CPU. Those whose memory was moved to
or made on "cuda" say so, and refuse to mix with the others. DALI runs the graph that a GPU gets,
with CPU operators. Autocast, streams, nvJPEG and NCCL are not simulated.
"""

import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest.mock import Mock, patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from imgtoolkit.data.loading import dali, loader

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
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


class Operations(TorchDispatchMode):
    """Counts the operations on tensors that are `on_gpu`, and puts their results there too."""

    def __init__(self, counts, on_gpu=lambda tensor: place_of(tensor) == "gpu"):
        super().__init__()
        self.counts, self.on_gpu = counts, on_gpu

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        given, name = tensors_in([arguments, *(keywords or {}).values()]), operation._opname
        result = operation(*arguments, **keywords or {})
        if any(map(self.on_gpu, given)):
            on_host = [x for x in given if x.ndim and not self.on_gpu(x)]
            if on_host and not name.startswith(("copy_", "index")):
                raise RuntimeError(f"{operation} mixes cuda:0 and cpu in {caller()}")
            masked = name.startswith("index") and any(x.dtype == torch.bool for x in given[1:])
            if on_host or masked or name in READ_VALUES:
                self.counts.waits[caller()] += 1
            self.counts.operations[caller()] += launches(operation, arguments)
            for x in [] if name == "copy_" else tensors_in(result):
                put(x, "gpu")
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
            return {"device": GPU, "is_cuda": True, "is_cpu": False}[name]
        if on_gpu and name in ("numpy", "pin_memory"):
            raise TypeError(f"{name} needs a CPU tensor, in {caller()}")
        if name == "pin_memory":
            return put(own.clone(), "pinned")
        if name in ("to", "cpu") and own is not None:
            return self.moved(own, arguments[1:] if name == "to" else [CPU], keywords)
        if on_gpu and name == "tolist":
            self.counts.waits[caller()] += 1
        if keywords.get("device") is None:
            return function(*arguments, **keywords)
        to_gpu = torch.device(keywords["device"]).type == "cuda"
        result = function(*arguments, **keywords | {"device": CPU} if to_gpu else keywords)
        if to_gpu and name in ("tensor", "as_tensor"):
            self.counts.waits[caller()] += 1
        return put(result, "gpu" if to_gpu else None) if isinstance(result, Tensor) else result

    def moved(self, tensor, arguments, keywords):
        copy, source = keywords.pop("copy", False), place_of(tensor)
        if arguments and isinstance(like := arguments[0], Tensor):
            arguments = [GPU if place_of(like) == "gpu" else CPU, like.dtype, *arguments[1:]]
        device, dtype, non_blocking, layout = torch._C._nn._parse_to(*arguments, **keywords)
        to_gpu = source == "gpu" if device is None else device.type == "cuda"
        crosses = to_gpu != (source == "gpu")
        options = {"dtype": dtype, "memory_format": layout or torch.preserve_format}
        result = tensor.to(**options, copy=copy or crosses)
        if crosses and non_blocking and not to_gpu:
            raise RuntimeError(f"{caller()} could read a tensor before it has left the GPU")
        if crosses and not (non_blocking and source == "pinned"):
            self.counts.waits[caller()] += 1
        return put(result, "gpu" if to_gpu else None) if crosses else result


class Counts:
    """Waits and operations by the function that caused them, and the pipelines that were built."""

    def __init__(self):
        self.waits, self.operations, self.pipelines, self.handed_over = Counter(), Counter(), 0, []

    def clear(self):
        self.__init__()


@contextmanager
def simulated_gpu(capability=(7, 5)):
    """Yields the `Counts`. By default it is a T4, which trains in fp16."""
    counts, define = Counts(), dali.define_pipeline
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
        return {(GPU if on_gpu else d, t): own for (d, t), own in group(lists, *arguments).items()}

    def wait(*_):
        counts.waits[caller()] += 1

    cuda = {
        "is_available": lambda: True,
        "is_bf16_supported": lambda *_, **__: True,
        "is_current_stream_capturing": lambda: False,
        "_lazy_init": lambda: None,
        "current_device": lambda: 0,
        "get_device_capability": lambda *_: capability,
        "current_stream": lambda *_: Mock(synchronize=wait),
        "set_stream": lambda _: None,
        "synchronize": wait,
    }
    on_cpu = {"device_id": lambda _: None, "TensorCPU": (), "from_dlpack": take_buffer}
    with ExitStack() as stack:
        stack.enter_context(patch.multiple(torch.cuda, **cuda))
        stack.enter_context(
            patch.object(torch.accelerator, "current_accelerator", Mock(return_value=None))
        )
        stack.enter_context(patch.multiple(dali, define_pipeline=counted_pipeline, **on_cpu))
        stack.enter_context(patch.object(torch._C, "_group_tensors_by_device_and_dtype", grouped))
        stack.enter_context(patch.object(loader, "ThreadPoolExecutor", Workers))
        stack.enter_context(Devices(counts))
        stack.enter_context(Operations(counts))
        yield counts
