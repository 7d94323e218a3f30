"""Sets a process up as one of many ranks, none of which computes."""

from __future__ import annotations

import mmap
import os
import resource
import weakref
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from dsrepro.contract.job import Job
from dsrepro.contract.memory import Assumption
from dsrepro.worker.failure import CannotJudge
from dsrepro.worker.probes.calls import around_modules, is_tracing_shapes, tensors_among, wraps_others

# MERGED: (was storage.py) Storages that have a size and take no memory.


SPACE, ALIGNMENT = 1 << 42, 512


class Hollows:
    """All point into one mapping that can only be read, so a stray write cannot fill the machine's memory."""

    def __init__(self) -> None:
        import numpy as np

        try:
            self._mapping = mmap.mmap(-1, SPACE, flags=mmap.MAP_PRIVATE, prot=mmap.PROT_READ)
        except OSError as error:
            said = (
                "This process may not reserve 4 TiB of addresses. Lift the limit with `ulimit -v unlimited`."
            )
            raise CannotJudge(said, "machine") from error
        self._first = np.frombuffer(self._mapping, np.uint8, 1).ctypes.data
        self._used = 0
        self._resized: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()

    def hold(self, tensor: Tensor) -> bool:
        return tensor.layout is torch.strided and 0 <= tensor.data_ptr() - self._first < SPACE

    def storage(self, size: int) -> torch.UntypedStorage:
        """Each has an address of its own, as DeepSpeed tells some tensors apart by that."""
        if size >= SPACE:
            raise CannotJudge("One tensor would take 4 TiB or more, which is the limit.", "your_code")
        start = self._used if self._used + size < SPACE else 0
        self._used = start + size + -size % ALIGNMENT
        storage: Any = torch._C._construct_storage_from_data_pointer(
            self._first + start, torch.device("cpu"), size
        )
        return storage

    def allow_resizing(self) -> None:
        """FSDP shrinks a storage to nothing, and later gives it its size back."""
        storages: Any = torch.UntypedStorage
        resize, size = storages.resize_, storages.nbytes

        def resize_(storage: torch.UntypedStorage, wanted: int) -> Any:
            if not 0 <= storage.data_ptr() - self._first < SPACE:
                return resize(storage, wanted)
            self._resized[storage] = wanted
            return storage

        storages.resize_ = resize_
        storages.size = storages.nbytes = lambda storage: self._resized.get(storage, size(storage))


# MERGED: (was assumptions.py) What this process has had to assume in place of values and of a GPU. The
# MERGED: prediction states each.


made: set[Assumption] = set()


# MERGED: (was operators.py) Skips each operator that reads or makes a large tensor, and gives a result of
# MERGED: the right shape.  Small tensors are really computed, so that counters, flags and indices still
# MERGED: steer the code.


aten = torch.ops.aten
LARGEST_REAL = 1 << 16
# Token ids and positions decide which attention kernel runs.
LARGEST_REAL_INDEX = 1 << 24
_UNFILLED = (aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided)


class Shape(NamedTuple):
    size: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    nbytes: int

    @property
    def is_large(self) -> bool:
        return self.nbytes > (LARGEST_REAL if self.dtype.is_floating_point else LARGEST_REAL_INDEX)


class Skipping(TorchDispatchMode):
    def __init__(self, hollows: Hollows) -> None:
        super().__init__()
        self._hollows = hollows
        self._shapes: dict[Any, Any] = {}
        self._running: list[nn.Module] = []
        self._from_weights: weakref.WeakSet[Any] = weakref.WeakSet()
        """Small storages of a forward pass whose values come from weights, and so mean nothing."""

    def start(self) -> None:
        def enter(module: nn.Module, inputs: Any) -> bool:
            self._running.append(module)
            return True

        def listed(tensor: Tensor, tolist: Any = Tensor.tolist) -> Any:
            self._refuse_if_steering("tolist", [tensor])
            return tolist(tensor)

        around_modules(enter, lambda module, outputs: self._running.pop() and None)  # type: ignore[arg-type]
        Tensor.tolist = listed  # type: ignore[method-assign, assignment]
        self.__enter__()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if wraps_others(types):
            return NotImplemented
        kwargs = kwargs or {}
        if _reads_no_element(func) or is_tracing_shapes():
            return func(*args, **kwargs)
        inputs = tensors_among((args, tuple(kwargs.values())))
        if any(each.is_meta for each in inputs) or getattr(kwargs.get("device"), "type", "") == "meta":
            return func(*args, **kwargs)
        if func is aten.topk.default and self._running and self._means_nothing(args[0]):
            return self._balanced_choice(*args, **kwargs)
        result = self._result(func, args, kwargs, inputs)
        if self._running and any(map(self._means_nothing, inputs)):
            dense = [each for each in tensors_among(result) if each.layout is torch.strided]
            self._from_weights.update(each.untyped_storage() for each in dense)
        return result

    def _result(self, func: Any, args: Any, kwargs: dict[str, Any], inputs: list[Tensor]) -> Any:
        is_skipped = any(map(self._hollows.hold, inputs))
        if "c10d" in func.namespace:
            return _unsent(func, args) if is_skipped and func.namespace == "c10d" else self._sent(func, args)
        if func is aten.resize_.default:
            return self._resized(*args)
        if func._schema.is_mutable and (written := _written(func)) is not None:
            if not is_skipped:
                return func(*args, **kwargs)
            given = dict(zip((each.name for each in func._schema.arguments), args, strict=False)) | kwargs
            return tuple(given[name] for name in written) if len(written) > 1 else given.get(*written or [""])
        if func is aten._local_scalar_dense.default:
            self._refuse_if_steering("item", inputs)
            return func(*args)
        if func in (aten.equal.default, aten.allclose.default):
            return is_skipped or func(*args, **kwargs)
        if func is aten.index.Tensor:
            args = (args[0], [each for index in args[1] for each in self._positions(index)])
        elif torch.Tag.dynamic_output_shape in func.tags:
            self._refuse_if_data_decides(func.overloadpacket.__name__, inputs)
            return func(*args, **kwargs)
        return self._made(func, args, kwargs, is_skipped)

    def _balanced_choice(self, scores: Tensor, k: int, dim: int = -1, *rest: Any, **named: Any) -> Any:
        """A router's scores mean nothing here, so the tokens take the experts in turn."""
        made.add("balanced routing")
        chosen = self._made(aten.topk.default, (scores, k, dim), {}, is_skipped=True)[0]
        self._from_weights.add(chosen.untyped_storage())
        in_turn = torch.arange(chosen.numel()) % scores.size(dim)
        return chosen, in_turn.view(chosen.movedim(dim, -1).shape).movedim(-1, dim).contiguous()

    def _made(self, func: Any, args: Any, kwargs: dict[str, Any], is_skipped: bool) -> Any:
        key = (func, _signature(args), _signature(tuple(kwargs.items())))
        if key not in self._shapes:
            self._shapes[key] = _shapes_of(func, args, kwargs, must_know=is_skipped)
        shapes, is_large = self._shapes[key]
        if not (is_skipped or is_large):
            result = func(*args, **kwargs)
            # What a skipped operator should have filled must not hold a NaN.
            return result.zero_() if func.overloadpacket in _UNFILLED else result
        return self._shaped(shapes, func)

    def _shaped(self, shape: Any, func: Any) -> Any:
        if not isinstance(shape, Shape):
            is_many = isinstance(shape, list | tuple)
            return type(shape)([self._shaped(each, func) for each in shape]) if is_many else shape
        if shape.nbytes > LARGEST_REAL:
            storage = self._hollows.storage(shape.nbytes)
            return torch.empty(0, dtype=shape.dtype).set_(storage, 0, shape.size, shape.stride)
        # As in a healthy step: a norm is positive, all is finite, and nothing has overflowed.
        value = shape.dtype.is_floating_point or func.overloadpacket is aten.all
        return torch.empty_strided(shape.size, shape.stride, dtype=shape.dtype).fill_(value)

    def _sent(self, func: Any, args: Any) -> Any:
        """torch's functional collectives give new tensors, and have kernels for their shapes."""
        if func.namespace == "c10d" or not any(map(self._hollows.hold, tensors_among(args))):
            return func(*args)
        is_same = func._schema.is_mutable or func.overloadpacket.__name__ == "wait_tensor"
        return args[0] if is_same else self._made(func, args, {}, is_skipped=True)

    def _resized(self, tensor: Tensor, size: list[int], *rest: Any) -> Tensor:
        needed = torch.Size(size).numel() * tensor.element_size()
        if needed > max(LARGEST_REAL, tensor.untyped_storage().nbytes()):
            return tensor.set_(self._hollows.storage(needed), 0, size)  # type: ignore[call-overload]
        return aten.resize_.default(tensor, size, *rest)

    def _positions(self, index: Tensor | None) -> list[Any]:
        if index is None or index.dtype not in (torch.bool, torch.uint8):
            return [index]
        self._refuse_if_data_decides("indexing by a mask", [index])
        return list(index.nonzero(as_tuple=True))

    def _means_nothing(self, tensor: Tensor) -> bool:
        if isinstance(tensor, nn.Parameter) or tensor.requires_grad or self._hollows.hold(tensor):
            return True
        return tensor.layout is torch.strided and tensor.untyped_storage() in self._from_weights

    def _refuse_if_steering(self, what: str, inputs: list[Tensor]) -> None:
        """A whole number that is read back is a count or a place."""
        counts = [each for each in inputs if not each.is_floating_point() and each.dtype != torch.bool]
        self._refuse_if_data_decides(what, counts)

    def _refuse_if_data_decides(self, what: str, inputs: list[Tensor]) -> None:
        if self._running and any(map(self._means_nothing, inputs)):
            raise CannotJudge(
                f"The shapes in this model depend on its data: "
                f"{type(self._running[-1]).__name__} uses {what} "
                "on values that it has computed. Measure a real run, with `watch --memory`."
            )


@cache
def _reads_no_element(func: Any) -> bool:
    changes_a_view = torch.Tag.inplace_view in func.tags and func is not aten.resize_.default
    is_view = func.is_view or func in (aten._unsafe_view.default, aten.is_same_size.default)
    return is_view or changes_a_view or func.namespace == "profiler" or func.overloadpacket is aten.set_


@cache
def _written(func: Any) -> list[str] | None:
    """The arguments that an operator gives back. None if it makes something new as well."""
    returns = func._schema.returns
    if not all(each.alias_info for each in returns):
        return None
    changed = [each.name for each in func._schema.arguments if each.alias_info and each.alias_info.is_write]
    return changed[: len(returns)]


def _unsent(func: Any, args: Any) -> Any:
    done: torch.futures.Future[Any] = torch.futures.Future()
    done.set_result(tensors_among(args[0]))
    work = torch._C._distributed_c10d._create_work_from_future(done).boxed()
    return (args[0], work) if len(func._schema.returns) > 1 else work


def _signature(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.layout is torch.strided and value.stride(), value.dtype
    if isinstance(value, list | tuple):
        return tuple([_signature(each) for each in value])
    return type(value), value


def _grouped_product(left: Tensor, right: Tensor, offs: Tensor | None = None, *rest: Any) -> Tensor:
    """torch tells the shape of its product over experts only for 16 bits, though it computes any."""
    rows, columns = left.size(-2), right.size(-1)
    if left.dim() != right.dim():
        return left.new_empty(rows, columns)
    return left.new_empty(len(left if offs is None else offs), rows, columns)


def _shapes_of(func: Any, args: Any, kwargs: dict[str, Any], must_know: bool) -> tuple[Any, bool]:
    """An operator's results as shapes, and whether one is large."""

    def on_meta(tensor: Tensor) -> Tensor:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")

    def shape_of(tensor: Tensor) -> Shape:
        found.append(Shape(tensor.shape, tensor.stride(), tensor.dtype, tensor.untyped_storage().nbytes()))
        return found[-1]

    found: list[Shape] = []
    try:
        given, named = tree_map_only(Tensor, on_meta, (args, kwargs))
        if any(each.name == "device" and each.kwarg_only for each in func._schema.arguments):
            named = named | {"device": torch.device("meta")}
        on_shapes = _grouped_product if func.overloadpacket.__name__ == "_grouped_mm" else func
        shapes = tree_map_only(Tensor, shape_of, on_shapes(*given, **named))
    except NotImplementedError:
        if must_know:
            raise CannotJudge(
                f"torch cannot tell the shape of what {func} gives without computing it."
            ) from None
        return None, False
    except RuntimeError:
        if must_know:
            raise
        return None, False  # The real operator says better what is wrong, if anything is.
    return shapes, any(each.is_large for each in found)


# MERGED: (was gpu_kernels.py) Makes a CPU keep what a GPU's kernels keep, where the two differ in memory.


LARGEST_FLASH_HEAD = 256


def use_gpu_kernels(job: Job) -> None:
    attention, dropout = functional.scaled_dot_product_attention, functional.dropout

    def gpu_attention(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        **named: Any,
    ) -> Tensor:
        if _falls_back(job.kernels, query, key, value, attn_mask):
            with sdpa_kernel(SDPBackend.MATH):
                return attention(query, key, value, attn_mask, dropout_p, is_causal, **named)
        # With dropout a CPU would keep every score. A GPU's fused kernels keep only a seed.
        if value.size(-1) < query.size(-1):
            # So would it for heads of two widths, as DeepSeek's are. Flash attention pads them likewise.
            padded = functional.pad(value, (0, query.size(-1) - value.size(-1)))
            return attention(query, key, padded, attn_mask, 0.0, is_causal, **named)[..., : value.size(-1)]
        return attention(query, key, value, attn_mask, 0.0, is_causal, **named)

    def fused_dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
        """Its mask takes a byte for each element."""
        is_fused = training and 0 < p < 1 and not inplace
        return torch.native_dropout(input, p, True)[0] if is_fused else dropout(input, p, training, inplace)

    functional.scaled_dot_product_attention = gpu_attention  # type: ignore[assignment]
    functional.dropout = fused_dropout
    if not any(each.get("device") == "cpu" for each in _offloads(job.config)):
        optimizers: Any = import_module("torch.optim.optimizer")
        optimizers._get_foreach_kernels_supported_devices = lambda: ["cpu"]


def _falls_back(kernels: str, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> bool:
    """Follows the choice in torch's sdp_utils.cpp. The math kernel keeps every score, in fp32."""
    if kernels in ("fused", "math"):
        return kernels == "math"
    has_flash = kernels == "ampere"
    if query.dtype == torch.bfloat16 and not has_flash:
        made.add("math for bf16")
        return True
    is_grouped = query.dim() == 4 and key.size(1) != query.size(1)
    suits_flash = mask is None and query.size(-1) == value.size(-1) <= LARGEST_FLASH_HEAD
    if not is_grouped or (has_flash and suits_flash and query.dtype != torch.float32):
        return False
    # The memory-efficient kernel would serve, but only recent releases let it take grouped queries.
    made.add("math for grouped queries")
    return True


def _offloads(config: dict[str, Any]) -> list[dict[str, Any]]:
    zero = config.get("zero_optimization")
    return [zero.get("offload_optimizer") or {}] if isinstance(zero, dict) else []


# MERGED: (was world.py) Sets a process up as one of many ranks, none of which computes.


MOST_REAL_BYTES = 6 << 30
_OPTIMIZER_BUILDERS = {
    f"{kernel}Builder" for kernel in ("FusedAdam", "CPUAdam", "CPUAdagrad", "FusedLion", "CPULion")
}


class _InPlaceKernels:
    """DeepSpeed's optimizer kernels allocate nothing, so skipping them spares only the build."""

    def __getattr__(self, name: str) -> Any:
        return lambda *given, **named: 0


def join(job: Job) -> None:
    if not hasattr(torch._C._distributed_c10d, "FakeProcessGroup"):
        raise CannotJudge(
            f"A hollow run needs torch 2.7 or later, and this is {torch.__version__}.", "machine"
        )
    os.environ["WORLD_SIZE"] = str(job.ranks)
    store = import_module("torch.testing._internal.distributed.fake_pg").FakeStore()
    dist.init_process_group("fake", store=store, rank=job.hollow_rank, world_size=job.ranks)


def hollow_out(job: Job) -> None:
    _limit_real_memory()
    use_gpu_kernels(job)
    hollows = Hollows()
    hollows.allow_resizing()
    Skipping(hollows).start()
    if job.uses_deepspeed:
        builders = vars(import_module("deepspeed.ops.op_builder"))
        for name in builders.keys() & _OPTIMIZER_BUILDERS:
            builders[name].load = lambda self, *given, **named: _InPlaceKernels()


def _limit_real_memory() -> None:
    """Code that makes a large array behind torch's back must fail, and not take the machine with it."""
    limits = resource.getrlimit(resource.RLIMIT_DATA)
    data_pages = int(Path("/proc/self/statm").read_text().split()[5])
    wanted = data_pages * resource.getpagesize() + MOST_REAL_BYTES
    if limits[0] == resource.RLIM_INFINITY or wanted < limits[0]:
        resource.setrlimit(resource.RLIMIT_DATA, (wanted, limits[1]))
