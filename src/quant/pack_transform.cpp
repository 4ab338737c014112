#include "quant/pack_transform.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

#include "support/fail.h"

namespace nybble {
namespace {

constexpr int kPairs = kTransformGroup / 2;

/// What a layer makes of a channel: own x itself + other x its partner.
struct Mix {
  int partner;
  double own, other;
};

using Pairing = std::array<Mix, kTransformGroup>;

Pairing butterflies(int distance) {
  Pairing layer;
  for (int i = 0; i < kTransformGroup; ++i) layer[i] = {i ^ distance, (i & distance) != 0 ? -1.0 : 1.0, 1};
  return layer;
}

Pairing rotations(const int16_t* pairs, const float* angles) {
  Pairing layer;
  for (size_t i = 0; i < kPairs; ++i) {
    const int a = pairs[2 * i], b = pairs[2 * i + 1];
    const double cosine = std::cos(double{angles[i]}), sine = std::sin(double{angles[i]});
    layer[a] = {b, cosine, sine}, layer[b] = {a, cosine, -sine};
  }
  return layer;
}

/// Follows the channels through the lanes. Pair p is in lane p / 2.
class TableWriter {
 public:
  explicit TableWriter(std::byte* table) : table_(table), step_(table + kTableSteps) {
    for (int p = 0; p < kPairs; ++p) kept_[p] = 2 * p, sent_[p] = 2 * p + 1;
    signs_.fill(1);
  }

  void write(std::vector<Pairing> layers, double gain) {
    if (!layers.empty()) {
      Pairing& start = *layers.emplace(layers.begin());
      for (int i = 0; i < kTransformGroup; ++i) start[i] = {i ^ 1, 1, 0};
    }
    for (size_t i = 0; i < layers.size(); ++i, step_ += kStepBytes) {
      const Pairing& next = layers[std::min(i + 1, layers.size() - 1)];
      write_turns(layers[i], stayers(layers[i], next));
      if (i + 1 < layers.size()) write_routes(next);
    }
    for (int i = 0; i < kTransformGroup; ++i) {
      const int channel = i % 2 == 0 ? kept_[i / 2] : sent_[i / 2];
      store(table_, i, static_cast<float>(signs_[channel] * gain));
      store(table_ + kTableChannels, i, static_cast<uint8_t>(channel));
    }
  }

 private:
  using Flags = std::array<bool, kTransformGroup>;

  /// Every second channel around each cycle: one of each pair, in both layers.
  static Flags stayers(const Pairing& layer, const Pairing& next) {
    Flags stays{};
    for (int first = 0; first < kTransformGroup; ++first) {
      for (int i = first; !stays[i] && !stays[layer[i].partner]; i = next[layer[i].partner].partner) {
        stays[i] = true;
      }
    }
    return stays;
  }

  /// A turn cannot reflect. So the sent value may come out negated, and the next turn allows for that.
  void write_turns(const Pairing& layer, const Flags& stays) {
    for (int64_t p = 0; p < kPairs; ++p) {
      const int a = kept_[p], b = sent_[p], stayer = stays[a] ? a : b, leaver = stays[a] ? b : a;
      const Mix &kept = layer[stayer], &sent = layer[leaver];
      store(step_, 2 * p, static_cast<float>((stays[a] ? kept.own : kept.other) * signs_[a]));
      store(step_, 2 * p + 1, static_cast<float>((stays[a] ? kept.other : kept.own) * signs_[b]));
      const bool reflects = (kept.own * sent.own < kept.other * sent.other) == stays[a];
      signs_[leaver] = signs_[a] * signs_[b] * (reflects ? -1 : 1), signs_[stayer] = 1;
      kept_[p] = stayer, sent_[p] = leaver;
    }
  }

  /// A lane's two values leave in different shuffles, and two arrive in different ones: cycles again.
  void write_routes(const Pairing& next) {
    std::array<int, kTransformGroup> pair_of{};
    std::array<int, kPairs> from{}, to{}, shuffle{};
    for (int p = 0; p < kPairs; ++p) pair_of[kept_[p]] = p;
    for (int p = 0; p < kPairs; ++p) to[p] = pair_of[next[sent_[p]].partner], from[to[p]] = p;
    shuffle.fill(-1);
    for (int first = 0; first < kPairs; ++first) {
      for (int p = first; shuffle[p] < 0; p = from[to[p ^ 1] ^ 1]) shuffle[p] = 0, shuffle[p ^ 1] = 1;
    }
    for (int p = 0; p < kPairs; p += 2) {
      const int crossed = shuffle[from[p]];
      const Route route =
          Route::of(from[p + crossed] / 2, from[p + 1 - crossed] / 2, shuffle[p] == 1, crossed == 1);
      store(step_ + kStepRoutes, p / 2, static_cast<uint16_t>(route.bits));
    }
    for (int p = 0; p < kPairs; ++p) sent_[p] = next[kept_[p]].partner;
  }

  std::byte *table_, *step_;
  std::array<int, kPairs> kept_{}, sent_{};
  std::array<int, kTransformGroup> signs_{};  // A lane holds the channel times this.
};

void expect_finite(const char* what, std::span<const float> values, int64_t count) {
  if (!values.empty() && std::ssize(values) != count)
    fail("expected {} {}, found {}", count, what, values.size());
  const auto bad = std::ranges::find_if_not(values, [](float value) { return std::isfinite(value); });
  if (bad != values.end())
    fail("expected finite {}, found {} at element {}", what, *bad, bad - values.begin());
}

int rotation_layers(const TransformSpec& spec) {
  const int64_t count = std::ssize(spec.pairs), layers = count / spec.cols;
  if (count == 0 && spec.angles.empty()) return 0;
  if (spec.cols % kTransformGroup != 0 || count % spec.cols != 0 || layers > kMaxRotationLayers ||
      count != 2 * std::ssize(spec.angles)) {
    fail(
        "expected 1 to {} layers of rotations on a multiple of {} channels, found {} indices and {} angles "
        "on {}",
        kMaxRotationLayers, kTransformGroup, count, spec.angles.size(), spec.cols);
  }
  expect_finite("angles", spec.angles, count / 2);
  std::array<int64_t, kTransformGroup> seen_until{};
  for (int64_t i = 0; i < count; ++i) {
    const int channel = spec.pairs[i];
    if (channel < 0 || channel >= kTransformGroup || seen_until[channel] > i) {
      fail("expected permutations of 0 to {} in the pairs, found {} at element {}", kTransformGroup - 1,
           channel, i);
    }
    seen_until[channel] = round_up(i + 1, kTransformGroup);
  }
  return static_cast<int>(layers);
}

}  // namespace

Transform describe(const TransformSpec& spec) {
  if (spec.cols < 1 || spec.cols >= 1 << 30)
    fail("expected a transform of 1 to 2^30 channels, found {}", spec.cols);
  if (spec.block < 0 || (spec.block > 0 && spec.cols % spec.block != 0)) {
    fail("expected a block whose size divides {}, found {}", spec.cols, spec.block);
  }
  if (spec.matrix.empty() && std::popcount(static_cast<uint64_t>(spec.block)) > 1) {
    fail("expected a Hadamard transform whose size is a power of two, found {}", spec.block);
  }
  expect_finite("channel scales", spec.channel_scales, spec.cols);
  expect_finite("elements of the matrix", spec.matrix, spec.block * spec.block);
  return {nullptr, spec.cols, spec.block, !spec.matrix.empty(), rotation_layers(spec)};
}

std::vector<std::byte> packed_bytes(const TransformSpec& spec) {
  const Transform transform = describe(spec);
  const TransformLayout layout(transform);
  const int64_t hadamard = transform.has_matrix ? 1 : std::max<int64_t>(spec.block, 1);
  std::vector<std::byte> bytes(layout.bytes());
  for (int64_t k = 0; k < spec.cols; ++k) {
    store(bytes.data(), k, spec.channel_scales.empty() ? 1.F : spec.channel_scales[k]);
  }
  for (int group = 0; group < layout.groups; ++group) {
    std::vector<Pairing> layers;
    for (int distance = 1; distance < std::min<int64_t>(hadamard, kTransformGroup); distance *= 2) {
      layers.push_back(butterflies(distance));
    }
    for (int64_t at = int64_t{group} * kTransformGroup; at < std::ssize(spec.pairs); at += spec.cols) {
      layers.push_back(rotations(&spec.pairs[at], &spec.angles[at / 2]));
    }
    TableWriter(&bytes[layout.table(group)])
        .write(std::move(layers), 1 / std::sqrt(static_cast<double>(hadamard)));
  }
  std::ranges::copy(std::as_bytes(spec.matrix), bytes.begin() + layout.matrix());
  return bytes;
}

}  // namespace nybble
