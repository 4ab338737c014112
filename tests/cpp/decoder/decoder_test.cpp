// Attention by itself, and whole blocks, against FP64.
#include "../support/steps.h"
#include "backend/attention.h"
#include "ops/backends.h"

namespace nybble::test {
namespace {

constexpr float kEpsilon = 1e-3F;

Row slice(const Row& row, int64_t first, int64_t count) {
  return {row.begin() + first, row.begin() + first + count};
}
double angle_of(int64_t position, int64_t pair) {
  return static_cast<double>(position) * std::pow(0.8, pair);
}

/// One sequence's attention in one block.
struct KnownAttention {
  AttentionHeads shape;
  Row query_norm, key_norm, sinks;
  Rows keys, values;  // For each position, all the KV heads.

  Row turned(Row head, const Row& norm) const {
    if (!norm.empty()) head = normalised(head, norm, kEpsilon);
    const auto [cosines, sines, pairs, adjacent, stride, by_row] = shape.rotary;
    for (int64_t i = 0; i < pairs; ++i) {
      double &a = head[adjacent ? 2 * i : i], &b = head[adjacent ? 2 * i + 1 : pairs + i];
      const double angle = angle_of(std::ssize(keys), i);
      std::tie(a, b) =
          std::pair(a * std::cos(angle) - b * std::sin(angle), b * std::cos(angle) + a * std::sin(angle));
    }
    return head;
  }

  /// Returns the token's queries.
  Row append(const Row& qkv) {
    const int64_t dim = shape.head_dim, pitch = shape.gated ? 2 * dim : dim, first_key = shape.heads * pitch;
    Row queries, key;
    for (int64_t h = 0; h < shape.heads; ++h)
      std::ranges::copy(turned(slice(qkv, h * pitch, dim), query_norm), std::back_inserter(queries));
    for (int64_t h = 0; h < shape.kv_heads; ++h)
      std::ranges::copy(turned(slice(qkv, first_key + h * dim, dim), key_norm), std::back_inserter(key));
    values.push_back(slice(qkv, first_key + shape.kv_heads * dim, shape.kv_heads * dim)), keys.push_back(key);
    return queries;
  }

  Row step(const Row& qkv) { return output(qkv, append(qkv)); }

  Row output(const Row& qkv, const Row& queries) const {
    Row out = attend(queries, std::ssize(keys) - 1);
    for (int64_t i = 0, dim = shape.head_dim; i < std::ssize(out) && shape.gated; ++i)
      out[i] /= 1 + std::exp(-qkv[i + (i / dim + 1) * dim]);
    return out;
  }

  Row attend(const Row& queries, int64_t position) const {
    const int64_t dim = shape.head_dim, window = shape.window;
    Row out(queries.size());
    for (int64_t h = 0; h < shape.heads; ++h) {
      const int64_t at = h / (shape.heads / shape.kv_heads) * dim;
      double total = sinks.empty() ? 0 : std::exp(sinks[h]);
      for (int64_t i = window > 0 ? std::max<int64_t>(position + 1 - window, 0) : 0; i <= position; ++i) {
        const double weight = std::exp(
            std::inner_product(&keys[i][at], &keys[i][at] + dim, &queries[h * dim], 0.0) / std::sqrt(dim));
        for (int64_t d = 0; d < dim; ++d) out[h * dim + d] += weight * values[i][at + d];
        total += weight;
      }
      for (int64_t d = 0; d < dim; ++d) out[h * dim + d] /= total;
    }
    return out;
  }
};

struct KnownBlock {
  std::vector<KnownProjection> parts;  // q, k, v, out, gate, up, down.
  Row attention_norm, mlp_norm;
  std::vector<KnownAttention> sequences;

  Row operator()(Row x, int sequence) {
    const Row first = normalised(x, attention_norm, kEpsilon);
    Row qkv;
    for (int i = 0; i < 3; ++i) std::ranges::copy(parts[i](first), std::back_inserter(qkv));
    x = plus(x, parts[3](sequences[sequence].step(qkv)));
    const Row second = normalised(x, mlp_norm, kEpsilon), up = parts[5](second);
    Row gate = parts[4](second);
    for (size_t i = 0; i < up.size(); ++i) gate[i] = silu(gate[i]) * up[i];
    return plus(x, parts[6](gate));
  }
};

/// FP8 codes travel two to an element of a 16-bit matrix. Each head's `slots` rows have one of the scales.
struct Fp8Heads {
  std::span<const float> scales;
  int slots;

  float scale(int64_t row) const { return scales[row / slots % scales.size()]; }

  Dense encoded(const Dense& values) const {
    Dense codes(DType::f16, values.rows, values.cols / 2);
    for (int64_t i = 0; i < values.rows * values.cols; ++i) {
      const float value = values.at(i / values.cols, i % values.cols) / scale(i / values.cols);
      store<uint8_t>(codes.bytes.data(), i, encode_e4m3x4(value, 0, 0, 0));
    }
    return codes;
  }

  Dense decoded(const Dense& codes) const {
    Dense values(DType::f32, codes.rows, 2 * codes.cols);
    for (int64_t i = 0; i < values.rows * values.cols; ++i)
      values.set(i / values.cols, i % values.cols,
                 decode_e4m3(load<uint8_t>(codes.bytes.data(), i)) * scale(i / values.cols));
    return values;
  }
};

class Decoder : public Steps {
 protected:
  Rotary rotary(int capacity, int pairs, bool adjacent) {
    std::vector<float> cosines, sines;
    for (int64_t i = 0; i < int64_t{capacity} * pairs; ++i) {
      cosines.push_back(static_cast<float>(std::cos(angle_of(i / pairs, i % pairs))));
      sines.push_back(static_cast<float>(std::sin(angle_of(i / pairs, i % pairs))));
    }
    return {put(cosines), put(sines), pairs, adjacent};
  }

  Norm norm(DType dtype, int64_t cols, Row& known) {
    const Dense weight = norm_weight(dtype, cols);
    known = row_of(weight, 0);
    return {put(weight), kEpsilon};
  }

  /// A page for each sequence, as a matrix of heads.
  struct Pages {
    int sequences, kv_heads, slots, dim;

    int64_t rows() const { return int64_t{sequences} * kv_heads * slots; }

    KvCache over(void* keys, void* values) const {
      return {keys, values, int64_t{kv_heads} * slots * dim, int64_t{slots} * dim, dim, sequences, slots};
    }

    /// A sequence's keys or values, as KnownAttention holds them.
    Rows of(const Dense& cache, int64_t sequence, int64_t count) const {
      Rows rows(count);
      for (int64_t i = 0; i < count * kv_heads; ++i) {
        const int64_t row = (sequence * kv_heads + i / count) * slots + i % count;
        std::ranges::copy(row_of(cache, row), std::back_inserter(rows[i % count]));
      }
      return rows;
    }
  };

  /// Attention for `count` new tokens of each sequence, twice, on caches that are NaN outside what they see.
  void expect_attention(DType dtype, AttentionHeads shape, const std::vector<int32_t>& lengths, int count = 1,
                        bool is_fp8 = false) {
    const int sequences = static_cast<int>(lengths.size()), tokens = sequences * count, dim = shape.head_dim;
    const Pages pages{sequences, shape.kv_heads, round_up(std::ranges::max(lengths) + count + 1, 16), dim};
    shape.scale = 1 / std::sqrt(static_cast<float>(dim));
    if (shape.window == 0) shape.window = pages.slots;
    shape.rotary =
        rotary(pages.slots, shape.rotary.pairs > 0 ? shape.rotary.pairs : dim / 2, rng_() % 2 == 0);
    Dense keys(dtype, pages.rows(), dim), values = keys;
    std::normal_distribution<float> normal;
    for (int64_t i = 0; i < keys.rows * dim; ++i) {
      const int64_t age = lengths[i / dim / pages.slots / shape.kv_heads] - i / dim % pages.slots;
      if (age <= 0 || age >= shape.window) continue;
      keys.set(i / dim, i % dim, 2 * normal(rng_)), values.set(i / dim, i % dim, normal(rng_));
    }
    KnownAttention known{.shape = shape};
    if (rng_() % 2 == 0)
      shape.query_norm = norm(dtype, dim, known.query_norm),
      shape.key_norm = norm(dtype, dim, known.key_norm);
    if (rng_() % 2 == 0) {
      const Dense sinks = random(DType::f32, 1, shape.heads);
      shape.sinks = put(sinks), known.sinks = row_of(sinks, 0);
    }
    std::vector<float> scales(size_t{2} * shape.kv_heads);
    std::ranges::generate(scales, [&] { return std::uniform_real_distribution(0.03F, 0.3F)(rng_); });
    const Fp8Heads of_keys{std::span(scales).first(shape.kv_heads), pages.slots},
        of_values{std::span(scales).last(shape.kv_heads), pages.slots};
    const MutableMatrix stored[] = {put(is_fp8 ? of_keys.encoded(keys) : keys),
                                    put(is_fp8 ? of_values.encoded(values) : values)};
    AttentionJob a{shape, tokens_of(lengths, count, pages.slots), pages.over(stored[0].data, stored[1].data)};
    if (is_fp8) a.cache.scales = put(scales);
    const Dense qkv = random(dtype, tokens, a.inputs());
    a.qkv = put(qkv), a.out = put(Dense(dtype, tokens, int64_t{shape.heads} * dim, 8));
    const Dense out = attend_twice(a);
    const Dense new_keys = is_fp8 ? of_keys.decoded(get(stored[0])) : get(stored[0]);
    const Dense new_values = is_fp8 ? of_values.decoded(get(stored[1])) : get(stored[1]);
    const double rounding = 4 * step_of(dtype) + (is_fp8 ? 1.0 / 16 : 0);
    for (int i = 0; i < sequences; ++i) {
      SCOPED_TRACE(testing::Message() << name(dtype) << ", " << shape.heads << " heads of " << dim << ", "
                                      << count << " at " << lengths[i]);
      const int end = lengths[i] + count;
      const Rows held_keys = pages.of(new_keys, i, end + 1), held_values = pages.of(new_values, i, end);
      known.keys = pages.of(is_fp8 ? new_keys : keys, i, lengths[i]);
      known.values = pages.of(is_fp8 ? new_values : values, i, lengths[i]);
      for (int position = lengths[i], token = i * count; position < end; ++position, ++token) {
        const Row inputs = row_of(qkv, token), queries = known.append(inputs);
        ASSERT_TRUE(is_near({held_keys[position]}, {known.keys.back()}, rounding, rounding));
        ASSERT_TRUE(is_fp8 ? static_cast<bool>(
                                 is_near({held_values[position]}, {known.values.back()}, rounding, rounding))
                           : held_values[position] == known.values.back());
        if (is_fp8) known.keys.back() = held_keys[position], known.values.back() = held_values[position];
        ASSERT_TRUE(is_near({row_of(out, token)}, {known.output(inputs, queries)}, 8 * step_of(dtype),
                            24 * step_of(dtype) + 1e-4));
      }
      EXPECT_TRUE(std::isnan(held_keys.back()[0]));
    }
  }

  Tokens tokens_of(const std::vector<int32_t>& lengths, int count, int capacity) {
    const auto sequences = static_cast<int>(lengths.size());
    return {count > 1 ? batch_of(std::vector(sequences, count)) : Batch{sequences}, put(lengths),
            sequences * count, sequences, capacity};
  }

  Batch batch_of(const std::vector<int32_t>& counts) {
    std::vector<int32_t> starts(counts.size() + 1), sequences(counts.size());
    std::inclusive_scan(counts.begin(), counts.end(), starts.begin() + 1);
    std::iota(sequences.begin(), sequences.end(), 0);
    return {static_cast<int>(counts.size()), put(starts), put(sequences)};
  }

  Dense attend_twice(const AttentionJob& a) {
    const Backend& backend = backend_of(device());
    const std::span scratch = memory(backend.attention_bytes(a, false, device()) + kWorkspaceAlignment);
    std::byte* const aligned = Arena::in(scratch).take(0);
    backend.begin_call({aligned, scratch.size() - kWorkspaceAlignment}, device());
    backend.attend(a, false, aligned, device());
    const Dense first = get(a.out);
    backend.attend(a, false, aligned, device());
    EXPECT_EQ(get(a.out).bytes, first.bytes);
    return first;
  }

  /// Two blocks. change(parts) may alter each one's projections.
  void expect_blocks(DType dtype, int sequences,
                     const std::function<void(std::vector<KnownProjection>&)>& change) {
    constexpr int kWidth = 128, kPrompt = 5, kSteps = 3;
    const Pages pages{sequences, 2, 16, 32};
    std::vector<KnownBlock> known(2);
    std::vector<Sublayer> sublayers;
    std::vector<KvCache> caches;
    for (KnownBlock& block : known) {
      for (const auto& [rows, cols] : {std::array{128, kWidth},
                                       {64, kWidth},
                                       {64, kWidth},
                                       {kWidth, 128},
                                       {256, kWidth},
                                       {256, kWidth},
                                       {kWidth, 256}}) {
        block.parts.push_back(projection(Format::nvfp4, dtype, rows, cols, rng_() % 2 == 0));
      }
      change(block.parts);
      const auto part = [&](int i) { return block.parts[i].projection; };
      KnownAttention own{{4, 2, 32, rotary(kPrompt + kSteps, 16, sequences % 2 == 0)}};
      own.shape.window = caches.empty() ? 0 : 4;
      Attention attention{own.shape, {part(0), part(1), part(2)}, part(3), static_cast<int>(caches.size())};
      attention.query_norm = norm(dtype, 32, own.query_norm),
      attention.key_norm = norm(dtype, 32, own.key_norm);
      sublayers.push_back({norm(dtype, kWidth, block.attention_norm), attention});
      sublayers.push_back({norm(dtype, kWidth, block.mlp_norm), Mlp{{part(4), part(5)}, part(6)}});
      caches.push_back(
          pages.over(put(Dense(dtype, pages.rows(), 32)).data, put(Dense(dtype, pages.rows(), 32)).data));
      block.sequences.assign(sequences, own);
    }
    Row final_norm;
    DecoderArgs args{
        .sublayers = sublayers, .cache = {caches, {}, sequences, kPrompt + kSteps}, .device = device()};
    if (sequences > 1) args.final_norm = norm(dtype, kWidth, final_norm);

    // Sequence i starts with a prompt of 1 + i % 5 tokens. For an odd count, the test brings their attention.
    std::vector<int32_t> counts(sequences), lengths(sequences), owners, positions;
    for (int i = 0; i < sequences; ++i) {
      counts[i] = 1 + i % kPrompt;
      for (int position = 0; position < counts[i]; ++position)
        owners.push_back(i), positions.push_back(position);
    }
    args.batch = batch_of(counts);
    const auto attend = [&](const PendingAttention& pending) -> Matrix {
      const Matrix& queries = pending.queries;
      Dense out = get({const_cast<void*>(queries.data), dtype, queries.rows, queries.cols, queries.stride});
      const KvCache& cache = caches[pending.sublayer / 2];
      const Dense keys = get({cache.keys, dtype, pages.rows(), 32}),
                  values = get({cache.values, dtype, pages.rows(), 32});
      for (int64_t i = 0; i < out.rows; ++i) {
        const KnownAttention seen{.shape = known[pending.sublayer / 2].sequences[0].shape,
                                  .keys = pages.of(keys, owners[i], kPrompt),
                                  .values = pages.of(values, owners[i], kPrompt)};
        const Row row = seen.attend(row_of(out, i), positions[i]);
        for (int64_t k = 0; k < out.cols; ++k) out.set(i, k, static_cast<float>(row[k]));
      }
      return put(out);
    };
    if (sequences % 2 != 0) args.attend = attend;
    for (int step = 0; step <= kSteps; ++step) {
      const Dense x = random(dtype, std::ssize(owners), kWidth, 3);
      args.x = put(x), args.y = put(Dense(dtype, x.rows, kWidth, 8)), args.cache.lengths = put(lengths);
      run_decoder(args, workspace_for(args));
      Rows expected = rows_of(x);
      for (int64_t i = 0; i < x.rows; ++i) {
        for (KnownBlock& block : known) expected[i] = block(expected[i], owners[i]);
        expected[i] = normalised(expected[i], final_norm, kEpsilon);
        ++lengths[owners[i]];
      }
      ASSERT_TRUE(is_near(rows_of(get(args.y)), expected, 6 * step_of(dtype), 12 * step_of(dtype)))
          << name(dtype) << ", " << sequences << " sequences, step " << step;
      args.batch = {}, args.attend = nullptr;
      owners.resize(sequences), std::iota(owners.begin(), owners.end(), 0);
    }

    lengths[0] = args.cache.capacity, std::fill(lengths.begin() + 1, lengths.end(), 0);
    args.cache.lengths = put(lengths);
    run_decoder(args, workspace_for(args));
    const Rows beyond = rows_of(get(args.y));
    for (int i = 0; i < sequences; ++i) EXPECT_EQ(std::isnan(rms(beyond[i])), i == 0);
    std::get<Attention>(sublayers[2].operation).qkv.pop_back();
    EXPECT_TRUE(refuses("sublayer 2: ", [&] { workspace_bytes(args); }));
  }
};

INSTANTIATE_TEST_SUITE_P(Device, Decoder, testing::Bool(), device_name);

TEST_P(Decoder, AttentionWithEveryShapeOfHeads) {
  for (const DType dtype : dtypes()) {
    for (const auto& [heads, kv_heads, dim, pairs] : {std::array{8, 2, 128, 64},
                                                      {3, 3, 64, 32},
                                                      {7, 1, 16, 8},
                                                      {20, 2, 96, 24},
                                                      {2, 1, 48, 24},
                                                      {6, 1, 256, 32},
                                                      {2, 2, 160, 80},
                                                      {3, 1, 512, 256},
                                                      {2, 1, 320, 136}}) {
      const AttentionHeads shape{.heads = heads,
                                 .kv_heads = kv_heads,
                                 .head_dim = dim,
                                 .rotary = {.pairs = pairs},
                                 .gated = rng_() % 2 == 0};
      expect_attention(dtype, shape, {0, 15, 16, 127, 128, 300});
      expect_attention(dtype, shape, {0, 62}, 3);
      for (const bool is_fp8 : {false, true}) expect_attention(dtype, shape, {0, 250}, 23, is_fp8);
      expect_attention(dtype, shape, {0, 16, 300}, 1, true);
    }
  }
}

TEST_P(Decoder, AttentionOverLongContextsAndWindows) {
  expect_attention(DType::bf16, {.heads = 4, .kv_heads = 1, .head_dim = 128}, {8191});
  expect_attention(DType::bf16, {.heads = 4, .kv_heads = 1, .head_dim = 128}, {8191, 40}, 1, true);
  expect_attention(DType::bf16, {.heads = 2, .kv_heads = 1, .head_dim = 512}, {2500});
  for (const int count : {1, 4}) {
    expect_attention(DType::f16, {.heads = 4, .kv_heads = 1, .head_dim = 128, .window = 1000}, {1300, 2, 999},
                     count);
    expect_attention(DType::f16, {.heads = 4, .kv_heads = 2, .head_dim = 256, .window = 3}, {47, 48, 1},
                     count);
  }
  expect_attention(DType::f16, {.heads = 16, .kv_heads = 8, .head_dim = 16}, std::vector(17, 290));
}

TEST_P(Decoder, AttentionOfLongPrompts) {
  for (const bool is_fp8 : {false, true}) {
    expect_attention(DType::bf16, {.heads = 4, .kv_heads = 1, .head_dim = 128}, {0, 1000}, 150, is_fp8);
    expect_attention(DType::f16, {.heads = 2, .kv_heads = 2, .head_dim = 64, .window = 130}, {900, 0, 3}, 257,
                     is_fp8);
    expect_attention(DType::bf16, {.heads = 3, .kv_heads = 1, .head_dim = 256, .window = 2}, {47}, 200,
                     is_fp8);
  }
}

TEST_P(Decoder, AttentionOverVeryUnequalLengths) {
  const AttentionHeads shape{.heads = 8, .kv_heads = 4, .head_dim = 16};
  expect_attention(DType::bf16, shape, {5, 4000, 0, 900});
  std::vector<int32_t> lengths(40, 20);
  lengths[2] = 2500, lengths[35] = 1800, lengths[39] = 700;
  expect_attention(DType::f16, shape, lengths);
}

TEST_P(Decoder, PromptsAndStepsOfPlainBlocks) {
  for (const DType dtype : dtypes()) {
    for (const int sequences : {1, 8, 16, 19}) expect_blocks(dtype, sequences, [](auto&) {});
  }
}

TEST_P(Decoder, BlocksWithRotationsCorrectionsAndDenseLayers) {
  for (const int sequences : {2, 9}) {
    expect_blocks(DType::bf16, sequences, [&](auto& parts) {
      for (KnownProjection& part : parts) rotate(part);
    });
    expect_blocks(DType::bf16, sequences, [&](auto& parts) {
      parts[1] = projection(Format::mxfp8, DType::bf16, 64, 128, true),
      parts[3] = projection({}, DType::bf16, 128, 128, true);
      correct(parts[4], DType::bf16, 8);
    });
    expect_blocks(DType::bf16, sequences, [&](auto& parts) {
      for (KnownProjection& part : parts) {
        const WeightShape shape = part.projection.weight.shape;
        part = projection({}, DType::bf16, shape.rows, shape.cols, rng_() % 2 == 0);
      }
    });
  }
}

}  // namespace
}  // namespace nybble::test
