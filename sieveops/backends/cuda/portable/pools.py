"""`pool` and `expand_blocks`."""

from torch import Tensor

from sieveops._data.checks import INT32_MAX
from sieveops.backends.cuda.codec import CHUNK, CODE_OF_DTYPE, ELEMENT
from sieveops.backends.cuda.launch import load
from sieveops.backends.cuda.params import I32, I64, POINTER, U32, Struct, Values
from sieveops.backends.cuda.portable.kernel import PortableOp, byte_stride, launch_threads, portable_spec
from sieveops.dispatch import ExpandBlocksCall, PoolCall

_ITEMS_A_LANE, _MOST_WAYS = 4, 16
_EXPAND_THREADS = 512

_TABLE = Struct("Table", base=POINTER, stride=I64, element=ELEMENT)
_POOL_PARAMS = Struct(
    "Params",
    values=_TABLE,
    gates=_TABLE,
    bias=_TABLE,
    indices=POINTER,
    out=POINTER,
    indices_stride=I64,
    out_stride=I64,
    num_groups=I64,
    num_tokens=U32,
    width=I32,
    dim=I32,
    ways=I32,
)
_EXPAND_PARAMS = Struct(
    "Params",
    blocks=POINTER,
    lengths=POINTER,
    out=POINTER,
    blocks_stride=I64,
    out_stride=I64,
    count=I32,
    block_size=I32,
    width=I32,
    tail=I32,
)
_POOLS = tuple(portable_spec("pool", _POOL_PARAMS, ALIGNED=aligned) for aligned in (0, 1))
_EXPAND = portable_spec("expand_blocks", _EXPAND_PARAMS, THREADS=_EXPAND_THREADS)


def _table(tensor: Tensor | None) -> Values:
    if tensor is None:
        return _TABLE.fill(base=0, stride=0, element=0)
    return _TABLE.fill(base=tensor.data_ptr(), stride=byte_stride(tensor, 0), element=CODE_OF_DTYPE[tensor.dtype])


def _pool(call: PoolCall) -> None:
    (tokens, dim), (groups, width) = call.values.shape, call.indices.shape
    ways = min(1 << (max(width - 1, 0) // _ITEMS_A_LANE).bit_length(), _MOST_WAYS)
    params = _POOL_PARAMS.fill(
        values=_table(call.values),
        gates=_table(call.gates),
        bias=_table(call.bias),
        indices=call.indices.data_ptr(),
        out=call.out.data_ptr(),
        indices_stride=call.indices.stride(0),
        out_stride=byte_stride(call.out, 0),
        num_groups=groups,
        num_tokens=min(tokens, INT32_MAX),
        width=width,
        dim=dim,
        ways=ways,
    )
    tables = (each for each in (call.values, call.gates, call.bias) if each is not None)
    is_aligned = dim % CHUNK == 0 and all((each.data_ptr() | byte_stride(each, 0)) % 16 == 0 for each in tables)
    launch_threads(_POOLS[is_aligned], call.out, groups * -(-dim // CHUNK) * ways, params)


def _expand_blocks(call: ExpandBlocksCall) -> None:
    blocks, out = call.blocks, call.out
    params = _EXPAND_PARAMS.fill(
        blocks=blocks.data_ptr(),
        lengths=call.lengths.data_ptr(),
        out=out.data_ptr(),
        blocks_stride=blocks.stride(0),
        out_stride=out.stride(0),
        count=blocks.shape[1],
        block_size=call.block_size,
        width=out.shape[1],
        tail=bool(call.tail),
    )
    load(_EXPAND, out.get_device()).launch((out.shape[0], 1, 1), _EXPAND_THREADS, 0, params)


POOL = PortableOp(_pool, _POOLS, features=("bias",))
EXPAND_BLOCKS = PortableOp(_expand_blocks, (_EXPAND,), features=("tail",))
