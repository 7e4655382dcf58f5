"""vLLM on our heap. ``docs/frameworks.md`` says what changes for its user.

Each part is applied when vLLM imports the module that it changes, and only after a check of what it
relies on. Nothing here imports vLLM or starts CUDA before vLLM does.
"""

import atexit
import contextlib
import dataclasses
import functools
import gc
import inspect
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

import _torch_ipcrc_entry as entry

from .. import _native
from .._install import is_installed
from .._settings import settings
from .._sleep import region, regions, sleep, wake
from . import when_imported

# So that vLLM never puts the program's own "weights" to sleep, or all of our "default".
PREFIX = "vllm."

# The public methods of vLLM's CuMemAllocator, with each list of parameters that they have had.
# None stands for a version without the method.
_KNOWN_ALLOCATOR: dict[str, tuple[str | None, ...]] = {
    "get_instance": ("",),
    "use_memory_pool": ("self tag",),
    "sleep": ("self offload_tags", "self offload_tags discardable"),
    "wake_up": ("self tags",),
    "get_current_usage": ("self",),
    "discard": ("self tags", None),
    "cudagraph_pool": ("self", None),
    "release_pools": ("self", None),
    "close": ("self", None),
}


@functools.cache
def adapt() -> None:
    """What vLLM needs in order to run on our memory, whether or not it loads its plug-ins."""
    _change(
        "vllm.distributed.device_communicators.custom_all_reduce",
        _copy_captured_inputs,
        "its custom all-reduce may exit in a CUDA graph. Pass disable_custom_all_reduce=True",
    )
    _change(
        "vllm.utils.mem_utils",
        _count_unused_reserves,
        "its KV cache may be sized too large. Lower gpu_memory_utilization a little",
    )
    _change(
        "vllm.v1.worker.gpu_worker",
        _place_kv_cache,
        "a KV connector may refuse its KV cache. If one does, set TORCH_IPCRC_MEMORY=classic",
    )
    # A worker's extension class can import this package after vLLM has loaded its plug-ins.
    if entry.loaded_by_vllm:
        plug_in()


@functools.cache
def plug_in() -> None:
    """What vLLM's entry point adds to that."""
    _change(
        "vllm.device_allocator.cumem",
        _take_over_sleep,
        "its sleep mode keeps its own allocator, whose tensors can't be sent",
    )


class _UnknownInterface(Exception):
    pass


def _change(name: str, apply: Callable[[ModuleType], None], loss: str) -> None:
    """``apply`` makes all its checks before it changes anything."""

    def checked(module: ModuleType) -> None:
        try:
            apply(module)
        except (_UnknownInterface, AttributeError, TypeError, ValueError) as error:
            version = getattr(sys.modules.get("vllm"), "__version__", "of this version")
            entry.say(
                f"vLLM {version} has an interface that this package doesn't know ({error}), so "
                f"{name} is left as it is, and {loss}."
            )

    when_imported(name, checked)


def _expect(owner: type, method: str, *known: str | None) -> None:
    function = getattr(owner, method, None)
    found = None if function is None else " ".join(inspect.signature(function).parameters)
    if found not in known:
        what = "is missing" if found is None else f"takes ({found.replace(' ', ', ')})"
        raise _UnknownInterface(f"{owner.__name__}.{method} {what}")


def _fields(record: Any) -> set[str]:
    return {field.name for field in dataclasses.fields(record)}


def _copy_captured_inputs(module: ModuleType) -> None:
    """After a capture, vLLM asks cudaIpcGetMemHandle for each input, which mapped memory refuses.

    Outside graphs it first copies the input to a buffer from cudaMalloc. That works in them too.
    """
    _expect(module.CustomAllreduce, "all_reduce", "self inp out registered")
    stock = module.CustomAllreduce.all_reduce

    @functools.wraps(stock)
    def all_reduce(self: Any, inp: Any, *, out: Any = None, registered: bool = False) -> Any:
        return stock(self, inp, out=out, registered=registered and not is_installed())

    module.CustomAllreduce.all_reduce = all_reduce


def _count_unused_reserves(module: ModuleType) -> None:
    """Older versions count what is allocated and what is not PyTorch's, and miss what lies between.

    Our heap takes memory ahead while weights are loaded, which the KV cache may be unable to use.
    """
    if "total_consumed" in _fields(module.MemoryProfilingResult):
        return
    _expect(module.MemorySnapshot, "measure", "self")
    if missing := {"cuda_memory", "non_torch_memory"} - _fields(module.MemorySnapshot):
        raise _UnknownInterface(f"MemorySnapshot has no {min(missing)}")
    stock = module.MemorySnapshot.measure

    @functools.wraps(stock)
    def measure(self: Any) -> None:
        stock(self)
        if is_installed():
            allocated = torch.cuda.memory_allocated(getattr(self, "device_", None))
            self.non_torch_memory = self.cuda_memory - allocated

    module.MemorySnapshot.measure = measure


def _place_kv_cache(module: ModuleType) -> None:
    _expect(module.Worker, "initialize_from_config", "self kv_cache_config")
    _expect(module.Worker, "extend_kv_cache", "self num_blocks", None)
    stock = module.Worker.initialize_from_config
    stock_extend = getattr(module.Worker, "extend_kv_cache", None)

    @functools.wraps(stock)
    def initialize_from_config(self: Any, kv_cache_config: Any) -> Any:
        with _kv_cache_memory(self.vllm_config, kv_cache_config):
            return stock(self, kv_cache_config)

    module.Worker.initialize_from_config = initialize_from_config
    if stock_extend is None:
        return

    # With an extensible cache, the default of newer versions, the connector is only made here.
    @functools.wraps(stock_extend)
    def extend_kv_cache(self: Any, num_blocks: int) -> Any:
        with _connector_memory(self.vllm_config) or contextlib.nullcontext():
            return stock_extend(self, num_blocks)

    module.Worker.extend_kv_cache = extend_kv_cache


def _connector_memory(config: Any) -> contextlib.AbstractContextManager[None] | None:
    """Connectors export the cache and their own buffers, or register them with a network card.

    They get the kinds of memory that they have on stock PyTorch.
    """
    connector = getattr(getattr(config, "kv_transfer_config", None), "kv_connector", None)
    return region(PREFIX + "connector", memory="classic") if connector and is_installed() else None


@contextlib.contextmanager
def _kv_cache_memory(config: Any, cache: Any) -> Iterator[None]:
    if not is_installed():
        yield
        return
    cumem = sys.modules.get("vllm.device_allocator.cumem")
    allocator = getattr(getattr(cumem, "CuMemAllocator", None), "instance", None)
    with contextlib.ExitStack() as stack:
        if for_connector := _connector_memory(config):
            stack.enter_context(for_connector)
            if isinstance(allocator, RegionAllocator):
                stack.enter_context(allocator.leaving_to_vllm("kv_cache"))
        elif not _has_sleep_allocator(config.model_config):
            stack.enter_context(_not_as_a_load())
            _grow_at_once(cache)
        elif isinstance(allocator, RegionAllocator) and _can_sleep():
            with region(PREFIX + "kv_cache"):
                _grow_at_once(cache)
        yield


def _has_sleep_allocator(model_config: Any) -> bool:
    """Before 0.22 it has no setting of its own."""
    in_sleep_mode = getattr(model_config, "enable_sleep_mode", False)
    return bool(getattr(model_config, "enable_cumem_allocator", in_sleep_mode))


@contextlib.contextmanager
def _not_as_a_load() -> Iterator[None]:
    """A heap that has grown much since it last freed a large block takes more than it needs."""
    large_block = torch.empty(2 * 2**20, dtype=torch.uint8, device="cuda")
    yield
    del large_block


def _grow_at_once(cache: Any) -> None:
    """A heap that grows layer by layer takes more ahead, for which vLLM's budget has no room."""
    layers = getattr(cache, "kv_cache_tensors", ())
    # Other layouts are views of one buffer, and their sizes don't add up.
    if all(hasattr(one, "shared_by") and not getattr(one, "block_stride", 0) for one in layers):
        # vLLM's own allocation reports it.
        with contextlib.suppress(torch.OutOfMemoryError):
            torch.empty(sum(one.size for one in layers), dtype=torch.uint8, device="cuda")


def _take_over_sleep(module: ModuleType) -> None:
    stock = module.CuMemAllocator
    methods = {name for name in dir(stock) if name[0] != "_" and callable(getattr(stock, name))}
    for name in sorted(methods | set(_KNOWN_ALLOCATOR)):
        _expect(stock, name, *_KNOWN_ALLOCATOR.get(name, ()))
    deferrable = getattr(sys.modules.get("vllm.device_allocator"), "DEFERRABLE_TAGS", None)
    # One that exists may have memory, which must go on sleeping.
    if stock.instance is None:
        stock.instance = RegionAllocator(stock(), deferrable)


def _can_sleep() -> bool:
    """Only CUDA's start shows whether we stand aside. NCCL keeps fixed segments awake."""
    torch.cuda.init()
    return is_installed() and not settings().fixed_segments


class RegionAllocator:
    """Stands in for vLLM's ``CuMemAllocator``, with a region for each of its tags.

    ``stock`` is vLLM's own, which serves what a region can't. A wake of only some tags also wakes
    all that are not ``deferrable``, if that is given.
    """

    def __init__(self, stock: Any, deferrable: Collection[str] | None) -> None:
        self._stock = stock
        self._deferrable = deferrable
        self._tags: set[str] = set()
        self._left_to_vllm: set[str] = set()
        self._graph_pool: Any = None
        self._weights = _WeightBlocks()
        if hasattr(stock, "release_pools"):
            # Its pools must end before PyTorch does.
            atexit.register(stock.release_pools)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stock, name)

    @contextlib.contextmanager
    def leaving_to_vllm(self, tag: str) -> Iterator[None]:
        self._left_to_vllm.add(tag)
        try:
            yield
        finally:
            self._left_to_vllm.discard(tag)

    @contextlib.contextmanager
    def use_memory_pool(self, tag: str | None = None) -> Iterator[None]:
        tag = self._stock.default_tag if tag is None else tag
        if tag in self._left_to_vllm or not _can_sleep():
            with self._stock.use_memory_pool(tag):
                yield
            return
        recording = self._weights.recording() if tag == "weights" else contextlib.nullcontext()
        with self._region(tag), recording:
            yield
        # What was replaced while loading is free now, and could serve no other region.
        if not torch.cuda.is_current_stream_capturing():
            torch.cuda.empty_cache()

    @contextlib.contextmanager
    def cudagraph_pool(self) -> Iterator[Any]:
        if not _can_sleep():
            with self._stock.cudagraph_pool() as pool:
                yield pool
            return
        self._graph_pool = self._graph_pool or torch.cuda.graph_pool_handle()
        with self._region("cudagraph"):
            yield self._graph_pool

    def sleep(
        self, offload_tags: tuple[str, ...] | str | None = None, discardable: Collection[int] = ()
    ) -> None:
        """``discardable`` has the addresses of weights that need no backup."""
        kept = _as_set(self._stock.default_tag if offload_tags is None else offload_tags)
        gc.collect()
        in_part = {"weights"} & kept & self._tags if discardable else set()
        # A backup can fail, so nothing is discarded before it is made.
        self._sleep(kept - in_part, keep=True)
        self._sleep(self._tags - kept, keep=False)
        if in_part:
            self._weights.sleep_without(discardable)
        if self._stock.get_current_usage():
            self._stock.sleep(tuple(kept), *([discardable] if discardable else []))
        torch.cuda.empty_cache()

    def discard(self, tags: tuple[str, ...] | str) -> None:
        self._sleep(_as_set(tags), keep=False)
        if self._stock.get_current_usage():
            self._stock.discard(tags)

    def wake_up(self, tags: list[str] | None = None) -> None:
        # Newer versions first free what an update has left, for a KV cache that they map later.
        # With no memory of its own, that is all that this call does.
        if not (stock_has_memory := self._stock.get_current_usage()):
            self._stock.wake_up(tags)
        always = set() if self._deferrable is None else self._tags - set(self._deferrable)
        chosen = {tag for tag in self._tags if tags is None or tag in tags} | always
        if names := [PREFIX + tag for tag in chosen]:
            try:
                wake(*names)
            except torch.OutOfMemoryError:
                gc.collect()
                wake(*names)
        if "weights" in chosen:
            self._weights.restore()
        if stock_has_memory:
            self._stock.wake_up(tags)

    def get_current_usage(self) -> int:
        names = {PREFIX + tag for tag in self._tags}
        own = sum(one.nbytes for one in regions() if one.tag in names)
        return own + int(self._stock.get_current_usage())

    def _region(self, tag: str) -> contextlib.AbstractContextManager[None]:
        inside = region(PREFIX + tag)
        self._tags.add(tag)
        return inside

    def _sleep(self, tags: set[str], keep: bool) -> None:
        # With no tag, the whole process would sleep.
        if names := [PREFIX + tag for tag in tags & self._tags]:
            sleep(*names, keep=keep)


def _as_set(tags: Iterable[str] | str) -> set[str]:
    return {tags} if isinstance(tags, str) else set(tags)


@dataclasses.dataclass(frozen=True)
class _Block:
    device: int
    address: int
    size: int

    def as_tensor(self) -> torch.Tensor:
        layout = {"shape": (self.size,), "typestr": "|u1", "data": (self.address, False)}
        array = SimpleNamespace(__cuda_array_interface__={**layout, "version": 2})
        return torch.as_tensor(array, device=torch.device("cuda", self.device))


def _awake_blocks() -> set[_Block]:
    return {
        _Block(segment["device"], block["address"], block["size"])
        for segment in torch.cuda.memory_snapshot()
        for block in segment["blocks"]
        if block["state"] == "active_allocated"
    }


class _WeightBlocks:
    """Newer versions' level 2 discards the parameters and keeps all else that was loaded with them.

    A region is kept or lost as a whole. So it is lost, and the few other blocks are copied here.
    """

    def __init__(self) -> None:
        # Every block of the region, and any that was made elsewhere at the same time.
        self._loaded: set[_Block] = set()
        self._copies: dict[_Block, torch.Tensor] = {}

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        before = _awake_blocks()
        try:
            yield
        finally:
            made = _awake_blocks() - before
            self._loaded |= made
            # A block that was freed in its sleep may have a successor at its address.
            self._forget_copies(made)

    def sleep_without(self, discardable: Collection[int]) -> None:
        name = PREFIX + "weights"
        blocks = self._loaded & _awake_blocks()
        records = [one for one in regions() if one.tag == name]
        has_others = sum(one.nbytes for one in records) > sum(block.size for block in blocks)
        kept = [one for one in blocks if one.address not in discardable]
        # Restoring a private copy would undo what another process has written meanwhile.
        is_shared = any(_native.was_sent(one.address) for one in kept)
        if has_others or is_shared or any(one.asleep for one in records):
            sleep(name, keep=True)
            return
        for device in {block.device for block in blocks}:
            torch.cuda.synchronize(device)
        copies = {one: one.as_tensor().cpu() for one in kept}
        sleep(name, keep=False)
        self._copies = copies
        # These may change before the wake.
        self._forget_copies(_awake_blocks())

    def restore(self) -> None:
        if self._copies:
            for block in _awake_blocks() & self._copies.keys():
                block.as_tensor().copy_(self._copies[block])
            self._copies = {}

    def _forget_copies(self, blocks: set[_Block]) -> None:
        self._copies = {one: copy for one, copy in self._copies.items() if one not in blocks}
