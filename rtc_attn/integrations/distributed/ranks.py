"""All communication. Tensors travel as bytes: from GPU to GPU with NCCL, and otherwise through host memory.

NCCL works on the current device, which need not be that of the tensors, so theirs is selected around each of its calls.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rtc_attn.core.arguments import check_integer
from rtc_attn.core.env import is_switched_on
from rtc_attn.integrations.distributed.notes import notes_of

HOST = torch.device("cpu")
NCCL_SMS = 8  # NCCL's transfers are kernels, which cannot start while a persistent one holds every SM
REFUSED = "refused its arguments: "


class Ranks:
    """A process group, as this process sees it."""

    def __init__(self, group: Any) -> None:
        if not (dist.is_available() and dist.is_initialized()):
            raise RuntimeError("torch.distributed is not initialised; call torch.distributed.init_process_group first")
        self._group = dist.group.WORLD if group is None else group
        if not isinstance(self._group, dist.ProcessGroup):
            raise TypeError(f"group is {group!r}; it needs a process group that this process belongs to")
        self.rank: int = self._group.rank()
        self.size: int = self._group.size()
        self._has_nccl = "nccl" in dist.get_backend_config(self._group)
        self.sms_for_transfers = NCCL_SMS if self._has_nccl else 0
        self._notes = notes_of(self._group)

    def gather(self, x: Tensor) -> Tensor:
        """Every rank's x, stacked on a new first axis."""
        data = self._for_sending(x)
        gathered = data.new_empty(self.size * len(data))
        all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor  # its name before 2.13
        with torch.cuda.device_of(data):
            all_gather(gathered, data, self._group)
        return _restored(gathered, x, self.size)

    def circulate(self, own: dict[str, Tensor]) -> Iterator[dict[str, Tensor]]:
        """The tensors of this rank, then of the one before it, and so on. The next travel while these are in use."""
        held = own
        for _ in range(self.size - 1):
            receive = self.pass_on(held)
            yield held
            held = receive()
        yield held

    def pass_on(self, own: dict[str, Tensor], first_tag: int = 0) -> Callable[[], dict[str, Tensor]]:
        """Starts to send tensors to the next rank. The function waits for those of the one before, and returns them.
        Transfers that overlap need different tags."""
        if self.size == 1:
            return lambda: own
        after, before = (dist.get_global_rank(self._group, (self.rank + side) % self.size) for side in (1, -1))
        outgoing = [self._for_sending(x) for x in own.values()]
        incoming = [torch.empty_like(data) for data in outgoing]
        operations = [
            dist.P2POp(operation, data, peer, self._group, tag)
            for operation, buffers, peer in ((dist.isend, outgoing, after), (dist.irecv, incoming, before))
            for tag, data in enumerate(buffers, first_tag)
        ]
        # NCCL's stream waits for the work queued so far, which includes the last use of the memory of `incoming`.
        with torch.cuda.device_of(outgoing[0]):
            transfers = dist.batch_isend_irecv(operations)

        def receive() -> dict[str, Tensor]:
            with torch.cuda.device_of(outgoing[0]):
                for transfer in transfers:
                    transfer.wait()  # with NCCL the current stream waits, and not the host
            return {name: _restored(data, x) for (name, x), data in zip(own.items(), incoming, strict=True)}

        return receive

    @contextlib.contextmanager
    def agreement(self) -> Iterator[dict[str, object]]:
        """Wraps the checks of a call, which list what must be the same on all ranks. Then all raise, or none."""
        terms: dict[str, object] = {}
        with self.sharing_errors():
            yield terms
        own = {name: (x.dtype, x.shape) if isinstance(x, Tensor) else x for name, x in terms.items()}
        # Under NCCL only a change is told. If one rank alone has one, it hears nothing back, and so sends no tensor.
        if self._has_nccl and own == self._notes.agreed and not is_switched_on("RTC_ATTN_CHECK"):
            return self._notes.skip()
        notes = self._notes.exchange(
            ", ".join(f"{name} = {_described(x)}" for name, x in terms.items() if x is not None)
        )
        for rank, note in enumerate(notes):
            if note.startswith(REFUSED):
                raise RuntimeError(f"rank {rank} {note}")
        for rank, note in enumerate(notes):
            if note != notes[0]:
                raise ValueError(f"rank 0 has {notes[0]}; rank {rank} has {note}; they need the same")
        self._notes.agreed = own

    @contextlib.contextmanager
    def sharing_errors(self) -> Iterator[None]:
        """An error leaves at once, and takes this rank's place in the `agreement` that the others come to next."""
        try:
            yield
        except Exception as error:
            with contextlib.suppress(RuntimeError):  # the store ends with rank 0, which may have raised already
                self._notes.post(f"{REFUSED}{error}")
            raise

    def _for_sending(self, x: Tensor) -> Tensor:
        data = x.detach().contiguous().as_strided((x.numel(),), (1,)).view(torch.uint8)
        return data if self._has_nccl else data.to(HOST)


def check_ranks(rank: int, nranks: int, group: Any = None) -> None:
    """Check that `rank` and `nranks` are those of the process group.

    Call it just before an attention call, because that is where the other ranks learn of an error.

    Args:
        rank, nranks: the expected rank of this process, and the expected number of ranks.
        group: a process group of torch.distributed. None stands for the default group.

    Returns:
        None.

    Raises:
        TypeError: `rank` or `nranks` is not an integer, or `group` is not a process group.
        ValueError: they are not those of the group.
        RuntimeError: torch.distributed is not initialised.

    Example:
        >>> import torch.distributed as dist
        >>> from rtc_attn.integrations.distributed import check_ranks
        >>> dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)  # one rank, for a notebook
        >>> check_ranks(rank=0, nranks=1)
        >>> dist.destroy_process_group()
    """
    ranks = Ranks(group)
    with ranks.sharing_errors():
        if (check_integer("rank", rank, 0), check_integer("nranks", nranks, 1)) != (ranks.rank, ranks.size):
            raise ValueError(
                f"rank is {rank} and nranks is {nranks}; they need to be the process group's, "
                f"{ranks.rank} and {ranks.size}"
            )


def _restored(data: Tensor, like: Tensor, *stack: int) -> Tensor:
    return data.to(like.device).view(like.dtype).view((*stack, *like.shape))


def _described(value: object) -> str:
    return f"{value.dtype} {list(value.shape)}".removeprefix("torch.") if isinstance(value, Tensor) else str(value)
