// cp.async and TMA. A copy is checked when it is issued, and moves its bytes as late as it may.
#pragma once
#include <numeric>

#include "barriers.h"
#include "matrix.h"

struct Piece {  // `size` bytes, of which those past `valid` become zero
  u8 *to;
  const u8 *from;
  u32 size, valid;
};

inline Effect copying(std::vector<Piece> pieces) {
  return [pieces = std::move(pieces)] {
    for (auto &piece : pieces) {
      memset(piece.to, 0, piece.size);
      std::copy_n(piece.from, piece.valid, piece.to);
    }
  };
}

// Warps that hold the same element all copy it, so a copy is compared with the last one begun, not with the memory.
inline u8 *touch_copy_target(const Turn &t, u32 to, u32 size, const u8 *value) {
  u8 *at = t.locate(SHARED, to, size, size), *last = &t.block.copied[to];
  t.touch(SHARED, to, size, t.next_access_by(COPIES, true), memcmp(last, value, size) ? nullptr : at);
  memcpy(last, value, size);
  return at;
}

inline void copy_async(const Turn &t) {
  std::vector<Piece> pieces;
  EACH_LANE(t.lanes) {
    u32 size = t.operand(4)[l], valid = t.operand(t.now.count - 1)[l];
    if (valid > size) t.fail("a copy's source is longer than its target");
    const u8 *from = nullptr;
    if (valid) from = t.touch(GLOBAL, t.address(2, l), valid, t.next_access_by(COPIES, false), nullptr, size);
    u8 value[16] = {};
    std::copy_n(from, valid, value);
    pieces.push_back({touch_copy_target(t, t.address(0, l), size, value), from, size, valid});
  }
  t.warp.queues[COPIES].issue(t.now.where, copying(std::move(pieces)));
}

// This makes the warp's copies visible, and nothing else that it wrote.
inline void arrive_after_copies(const Turn &t) {
  Queue &queue = t.warp.queues[COPIES];
  t.block.pending.push_back([&queue, &barrier = mbarrier(t, 0), last = queue.issued, issuer = t.warp.history,
                             agent = agent_of(COPIES, t.warp.id), lanes = t.lanes, where = t.now.where] {
    queue.finish(last);
    barrier.gathering.learn(agent, last);
    arrive_late(barrier, issuer, __builtin_popcount(lanes), 0, where);
  });
  t.warp.clock()++;
}

// Modifier: the engine.
inline void commit_group(const Turn &t) {
  Queue &queue = t.warp.queues[t.now.modifiers[0]];
  queue.groups.push_back(queue.issued);
}

// Modifier: the engine.
inline void await_groups(const Turn &t) {
  int engine = t.now.modifiers[0];
  Queue &queue = t.warp.queues[engine];
  for (; queue.groups.size() > *t.operand(0); queue.groups.pop_front()) queue.awaited = queue.groups.front();
  queue.finish(queue.awaited);
  t.warp.history.learn(agent_of(engine, t.warp.id), queue.awaited);
}

// The pieces of a box, whose coordinates follow its map. Parts outside the tensor read as zero and are not written.
inline std::vector<Piece> box(const Turn &t, int lane, int operand, u32 start, Access in_shared, Access in_global) {
  auto &map = *(const TensorMap *)t.locate(PARAMETER, t.operand(operand)[lane], sizeof(TensorMap), 64);
  u32 bytes = map.element_bytes * std::accumulate(map.box, map.box + map.rank, 1, std::multiplies());
  if (start % std::max(128u, 8 * map.swizzle_bytes)) t.fail("a TMA's shared address is misaligned");
  std::vector<Piece> pieces;
  for (u32 offset = 0; offset < bytes; offset += 16) {
    s64 valid = 16, at = map.base;
    for (u32 i = 0, rest = offset / map.element_bytes; i < map.rank; rest /= map.box[i++]) {
      s64 index = s32(t.operand(operand + 1 + i)[lane]) + s64(rest % map.box[i]);
      if (index < 0 && in_global.writes) t.fail("a TMA store begins at a negative index");
      if (index < 0 || index >= map.sizes[i]) valid = 0;
      else if (i == 0) valid = std::min<s64>(valid, (map.sizes[0] - index) * map.element_bytes);
      at += index * map.strides[i];
    }
    if (at % 16) t.fail("a TMA's box is misaligned");
    u8 *global = valid ? t.touch(GLOBAL, at, valid, in_global, nullptr, 16) : nullptr;
    u8 *shared = t.touch(SHARED, swizzled(start + offset, map.swizzle_bytes), 16, in_shared);
    if (in_shared.writes) pieces.push_back({shared, global, 16, u32(valid)});
    else if (valid) pieces.push_back({global, shared, u32(valid), u32(valid)});
  }
  return pieces;
}

inline void tma_load(const Turn &t, int lane) {
  Mbarrier &barrier = mbarrier(t, t.now.count - 2, lane);
  Event load = barrier.last_load = {t.now.where, barrier.clock, barrier.agent};
  auto pieces = box(t, lane, 2, t.address(0, lane), t.access(load.agent, load.clock, true),
                    t.access(load.agent, load.clock, false));
  s64 bytes = 16 * pieces.size();
  t.block.pending.push_back([&barrier, load, bytes, issuer = t.warp.history, move = copying(std::move(pieces))] {
    if (barrier.clock != load.clock) report("a phase ended before its TMA load", load.where);
    move();
    arrive_late(barrier, issuer, 0, -bytes, load.where);
  });
  t.warp.clock()++;
}

inline void tma_store(const Turn &t, int lane) {
  Access in_shared = t.next_access_by(STORES, false), in_global = t.access(UNTIL_END, ++t.block.steps, true);
  auto pieces = box(t, lane, 0, t.address(t.now.count - 2, lane), in_shared, in_global);
  t.warp.queues[STORES].issue(t.now.where, copying(std::move(pieces)));
}
