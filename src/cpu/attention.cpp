// A decoder's attention on the CPU.
#include "backend/attention.h"

#include <algorithm>
#include <array>
#include <vector>

#include "cpu/operations.h"

namespace nybble::cpu {
namespace {

using Head = std::array<float, kMaxHeadDim>;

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
    const float scale = inverse_rms(dot(head.data(), head.data(), a.head_dim), a.head_dim, norm.epsilon);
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

/// Replaces the queries of one group of heads by what they attend to.
void attend_group(const Attention& a, int64_t token, int kv_head) {
  const auto [sequence, position, valid] = a.place(token);
  if (!valid) return;
  const int64_t group = a.heads / a.kv_heads, dim = a.head_dim, first = a.first_seen(position);
  const int64_t count = position + 1 - first, first_row = a.row(sequence, kv_head, 0) + first;
  std::vector<float> heads(group * dim), scores(group * count);
  read_floats(a.out, token, kv_head * group * dim, group * dim, heads.data());
  Head row;
  for (int64_t i = 0; i < count; ++i) {
    read_floats(cache(a, a.keys), first_row + i, 0, dim, row.data());
    for (int64_t h = 0; h < group; ++h)
      scores[h * count + i] = dot(&heads[h * dim], row.data(), dim) * a.scale;
  }
  for (int64_t h = 0; h < group; ++h) {
    const std::span own(&scores[h * count], count);
    const float top = std::ranges::max(own);
    float total = 0;
    for (float& score : own) score = std::exp(score - top), total += score;
    for (float& score : own) score /= total;
  }
  std::ranges::fill(heads, 0);
  for (int64_t i = 0; i < count; ++i) {
    read_floats(cache(a, a.values), first_row + i, 0, dim, row.data());
    for (int64_t h = 0; h < group; ++h) {
      const float share = scores[h * count + i];
      for (int64_t d = 0; d < dim; ++d) heads[h * dim + d] += share * row[d];
    }
  }
  write_floats(a.out, token, kv_head * group * dim, group * dim, heads.data());
}

}  // namespace

void append_to_cache(const Attention& a) {
#pragma omp parallel for if (a.qkv.rows > 4)
  for (int64_t token = 0; token < a.qkv.rows; ++token) {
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
  }
}

void attend(const Attention& a) {
  append_to_cache(a);
#pragma omp parallel for schedule(dynamic)
  for (int64_t i = 0; i < a.qkv.rows * a.kv_heads; ++i) {
    attend_group(a, i / a.kv_heads, static_cast<int>(i % a.kv_heads));
  }
}

}  // namespace nybble::cpu
