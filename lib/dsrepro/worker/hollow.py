"""How can a CPU run a step of a model that it has no room for, and learn what a GPU would hold?

A hollow run is real DeepSpeed, as one rank of many, on tensors that have a size and an address but no values.
The memory probe counts them like any others. `main.py` sets such a rank up with two calls:

    join         torch's fake process group stands for the other ranks.
    hollow_out   From here on, an operator that reads or makes a large tensor is skipped, and gives a result
                 of the right shape. Where a GPU's kernels keep other tensors, the CPU keeps those too.

Small tensors are really computed, so that counters, flags and indices still steer the code. A model whose
shapes depend on values that were never computed is refused. docs/memory.md has the limits, under "Predicted".
"""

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

from dsrepro.contract.job import Config, Job
from dsrepro.contract.memory import Assumption
from dsrepro.worker.failure import CannotJudge
from dsrepro.worker.probes.calls import around_modules, is_tracing_shapes, tensors_among, wraps_others

aten = torch.ops.aten
# Hollow storages point into so many bytes of addresses, each at a multiple of the alignment.
SPACE = 1 << 42
ALIGNMENT = 512
# A result of up to so many bytes is really computed.
LARGEST_REAL = 1 << 16
# Whole numbers get more room, since token ids and positions decide which attention kernel runs.
LARGEST_REAL_INDEX = 1 << 24
# The process may take so much more real memory than it has when it is hollowed out.
MOST_REAL_BYTES = 6 << 30
LARGEST_FLASH_HEAD = 256
_UNFILLED = (aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided)
_OPTIMIZER_BUILDERS = {
    f"{kernel}Builder" for kernel in ("FusedAdam", "CPUAdam", "CPUAdagrad", "FusedLion", "CPULion")
}

assumptions_made: set[Assumption] = set()
"""What this process has had to assume in place of values and of a GPU. The prediction states each."""


def join_fake_group(job: Job) -> None:
    """Makes this process the rank `job.hollow_rank` of a group whose other ranks do not exist."""
    if not hasattr(torch._C._distributed_c10d, "FakeProcessGroup"):
        raise CannotJudge(
            f"A hollow run needs torch 2.7 or later, and this is {torch.__version__}.", "machine"
        )
    os.environ["WORLD_SIZE"] = str(job.ranks)
    store = import_module("torch.testing._internal.distributed.fake_pg").FakeStore()
    dist.init_process_group("fake", store=store, rank=job.hollow_rank, world_size=job.ranks)


def hollow_out(job: Job) -> None:
    """Makes every large tensor hollow, for the rest of the process's life."""
    _limit_real_memory()
    use_gpu_kernels(job)
    storages = _HollowStorages()
    storages.allow_resizing()
    _SkipLargeOperators(storages).start()
    if job.uses_deepspeed:
        builders = vars(import_module("deepspeed.ops.op_builder"))
        for name in builders.keys() & _OPTIMIZER_BUILDERS:
            builders[name].load = lambda self, *args, **kwargs: _InPlaceKernels()


def _limit_real_memory() -> None:
    """Code that makes a large array behind torch's back must fail, and not take the machine with it."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_DATA)
    # The sixth field is the size of the process's data and stack.
    data_pages = int(Path("/proc/self/statm").read_text().split()[5])
    wanted = data_pages * resource.getpagesize() + MOST_REAL_BYTES
    if soft_limit == resource.RLIM_INFINITY or wanted < soft_limit:
        resource.setrlimit(resource.RLIMIT_DATA, (wanted, hard_limit))


class _InPlaceKernels:
    """Stands in for DeepSpeed's optimizer kernels. They allocate nothing, so they need not even be built."""

    def __getattr__(self, name: str) -> Any:
        return lambda *args, **kwargs: 0


class _HollowStorages:
    """Makes storages that have a size and take no memory.

    All point into one mapping that can only be read, so a stray write cannot fill the machine's memory.
    """

    def __init__(self) -> None:
        import numpy as np

        try:
            self._mapping = mmap.mmap(-1, SPACE, flags=mmap.MAP_PRIVATE, prot=mmap.PROT_READ)
        except OSError as error:
            raise CannotJudge(
                "This process may not reserve 4 TiB of addresses. Lift the limit with `ulimit -v unlimited`.",
                "machine",
            ) from error
        self._first_address = np.frombuffer(self._mapping, np.uint8, 1).ctypes.data
        self._next_offset = 0
        self._resized: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()

    def is_hollow(self, tensor: Tensor) -> bool:
        return tensor.layout is torch.strided and 0 <= tensor.data_ptr() - self._first_address < SPACE

    def new(self, size: int) -> torch.UntypedStorage:
        """Returns a storage with an address of its own, as DeepSpeed tells some tensors apart by that."""
        if size >= SPACE:
            raise CannotJudge("One tensor would take 4 TiB or more, which is the limit.", "your_code")
        # Addresses are never given back. Once they are used up, they start again.
        offset = self._next_offset if self._next_offset + size < SPACE else 0
        padding = -size % ALIGNMENT
        self._next_offset = offset + size + padding
        storage: Any = torch._C._construct_storage_from_data_pointer(
            self._first_address + offset, torch.device("cpu"), size
        )
        return storage

    def allow_resizing(self) -> None:
        """FSDP shrinks a storage to nothing, and later gives it its size back.

        torch cannot resize memory that it does not own, so a hollow storage only reports the new size.
        """
        storage_class: Any = torch.UntypedStorage
        real_resize = storage_class.resize_
        real_size = storage_class.nbytes

        def resize_(storage: torch.UntypedStorage, wanted: int) -> Any:
            if not 0 <= storage.data_ptr() - self._first_address < SPACE:
                return real_resize(storage, wanted)
            self._resized[storage] = wanted
            return storage

        def nbytes(storage: torch.UntypedStorage) -> int:
            return self._resized.get(storage, real_size(storage))

        storage_class.resize_ = resize_
        storage_class.size = nbytes
        storage_class.nbytes = nbytes


class _Shape(NamedTuple):
    """All that is needed to make a tensor without its values."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    nbytes: int

    @property
    def is_large(self) -> bool:
        return self.nbytes > (LARGEST_REAL if self.dtype.is_floating_point else LARGEST_REAL_INDEX)


class _SkipLargeOperators(TorchDispatchMode):
    """Skips each operator that reads a hollow tensor or would make a large one, and makes up its result."""

    def __init__(self, storages: _HollowStorages) -> None:
        super().__init__()
        self._storages = storages
        self._shapes: dict[Any, tuple[Any, bool]] = {}
        """What `_result_shapes` gave, by the operator and the signature of its arguments."""
        self._running: list[nn.Module] = []
        """The modules that are in their forward pass, outermost first."""
        self._from_weights: weakref.WeakSet[Any] = weakref.WeakSet()
        """Small storages of a forward pass whose values come from weights, and so mean nothing."""

    def start(self) -> None:
        def enter(module: nn.Module, inputs: Any) -> bool:
            self._running.append(module)
            return True

        def leave(module: nn.Module, outputs: Any) -> None:
            self._running.pop()

        real_tolist = Tensor.tolist

        # On a CPU, `tolist` reads the elements with no operator.
        def tolist(tensor: Tensor) -> Any:
            self._refuse_if_integers_are_read("tolist", [tensor])
            return real_tolist(tensor)

        around_modules(enter, leave)
        Tensor.tolist = tolist  # type: ignore[method-assign, assignment]
        self.__enter__()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if wraps_others(types):
            return NotImplemented  # It comes back as operators on the tensors inside.
        kwargs = kwargs or {}
        if _reads_no_element(func) or is_tracing_shapes():
            return func(*args, **kwargs)
        inputs = tensors_among((args, tuple(kwargs.values())))
        if any(tensor.is_meta for tensor in inputs) or getattr(kwargs.get("device"), "type", "") == "meta":
            return func(*args, **kwargs)
        if func is aten.topk.default and self._running and self._means_nothing(args[0]):
            return self._balanced_topk(*args, **kwargs)
        result = self._run_or_skip(func, args, kwargs, inputs)
        # What is computed from values that mean nothing means nothing either.
        if self._running and any(map(self._means_nothing, inputs)):
            dense = [tensor for tensor in tensors_among(result) if tensor.layout is torch.strided]
            self._from_weights.update(tensor.untyped_storage() for tensor in dense)
        return result

    def _run_or_skip(self, func: Any, args: Any, kwargs: dict[str, Any], inputs: list[Tensor]) -> Any:
        """Deals with the operators that need a rule of their own, and leaves the rest to `_new_result`."""
        reads_hollow = any(map(self._storages.is_hollow, inputs))
        if "c10d" in func.namespace:
            return self._collective(func, args, reads_hollow)
        if func is aten.resize_.default:
            return self._resize(*args)
        returned_names = _returned_arguments(func) if func._schema.is_mutable else None
        if returned_names is not None:
            if reads_hollow:
                return _skip_in_place(func, args, kwargs, returned_names)
            return func(*args, **kwargs)
        if func is aten._local_scalar_dense.default:
            self._refuse_if_integers_are_read("item", inputs)
            return func(*args)
        # Hollow tensors count as equal.
        if func in (aten.equal.default, aten.allclose.default):
            return reads_hollow or func(*args, **kwargs)
        if func is aten.index.Tensor:
            # A mask hides the shape of the result, so it is turned into the positions that it selects.
            indexed, indices = args
            positions = [position for index in indices for position in self._as_positions(index)]
            args = (indexed, positions)
        elif torch.Tag.dynamic_output_shape in func.tags:
            self._refuse_if_data_decides(func.overloadpacket.__name__, inputs)
            return func(*args, **kwargs)
        return self._new_result(func, args, kwargs, must_skip=reads_hollow)

    def _new_result(self, func: Any, args: Any, kwargs: dict[str, Any], must_skip: bool) -> Any:
        """Computes the result of an operator that makes new tensors if all is small, and else makes it up."""
        key = (func, _signature(args), _signature(tuple(kwargs.items())))
        if key not in self._shapes:
            self._shapes[key] = _result_shapes(func, args, kwargs, must_know=must_skip)
        shapes, is_large = self._shapes[key]
        if must_skip or is_large:
            return self._make_up(shapes, func)
        result = func(*args, **kwargs)
        # What a skipped operator should have filled must not hold a NaN.
        return result.zero_() if func.overloadpacket in _UNFILLED else result

    def _make_up(self, shape: Any, func: Any) -> Any:
        """Puts a tensor in the place of each `_Shape` in a result. A large one is hollow."""
        if not isinstance(shape, _Shape):
            if isinstance(shape, list | tuple):
                return type(shape)([self._make_up(item, func) for item in shape])
            return shape
        if shape.nbytes > LARGEST_REAL:
            storage = self._storages.new(shape.nbytes)
            return torch.empty(0, dtype=shape.dtype).set_(storage, 0, shape.size, shape.stride)
        # Floats are 1, `all` is True, and the rest is 0 or False. So it looks like a healthy step: a norm is
        # positive, all is finite, and nothing has overflowed.
        value = shape.dtype.is_floating_point or func.overloadpacket is aten.all
        return torch.empty_strided(shape.size, shape.stride, dtype=shape.dtype).fill_(value)

    def _balanced_topk(self, scores: Tensor, k: int, dim: int = -1, *args: Any, **kwargs: Any) -> Any:
        """A router's scores mean nothing here, so the tokens take the experts in turn."""
        assumptions_made.add("balanced routing")
        # A name for the made-up indices would keep them alive, and the memory probe would count them.
        values = self._new_result(aten.topk.default, (scores, k, dim), {}, must_skip=True)[0]
        self._from_weights.add(values.untyped_storage())
        in_turn = torch.arange(values.numel()) % scores.size(dim)
        # They count up along `dim`, so that each token gets k different experts.
        indices = in_turn.view(values.movedim(dim, -1).shape).movedim(-1, dim).contiguous()
        return values, indices

    def _collective(self, func: Any, args: Any, reads_hollow: bool) -> Any:
        """The fake process group may copy into its outputs, so it gets only collectives on real tensors."""
        if func.namespace == "c10d":
            return _skip_collective(func, args) if reads_hollow else func(*args)
        # The rest are torch's functional collectives, which give new tensors and have meta kernels.
        if not any(map(self._storages.is_hollow, tensors_among(args))):
            return func(*args)
        returns_its_input = func._schema.is_mutable or func.overloadpacket.__name__ == "wait_tensor"
        return args[0] if returns_its_input else self._new_result(func, args, {}, must_skip=True)

    def _resize(self, tensor: Tensor, size: list[int], *args: Any) -> Tensor:
        """A tensor that outgrows its storage and becomes large gets a hollow one."""
        needed = torch.Size(size).numel() * tensor.element_size()
        if needed > max(LARGEST_REAL, tensor.untyped_storage().nbytes()):
            return tensor.set_(self._storages.new(needed), 0, size)  # type: ignore[call-overload]
        return aten.resize_.default(tensor, size, *args)

    def _as_positions(self, index: Tensor | None) -> list[Any]:
        """Turns a mask into one tensor of positions for each of its dimensions. Any other index stays."""
        if index is None or index.dtype not in (torch.bool, torch.uint8):
            return [index]
        self._refuse_if_data_decides("indexing by a mask", [index])
        return list(index.nonzero(as_tuple=True))

    def _means_nothing(self, tensor: Tensor) -> bool:
        """Whether a tensor's values are not those of a real run, as it is hollow or comes from weights."""
        if isinstance(tensor, nn.Parameter) or tensor.requires_grad or self._storages.is_hollow(tensor):
            return True
        return tensor.layout is torch.strided and tensor.untyped_storage() in self._from_weights

    def _refuse_if_integers_are_read(self, what: str, inputs: list[Tensor]) -> None:
        """A whole number that Python reads back is a count or a position, and so may decide a shape."""
        integers = [
            tensor for tensor in inputs if not tensor.is_floating_point() and tensor.dtype != torch.bool
        ]
        self._refuse_if_data_decides(what, integers)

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
def _returned_arguments(func: Any) -> list[str] | None:
    """Names the arguments that an in-place operator returns, or gives None if it makes something new too."""
    returns = func._schema.returns
    if not all(returned.alias_info for returned in returns):
        return None
    written = [
        argument.name
        for argument in func._schema.arguments
        if argument.alias_info and argument.alias_info.is_write
    ]
    return written[: len(returns)]


def _skip_in_place(func: Any, args: Any, kwargs: dict[str, Any], returned_names: list[str]) -> Any:
    """Returns what an in-place operator would: nothing, one of its arguments, or several."""
    if not returned_names:
        return None
    by_name = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False)) | kwargs
    if len(returned_names) == 1:
        return by_name.get(returned_names[0])
    return tuple(by_name[name] for name in returned_names)


def _skip_collective(func: Any, args: Any) -> Any:
    """Returns what one of c10d's operators would: a work that is done, and for some the outputs before it."""
    outputs = args[0]
    done: torch.futures.Future[Any] = torch.futures.Future()
    done.set_result(tensors_among(outputs))
    work = torch._C._distributed_c10d._create_work_from_future(done).boxed()
    return (outputs, work) if len(func._schema.returns) > 1 else work


def _signature(value: Any) -> Any:
    """Returns a key with all in an argument that can decide the shape of a result."""
    if isinstance(value, Tensor):
        stride = value.stride() if value.layout is torch.strided else None
        return value.shape, stride, value.dtype
    if isinstance(value, list | tuple):
        return tuple([_signature(item) for item in value])
    # 1, 1.0 and True are equal as keys, but can give results of different dtypes.
    return type(value), value


def _result_shapes(func: Any, args: Any, kwargs: dict[str, Any], must_know: bool) -> tuple[Any, bool]:
    """Runs an operator on meta tensors. Returns its result as `_Shape`s, and whether any of them is large.

    Unless it `must_know`, a failure counts as a small result, so that the real operator runs.
    """
    all_shapes: list[_Shape] = []

    def on_meta(tensor: Tensor) -> Tensor:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")

    def shape_of(tensor: Tensor) -> _Shape:
        shape = _Shape(tensor.shape, tensor.stride(), tensor.dtype, tensor.untyped_storage().nbytes())
        all_shapes.append(shape)
        return shape

    try:
        meta_args, meta_kwargs = tree_map_only(Tensor, on_meta, (args, kwargs))
        # An operator such as `zeros` has no input to take the device from.
        if any(argument.name == "device" and argument.kwarg_only for argument in func._schema.arguments):
            meta_kwargs = meta_kwargs | {"device": torch.device("meta")}
        meta_func = _meta_grouped_mm if func.overloadpacket.__name__ == "_grouped_mm" else func
        shapes = tree_map_only(Tensor, shape_of, meta_func(*meta_args, **meta_kwargs))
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
    return shapes, any(shape.is_large for shape in all_shapes)


def _meta_grouped_mm(left: Tensor, right: Tensor, offs: Tensor | None = None, *args: Any) -> Tensor:
    """torch tells the shape of its product over experts only for 16 bits, though it computes any."""
    rows = left.size(-2)
    columns = right.size(-1)
    if left.dim() != right.dim():
        return left.new_empty(rows, columns)
    groups = len(left) if offs is None else len(offs)
    return left.new_empty(groups, rows, columns)


def use_gpu_kernels(job: Job) -> None:
    """Makes a CPU keep the tensors that a GPU's kernels keep, in attention, dropout and the optimizer."""
    attention = functional.scaled_dot_product_attention
    dropout = functional.dropout

    def gpu_attention(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        **kwargs: Any,
    ) -> Tensor:
        if _falls_back_to_math(job.kernels, query, key, value, attn_mask):
            with sdpa_kernel(SDPBackend.MATH):
                return attention(query, key, value, attn_mask, dropout_p, is_causal, **kwargs)
        # With dropout a CPU would keep every score, and a GPU's fused kernels only a seed. So it is left out.
        if value.size(-1) < query.size(-1):
            # A CPU also keeps them for heads of two widths, as DeepSeek's are. Flash attention pads those.
            padded = functional.pad(value, (0, query.size(-1) - value.size(-1)))
            return attention(query, key, padded, attn_mask, 0.0, is_causal, **kwargs)[..., : value.size(-1)]
        return attention(query, key, value, attn_mask, 0.0, is_causal, **kwargs)

    def fused_dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
        """A GPU's dropout keeps a mask of one byte for each element, where a CPU's keeps floats."""
        if training and 0 < p < 1 and not inplace:
            output, _mask = torch.native_dropout(input, p, train=True)
            return output
        return dropout(input, p, training, inplace)

    functional.scaled_dot_product_attention = gpu_attention  # type: ignore[assignment]
    functional.dropout = fused_dropout
    # On a GPU torch's optimizers default to their foreach kernels, which make all their temporaries at once.
    if not _offloads_optimizer_to_cpu(job.config):
        optimizers: Any = import_module("torch.optim.optimizer")
        optimizers._get_foreach_kernels_supported_devices = lambda: ["cpu"]


def _falls_back_to_math(kernels: str, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> bool:
    """Follows the choice in torch's sdp_utils.cpp. The math kernel keeps every score, in fp32."""
    if kernels in ("fused", "math"):
        return kernels == "math"
    has_flash = kernels == "ampere"
    if query.dtype == torch.bfloat16 and not has_flash:
        assumptions_made.add("math for bf16")
        return True
    # Queries are grouped if the keys have another number of heads.
    is_grouped = query.dim() == 4 and key.size(1) != query.size(1)
    heads_suit_flash = query.size(-1) == value.size(-1) <= LARGEST_FLASH_HEAD
    can_use_flash = has_flash and mask is None and heads_suit_flash and query.dtype != torch.float32
    if not is_grouped or can_use_flash:
        return False
    # The memory-efficient kernel would serve, but only recent releases let it take grouped queries.
    assumptions_made.add("math for grouped queries")
    return True


def _offloads_optimizer_to_cpu(config: Config) -> bool:
    zero = config.get("zero_optimization")
    if not isinstance(zero, dict):
        return False
    offload = zero.get("offload_optimizer") or {}
    return offload.get("device") == "cpu"
