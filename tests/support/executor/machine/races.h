// Finds accesses to the same bytes that nothing orders.
#pragma once
#include <unordered_map>
#include <vector>

#include "findings.h"
#include "history.h"

struct Access {
  const char *where;
  u32 block, clock;  // blocks are numbered on from grid to grid
  u16 bytes;         // which of an aligned 16
  u8 agent, grid;
  bool writes, atomic, async_proxy;

  bool continues(const Access &old) const {
    return old.clock == clock && old.agent == agent && old.block == block && old.where == where && old.writes == writes;
  }

  bool follows(const Access &old, const History &history) const {
    if (old.block == block ? history.clocks[old.agent] >= old.clock : history.grids >> old.grid & 1) return true;
    return history.others && history.others->count(old.block) && history.others->at(old.block)[old.agent] >= old.clock;
  }

  // Whether all that would race with `old`, which came before, would race with this too.
  bool supersedes(const Access &old) const {
    return (writes && !atomic) || (old.writes == writes && old.atomic == atomic);
  }
};

// The accesses to 16 bytes that a later one could still race with.
class Cell {
 public:
  // `unchanged` marks a write of what was there: Triton lets every warp that holds a value store it.
  // Returns the bytes that have been written.
  u16 enter(const Access &now, const History &history, bool unchanged) {
    u16 written = 0, settled = 0, repeated = 0;
    for (auto &old : accesses) {
      if (!old.writes || !(old.bytes & now.bytes)) continue;
      written |= old.bytes;
      if (now.follows(old, history)) settled |= old.atomic ? 0 : old.bytes;
      else if (unchanged) repeated |= old.bytes;
    }
    bool merged = false;
    for (auto &old : accesses) {
      u16 common = old.bytes & now.bytes;
      if (now.continues(old)) {
        old.bytes |= now.bytes;
        merged = true;
      } else if (common && now.follows(old, history)) {
        check_fence(now, old, history);
        if (now.supersedes(old)) old.bytes &= ~common;
      } else if (common && (old.writes || now.writes) && !(old.atomic && now.atomic)) {
        u16 harmless = now.writes ? repeated : old.atomic ? 0 : settled;
        if (common & ~harmless) report(kind_of_race(now, old), now.where, old.where);
        if (now.writes && !unchanged && !now.atomic) old.bytes &= ~common;
      }
    }
    prune();
    if (!merged) accesses.push_back(now);
    return written;
  }

 private:
  static constexpr size_t MOST_ACCESSES = 96;
  std::vector<Access> accesses;

  static const char *kind_of_race(const Access &now, const Access &old) {
    return old.grid != now.grid ? "race between grids" : old.block != now.block ? "race between blocks" : "race";
  }

  static void check_fence(const Access &now, const Access &old, const History &history) {
    if (!now.async_proxy || now.writes || !old.writes || old.block != now.block) return;
    if (old.agent >= FIRST_ASYNC_PROXY || history.fenced[old.agent] >= old.clock) return;
    report(old.agent < agent_of(COPIES, 0) ? "no proxy fence" : "no proxy fence after cp.async", now.where, old.where);
  }

  // Where many blocks read, the oldest reader is forgotten.
  void prune() {
    std::erase_if(accesses, [](auto &old) { return !old.bytes; });
    if (accesses.size() <= MOST_ACCESSES) return;
    auto oldest = std::find_if(accesses.begin(), accesses.end(), [](auto &old) { return !old.writes || old.atomic; });
    if (oldest != accesses.end()) accesses.erase(oldest);
  }
};

// What outlasts a launch: a chain of dependent grids is checked as a whole. Grid 0 is the caller's last kernel.
struct Stream {
  std::unordered_map<u64, std::array<Cell, 64>> pages;
  std::unordered_map<u64, History> released;  // by the atomics on an address
  u32 blocks = 0, grid = 0;
  u64 ended_at_start = 0, ended_at_wait = 1;  // the grids that the next one follows, if it is dependent

  Cell &cell(u64 address) { return pages[address >> 10][address >> 4 & 63]; }
};

inline Stream stream;
