// How the blocks that split a row add up their fp32 sums. Each kernel cuts those into pieces, which the blocks own in
// turn. Every block sends each piece to its owner, which adds them in the order of the senders.
//
// The network between SMs is the bound. Stores cross it faster than loads, and a store to the sender itself takes as
// long as any. Warps must aim at different blocks at a time, or they queue at one.
#pragma once
#include "sm90/attention/problem.cuh"

constexpr int MOST_SPLITS = 16;
constexpr int PIECES = 64;
constexpr int SLOTS = PIECES + MOST_SPLITS - 1;  // in which a block receives, by piece and then by sender

struct Route {
  u32 owner, slot;

  INLINE Route(u32 piece, u32 splits, u32 sender) {
    const u32 reciprocal = static_cast<u32>(__fdividef(4096.0f, splits)) + 1;  // exact enough for 256 pieces
    const u32 first = (piece * reciprocal >> 12) * splits;
    owner = piece - first, slot = first + sender;
  }
};

// How many of the first `pieces` come to this block from the others.
INLINE u32 pieces_to_receive(u32 pieces, u32 splits) {
  return (splits - 1) * ((pieces + splits - 1 - cluster::rank()) / splits);
}

// What a block keeps is not counted, so the caller arrives on its own barrier afterwards.
INLINE void send_or_keep(float4* place, float4 value, const mbarrier::Barrier& barrier, u32 owner, u32 sender) {
  if (owner == sender) *place = value;
  else cluster::send(place, value, barrier, owner);
}
