"""A second device for tests and benchmarks, written in Python. No finding may rest on it.

Its tensors hold real values in the host's memory, and the CPU's kernels work on them. Like a GPU's, they
refuse to mix with the host's, and their backward pass has a thread of its own. Whatever would make the host
wait for a GPU is listed in `waits`. `install` cannot be undone, so it is for a process of its own.
"""

import sys
import time
import traceback
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.utils import backend_registration

from dsrepro.worker.probes.calls import tensors_among

NAME = "second"
HOST = torch.device("cpu")
waits: list[str] = []
"""For each wait, this has the operator and the line that led to it."""

aten = torch.ops.aten
_CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
# These give the host a number, or a tensor whose size depends on values.
_READ_VALUES = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "_unique2", "bincount"}
_TAKE_INDICES = {"index", "index_put_", "_index_put_impl_"}
_busy_until = 0.0


def keep_busy(seconds: float) -> None:
    """Queues work of that length, as a long kernel would. The host goes on until it next waits."""
    global _busy_until
    _busy_until = _when_idle() + seconds


def waits_in_each(take_step: Callable[[], object], steps: int) -> list[list[str]]:
    by_step = []
    for _ in range(steps):
        waits.clear()
        take_step()
        by_step.append(list(waits))
    return by_step


class Event:
    """As on CUDA, it happens once the work that was queued before it is done."""

    def __init__(self, enable_timing: bool = False) -> None:
        self._time = 0.0

    def record(self, stream: None = None) -> None:
        self._time = _when_idle()

    def query(self) -> bool:
        return self._time <= time.perf_counter()

    def synchronize(self) -> None:
        _wait("Event.synchronize")

    def elapsed_time(self, end: "Event") -> float:
        if not (self.query() and end.query()):
            raise RuntimeError("Both events must be completed before calculating elapsed time.")
        return 1000 * (end._time - self._time)


class _Module(backend_registration._DummyBackendModule):
    """This becomes `torch.second`, the counterpart of `torch.cuda`."""

    Event = Event

    def current_stream(self, device: Any = None) -> None:
        return None

    def synchronize(self, device: Any = None) -> None:
        _wait("synchronize")

    def get_amp_supported_dtype(self) -> list[torch.dtype]:
        return [torch.float16, torch.bfloat16]


@cache
def install() -> torch.device:
    """DeepSpeed is given the device too, if it has been imported."""
    backend_registration._setup_privateuseone_for_python_backend(NAME, _Module())
    _register_operators()
    if "deepspeed" in sys.modules:
        _give_to_deepspeed()
    return torch.device(NAME, 0)


@cache
def _register_operators() -> list[torch.library.Library]:
    """The cache keeps the libraries, whose kernels would go with them."""
    libraries = {name: torch.library.Library(name, "IMPL") for name in ("_", "aten", "c10d")}
    libraries["_"].fallback(_run, "PrivateUse1")
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    # A fallback alone would get the parts that torch takes an operator apart into, and other rounding.
    for name in torch._C._dispatch_get_all_op_names():
        space, _, rest = name.partition("::")
        if (
            space in libraries
            and has_kernel(name, "CPU")
            and not has_kernel(name, "CompositeImplicitAutograd")
        ):
            packet, _, overload = rest.partition(".")
            operator = getattr(getattr(getattr(torch.ops, space), packet), overload or "default")
            if not has_kernel(name, "PrivateUse1"):
                libraries[space].impl(operator, partial(_run, operator), "PrivateUse1")
            elif space == "c10d":
                libraries[space].impl(operator, partial(_run, operator), "AutogradPrivateUse1")
    libraries["aten"].impl("_copy_from", _copy, "PrivateUse1")
    # This allows `weight.data = ...` from one device to the other, as CUDA does.
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        libraries["aten"].impl("_has_compatible_shallow_copy_type", lambda one, other: True, key)
    return list(libraries.values())


def _give_to_deepspeed() -> None:
    """Its CPU accelerator stays, with no streams, and puts its tensors here."""
    accelerator = type(sys.modules["deepspeed.accelerator"].get_accelerator())
    accelerator.device_name = lambda self, index=None: NAME if index is None else f"{NAME}:0"
    accelerator.current_device_name = accelerator.current_device = lambda self: f"{NAME}:0"
    accelerator.on_accelerator = lambda self, tensor: not tensor.is_cpu


def _run(operator: Any, *given: Any, **named: Any) -> Any:
    """Runs the CPU's kernel on the same memory."""
    if operator.is_view or operator.overloadpacket is aten.set_:
        return operator.redispatch(_CPU_KERNEL, *given, **named)
    _check_devices(operator, given, named)
    originals: dict[int, Tensor] = {}

    def to_host(tensor: Tensor) -> Tensor:
        twin = _on_host(tensor)
        originals[id(twin)] = tensor
        return twin

    def to_device(result: Tensor) -> Tensor:
        original = originals.get(id(result))
        if original is not None and original.shape == result.shape:
            return original
        return _alias(result, torch.device(NAME, 0), original)

    if "device" in named:
        named["device"] = HOST
    given = _changed(given, to_host)
    named = {key: _changed(value, to_host) for key, value in named.items()}
    # torch hands a Python kernel a plain number where it had wrapped one in a tensor.
    if any(isinstance(given[place], int | float) for place in _tensor_places(operator)):
        operator = operator.overloadpacket
    return _changed(operator(*given, **named), to_device)


def _changed(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """torch's own pytrees would take most of an operator's time."""
    if isinstance(value, list | tuple):
        return type(value)([_changed(each, change) for each in value])
    return change(value) if isinstance(value, Tensor) else value


@cache
def _tensor_places(operator: Any) -> list[int]:
    arguments = enumerate(operator._schema.arguments)
    return [place for place, each in arguments if str(each.type) == "Tensor" and not each.kwarg_only]


def _check_devices(operator: Any, given: tuple[Any, ...], named: dict[str, Any]) -> None:
    name = operator.overloadpacket.__name__
    if name in _READ_VALUES:
        _wait(name)
    if name in _TAKE_INDICES and not given[0].is_cpu:
        # CUDA copies indices from the host, and counts a mask's elements.
        if any(each.is_cpu or each.dtype == torch.bool for each in given[1] if each is not None):
            _wait(name)
        return
    # As on CUDA, only an operator that works element by element takes a single number from the host.
    takes_numbers = name not in ("cat", "stack")
    for each in tensors_among([given, list(named.values())]):
        if each.is_cpu and (each.ndim or not takes_numbers):
            raise RuntimeError(f"Expected all tensors to be on the same device, but {name} got two.")


def _copy(source: Tensor, target: Tensor, non_blocking: bool = False) -> Tensor:
    # Only pinned memory lets a copy to the host go on in the background, and this device has none.
    if source.numel() and (target.is_cpu or (source.is_cpu and not non_blocking)):
        _wait("copy to the host" if target.is_cpu else "copy to the device")
    _on_host(target).copy_(_on_host(source))
    return target


def _on_host(tensor: Tensor) -> Tensor:
    if tensor.is_cpu:
        return tensor
    if not tensor.numel():
        return torch.empty(tensor.shape, dtype=tensor.dtype)  # A kernel may resize it, as its `out`.
    return _alias(tensor, HOST, torch.empty(0, dtype=tensor.dtype))


def _alias(tensor: Tensor, device: torch.device, alias: Tensor | None) -> Tensor:
    """Makes `alias`, or a new tensor, show the same memory as being on `device`."""
    memory = tensor.untyped_storage()
    storage: Any = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), device, memory.nbytes())
    storage.owner = memory
    if alias is None:
        alias = torch._C._acc.create_empty_tensor((0,), tensor.dtype)
    place = tensor.storage_offset(), tensor.shape, tensor.stride()
    return aten.set_.source_Storage_storage_offset.redispatch(_CPU_KERNEL, alias, storage, *place)


def _wait(what: str) -> None:
    for frame, line in traceback.walk_stack(sys._getframe()):
        module = frame.f_globals["__name__"]
        # The innermost frame is the same whether or not a tap stands between torch and its caller.
        if module != __name__:
            what += f" in {module}, line {line}"
            break
    waits.append(what)
    time.sleep(max(0, _busy_until - time.perf_counter()))


def _when_idle() -> float:
    return max(_busy_until, time.perf_counter())
