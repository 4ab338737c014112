// Jobs that give each row to a team: a CTA on a GPU, and one thread on the CPU. They are written once for
// both.
//
// A job has a `Memory` that its team shares, and a call operator for (row, team, memory). All members of a
// team call max() and sum() together. Each gets the result, and then sees what the others wrote before.
#pragma once

#include <variant>

#include "backend/choose/round.h"
#include "backend/choose/sampling.h"

namespace nybble {

struct Solo {
  static int rank() { return 0; }
  static int size() { return 1; }
  static void sync() {}
  static int take(int& counter) { return counter++; }

  template <class T>
  static T max(T value) {
    return value;
  }

  template <class T>
  static T sum(T value) {
    return value;
  }
};

struct TeamJob {
  std::variant<Ranking, Sampling, Acceptance, Lookup> job;
  int rows;
};

}  // namespace nybble
