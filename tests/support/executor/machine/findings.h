// What a launch did wrong. A fault ends it; the rest are collected.
#pragma once
#include <array>
#include <set>
#include <stdexcept>
#include <string>

using Fault = std::runtime_error;

// The kind, the instruction, and the earlier one that it conflicts with, if any.
inline std::set<std::array<const char *, 3>> findings;

inline void report(const char *kind, const char *where, const char *earlier = nullptr) {
  findings.insert({kind, where, earlier});
}

// Each is ended by a form feed.
inline std::string describe_findings() {
  std::set<std::string> lines;
  for (auto [kind, where, earlier] : findings)
    lines.insert(std::string(kind) + ": " + where + (earlier ? std::string(" AFTER ") + earlier : "") + "\f");
  std::string text;
  for (auto &line : lines) text += line;
  return text;
}
