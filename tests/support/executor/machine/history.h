// Vector clocks: what is certain to have happened before some point, whichever order this run took.
#pragma once
#include <algorithm>
#include <array>
#include <map>
#include <memory>

#include "numbers.h"

// A block's agents: 32 warps, three engines for each (cp.async, wgmma, TMA stores), and the TMA loads of each mbarrier.
// Accesses by UNTIL_END are ordered by the end of their grid alone.
enum Engine { COPIES, PRODUCTS, STORES };
constexpr int agent_of(int engine, int warp) { return 32 * (engine + 1) + warp; }
constexpr int FIRST_ASYNC_PROXY = agent_of(PRODUCTS, 0), FIRST_MBARRIER = 128, UNTIL_END = 191, AGENTS = 192;
using Clocks = std::array<u32, AGENTS>;

template <size_t N> void raise_clocks(std::array<u32, N> &clocks, const std::array<u32, N> &other) {
  for (size_t i = 0; i < N; i++) clocks[i] = std::max(clocks[i], other[i]);
}

struct Event {
  const char *where;
  u32 clock;
  int agent;
};

struct History {
  using Blocks = std::map<u32, Clocks>;
  Clocks clocks{};                              // in this block, with its writes visible
  Clocks causes{};                              // in this block, with no promise about memory
  std::array<u32, FIRST_ASYNC_PROXY> fenced{};  // the part of `clocks` that is also behind a proxy fence
  std::shared_ptr<const Blocks> others;
  u64 grids = 0;  // a bit for each that has ended

  void join(const History &other) {
    raise_clocks(clocks, other.clocks);
    raise_clocks(causes, other.causes);
    raise_clocks(fenced, other.fenced);
    grids |= other.grids;
    join_blocks(other.others);
  }

  void join_as_cause(const History &other) {
    raise_clocks(causes, other.clocks);
    raise_clocks(causes, other.causes);
  }

  // Takes over what a warp of another block has released.
  void join_from(u32 block, const History &other) {
    join_blocks(std::make_shared<Blocks>(Blocks{{block, other.clocks}}));
    join_blocks(other.others);
    grids |= other.grids;
  }

  void learn(int agent, u32 clock) { clocks[agent] = std::max(clocks[agent], clock); }

  void fence() { std::copy_n(clocks.begin(), fenced.size(), fenced.begin()); }

  bool follows(const Event &event) const { return std::max(clocks[event.agent], causes[event.agent]) >= event.clock; }

 private:
  void join_blocks(const std::shared_ptr<const Blocks> &more) {
    if (!more || more == others) return;
    Blocks both = others ? *others : Blocks();
    for (auto &[block, known] : *more) raise_clocks(both[block], known);
    // Equal histories share one copy, so that the next join ends at its first line.
    if (both == *more) others = more;
    else if (both != *others) others = std::make_shared<Blocks>(both);
  }
};
