// What program.py and launch.py hand over. Their layouts follow these.
#pragma once
#include "numbers.h"

enum Op {
  ARITHMETIC, MOVE, NOTHING, EXIT, BRANCH, SWITCH, BARRIER, PROXY_FENCE, SET_REGISTERS, AWAIT_GRID, RELEASE_GRID,
  LOAD, LOAD_ACQUIRE, STORE, ATOMIC, MOVE_MATRIX, MMA, WGMMA, COMMIT, WAIT, COPY, COPY_ARRIVE, TMA_LOAD, TMA_STORE,
  MBARRIER_INIT, MBARRIER_END, MBARRIER_ARRIVE, MBARRIER_WAIT
};
enum Space { GLOBAL, SHARED, PARAMETER };
enum SpecialRegister { THREAD, LANE, BLOCK_X, GRID_X = BLOCK_X + 3 };

struct Instruction {
  int op;
  int guard, negated;  // the register of its predicate, or -1
  int converges;       // whether a warp's lanes wait for each other here
  int results, count;  // of its operands, the results come first
  int modifiers[4];
  u64 first_operand;
  void (*arithmetic)(Register *, const int *operands, u32 lanes);
  const char *where;
};

struct Launch {
  const Instruction *code;
  const int *operands;
  const u64 *constants;  // pairs of a register and its value
  const u64 *tensors;    // pairs of a first address and an end
  u8 *parameters;
  u32 constant_count, tensor_count, parameter_bytes, registers, most_registers, threads, shared_bytes, grid[3];
  u32 dependent, seed, most_steps;
};

struct TensorMap {  // the innermost dimension first
  u64 base, strides[5];
  u32 sizes[5], box[5], rank, element_bytes, swizzle_bytes;
};

constexpr u32 SHARED_BASE = 1024;  // the system's part comes before the kernel's
