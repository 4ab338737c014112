// What the CPU's operations share: the crew, and the exponential.
#include <gtest/gtest.h>

#include <cmath>
#include <thread>
#include <vector>

#include "cpu/crew.h"
#include "formats/exponential.h"
#include "nybble/types.h"

namespace nybble::cpu {
namespace {

/// Jobs of every small size in a row, each reading what the one before wrote.
void count_up() {
  std::vector<int> values(200);
  with_crew([&] {
    for (int count = 0; count < 2000; ++count) {
      share_out(count % 200 + 1, kSharedWork, [&](int64_t first, int64_t end) {
        for (int64_t i = first; i < end; ++i) ++values[i];
      });
    }
  });
  for (int i = 0; i < 200; ++i) EXPECT_EQ(values[i], 10 * (200 - i));
}

TEST(Crew, RunsEachTaskOnceBesideOtherCrews) {
  const std::jthread first(count_up), second(count_up);
  count_up();
}

TEST(Crew, ThrowsATasksErrorAndWorksOn) {
  const auto failing = [](int64_t /*first*/, int64_t end) {
    if (end > 50) throw Error("a task failed");
  };
  EXPECT_THROW(share_out(100, kSharedWork, failing), Error);
  with_crew([&] {
    EXPECT_THROW(share_out(100, kSharedWork, failing), Error);
    count_up();
  });
}

TEST(Exponential, IsWithinTwoUnitsOfTheLastPlace) {
  for (int step = -873000; step < 887200; step += 7) {
    const float x = static_cast<float>(step) / 10000;
    ASSERT_NEAR(exponential(x) / std::exp(double{x}), 1, 0x1p-23) << x;
  }
  EXPECT_EQ(exponential(0), 1);
  for (const float x : {-88.F, -1e30F, -INFINITY}) EXPECT_EQ(exponential(x), 0);
  for (const float x : {88.8F, 1e30F, INFINITY}) EXPECT_EQ(exponential(x), INFINITY);
  EXPECT_TRUE(std::isnan(exponential(NAN)));
}

}  // namespace
}  // namespace nybble::cpu
