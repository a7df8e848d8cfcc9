"""Query-key products in fp32, for the kernels that take any type, width and alignment."""

import triton
import triton.language as tl

from sieveops.backends.triton.lib.batch_view import Tokens
from sieveops.backends.triton.lib.cache_view import CacheView, load_rows
from sieveops.backends.triton.lib.codec import decode
from sieveops.backends.triton.lib.language import ceil_div, dot, span
from sieveops.backends.triton.lib.tensor_view import Strided, vectors_at


@triton.jit
def general_products(
    q: Strided,
    row: tl.tensor,
    heads: tl.tensor,
    num_heads: tl.tensor,
    dim: tl.tensor,
    cache: CacheView,
    tokens: Tokens,
    QUERY: tl.constexpr,
    COLUMNS: tl.constexpr,
    PRECISION: tl.constexpr,
    FORMAT: tl.constexpr,
) -> tl.tensor:
    """`[keys, heads]` products in fp32, `COLUMNS` of the row at a time."""
    products = tl.zeros((tokens.pages.shape[0], heads.shape[0]), tl.float32)
    for block in span(0, ceil_div(dim, COLUMNS)):
        columns = (block * COLUMNS + tl.arange(0, COLUMNS))[:, None]
        stored = tl.load(
            vectors_at(q, row, heads)[None, :] + columns, (heads < num_heads)[None, :] & (columns < dim), 0
        )
        keys = load_rows(cache, tokens, block * COLUMNS, dim, COLUMNS, FORMAT)
        products += dot(keys, decode(stored, QUERY, FORMAT.has_e4m3), None, PRECISION)
    return products
