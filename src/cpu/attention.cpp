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

/// A token's new head, after its norm and its rotation.
void make_head(const AttentionJob& a, int token, const AttentionJob::Place& place, int index, Head& head) {
  const DType dtype = a.qkv.dtype;
  const Norm& norm = index < a.heads ? a.query_norm : a.key_norm;
  read_floats(a.qkv, token, a.column_of(index), a.head_dim, head.data());
  const auto scale = [&] {
    return inverse_rms(dot(head.data(), head.data(), a.head_dim), a.head_dim, norm.epsilon);
  };
  if (a.is_value(index)) {
    const float factor = a.normalises_values ? scale() : 1;
    for (int d = 0; d < a.head_dim; ++d) head[d] *= factor;
    return;
  }
  if (norm.weight.data != nullptr) {
    Head weights;
    read_floats(norm.weight, 0, 0, a.head_dim, weights.data());
    const float factor = scale();
    for (int d = 0; d < a.head_dim; ++d)
      head[d] = round_to(dtype, normalised(norm.style, dtype, head[d], weights[d], factor));
  }
  const auto& [cosines, sines, pairs, adjacent, stride, by_row] = a.rotary;
  for (int64_t i = 0, at = a.first_angle(token, place); i < pairs; ++i)
    turn(head[adjacent ? 2 * i : i], head[adjacent ? 2 * i + 1 : pairs + i], cosines[at + i], -sines[at + i]);
}

/// A token's key or value. The next tokens of its page are the next rows.
class CachedHead {
 public:
  /// `index` counts through the keys' heads and then the values'.
  CachedHead(const AttentionJob& a, int sequence, int index, int position)
      : a_(a),
        scale_(a.key_scale(index)),
        data_(static_cast<uint8_t*>(index < a.kv_heads ? a.cache.keys : a.cache.values) +
              a.cache_offset(sequence, index % a.kv_heads, position) * a.element_bytes()) {}

  void write(const Head& head) const {
    if (!a_.is_fp8()) return write_floats(matrix(), 0, 0, a_.head_dim, head.data());
    const auto at = [&](int d) { return round_to(a_.qkv.dtype, head[d]) / scale_; };
    for (int d = 0; d < a_.head_dim; d += 4)
      store(data_, d / 4, encode_e4m3x4(at(d), at(d + 1), at(d + 2), at(d + 3)));
  }

  Tile tile(int rows) const {
    const int dim = a_.head_dim;
    if (!a_.is_fp8()) return {matrix(), 0, rows, 0, dim};
    float values[Tile::kRows * kMaxHeadDim];
    for (int64_t row = 0; row < rows; ++row) {
      for (int d = 0; d < dim; ++d)
        values[row * dim + d] = decode_e4m3(data_[row * a_.cache.token_stride + d]) * scale_;
    }
    return {{values, DType::f32, rows, dim}, 0, rows, 0, dim};
  }

 private:
  MutableMatrix matrix() const { return {data_, a_.qkv.dtype, 1, a_.head_dim, a_.cache.token_stride}; }

  const AttentionJob& a_;
  float scale_;
  uint8_t* data_;
};

// A sequence is cut into spans of this many keys, whatever the threads or the batch, so results are
// repeatable.
constexpr int kSpanKeys = 256;
constexpr int kSpansAtOnce = 512;  // It bounds the memory of their results.

/// What a head finds in one span, with weights that are relative to the span's largest score.
struct Partial {
  Head values;
  float top, total;
};

/// For one group of heads, which share their keys.
void attend_span(const AttentionJob& a, int token, int kv_head, int span, Partial* partials) {
  const AttentionJob::Place place = a.place(token);
  const int64_t group = a.heads / a.kv_heads, dim = a.head_dim;
  const int first = a.first_seen(place.position) + span * kSpanKeys;
  const int count = std::min(place.position + 1 - first, kSpanKeys), padded = count + Tile::kRows;
  std::vector<float> queries(group * dim), scores(group * padded);
  read_floats(a.out, token, kv_head * group * dim, group * dim, queries.data());
  // Tiles end on multiples of their height, so that none has keys of two pages.
  const auto for_each_tile = [&](int index, const auto& visit) {
    for (int key = 0, rows = 0; key < count; key += rows) {
      rows = std::min(Tile::kRows - (first + key) % Tile::kRows, count - key);
      const Tile tile = CachedHead(a, place.sequence, index, first + key).tile(rows);
      for (int64_t h = 0; h < group; ++h) visit(tile, h, &scores[h * padded + key]);
    }
  };
  for_each_tile(kv_head,
                [&](const Tile& keys, int64_t h, float* own) { keys.add_dots(&queries[h * dim], own); });
  for (int64_t h = 0; h < group; ++h) {
    float* own = &scores[h * padded];
    for (int key = 0; key < count; ++key) own[key] *= a.scale;
    Partial& partial = partials[h];
    partial.top = *std::max_element(own, own + count);
    for (int key = 0; key < count; ++key) own[key] = exponential(own[key] - partial.top);
    partial.total = std::reduce(own, own + count);
    std::fill_n(partial.values.begin(), dim, 0);
  }
  for_each_tile(a.kv_heads + kv_head, [&](const Tile& values, int64_t h, float* own) {
    values.add_rows(own, partials[h].values.data());
  });
}

/// Replaces a query by what it attends to. Its spans' results are `a.heads` apart.
void join_spans(const AttentionJob& a, int token, int head, const Partial* partials, int64_t spans) {
  const DType dtype = a.qkv.dtype;
  const bool has_sink = a.sinks.data != nullptr;
  const float sink = has_sink ? float_at(a.sinks, 0, head) : partials[0].top;
  float top = sink;
  for (int64_t span = 0; span < spans; ++span) top = std::max(top, partials[span * a.heads].top);
  float total = has_sink ? exponential(sink - top) : 0;
  Head sum, gates;
  std::fill_n(sum.begin(), a.head_dim, 0);
  for (int64_t span = 0; span < spans; ++span) {
    const Partial& partial = partials[span * a.heads];
    const float weight = exponential(partial.top - top);
    total += weight * partial.total;
    for (int d = 0; d < a.head_dim; ++d) sum[d] += weight * partial.values[d];
  }
  for (int d = 0; d < a.head_dim; ++d) sum[d] /= total;
  if (a.gated) {
    read_floats(a.qkv, token, a.column_of(head) + a.head_dim, a.head_dim, gates.data());
    for (int d = 0; d < a.head_dim; ++d)
      sum[d] = produced(ProducerKind::sigmoid_gate, dtype, round_to(dtype, sum[d]), gates[d]);
  }
  write_floats(a.out, token, int64_t{head} * a.head_dim, a.head_dim, sum.data());
}

/// For some tokens from `first` on. Returns the next.
int attend_some(const AttentionJob& a, int first) {
  std::vector<int> starts{0}, owners;  // Each token's first span, and each span's token.
  int64_t keys = 0;
  int end = first;
  for (; end < a.tokens.rows && starts.back() < kSpansAtOnce; ++end) {
    const auto [sequence, position, valid] = a.place(end);
    const int seen = valid ? position + 1 - a.first_seen(position) : 0;
    owners.resize(owners.size() + ceil_div(seen, kSpanKeys), end);
    starts.push_back(static_cast<int>(owners.size())), keys += seen;
  }
  const int64_t spans = starts.back(), group = a.heads / a.kv_heads, heads = a.heads,
                width = heads * a.head_dim;
  const auto partials = std::make_unique_for_overwrite<Partial[]>(spans * heads);
  for_each_wide(spans * a.kv_heads, 4 * keys * width, [&](int64_t i) {
    const int span = static_cast<int>(i / a.kv_heads), token = owners[span];
    attend_span(a, token, static_cast<int>(i % a.kv_heads), span - starts[token - first],
                &partials[i * group]);
  });
  for_each_wide((end - first) * heads, spans * width, [&](int64_t i) {
    const int index = static_cast<int>(i / heads), head = static_cast<int>(i % heads);
    if (const int count = starts[index + 1] - starts[index]; count > 0)
      join_spans(a, first + index, head, &partials[starts[index] * heads + head], count);
  });
  return end;
}

}  // namespace

void append_to_cache(const AttentionJob& a) {
  for_each_wide(a.qkv.rows, 16 * a.qkv.rows * a.qkv.cols, [&](int64_t row) {
    const auto token = static_cast<int>(row);
    const AttentionJob::Place place = a.place(token);
    Head head;
    for (int index = 0; index < a.heads; ++index) {
      const int64_t col = int64_t{index} * a.head_dim;
      place.valid ? make_head(a, token, place, index, head) : head.fill(float_of(kNanBits));
      write_floats(a.out, token, col, a.head_dim, head.data());
      if (a.gates.data == nullptr) continue;
      read_floats(a.qkv, token, a.column_of(index) + a.head_dim, a.head_dim, head.data());
      write_floats(a.gates, token, col, a.head_dim, head.data());
    }
    for (int index = a.heads; index < a.new_heads() && place.valid; ++index) {
      make_head(a, token, place, index, head);
      CachedHead(a, place.sequence, index - a.heads, place.position).write(head);
    }
  });
}

void attend(const AttentionJob& a) {
  append_to_cache(a);
  for (int token = 0; token < a.tokens.rows;) token = attend_some(a, token);
}

}  // namespace nybble::cpu
