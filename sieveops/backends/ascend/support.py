"""What each chip's backend answers about a combination."""

from collections.abc import Iterator

import torch

from sieveops._data.formats import FORMATS
from sieveops.backends.ascend import vendor
from sieveops.backends.ascend.chips import INDEX_DIM, LATENT, PAGE_SIZES, ROPE, Chip
from sieveops.backends.ascend.routes import HERE, MAX_ROPE_FREE_SLOTS, USUAL, Installed, Keys, Route, Wants, choose
from sieveops.backends.priorities import Priority
from sieveops.dispatch import CacheTraits, Combination, Hardware, Support

_MAX_K = 2048
_LARGER_K = range(3072, 8193, 1024)  # on unquantised keys only


def answer(chip: Chip, combination: Combination) -> Support:
    if reason := _wrong_hardware(chip, combination.hardware):
        return Support.no(reason)
    installed = USUAL if combination.hardware.assumed else HERE
    if combination.op == "sparse_attention":
        objections, notes = _attention_objections, _attention_notes
    elif combination.op == "indexer_topk":
        objections, notes = _indexer_objections, _indexer_notes
    else:
        return Support.yes(Priority.ASCEND, (_other_note(chip, installed, combination),))
    if reasons := list(objections(chip, installed, combination)):
        return Support.no(*reasons)
    return Support.yes(Priority.ASCEND, tuple(notes(chip, installed, combination)))


def _wrong_hardware(chip: Chip, hardware: Hardware) -> str | None:
    if hardware.name == chip.name:
        return None
    if hardware.name == "npu":
        return (
            f"SoC {hardware.soc} is not an Ascend {chip.name.upper()}, nor any chip known to have the sparse attention "
            "ops: use an A2 (910B1 to B4), A3 or A5, upgrade sieveops if this chip is newer, or set "
            "SIEVEOPS_BACKEND=torch to accept the slow backend"
        )
    return f"needs an Ascend {chip.name.upper()}, got {hardware.name}"


def _attention_objections(chip: Chip, installed: Installed, combination: Combination) -> Iterator[str]:
    if obstacle := installed.obstacle(vendor.ATTENTION):
        yield obstacle
    if combination.dtype not in (torch.bfloat16, torch.float16):
        yield f"needs a bf16 or fp16 query, got {combination.dtype}"
    if combination.dim not in (LATENT, LATENT + ROPE):
        yield f"needs rows {LATENT} or {LATENT + ROPE} wide, got {combination.dim}"
    if combination.value_dim > LATENT:
        yield f"needs a value_dim of at most {LATENT}, got {combination.value_dim}"
    if combination.heads > chip.attention_heads[-1]:
        yield f"needs at most {chip.attention_heads[-1]} heads, got {combination.heads}"
    for cache in filter(None, (combination.cache, combination.extra_cache)):
        layout = FORMATS[cache.format].layout(cache.dim)
        if layout.scales is None and layout.values.dtype != combination.dtype:
            yield f"would round a {cache.format} cache to the query's {combination.dtype}"


def _attention_notes(chip: Chip, installed: Installed, combination: Combination) -> Iterator[str]:
    features = combination.features
    assert combination.dtype is not None
    wants = Wants(combination.dtype, bool(features & {"return_lse", "return_max", "extra_cache"}), "sink" in features)
    for label, cache in (("", combination.cache), ("extra_cache: ", combination.extra_cache)):
        if cache is not None:
            promised = combination.plain_topk and cache.addressing == "paged" and "counts" not in features
            keys = Keys(cache.format, cache.dim, cache.page_size, cache.packing == "cache", combination.k, promised)
            route, reason = choose(chip, installed, keys, wants)
            if route is not Route.GATHERED and FORMATS[cache.format].layout(cache.dim).rope is None:
                reason = f"a rope-free cache of over {MAX_ROPE_FREE_SLOTS} slots is gathered; see preferred_formats"
            yield f"{label}{route.value} ({reason})" if reason else f"{label}{route.value}"


def _is_quantized(cache: CacheTraits) -> bool:
    return FORMATS[cache.format].layout(cache.dim).scales is not None


def _indexer_objections(chip: Chip, installed: Installed, combination: Combination) -> Iterator[str]:
    cache, k = combination.cache, combination.k
    assert cache is not None
    quantized, stored = _is_quantized(cache), FORMATS[cache.format].layout(cache.dim).values.dtype
    if obstacle := installed.obstacle(vendor.QUANTIZED_INDEXER if quantized else vendor.INDEXER):
        yield obstacle
    if cache.format not in chip.index_formats:
        yield f"the vendor's indexer reads {', '.join(chip.index_formats)}; got {cache.format}"
    elif combination.dtype != stored:
        yield f"the vendor's indexer needs a {stored} query on {cache.format}, got {combination.dtype}"
    if cache.dim != INDEX_DIM:
        yield f"the vendor's indexer needs dim {INDEX_DIM}, got {cache.dim}"
    if combination.heads > chip.indexer_heads[-1]:
        yield f"the vendor's indexer takes at most {chip.indexer_heads[-1]} heads, got {combination.heads}"
    if k > _MAX_K and (quantized or k not in _LARGER_K):
        larger = "" if quantized else f" or a multiple of {_LARGER_K.step} up to {_LARGER_K[-1]}"
        yield f"the vendor's indexer needs k up to {_MAX_K}{larger}, got {k}"
    if cache.addressing != "paged":
        yield "the vendor's indexer needs a block table, got a packed batch"
    if cache.page_size not in PAGE_SIZES:
        yield f"the vendor's indexer needs pages of a multiple of 16 up to 1024, got {cache.page_size}"
    if cache.packing != "cache":
        yield "the vendor's indexer would copy a cache whose planes are not contiguous"


def _indexer_notes(chip: Chip, installed: Installed, combination: Combination) -> Iterator[str]:
    assert combination.cache is not None
    chip, quantized = chip.under(installed.cann_release()), _is_quantized(combination.cache)
    yield "the vendor's indexer breaks ties in no promised order, and ranks NaN and infinite scores as it likes"
    heads = vendor.padded_heads(combination.heads, chip.quantized_indexer_heads if quantized else chip.indexer_heads)
    if heads != combination.heads:
        yield f"its {combination.heads} heads are padded to {heads}"
    if not chip.exact_ranking:
        yield "it rounds scores to bf16 before ranking"
    if combination.dtype == torch.int8:
        yield "it takes weights in fp16" + (", and rounds each head's product to fp16" if chip.exact_ranking else "")
    elif not quantized and not chip.takes_fp32_weights:
        yield f"it takes weights in {combination.dtype}"


def merge_objection(chip: Chip, installed: Installed, parts: int, dim: int) -> str | None:
    if not chip.has_merge:
        return f"not every {chip.name.upper()} has {vendor.MERGE}"
    if not 1 <= parts <= 16 or dim > LATENT or dim % 8:
        return f"{vendor.MERGE} takes 1 to 16 parts of a multiple of 8 up to {LATENT} wide, got {parts} of {dim}"
    return installed.obstacle(vendor.MERGE)


def _other_note(chip: Chip, installed: Installed, combination: Combination) -> str:
    if combination.op == "merge_partials":
        name, reason = vendor.MERGE, merge_objection(chip, installed, combination.parts, combination.dim)
    elif combination.op == "store":
        name, reason = vendor.SCATTER, installed.obstacle(vendor.SCATTER)
    else:
        name, reason = "", "the vendor has no op for it"
    return f"runs as PyTorch ops ({reason})" if reason else f"the vendor's {name}"
