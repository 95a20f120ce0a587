// One warp's next instruction, with its lanes in step.
#pragma once
#include "copies.h"
#include "memory.h"
#include "products.h"

// Lanes that have parted run lowest address first, and wait for each other at any instruction marked .sync.
inline void regroup(Warp &w, const Instruction *code) {
  auto rank = [&](int pc) { return std::pair(code[pc].converges, pc); };
  EACH_LANE(w.active) w.lane_pcs[l] = w.pc;
  w.pc = w.lane_pcs[__builtin_ctz(w.live)];
  EACH_LANE(w.live) if (rank(w.lane_pcs[l]) < rank(w.pc)) w.pc = w.lane_pcs[l];
  w.active = 0;
  EACH_LANE(w.live) w.active |= u32(w.lane_pcs[l] == w.pc) << l;
  if (code[w.pc].converges && w.active != w.live) fail("a warp's lanes wait in different places", code[w.pc].where);
}

inline void branch(const Turn &t) {
  EACH_LANE(t.lanes) {
    u32 choice = t.now.op == SWITCH ? 1 + u32(t.operand(0)[l]) : 0;
    if (choice >= u32(t.now.count)) t.fail("a jump past its table");
    t.warp.lane_pcs[l] = t.operand(choice)[l];
  }
  t.warp.active &= ~t.lanes;
}

// A role that wants more registers waits until others have given them up.
inline Outcome set_registers(const Turn &t) {
  int more = *t.operand(0) - t.warp.most_registers;
  if (more > t.block.spare_registers) return Outcome::BLOCKED;
  t.block.spare_registers -= more;
  t.warp.most_registers += more;
  return Outcome::GOES_ON;
}

inline Outcome perform(const Turn &t) {
  Warp &w = t.warp;
  switch (t.now.op) {
    case ARITHMETIC:
    case MOVE: t.now.arithmetic(w.registers, t.operands, t.lanes); break;
    case NOTHING: break;
    case EXIT: w.live &= ~t.lanes, w.active &= ~t.lanes; return Outcome::SIGNALLED;
    case BRANCH:
    case SWITCH: branch(t); break;
    case BARRIER: return named_barrier(t);
    case PROXY_FENCE: w.history.fence(), w.clock()++; break;
    case SET_REGISTERS: return set_registers(t);
    case AWAIT_GRID: w.history.grids |= stream.ended_at_wait; break;
    case RELEASE_GRID: t.block.ended_at_release &= w.history.grids; break;
    case LOAD:
    case LOAD_ACQUIRE: load(t); break;
    case STORE: store(t); break;
    case ATOMIC: atomic(t); return Outcome::SIGNALLED;
    case MOVE_MATRIX: move_matrix(t); break;
    case MMA: mma(t); break;
    case WGMMA: wgmma(t); break;
    case COMMIT: commit_group(t); break;
    case WAIT: await_groups(t); break;
    case COPY: copy_async(t); break;
    case COPY_ARRIVE: arrive_after_copies(t); return Outcome::SIGNALLED;
    case TMA_LOAD: EACH_LANE(t.lanes) tma_load(t, l); return Outcome::SIGNALLED;
    case TMA_STORE: EACH_LANE(t.lanes) tma_store(t, l); break;
    case MBARRIER_INIT: EACH_LANE(t.lanes) start_mbarrier(t, l); break;
    case MBARRIER_END: EACH_LANE(t.lanes) mbarrier_memory(t, t.address(0, l), true) = ~0ull; break;
    case MBARRIER_ARRIVE: arrive(t); return Outcome::SIGNALLED;
    case MBARRIER_WAIT: return await_phase(t);
  }
  return Outcome::GOES_ON;
}

inline u32 guarded_lanes(const Warp &w, const Instruction &now) {
  if (now.guard < 0) return w.active;
  u32 holds = 0;
  for (int l = 0; l < 32; l++) holds |= u32(w.registers[now.guard][l] & 1) << l;
  return w.active & (now.negated ? ~holds : holds);
}

inline Outcome step(Block &block, Warp &w) {
  const Launch &launch = block.launch;
  if (w.active != w.live) regroup(w, launch.code);
  const Instruction &now = launch.code[w.pc];
  Turn t{block, w, now, launch.operands + now.first_operand, guarded_lanes(w, now)};
  Outcome outcome = Outcome::GOES_ON;
  if (t.lanes) {
    if (w.queues[PRODUCTS].issued > w.queues[PRODUCTS].awaited && now.op != WGMMA) check_accumulators(t);
    outcome = perform(t);
  }
  if (outcome == Outcome::BLOCKED) return outcome;
  if (++block.steps > launch.most_steps) t.fail("seems to loop for ever");
  w.pc++;
  return outcome;
}
