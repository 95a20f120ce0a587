// mma and wgmma.
#pragma once
#include "block.h"
#include "matrix.h"

inline Product product;

// The accumulator comes from the operands that begin at `first`, or is zero.
inline void accumulate(const Turn &t, int first, bool keeps, bool coarsely) {
  for (int r = 0; r < t.now.results; r++)
    for (int l = 0; l < 32; l++) product.accumulator(r, l) = keeps ? from_f32(t.operand(first + r)[l]) : 0;
  coarsely ? product.multiply_coarsely() : product.multiply();
  for (int r = 0; r < t.now.results; r++)
    for (int l = 0; l < 32; l++) t.operand(r)[l] = to_f32(product.accumulator(r, l));
}

// Modifiers: format, registers of B.
inline void mma(const Turn &t) {
  int format = t.now.modifiers[0], count = t.now.modifiers[1];
  product.n = 8;
  product.depth = 16 * count / bytes_of(format);
  product.take_fragment(product.a, format, t.warp.registers, t.operands + 4, 2 * count, 2);
  product.take_fragment(product.b, format, t.warp.registers, t.operands + 4 + 2 * count, count, 1);
  accumulate(t, 4 + 3 * count, true, false);
}

// `rows` rows from `first` on, of the tile that an operand describes.
inline void take_tile(const Turn &t, Product::Operand &to, int operand, bool transposed, int first, int rows) {
  const u64 *bits = t.operand(operand);
  if (std::count(bits, bits + 32, *bits) != 32) t.fail("lanes differ in a descriptor");
  if (*bits >> 49 & 7) t.fail("the executor does not know a descriptor's base offset");
  Descriptor tile(*bits);
  Access how = t.next_access_by(PRODUCTS, false);
  int format = t.now.modifiers[0], size = bytes_of(format);
  for (int piece = 0; piece < 2 * rows; piece++) {
    int row = transposed ? piece / 16 * 8 : piece / 2, k = transposed ? piece % 16 : piece % 2 * 16 / size;
    u32 from = transposed ? tile.row_major(first + row, k) : tile.k_major(first + row, k * size);
    const u8 *at = t.touch(SHARED, from, 16, how);
    for (int i = 0; i < 16 / size; i++) (transposed ? to[k][row + i] : to[k + i][row]) = element(format, at + i * size);
  }
}

// It reads and writes at once, but counts as running until it is awaited. Modifiers: format, operands of A.
// After B come: whether to add, the signs of A and B, and for 16 bits whether a shared A and B are transposed.
inline void wgmma(const Turn &t) {
  int format = t.now.modifiers[0], a = t.now.results, b = a + t.now.modifiers[1], flags = t.now.count - b - 4;
  if (*t.operand(b + 2) != 1 || *t.operand(b + 3) != 1) t.fail("the executor does not negate a wgmma's operands");
  product.n = 2 * t.now.results;
  product.depth = 32 / bytes_of(format);
  if (b - a == 4) product.take_fragment(product.a, format, t.warp.registers, t.operands + a, 4, 2);
  else take_tile(t, product.a, a, flags == 2 && *t.operand(b + 4), t.warp.id % 4 * 16, 16);
  take_tile(t, product.b, b, flags && *t.operand(t.now.count - 1), 0, product.n);
  accumulate(t, 0, *t.operand(b + 1) & 1, format == E4M3);

  Queue &queue = t.warp.queues[PRODUCTS];
  queue.issue(t.now.where, [] {});
  t.warp.awaits.resize(t.block.launch.registers);
  for (int r = 0; r < t.now.results; r++) t.warp.awaits[t.operands[r]] = queue.issued;
}

// For any other instruction, while a wgmma runs. A move only renames an accumulator: ptxas removes it.
inline void check_accumulators(const Turn &t) {
  u32 latest = 0;
  for (int i = t.now.results; i < t.now.count; i++) latest = std::max(latest, t.warp.awaits[t.operands[i]]);
  bool renames = t.now.op == MOVE;
  if (latest > t.warp.queues[PRODUCTS].awaited && !renames) report("reads an unfinished accumulator", t.now.where);
  for (int i = 0; i < t.now.results; i++) t.warp.awaits[t.operands[i]] = renames ? latest : 0;
}
