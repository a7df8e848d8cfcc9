"""The small cases alone must catch each of these mistakes, and by a wrong result rather than by a crash."""

import copy
import math
from dataclasses import replace

import pytest
import torch

import sieveops as so
from sieveops._conformance.case import SMALL, choose
from sieveops._conformance.cases import all_cases
from sieveops._conformance.runner import Runner
from sieveops._ops.catalog import OPS
from sieveops.dispatch import Support, backends

WRONG = {}


def wrong(op):
    def register(kernel):
        WRONG[kernel.__name__] = op, kernel

    return register


@wrong("sparse_attention")
def base_2_lse(call, right):
    right(call)
    if call.out_lse is not None:
        call.out_lse /= math.log(2)


@wrong("sparse_attention")
def plus_inf_for_empty_rows(call, right):
    right(call)
    if call.out_lse is not None:
        call.out_lse.masked_fill_(call.out_lse == -math.inf, math.inf)


@wrong("sparse_attention")
def ignores_a_small_q(call, right):
    right(replace(call, q=call.q * 0) if call.q.abs().max() < 1 else call)


@wrong("sparse_attention")
def drops_the_last_keys(call, right):
    right(
        call if call.indices is None else replace(call, indices=call.indices[:, : call.indices.shape[1] // 8 * 8 - 1])
    )


@wrong("sparse_attention")
def stops_at_the_first_hole(call, right):
    if call.indices is not None:
        call = replace(call, indices=call.indices.where((call.indices < 0).cumsum(1) == 0, -1))
    right(call)


@wrong("sparse_attention")
def sink_in_the_lse(call, right):
    right(call)
    if call.sink is not None and call.out_lse is not None:
        call.out_lse.copy_(call.out_lse.logaddexp(call.sink))


@wrong("sparse_attention")
def one_percent_off_in_the_last_head(call, right):
    right(call)
    call.out[:, -1] *= 1.01


@wrong("sparse_attention")
def leaves_empty_rows_unwritten(call, right):
    out = torch.empty_like(call.out)
    right(replace(call, out=out))
    call.out.copy_(out.where(out.any(-1, keepdim=True), call.out))


@wrong("sparse_attention")
def masks_by_multiplying(call, right):
    right(call)
    if call.indices is not None and call.cache.num_slots:
        first = so.gather(call.cache, torch.tensor([0]))[:, : call.value_dim]
        call.out[(call.indices < 0).any(1)] += 0 * first


@wrong("sparse_attention")
def ignores_the_page_stride(call, right):
    plane, *others = call.cache.planes
    dense = plane.as_strided(plane.shape, plane.contiguous().stride())
    right(replace(call, cache=so.PagedCache(call.cache.format, dense, *others, page_size=call.cache.page_size)))


@wrong("indexer_logits")
def reads_a_planar_page_by_token(call, right):
    if call.cache.format == "fp8_index":
        plane = call.cache.planes[0]
        call = replace(call, cache=so.PagedCache("fp8_index_split", plane[..., :128], plane[..., 128:]))
    right(call)


@wrong("indexer_logits")
def takes_weights_as_positive(call, right):
    right(replace(call, weights=call.weights.abs()))


@wrong("indexer_logits")
def overflows_fp16(call, right):
    wide = torch.empty(call.out.shape)
    right(replace(call, out=wide, out_dtype=torch.float32))
    call.out.copy_(wide)


@wrong("indexer_logits")
def clamps_bad_pages(call, right):
    batch = call.batch
    if batch.is_causal and batch.block_table is not None:
        table = batch.block_table.clamp(0, call.cache.num_pages - 1)
        options = {"cu_seqlens_q": batch.cu_seqlens_q, "max_length": batch.max_length}
        batch = so.Batch.causal(batch.lengths, table, compress_ratio=batch.compress_ratio, **options)
    right(replace(call, batch=batch))


@wrong("topk")
def ties_to_the_highest_position(call, right):
    right(call)
    if call.lengths is None and call.column_starts is None:
        mirrored = so.topk(call.scores.flip(1), call.k)
        full = (mirrored >= 0).all(1)
        call.out[full] = (call.scores.shape[1] - 1 - mirrored.flip(1))[full]


@wrong("topk")
def ranks_minus_zero_below_zero(call, right):
    is_minus_zero = (call.scores == 0) & call.scores.signbit()
    right(call)
    right(replace(call, scores=call.scores.masked_fill(is_minus_zero, -1e-45), return_scores=False, out_scores=None))


@wrong("topk")
def ranks_by_16_bits(call, right):
    right(call)
    right(replace(call, scores=call.scores.bfloat16(), return_scores=False, out_scores=None))


@wrong("topk")
def picks_nan(call, right):
    right(replace(call, scores=call.scores.where(~call.scores.isnan(), math.inf)))


@wrong("topk")
def writes_past_its_result(call, right):
    right(call)
    if call.out.is_contiguous():
        call.out.as_strided((call.out.numel() + 1,), (1,))[-1] = -1


@wrong("topk")
def scribbles_on_its_input(call, right):
    right(call)
    call.scores.nan_to_num_()


@wrong("store")
def stores_padded_rows_at_slot_0(call, right):
    right(replace(call, slots=call.slots.clamp(min=0)))


@wrong("store")
def rounds_twice(call, right):
    right(replace(call, values=call.values.bfloat16(), rope=None if call.rope is None else call.rope.bfloat16()))


def changed(call, step, **changes):
    """The call with other settings in its norm or rotary, if it has one."""
    if getattr(call, step) is None:
        return call
    other = copy.copy(getattr(call, step))
    vars(other).update(changes)
    return replace(call, **{step: other})


@wrong("store")
def rounds_between_the_steps_and_the_store(call, right):
    rows = call.values if call.rope is None else torch.cat([call.values, call.rope], 1)
    rows = so.transform(rows, norm=call.norm, rotary=call.rotary, hadamard=call.hadamard, backend="torch")
    right(replace(call, values=rows, rope=None, norm=None, rotary=None, hadamard=False))


@wrong("store")
def takes_every_pair_as_interleaved(call, right):
    right(changed(call, "rotary", interleaved=True))


@wrong("quantize_query")
def leaves_out_the_hadamard_factor(call, right):
    right(call)
    call.out_weights *= 2 if call.hadamard else 1


@wrong("quantize_query")
def turns_the_last_channels(call, right):
    right(changed(call, "rotary", offset=None))


@wrong("transform")
def never_turns_back(call, right):
    right(changed(call, "rotary", inverse=False))


@wrong("transform")
def has_its_own_eps(call, right):
    right(changed(call, "norm", eps=1e-6))


@wrong("transform")
def wraps_int64_positions(call, right):
    right(changed(call, "rotary", positions=call.rotary and call.rotary.positions.int()))


@wrong("transform")
def rounds_after_the_norm(call, right):
    right(replace(call, x=so.transform(call.x, norm=call.norm, backend="torch"), norm=None))


@wrong("store")
def drops_the_sign_of_fp4_zeros(call, right):
    right(call)
    if call.cache.format.startswith("fp4"):
        call.cache.fields.values.sub_(0x80 * (call.cache.fields.values // 16 == 8).byte())


@wrong("quantize_query")
def skips_the_rounding_to_fp4(call, right):
    right(replace(call, fp4=False))


@wrong("gather")
def wraps_int64_slots(call, right):
    right(replace(call, slots=call.slots.int()))


@wrong("merge_partials")
def uses_empty_parts(call, right):
    right(call)
    call.out += 0 * call.outs.sum(0)


@wrong("merge_topk")
def picks_missing_candidates(call, right):
    right(replace(call, positions=call.positions.abs()))


@wrong("pool")
def pools_token_0_for_a_bad_index(call, right):
    right(replace(call, indices=call.indices.clamp(min=0)))


@wrong("pool")
def adds_the_bias_in_reverse(call, right):
    right(replace(call, bias=None if call.bias is None else call.bias.flip(0)))


@wrong("expand_blocks")
def sorts_the_blocks(call, right):
    right(replace(call, blocks=call.blocks.sort(1).values))


@wrong("expand_blocks")
def expands_past_the_length(call, right):
    right(call if call.tail else replace(call, lengths=call.lengths + call.block_size))


@wrong("force_ends")
def counts_the_last_from_the_width(call, right):
    right(replace(call, lengths=None))


@wrong("block_logits")
def scores_block_0_for_none(call, right):
    right(replace(call, blocks=call.blocks.clamp(min=0)))


@wrong("mark_logits")
def keeps_what_a_row_does_not_see(call, right):
    table = call.batch.block_table
    right(
        replace(call, batch=so.Batch(call.batch.row_lengths(len(call.logits)), table * 0)) if len(table) == 3 else call
    )


@wrong("mark_logits")
def lets_nan_spoil_a_block(call, right):
    right(call)
    if call.out_blocks is not None:
        size = call.block_size
        cells = torch.nn.functional.pad(call.logits, (0, -call.logits.shape[1] % size)).unflatten(1, (-1, size))
        call.out_blocks.masked_fill_(cells.isnan().any(2), math.nan)


@wrong("resolve_picks")
def leaves_short_rows_as_picked(call, right):
    right(replace(call, columns=call.columns.where(call.columns >= 0, 2**31 - 1)))


def failures_of(op):
    outcomes = Runner("cpu").run_all(choose(all_cases(), SMALL, [op]), ["fake"])
    return (outcome.details[0] for outcome in outcomes if outcome.status == "failed")


@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_backend_is_caught(fake_backend, name):
    op, kernel = WRONG[name]
    fake_backend(op, kernel)
    assert any(" wrong" in message or "was written to" in message for message in failures_of(op))


@pytest.mark.parametrize("op", sorted({op for op, _ in WRONG.values()}))
def test_the_same_backend_passes_without_its_mistake(fake_backend, op):
    fake_backend(op, lambda call, right: right(call))
    assert list(failures_of(op)) == []


def batch_dependent_logits(self, call):
    backends()["torch"].indexer_logits(call)
    call.out *= 1 + 2**-22 * len(call.q)


@pytest.mark.parametrize("asked", ["auto", "fake"])
@pytest.mark.parametrize(("declared", "status"), [(True, "failed"), (False, "passed")])
def test_exactness_is_asked_of_the_backend_that_ran_if_it_declares_it(add_backend, asked, declared, status):
    add_backend("fake", (), Support.yes(99), indexer_logits=batch_dependent_logits, invariant_logits=declared)
    cases = choose(
        all_cases(), SMALL, patterns=["indexer_logits/as_if_alone/2", "indexer_logits/prefill_equals_decode"]
    )
    assert [outcome.status for outcome in Runner("cpu").run_all(cases, [asked])] == [status] * 2


def test_two_exact_backends_need_not_agree(add_backend):
    def for_one_row(self, combination):
        return Support.yes(99) if combination.rows_per_request == 1 else Support.no("needs one row")

    members = {"indexer_logits": batch_dependent_logits, "supports_combination": for_one_row}
    add_backend("fake", (), invariant_logits=True, **members)
    (case,) = choose(all_cases(), SMALL, patterns=["indexer_logits/as_if_alone/2"])
    assert Runner("cpu").run(case, "auto").status == "passed"


def test_the_built_in_kernels_declare_exactness():
    declaring = {name for name, backend in backends().items() if backend.invariant_logits}
    assert declaring == {"torch", "triton", "cuda_sm90", "cuda_sm100"}


# `indexer_topk` has no fused form on the torch backend, so these change the arguments of its composite one.
WRONG_SELECTIONS = {
    "keeps one too few": lambda call: replace(call, keep_last=max(call.keep_last - 1, 0)),
    "looks outside within": lambda call: replace(call, within=None),
    "takes blocks as half their size": lambda call: replace(
        call, block_size=call.block_size // (1 + bool(call.top_blocks))
    ),
}


@pytest.mark.parametrize("name", WRONG_SELECTIONS)
def test_a_wrong_selection_is_caught(add_backend, name):
    def indexer_topk(_, call):
        OPS["indexer_topk"](WRONG_SELECTIONS[name](call), "torch")

    add_backend("fake", ops=(), indexer_topk=indexer_topk, features=set(dict(OPS["indexer_topk"].record.features)))
    cases = choose(all_cases(), SMALL, ["indexer_topk"], ["/keep/", "/top_blocks/", "/within/"])
    outcomes = Runner("cpu").run_all(cases, ["fake"])
    assert any(outcome.status == "failed" and " wrong" in outcome.details[0] for outcome in outcomes)
