"""One forward pass's tokens, as the rows of a `Batch`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from sieveops._data.batch import Batch
from sieveops._data.chunks import row_chunks
from sieveops._torch_internals import assert_on_device
from sieveops.integrations.transformers._cache import PAGE_SIZE, PagedLayer, Recent, last_rows, take_rows
from sieveops.integrations.transformers._gradients import Keys

_ROWS_PER_CHUNK = 2048  # absorbed queries and outputs take 270 KB a row at 128 heads


def require(holds: Tensor | bool, message: str) -> None:
    """Raises ValueError. A graph cannot read a tensor back, so there the device asserts."""
    if isinstance(holds, Tensor) and (
        torch.compiler.is_compiling() or (holds.is_cuda and torch.cuda.is_current_stream_capturing())
    ):
        assert_on_device(holds, message)
    elif not holds:
        raise ValueError(message)


class Chunk(NamedTuple):
    """Whole requests, or a part of one."""

    number: int
    rows: slice
    requests: slice


class Pools(NamedTuple):
    """The pools that a step may finish, `ceil(tokens / size)` for each request."""

    starts: Tensor  # [requests, pools], each one's first position
    slots: Tensor  # -1 where it stays unfinished


class Step:
    """A token's position is its rank among its request's tokens, so padding may lie anywhere and is never seen.

    Gradient checkpointing runs its layers again after `commit`. They then leave the cache and each other alone.

    Attributes:
        is_first: whether it continues no cache, so that gradients can reach all of its keys.
        trains_indexers: whether layers are to give `add_loss` their indexers' losses.
    """

    def __init__(self, tokens: Tensor, mask: Any, layers: dict[int, PagedLayer], fp8: bool, indexer_loss: bool) -> None:
        self.fp8, self._layers = fp8, layers
        first = next(iter(layers.values())) if layers else PagedLayer()
        requests, self._new = tokens.shape[:2]
        self._mask = _whole_mask(mask, first, requests, self._new, tokens.device)
        self._end = first.get_seq_length() + self._new
        self.is_first = first.mask is None
        self._has_graph, self._is_over = self.is_first and torch.is_grad_enabled(), False
        self.trains_indexers = indexer_loss and self._has_graph
        self._shared: dict[str, Keys | Tensor] = {}
        self._taken: dict[tuple[int, str], Any] = {}
        self._losses: list[Tensor] = []
        self._rows: dict[torch.device, Rows] = {}
        self._recent: dict[int, dict[str, Recent]] = {index: {} for index in layers}

    def layer(self, index: int) -> PagedLayer:
        return self._layers[index] if self._layers else PagedLayer()

    def rows_on(self, device: torch.device) -> "Rows":
        if device not in self._rows:
            end = self._end.to(device) if isinstance(self._end, Tensor) else self._end
            self._rows[device] = Rows(self._mask.to(device), torch.arange(-self._new, 0, device=device) + end)
        return self._rows[device]

    def with_recent(self, index: int, name: str, new: Tensor, depth: int) -> Tensor:
        """Each request's `depth` earlier rows, and then its new ones without padding, as flat rows."""
        layer, rows = self.layer(index), self.rows_on(new.device)
        earlier = layer.recent[name].rows if name in layer.recent else new.new_zeros(len(new), depth, new.shape[2])
        joined, kept = torch.cat((earlier.to(new.dtype), rows.without_padding(new)), 1), earlier.shape[1]
        if self._layers:
            count = joined.shape[1] if layer.record_past else depth
            self._recent[index][name] = Recent(last_rows(joined.detach(), kept + rows.added, count), depth)
        return joined[:, kept - depth :].flatten(0, 1)

    def share(self, name: str, value: Keys | Tensor) -> None:
        if not self._is_over:
            self._shared[name] = value

    def shared(self, index: int, name: str) -> Any:
        """The latest of that name that a layer before this one has shared."""
        if not self._is_over:
            self.require_graph("layers that share latents")
            self._taken[index, name] = self._shared[name]
        return self._taken[index, name]

    def require_graph(self, subject: str) -> None:
        """For what passes between layers outside their arguments and results, where a reentrant checkpoint loses it."""
        if self._has_graph and not torch.is_grad_enabled():
            raise ValueError(f"{subject} cannot be trained under reentrant checkpointing: set use_reentrant=False")

    def add_loss(self, loss: Tensor) -> None:
        """A layer's, summed over its rows."""
        if not self._is_over:
            self._losses.append(loss)

    def indexer_loss(self) -> Tensor | None:
        """The mean over layers and tokens."""
        if not self._losses:
            return None
        total = torch.stack([loss.to(self._mask.device) for loss in self._losses]).mean()
        return total / self.rows_on(total.device).added.sum().clamp(min=1)

    def commit(self) -> None:
        """Counts the new tokens as cached. A pass that fails midway thus leaves the cache as it was."""
        for index, layer in self._layers.items():
            layer.commit(self._mask, self._end, self._recent[index])
        # A checkpoint's graph holds this step, so holding that graph in turn would keep both alive for ever.
        self._taken = {key: _without_graph(value) for key, value in self._taken.items()}
        self._layers, self._shared, self._losses, self._is_over = {}, {}, [], True


def _without_graph(value: Any) -> Any:
    """A layer that runs again must save what it did before, so what needed a gradient still does."""
    if isinstance(value, Keys):
        return Keys(value.cache, _without_graph(value.tracked))
    if value is None or not value.requires_grad or torch.compiler.is_compiling():
        return value
    return value.detach().requires_grad_()


def step_in(mask: Any) -> Step | None:
    """The step that travels in place of a layer's mask, or of a model's masks."""
    for each in mask.values() if isinstance(mask, dict) else (mask,):
        if isinstance(each, Step):
            return each
    return None


class Rows:
    """The index arithmetic of a step, which the layers on one device share.

    Attributes:
        is_token, lengths: `[requests, tokens]`. A row sees so many of its request's tokens, and padding none.
        added: `[requests, 1]`, how many tokens are new.
        numbers: 0 to the number of rows.
    """

    def __init__(self, mask: Tensor, columns: Tensor) -> None:
        (self.requests, self._width), self._new = mask.shape, len(columns)
        self._columns, self._device = columns, mask.device
        self._before = pad(mask.cumsum(1, dtype=torch.int32), (1, 0))  # the tokens before each column
        self._past = self._before.index_select(1, columns[:1])
        through = self._before.index_select(1, columns + 1)
        self.is_token, self.added = mask.index_select(1, columns), through[:, -1:] - self._past
        self.lengths = through * self.is_token
        self.numbers = self._count(self.requests * self._new)
        self._request = self.numbers[: self.requests, None]
        self.slots = self._slots(self.lengths - 1, self.is_token)

        table = self._count(self.num_pages()).view(-1, self.requests).T.contiguous()
        pieces = list(row_chunks(Batch(self.lengths.flatten(), table), len(self.numbers), _ROWS_PER_CHUNK))
        self.chunks = [
            Chunk(number, rows, slice(rows.start // self._new, (rows.stop - 1) // self._new + 1))
            for number, (rows, _) in enumerate(pieces)
        ]
        self._table = table
        self._known: dict[tuple[Any, ...], Any] = {("batches", 1): [batch for _, batch in pieces]}

    def _count(self, stop: int) -> Tensor:
        return torch.arange(stop, dtype=torch.int32, device=self._device)

    def _slots(self, positions: Tensor, is_stored: Tensor) -> Tensor:
        slots = (positions // PAGE_SIZE * self.requests + self._request) * PAGE_SIZE + positions % PAGE_SIZE
        return torch.where(is_stored, slots, -1).flatten()

    def _recent_rows(self, positions: Tensor, depth: int) -> Tensor:
        """Where `Step.with_recent` puts `positions [requests, n]`."""
        return positions + (self._request * (depth + self._new) + depth - self._past)

    def num_pages(self, pool_size: int = 1) -> int:
        return (self._width // pool_size + PAGE_SIZE - 1) // PAGE_SIZE * self.requests or self.requests

    def batches(self, pool_size: int = 1) -> list[Batch]:
        """For each chunk, the finished pools that its rows see."""
        key = ("batches", pool_size)
        if key not in self._known:
            lengths = self.lengths.flatten() // pool_size
            table = self._table[:, : self.num_pages(pool_size) // self.requests].contiguous()
            self._known[key] = [Batch(lengths[chunk.rows], table[chunk.requests]) for chunk in self.chunks]
        return self._known[key]  # type: ignore[no-any-return]

    def windows(self, size: int) -> list[Batch]:
        """For each chunk, the recent rows in its windows. As in the stock models, padding takes up room in one."""
        key = ("windows", size)
        if key not in self._known:
            first = self._before.index_select(1, (self._columns - (size - 1)).clamp(min=0))
            lengths, starts = (self.lengths - first).flatten(), self._recent_rows(first, size - 1).flatten()
            self._known[key] = [
                Batch(lengths[chunk.rows], starts=starts[chunk.rows], max_length=size) for chunk in self.chunks
            ]
        return self._known[key]  # type: ignore[no-any-return]

    def window_slots(self, size: int) -> Tensor:
        """Where the new tokens lie among the recent rows, or -1 for padding."""
        return torch.where(self.is_token, self._recent_rows(self.lengths - 1, size - 1), -1).flatten()

    def pools(self, size: int) -> Pools:
        key = ("pools", size)
        if key not in self._known:
            numbers = self._past // size + self._count((self._new + size - 1) // size)
            is_finished = numbers < (self._past + self.added) // size
            self._known[key] = Pools(numbers * size, self._slots(numbers, is_finished))
        return self._known[key]  # type: ignore[no-any-return]

    def members(self, size: int, spans: int) -> Tensor:
        """`so.pool`'s indices for pools that reach back over `spans` runs of `size` tokens.

        A recent row holds a value for each span, and then as many gates. The indices count in units of one of these.
        """
        key = ("members", size, spans)
        if key not in self._known:
            places, starts = self._count(spans * size), self.pools(size).starts
            positions = (starts[..., None] + (places - (spans - 1) * size)).flatten(1)
            indices = self._recent_rows(positions, spans * size - 1).view(-1, len(places)) * (2 * spans)
            self._known[key] = torch.where(positions.view_as(indices) >= 0, indices + places // size, -1)
        return self._known[key]  # type: ignore[no-any-return]

    def without_padding(self, new: Tensor) -> Tensor:
        """`new [requests, tokens, dim]` with each request's tokens first, and then filler."""
        if self._new == 1:
            return new
        if ("order",) not in self._known:
            targets = torch.where(self.is_token, self.lengths - 1 - self._past, self._new).long()
            columns = torch.arange(self._new, device=self._device).expand_as(targets)
            order = targets.new_zeros(self.requests, self._new + 1).scatter(1, targets, columns)
            self._known["order",] = order[:, :-1]
        return take_rows(new, self._known["order",])


def _whole_mask(given: Any, layer: PagedLayer, requests: int, new: int, device: torch.device) -> Tensor:
    """Which of the cached and new columns hold a token. A static cache's is as wide as its capacity."""
    past = torch.zeros((requests, 0), dtype=torch.bool, device=device) if layer.mask is None else layer.mask
    if len(past) != requests:
        raise ValueError(f"the cache holds {len(past)} requests, but the input has {requests}")
    seen = layer.get_seq_length()
    width = layer.capacity or seen + new
    require(seen + new <= width, "the static cache is full: give it a larger max_cache_len")
    past, is_new = pad(past, (0, width - past.shape[1])), torch.arange(width, device=past.device) >= seen
    if given is None:
        return past | is_new
    if not isinstance(given, Tensor) or given.dim() != 2 or len(given) != requests:
        got = list(given.shape) if isinstance(given, Tensor) else type(given).__name__
        raise ValueError(f"attention_mask must be a padding mask of shape [{requests}, tokens] on sieveops, got {got}")
    if given.shape[1] != width:
        require(seen + new == given.shape[1], "attention_mask must be a padding mask over the cached and new tokens")
    given = pad(given.to(past.device) != 0, (0, width - given.shape[1]))
    if layer.mask is not None:
        message = "attention_mask must not change for tokens that sieveops has already cached"
        require(((given == past) | is_new).all(), message)
    return given
