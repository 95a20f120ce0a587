// A block's state, and one warp's turn at one instruction.
#pragma once
#include <string.h>

#include <deque>
#include <functional>
#include <utility>

#include "interface.h"
#include "races.h"

#define EACH_LANE(mask) for (u32 rest = (mask), l; rest && (l = __builtin_ctz(rest), true); rest &= rest - 1)

using Effect = std::function<void()>;
using Events = std::vector<Event>;

// One warp's asynchronous operations of one kind. They are numbered, and finish in order as late as possible.
struct Queue {
  u32 issued = 0, finished = 0, awaited = 0;
  const char *last = nullptr;
  std::deque<u32> groups;
  std::deque<Effect> effects;

  void issue(const char *where, Effect effect) {
    effects.push_back(std::move(effect));
    last = where;
    issued++;
  }

  void finish(u32 until) {
    for (; finished < until; finished++) {
      effects.front()();
      effects.pop_front();
    }
  }
};

struct Warp {
  int id, pc = 0, lane_pcs[32], most_registers;
  u32 live = ~0u, active = ~0u;
  bool at_barrier = false;
  Register *registers;
  std::vector<u32> awaits;  // for each register, the wgmma that writes it
  History history;
  Queue queues[3];

  u32 &clock() { return history.clocks[id]; }

  void release(History &to) {
    to.join(history);
    clock()++;
  }
};

struct Mbarrier {
  int agent, expected = 0, missing = 0;
  s64 bytes = 0;
  u32 phases = 0, clock = 1;
  History gathering, completed;
  Events arrivals[3];  // of this phase and the two before it
  Events waits;        // for the phase before this one
  Event last_load{};
};

struct Block {
  const Launch &launch;
  u32 id = ++stream.blocks;
  std::vector<u8> shared = std::vector<u8>(SHARED_BASE + launch.shared_bytes, 0xFF);  // NaN in every format
  std::vector<u8> copied = shared;  // as it will be once the cp.async that have begun are over
  std::vector<Cell> cells = std::vector<Cell>(shared.size() / 16 + 1);
  std::vector<Warp> warps = std::vector<Warp>(launch.threads / 32);
  std::vector<Warp *> barriers[16];
  std::map<u32, Mbarrier> mbarriers;
  std::deque<Effect> pending;  // TMA loads, and arrivals for cp.async
  int spare_registers = 0;
  u32 steps = 0;
  u64 ended_at_release = ~0ull;
};

enum class Outcome { GOES_ON, SIGNALLED, BLOCKED };

[[noreturn]] inline void fail(const std::string &why, const char *where) { throw Fault(why + ": " + where); }

struct Turn {
  Block &block;
  Warp &warp;
  const Instruction &now;
  const int *operands;
  u32 lanes;

  [[noreturn]] void fail(const std::string &why) const { ::fail(why, now.where); }

  u64 *operand(int i) const { return warp.registers[operands[i]]; }
  u64 address(int i, int lane) const { return operand(i)[lane] + operand(i + 1)[lane]; }

  Access access(int agent, u32 clock, bool writes) const {
    return {now.where, block.id, clock, 0, u8(agent), u8(stream.grid), writes, false, agent >= FIRST_ASYNC_PROXY};
  }
  Access access(bool writes) const { return access(warp.id, warp.clock(), writes); }
  Access next_access_by(int engine, bool writes) const {
    return access(agent_of(engine, warp.id), warp.queues[engine].issued + 1, writes);
  }

  u8 *locate(int space, u64 address, u32 size, u32 alignment) const {
    const Launch &launch = block.launch;
    if (address & (alignment - 1)) fail("misaligned address");
    if (space == GLOBAL) {
      for (const u64 *span = launch.tensors; span < launch.tensors + 2 * launch.tensor_count; span += 2)
        if (span[0] <= address && address < span[1] && size <= span[1] - address) return (u8 *)address;
      fail("outside every tensor argument");
    }
    address = u32(address);
    if (space == PARAMETER) {
      if (address + size > launch.parameter_bytes) fail("outside the parameters");
      return launch.parameters + address;
    }
    if (address < SHARED_BASE || address + size > block.shared.size()) fail("outside shared memory");
    return &block.shared[address];
  }

  // Checks and records an access within 16 aligned bytes, and returns where it lies. A store gives its `value`.
  u8 *touch(int space, u64 address, u32 size, Access how, const void *value = nullptr, u32 alignment = 0) const {
    u8 *at = locate(space, address, size, alignment ? alignment : size);
    if (space == PARAMETER) return at;
    how.bytes = ((1 << size) - 1) << address % 16;
    how.async_proxy &= space == SHARED;
    Cell &cell = space == SHARED ? block.cells[u32(address) / 16] : stream.cell(address);
    u16 written = cell.enter(how, warp.history, value && !memcmp(at, value, size));
    // Plain loads may read padding and mask it. If they do not, the NaN shows.
    if (how.async_proxy && !how.writes && how.bytes & ~written) report("reads unwritten shared memory", now.where);
    if (space == GLOBAL && !(warp.history.grids & 1)) report("before griddepcontrol.wait", now.where);
    return at;
  }
};
