// A decoder's attention on the CPU.
#include "backend/attention.h"

#include <algorithm>
#include <array>
#include <memory>
#include <numeric>
#include <vector>

#include "cpu/operations.h"
#include "cpu/tile.h"
#include "cpu/wide.h"
#include "formats/exponential.h"

namespace nybble::cpu {
namespace {

using Head = std::array<float, kMaxHeadDim>;

/// Of a multiple of eight values.
template <class Term>
float sum_by_lanes(const float* values, int64_t count, const Term& term) {
  float lanes[8] = {};
  for (int64_t k = 0; k < count; k += 8) {
    NYBBLE_VECTOR_LOOP
    for (int i = 0; i < 8; ++i) lanes[i] += term(values[k + i]);
  }
  return std::accumulate(lanes, lanes + 8, 0.F);
}

Head read_head(const Attention& a, int64_t token, int64_t index) {
  Head head{};
  read_floats(a.qkv, token, index * a.head_dim, a.head_dim, head.data());
  return head;
}

Head turned(const Attention& a, const Norm& norm, int64_t position, Head head) {
  const DType dtype = a.qkv.dtype;
  if (norm.weight.data != nullptr) {
    Head weights;
    read_floats(norm.weight, 0, 0, a.head_dim, weights.data());
    const float scale = inverse_rms(sum_by_lanes(head.data(), a.head_dim, [](float x) { return x * x; }),
                                    a.head_dim, norm.epsilon);
    for (int d = 0; d < a.head_dim; ++d) {
      head[d] =
          round_to(dtype, produced(ProducerKind::rms_norm, dtype, head[d], 0, norm.style, weights[d], scale));
    }
  }
  const int64_t half = a.head_dim / 2;
  for (int64_t i = 0; i < half; ++i) {
    turn(head[a.adjacent_pairs ? 2 * i : i], head[a.adjacent_pairs ? 2 * i + 1 : half + i],
         a.cosines[position * half + i], -a.sines[position * half + i]);
  }
  return head;
}

MutableMatrix cache(const Attention& a, void* data) {
  return {data, a.qkv.dtype, a.row(a.sequences, 0, 0), a.head_dim};
}

// A sequence is cut into spans of this many keys, whatever the threads or the batch, so results are
// repeatable.
constexpr int kSpanKeys = 256;

/// What a head finds in one span, with weights that are relative to the span's largest score.
struct Partial {
  Head values;
  float top, total;
};

/// For one group of heads, which share their keys.
void attend_span(const Attention& a, int64_t token, int kv_head, int64_t span, Partial* partials) {
  const auto [sequence, position, valid] = a.place(token);
  const int64_t group = a.heads / a.kv_heads, dim = a.head_dim,
                first = a.first_seen(position) + span * kSpanKeys;
  const int64_t count = std::min<int64_t>(position + 1 - first, kSpanKeys),
                row = a.row(sequence, kv_head, 0) + first;
  const int64_t padded = round_up(count, Tile::kRows);
  std::vector<float> queries(group * dim), scores(group * padded);
  read_floats(a.out, token, kv_head * group * dim, group * dim, queries.data());
  for (int64_t key = 0; key < count; key += Tile::kRows) {
    const Tile keys(cache(a, a.keys), row + key, row + count, 0, dim);
    for (int64_t h = 0; h < group; ++h) keys.add_dots(&queries[h * dim], &scores[h * padded + key]);
  }
  for (int64_t h = 0; h < group; ++h) {
    float* own = &scores[h * padded];
    for (int64_t key = 0; key < count; ++key) own[key] *= a.scale;
    const float top = *std::max_element(own, own + count);
    for (int64_t key = 0; key < count; ++key) own[key] = exponential(own[key] - top);
    std::fill(own + count, own + padded, 0);
    partials[h] = {{}, top, sum_by_lanes(own, padded, std::identity())};
  }
  for (int64_t key = 0; key < count; key += Tile::kRows) {
    const Tile values(cache(a, a.values), row + key, row + count, 0, dim);
    for (int64_t h = 0; h < group; ++h) values.add_rows(&scores[h * padded + key], partials[h].values.data());
  }
}

/// Replaces a query by what it attends to. Its spans' results are `a.heads` apart.
void join_spans(const Attention& a, int64_t token, int64_t head, const Partial* partials, int64_t spans) {
  float top = partials[0].top, total = 0;
  for (int64_t span = 1; span < spans; ++span) top = std::max(top, partials[span * a.heads].top);
  Head sum{};
  for (int64_t span = 0; span < spans; ++span) {
    const Partial& partial = partials[span * a.heads];
    const float weight = exponential(partial.top - top);
    total += weight * partial.total;
    for (int d = 0; d < a.head_dim; ++d) sum[d] += weight * partial.values[d];
  }
  for (int d = 0; d < a.head_dim; ++d) sum[d] /= total;
  write_floats(a.out, token, head * a.head_dim, a.head_dim, sum.data());
}

}  // namespace

void append_to_cache(const Attention& a) {
  for_each_wide(a.qkv.rows, 16 * a.qkv.rows * a.qkv.cols, [&](int64_t token) {
    const auto [sequence, position, valid] = a.place(token);
    for (int64_t h = 0; h < a.heads; ++h) {
      Head query = turned(a, a.query_norm, position, read_head(a, token, h));
      if (!valid) query.fill(float_of(kNanBits));
      write_floats(a.out, token, h * a.head_dim, a.head_dim, query.data());
    }
    for (int h = 0; h < a.kv_heads && valid; ++h) {
      const Head key = turned(a, a.key_norm, position, read_head(a, token, a.heads + h));
      const Head value = read_head(a, token, a.heads + a.kv_heads + h);
      write_floats(cache(a, a.keys), a.row(sequence, h, position), 0, a.head_dim, key.data());
      write_floats(cache(a, a.values), a.row(sequence, h, position), 0, a.head_dim, value.data());
    }
  });
}

void attend(const Attention& a) {
  append_to_cache(a);
  std::vector<int64_t> starts{0}, owners;  // Each token's first span, and each span's token.
  int64_t keys = 0;
  for (int64_t token = 0; token < a.qkv.rows; ++token) {
    const auto [sequence, position, valid] = a.place(token);
    const int64_t seen = valid ? position + 1 - a.first_seen(position) : 0;
    owners.resize(owners.size() + ceil_div(seen, kSpanKeys), token);
    starts.push_back(std::ssize(owners)), keys += seen;
  }
  const int64_t spans = starts.back(), group = a.heads / a.kv_heads, width = int64_t{a.heads} * a.head_dim;
  const auto partials = std::make_unique_for_overwrite<Partial[]>(spans * a.heads);
  for_each_wide(spans * a.kv_heads, 4 * keys * width, [&](int64_t i) {
    const int64_t span = i / a.kv_heads, token = owners[span];
    attend_span(a, token, static_cast<int>(i % a.kv_heads), span - starts[token], &partials[i * group]);
  });
  for_each_wide(a.qkv.rows * a.heads, spans * width, [&](int64_t i) {
    const int64_t token = i / a.heads, head = i % a.heads, count = starts[token + 1] - starts[token];
    if (count > 0) join_spans(a, token, head, &partials[starts[token] * a.heads + head], count);
  });
}

}  // namespace nybble::cpu
