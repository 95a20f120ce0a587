// Named barriers and mbarriers. A wait on an mbarrier sees only the parity of a phase, so three orders must be certain:
//
// * a wait for phase n comes after phase n - 1 has ended, or it could pass too early;
// * an arrival for phase n does too, or it could count towards the wrong phase;
// * phase n + 1 ends after every warp's wait for phase n, or that warp would wait for ever.
#pragma once
#include "block.h"

constexpr u64 MBARRIER_MARK = 0xFFFFBA88'FFFFBA88;  // stands in its memory, so that an overwrite shows

inline Outcome named_barrier(const Turn &t) {
  auto &warps = t.block.warps;
  auto &waiting = t.block.barriers[*t.operand(0) % 16];
  size_t live = std::count_if(warps.begin(), warps.end(), [](Warp &w) { return w.live; });
  if (!t.warp.at_barrier) waiting.push_back(&t.warp);
  t.warp.at_barrier = true;
  if (waiting.size() < (t.now.count > 1 ? *t.operand(1) / 32 : live)) return Outcome::BLOCKED;
  History all;
  for (Warp *w : waiting) w->release(all);
  for (Warp *w : waiting) {
    w->history.join(all);
    w->at_barrier = false;
    if (w != &t.warp) w->pc++;
  }
  waiting.clear();
  return Outcome::SIGNALLED;
}

inline u64 &mbarrier_memory(const Turn &t, u32 address, bool writes) {
  return *(u64 *)t.touch(SHARED, address, 8, t.access(writes));
}

inline Mbarrier &mbarrier(const Turn &t, int operand, int lane) {
  u32 address = t.address(operand, lane);
  if (mbarrier_memory(t, address, false) != MBARRIER_MARK) t.fail("no live mbarrier here");
  return t.block.mbarriers.at(address);
}

// The one that all the lanes name.
inline Mbarrier &mbarrier(const Turn &t, int operand) {
  int first = __builtin_ctz(t.lanes);
  EACH_LANE(t.lanes)
    if (u32(t.address(operand, l) - t.address(operand, first))) t.fail("the executor takes one mbarrier for a warp");
  return mbarrier(t, operand, first);
}

inline void start_mbarrier(const Turn &t, int lane) {
  u32 address = t.address(0, lane);
  mbarrier_memory(t, address, true) = MBARRIER_MARK;
  auto &all = t.block.mbarriers;
  Mbarrier &barrier = all.try_emplace(address, Mbarrier{FIRST_MBARRIER + int(all.size())}).first->second;
  if (barrier.agent >= UNTIL_END) t.fail("the executor has too few agents for these mbarriers");
  int count = t.operand(2)[lane];
  barrier = {.agent = barrier.agent, .expected = count, .missing = count, .clock = barrier.clock + 1};
}

inline void require_order(const History &history, const Events &events, const char *kind, const char *where) {
  for (const Event &event : events)
    if (!history.follows(event)) report(kind, where, event.where);
}

// Counts `arrivals`, and `bytes` more to come, which may end the phase.
inline void count_down(Mbarrier &barrier, int arrivals, s64 bytes, const char *where) {
  barrier.bytes += bytes;
  barrier.missing -= arrivals;
  if (barrier.missing < 0) fail("more arrivals than an mbarrier expects", where);
  if (barrier.missing || barrier.bytes) return;
  require_order(barrier.gathering, barrier.waits, "a phase may end before a wait for the one before it", where);
  barrier.waits.clear();
  barrier.arrivals[2] = std::move(barrier.arrivals[1]);
  barrier.arrivals[1] = std::exchange(barrier.arrivals[0], {});
  barrier.gathering.clocks[barrier.agent] = barrier.clock++;
  barrier.completed = barrier.gathering;
  barrier.missing = barrier.expected;
  barrier.phases++;
}

// `arrival` is what one must follow to be sure of it.
inline void note_arrival(Mbarrier &barrier, const History &history, const Event &arrival) {
  require_order(history, barrier.arrivals[1], "an arrival may count towards the phase before", arrival.where);
  barrier.arrivals[0].push_back(arrival);
}

// An engine's arrival is certain only to those who see its phase end.
inline void arrive_late(Mbarrier &barrier, const History &issuer, int arrivals, s64 bytes, const char *where) {
  note_arrival(barrier, issuer, {where, barrier.clock, barrier.agent});
  barrier.gathering.join_as_cause(issuer);
  count_down(barrier, arrivals, bytes, where);
}

// Modifier: whether the last operand is bytes to expect, not a count.
inline void arrive(const Turn &t) {
  Mbarrier &barrier = mbarrier(t, 1);
  EACH_LANE(t.lanes) {
    u32 last = t.now.count > 3 ? t.operand(3)[l] : 1;
    note_arrival(barrier, t.warp.history, {t.now.where, t.warp.clock(), t.warp.id});
    t.warp.release(barrier.gathering);
    if (t.now.modifiers[0]) count_down(barrier, 1, last, t.now.where);
    else count_down(barrier, last, 0, t.now.where);
  }
}

inline Outcome await_phase(const Turn &t) {
  Mbarrier &barrier = mbarrier(t, 1);
  EACH_LANE(t.lanes) {
    u32 parity = t.operand(3)[l];
    if (parity > 1) t.fail("a parity that is not 0 or 1");
    if (barrier.phases % 2 == parity) return Outcome::BLOCKED;
  }
  require_order(t.warp.history, barrier.arrivals[2], "a wait may pass a whole phase early", t.now.where);
  barrier.waits.push_back({t.now.where, t.warp.clock(), t.warp.id});
  t.warp.history.join(barrier.completed);
  EACH_LANE(t.lanes) t.operand(0)[l] = 1;
  return Outcome::GOES_ON;
}
