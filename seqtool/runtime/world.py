"""Coordinate the processes of one run. With a single process, nothing here touches torch."""

from __future__ import annotations

import ipaddress
import math
import os
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import TYPE_CHECKING, Any, TypeVar, cast

from seqtool.errors import ConfigError, RunError, SeqtoolError, counted, end_process

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup, Store  # type: ignore[attr-defined]

T = TypeVar("T")

LOOPBACK = "127.0.0.1"

_HEARTBEAT_SECONDS = 10
_GRACE_SECONDS = 30  # for a busy rank to finish after another has died; torchrun gives as long
_NO_LIMIT = timedelta(days=30)
_NAME_INTERFACE = (
    "Set GLOO_SOCKET_IFNAME to the network interface between the nodes, as in "
    "GLOO_SOCKET_IFNAME=eth0. `ip route` lists them."
)


class LostRanks(RunError):
    """Another rank failed or fell silent. If it left a message, that one says more."""


@dataclass(frozen=True)
class World:
    """A world is this process's place among the ranks. Its methods let them meet on the host."""

    rank: int = 0
    size: int = 1
    timeout: int = 600

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Give every rank all ranks' values. This waits for as long as any rank is `busy`."""
        if self.size == 1:
            return [value]
        while True:
            busy, values = zip(*self._exchange(False, value), strict=True)
            if not any(busy):
                return list(values)

    def _exchange(self, busy: bool, value: Any) -> list[tuple[bool, Any]]:
        import torch.distributed as dist

        messages: list[Any] = [None] * self.size
        with watching_ranks(self.timeout):
            dist.all_gather_object(messages, (busy, value))
        return messages

    @contextmanager
    def busy(self) -> Iterator[None]:
        """Wrap long work of this rank alone, so that the waiting ranks do not time out.

        A thread answers their `gather` with a heartbeat, so a rank that dies or freezes is still
        noticed. The block must not call `gather`, which must be every rank's next collective.
        """
        if self.size == 1:
            yield
            return
        done = threading.Event()
        lost: list[LostRanks] = []

        def beat() -> None:
            try:
                while not done.wait(min(_HEARTBEAT_SECONDS, self.timeout / 4)):
                    self._exchange(True, None)
            except LostRanks as error:
                lost.append(error)
                if not done.wait(min(_GRACE_SECONDS, self.timeout)):
                    end_process(f"Error on rank {self.rank}: {error}")

        thread = threading.Thread(target=beat, name="seqtool-heartbeat", daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()
        if lost:
            raise lost[0]

    @contextmanager
    def at_own_pace(self) -> Iterator[None]:
        """Every rank does the block, as slowly as its disk or network needs. Then they meet."""
        with self.busy():
            yield
        self.barrier()

    def to_main(self, value: T) -> list[T]:
        """Give rank 0 all ranks' values, and the others none. No rank may be `busy` meanwhile."""
        if self.size == 1:
            return [value]
        import torch.distributed as dist

        if not self.is_main:
            with watching_ranks(self.timeout):
                dist.gather_object(value, None, dst=0)
            return []
        values: list[Any] = [None] * self.size
        with watching_ranks(self.timeout):
            dist.gather_object(None, values, dst=0)  # Rank 0 need not pickle its own value.
        values[0] = value
        return values

    def from_main(self, value: T) -> T:
        """Give every rank the value of rank 0."""
        sent = value if self.is_main else None
        return cast(T, self.gather(sent)[0])

    def on_each(self, work: Callable[[], T]) -> list[T]:
        """Run `work` on every rank, with no time limit. All get the results, or raise its error."""
        outcome: Any
        with self.busy():
            try:
                outcome = work()
            except SeqtoolError as error:  # Raised at once, it would leave the others waiting.
                outcome = error
        outcomes = self.gather(outcome)
        for outcome in outcomes:
            if isinstance(outcome, SeqtoolError):
                raise outcome
        return outcomes

    def on_main(self, work: Callable[[], T]) -> T:
        """Do as `on_each` does, for work that rank 0 does alone."""
        if self.is_main:
            return self.on_each(work)[0]
        return cast(T, self.on_each(lambda: None)[0])

    @contextmanager
    def held_by_main(
        self, make: Callable[[], AbstractContextManager[T]], otherwise: T
    ) -> Iterator[T]:
        """Rank 0 enters and leaves a context, however long that takes. The rest get `otherwise`."""
        held = [otherwise]
        with ExitStack() as stack:
            self.on_main(lambda: held.append(stack.enter_context(make())))
            yield held[-1]
            self.on_main(stack.close)

    def barrier(self) -> None:
        self.gather(None)

    def sequence_group(self, degree: int) -> ProcessGroup | None:
        """Return the `degree` neighbouring ranks that share this rank's rows, or None for 1."""
        self.check_degree(degree)
        if degree == 1:
            return None
        group = _subgroup(degree, self.timeout)
        self.barrier()  # As in `join_world`, no rank may leave while others are connecting.
        return group

    def patient_group(self) -> ProcessGroup | None:
        """Return a group of all ranks with no time limit, for collectives in `at_own_pace`."""
        if self.size == 1:
            return None
        group = _patient_group()
        self.barrier()  # As in `join_world`, no rank may leave while others are connecting.
        return group

    def check_degree(self, degree: int) -> None:
        if self.size % degree:
            ranks = math.ceil(self.size / degree) * degree
            raise ConfigError(
                f"parallel.sp_degree={degree} does not divide the "
                f"{counted(self.size, 'running rank')}. "
                f"Start the command with `torchrun --nproc-per-node {ranks} -m seqtool`, "
                "or use parallel=data."
            )


def launched_size() -> int:
    """Count the ranks that torchrun, or a launcher that sets the same variables, has started."""
    if "RANK" not in os.environ:
        return 1
    return int(os.environ.get("WORLD_SIZE", 1))


def launched_rank() -> int:
    if launched_size() <= 1:
        return 0
    return int(os.environ["RANK"])


def was_restarted() -> bool:
    """Say whether SLURM has requeued this job, or torchrun has started its ranks again."""
    counts = ("SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT")
    return any(os.environ.get(name, "0") != "0" for name in counts)


def join_world(timeout: int) -> World:
    """Join the launched ranks. The group is made once a process: remaking it races in a sweep."""
    if launched_size() == 1:
        return World()
    import torch
    import torch.distributed as dist
    from torch.distributed import PrefixStore, rendezvous  # type: ignore[attr-defined]

    if not dist.is_initialized():
        backend = "gloo"
        if torch.cuda.is_available():
            # A scheduler may show each task only its own GPU.
            torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
            backend = "cpu:gloo,cuda:nccl"
        wait = timedelta(seconds=timeout)
        with watching_ranks(timeout):
            store = _loopback_store(wait)
            if store is None:
                store, _, _ = next(rendezvous("env://", timeout=wait))
            _check_addresses(PrefixStore("seqtool/host", store))
            dist.init_process_group(
                backend,
                timeout=wait,
                world_size=launched_size(),
                rank=launched_rank(),
                store=PrefixStore("default_pg", store),
            )
    world = World(dist.get_rank(), dist.get_world_size(), timeout)
    # If rank 0 met an error and left while others were still connecting, they would report its
    # death instead of the error.
    world.barrier()
    return world


def _check_addresses(store: Store) -> None:
    """Refuse a loopback address among several hosts, as gloo listens at its host name's address."""
    if os.environ.get("LOCAL_WORLD_SIZE") == str(launched_size()):
        return
    name = socket.gethostname()
    is_hidden = "GLOO_SOCKET_IFNAME" not in os.environ and _resolves_to_loopback(name)
    store.set(str(launched_rank()), f"{int(is_hidden)} {name}")
    hosts = set()
    hidden = []
    for answer in store.multi_get([str(rank) for rank in range(launched_size())]):
        flag, _, host = answer.decode().partition(" ")
        hosts.add(host)
        if flag == "1":
            hidden.append(host)
    if hidden and len(hosts) > 1:
        # The store may end with rank 0's process, so all must have read it first.
        store.set(f"read/{launched_rank()}", "")
        if launched_rank() == 0:
            store.wait([f"read/{rank}" for rank in range(launched_size())])
        raise ConfigError(
            f"The host name {hidden[0]} resolves to loopback there, so the other nodes "
            f"cannot reach its ranks. {_NAME_INTERFACE}"
        )


def _resolves_to_loopback(name: str) -> bool:
    try:
        first = socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)[0]
    except OSError:  # gloo then falls back on loopback.
        return True
    return ipaddress.ip_address(first[4][0]).is_loopback


def under_torchrun() -> bool:
    """Say whether torchrun hosts the store at which the ranks meet, so that it outlives them."""
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


@contextmanager
def watching_ranks(timeout: int) -> Iterator[None]:
    """Turn torch's error for a broken collective into one that tells the user what to do."""
    try:
        yield
    except RuntimeError as error:
        dist = sys.modules.get("torch.distributed")
        if dist is None or launched_size() <= 1:
            raise
        # gloo raises a plain RuntimeError that names its source file.
        if not isinstance(error, dist.DistError) and "gloo/transport" not in str(error):
            raise
        if "Duplicate GPU" in str(error):  # NCCL's words
            raise ConfigError(
                "Two ranks are on one GPU. Start at most one rank for each GPU, with device=auto."
            ) from error
        # The cause is the first sentence, after the source file that torch names in brackets.
        first_line = str(error).strip().partition("\n")[0]
        cause = first_line.rpartition("] ")[2].partition(". ")[0]
        if "connectFullMesh" in str(error):  # gloo's first meeting of the ranks
            raise LostRanks(f"The ranks cannot connect: {cause}\n{_NAME_INTERFACE}") from error
        raise LostRanks(
            f"Another rank has died, or was silent for {timeout} s (parallel.timeout): {cause}\n"
            "If it failed, the log of its node has the cause. "
            "What was saved is kept: run again with the same output.dir to go on."
        ) from error


def leave_world() -> None:
    if launched_size() > 1:
        import torch.distributed as dist

        if dist.is_initialized():
            _subgroup.cache_clear()
            _patient_group.cache_clear()
            dist.destroy_process_group()


def _loopback_store(timeout: timedelta) -> Store | None:
    """Make a store that listens on loopback alone, if the ranks meet there. torch's would not."""
    if under_torchrun() or os.environ.get("MASTER_ADDR") != LOOPBACK:
        return None
    from torch.distributed import TCPStore  # type: ignore[attr-defined]

    port = int(os.environ["MASTER_PORT"])
    is_host = launched_rank() == 0
    listener = None
    if is_host:
        listener = socket.create_server((LOOPBACK, port)).detach()
    return TCPStore(LOOPBACK, port, launched_size(), is_host, timeout, master_listen_fd=listener)


# torch keeps a group until the process leaves the world, so each job of a sweep reuses these two.
@cache
def _subgroup(degree: int, timeout: int) -> ProcessGroup:
    import torch.distributed as dist

    group: ProcessGroup = dist.new_subgroups(degree, timeout=timedelta(seconds=timeout))[0]
    return group


@cache
def _patient_group() -> ProcessGroup:
    import torch.distributed as dist

    group: ProcessGroup = dist.new_group(backend="gloo", timeout=_NO_LIMIT)
    return group
