// Loads, stores and atomics.
#pragma once
#include "block.h"

// Where lanes collide, either may win.
inline int lane_in_turn(const Turn &t, int i) { return t.block.launch.seed & 1 ? 31 - i : i; }

// Modifiers: space, bytes of an element, elements, whether signed.
inline void load(const Turn &t) {
  auto [space, size, count, is_signed] = t.now.modifiers;
  Access how = t.access(false);
  how.atomic = t.now.op == LOAD_ACQUIRE;
  const u8 *at = nullptr;
  u64 before = 0;
  EACH_LANE(t.lanes) {
    u64 from = t.address(count, l);
    if (!at || from != before) {
      if (how.atomic) t.warp.history.join(stream.released[from]);
      at = t.touch(space, before = from, size * count, how);
    }
    for (int i = 0, unused = 64 - 8 * size; i < count; i++) {
      u64 value = 0;
      memcpy(&value, at + i * size, size);
      t.operand(i)[l] = is_signed ? s64(value << unused) >> unused : value;
    }
  }
}

// Modifiers: as for a load.
inline void store(const Turn &t) {
  auto [space, size, count, is_signed] = t.now.modifiers;
  for (int turn = 0; turn < 32; turn++) {
    int l = lane_in_turn(t, turn);
    if (!(t.lanes >> l & 1)) continue;
    u8 value[16];
    for (int i = 0; i < count; i++) memcpy(value + i * size, &t.operand(2 + i)[l], size);
    memcpy(t.touch(space, t.address(0, l), size * count, t.access(true), value), value, size * count);
  }
}

// atom, and red, which has no result. Modifiers: space, operation, 1 to acquire + 2 to release, whether signed.
inline void atomic(const Turn &t) {
  auto [space, operation, order, is_signed] = t.now.modifiers;
  for (int turn = 0; turn < 32; turn++) {
    int l = lane_in_turn(t, turn);
    if (!(t.lanes >> l & 1)) continue;
    u64 to = t.address(t.now.results, l);
    if (order & 1) t.warp.history.join(stream.released[to]);
    Access how = t.access(true);
    how.atomic = true;
    u32 &target = *(u32 *)t.touch(space, to, 4, how), x = target, y = t.operand(t.now.results + 2)[l];
    bool less = is_signed ? s32(y) < s32(x) : y < x;
    target = std::array{x + y, less ? y : x, less ? x : y, x & y, x | y, x ^ y, y}[operation];
    if (t.now.results) t.operand(0)[l] = x;
    if (order & 2) {
      stream.released[to].join_from(t.block.id, t.warp.history);
      t.warp.clock()++;
    }
  }
}

// ldmatrix and stmatrix. Modifiers: matrices, whether transposed.
inline void move_matrix(const Turn &t) {
  int count = t.now.modifiers[0], transposed = t.now.modifiers[1], loads = t.now.results;
  u64 rows[32];
  for (int l = 0; l < 8 * count; l++) rows[l] = t.address(loads ? count : 0, l);
  for (int i = 0; i < count; i++) {
    u16 tile[8][8];
    for (int row = 0; loads && row < 8; row++)
      memcpy(tile[row], t.touch(SHARED, rows[8 * i + row], 16, t.access(false)), 16);
    for (int l = 0; l < 32; l++) {
      u16 &low = transposed ? tile[l % 4 * 2][l / 4] : tile[l / 4][l % 4 * 2];
      u16 &high = transposed ? tile[l % 4 * 2 + 1][l / 4] : tile[l / 4][l % 4 * 2 + 1];
      if (loads) {
        t.operand(i)[l] = low | u32(high) << 16;
      } else {
        low = t.operand(2 + i)[l];
        high = t.operand(2 + i)[l] >> 16;
      }
    }
    for (int row = 0; !loads && row < 8; row++)
      memcpy(t.touch(SHARED, rows[8 * i + row], 16, t.access(true), tile[row]), tile[row], 16);
  }
}
