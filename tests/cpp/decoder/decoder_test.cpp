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
  AttentionShape shape;
  Row query_norm, key_norm;
  int64_t window = 0;
  Rows keys, values;  // For each position, all the KV heads.

  Row turned(Row head, const Row& norm) const {
    if (!norm.empty()) head = normalised(head, norm, kEpsilon);
    for (int64_t i = 0, half = shape.head_dim / 2; i < half; ++i) {
      double &a = head[shape.adjacent_pairs ? 2 * i : i],
             &b = head[shape.adjacent_pairs ? 2 * i + 1 : half + i];
      const double angle = angle_of(std::ssize(keys), i);
      std::tie(a, b) =
          std::pair(a * std::cos(angle) - b * std::sin(angle), b * std::cos(angle) + a * std::sin(angle));
    }
    return head;
  }

  /// Returns the token's queries.
  Row append(const Row& qkv) {
    const int64_t dim = shape.head_dim, heads = shape.heads;
    Row queries, key;
    for (int64_t h = 0; h < heads + shape.kv_heads; ++h) {
      std::ranges::copy(turned(slice(qkv, h * dim, dim), h < heads ? query_norm : key_norm),
                        std::back_inserter(h < heads ? queries : key));
    }
    values.push_back(slice(qkv, (heads + shape.kv_heads) * dim, shape.kv_heads * dim)), keys.push_back(key);
    return queries;
  }

  Row attend(const Row& queries, int64_t position) const {
    const int64_t dim = shape.head_dim;
    Row out(queries.size());
    for (int64_t h = 0; h < shape.heads; ++h) {
      const int64_t at = h / (shape.heads / shape.kv_heads) * dim;
      double total = 0;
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
    KnownAttention& attention = sequences[sequence];
    const Row queries = attention.append(qkv);
    x = plus(x, parts[3](attention.attend(queries, std::ssize(attention.keys) - 1)));
    const Row second = normalised(x, mlp_norm, kEpsilon), up = parts[5](second);
    Row gate = parts[4](second);
    for (size_t i = 0; i < up.size(); ++i) gate[i] = silu(gate[i]) * up[i];
    return plus(x, parts[6](gate));
  }
};

class Decoder : public Steps {
 protected:
  AttentionShape with_angles(AttentionShape shape) {
    std::vector<float> cosines, sines;
    for (int64_t i = 0, half = shape.head_dim / 2; i < shape.capacity * half; ++i) {
      cosines.push_back(static_cast<float>(std::cos(angle_of(i / half, i % half))));
      sines.push_back(static_cast<float>(std::sin(angle_of(i / half, i % half))));
    }
    shape.cosines = put(cosines), shape.sines = put(sines);
    return shape;
  }

  Norm norm(DType dtype, int64_t cols, Row& known) {
    const Dense weight = norm_weight(dtype, cols);
    known = row_of(weight, 0);
    return {put(weight), kEpsilon};
  }

  static int64_t cache_rows(const AttentionShape& shape) {
    return int64_t{shape.sequences} * shape.kv_heads * shape.capacity;
  }

  /// A sequence's keys or values, as KnownAttention holds them.
  static Rows cached(const Dense& cache, const AttentionShape& shape, int64_t sequence, int64_t count) {
    Rows rows(count);
    for (int64_t i = 0; i < count * shape.kv_heads; ++i) {
      const int64_t row = (sequence * shape.kv_heads + i / count) * shape.capacity + i % count;
      std::ranges::copy(row_of(cache, row), std::back_inserter(rows[i % count]));
    }
    return rows;
  }

  /// One step of attention, twice, on caches that are NaN from each position on.
  void expect_attention(DType dtype, AttentionShape shape, const std::vector<int32_t>& positions, bool norms,
                        int window) {
    const int64_t tokens = std::ssize(positions), dim = shape.head_dim;
    shape.sequences = static_cast<int>(tokens), shape.capacity = std::ranges::max(positions) + 2;
    shape.scale = 1 / std::sqrt(static_cast<float>(dim));
    Dense keys(dtype, cache_rows(shape), dim), values = keys;
    std::normal_distribution<float> normal;
    for (int64_t i = 0; i < keys.rows * dim; ++i) {
      if (i / dim % shape.capacity >= positions[i / dim / shape.capacity / shape.kv_heads]) continue;
      keys.set(i / dim, i % dim, 2 * normal(rng_)), values.set(i / dim, i % dim, normal(rng_));
    }
    const Dense qkv = random(dtype, tokens, (shape.heads + 2 * shape.kv_heads) * dim);
    const MutableMatrix stored[] = {put(keys), put(values)};
    KnownAttention known{.shape = shape, .window = window};
    Attention a{with_angles(shape), put(qkv), put(Dense(dtype, tokens, shape.heads * dim, 8))};
    if (norms)
      a.query_norm = norm(dtype, dim, known.query_norm), a.key_norm = norm(dtype, dim, known.key_norm);
    a.keys = stored[0].data, a.values = stored[1].data, a.positions = put(positions);
    a.window = window > 0 ? window : shape.capacity;
    const Dense out = attend_twice(a), new_keys = get(stored[0]), new_values = get(stored[1]);
    for (int64_t i = 0; i < tokens; ++i) {
      known.keys = cached(keys, shape, i, positions[i]),
      known.values = cached(values, shape, i, positions[i]);
      const Row expected = known.attend(known.append(row_of(qkv, i)), positions[i]);
      SCOPED_TRACE(testing::Message()
                   << name(dtype) << ", " << shape.heads << " heads of " << dim << " at " << positions[i]);
      EXPECT_TRUE(is_near({row_of(out, i)}, {expected}, 8 * step_of(dtype), 24 * step_of(dtype) + 1e-4));
      EXPECT_TRUE(is_near(cached(new_keys, shape, i, positions[i] + 1), known.keys, 4 * step_of(dtype),
                          4 * step_of(dtype)));
      EXPECT_TRUE(cached(new_values, shape, i, positions[i] + 1) == known.values);
      EXPECT_TRUE(std::isnan(cached(new_keys, shape, i, positions[i] + 2).back()[0]));
    }
  }

  Dense attend_twice(const Attention& a) {
    const Backend& backend = backend_of(device());
    const auto begin = [&](Arena arena) { return backend.begin_step(a, a.qkv.rows, false, arena, device()); };
    std::byte* scratch = begin(Arena::in(memory(Arena::measure(begin))));
    const auto run = [&] { backend.attend(a, false, scratch, device()); };
    run();
    const Dense first = get(a.out);
    run();
    EXPECT_EQ(get(a.out).bytes, first.bytes);
    return first;
  }

  /// Two blocks. change(parts) may alter each one's projections.
  void expect_blocks(DType dtype, int sequences,
                     const std::function<void(std::vector<KnownProjection>&)>& change) {
    constexpr int kWidth = 128, kPrompt = 5, kSteps = 3;
    const AttentionShape shape =
        with_angles({4, 2, 32, sequences, kPrompt + kSteps, nullptr, nullptr, sequences % 2 == 0});
    std::vector<KnownBlock> known(2);
    std::vector<DecoderBlock> blocks;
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
      KnownAttention attention{.shape = shape, .window = blocks.empty() ? 0 : 4};
      blocks.push_back({norm(dtype, kWidth, block.attention_norm),
                        {part(0), part(1), part(2)},
                        norm(dtype, 32, attention.query_norm),
                        norm(dtype, 32, attention.key_norm),
                        part(3),
                        norm(dtype, kWidth, block.mlp_norm),
                        {part(4), part(5)},
                        part(6),
                        put(Dense(dtype, cache_rows(shape), 32)).data,
                        put(Dense(dtype, cache_rows(shape), 32)).data,
                        attention.window});
      block.sequences.assign(sequences, attention);
    }
    Row final_norm;
    DecoderArgs args{.blocks = blocks, .attention = shape, .device = device()};
    if (sequences > 1) args.final_norm = norm(dtype, kWidth, final_norm);

    // Sequence i starts with a prompt of 1 + i % 5 tokens.
    std::vector<int32_t> owners, positions;
    for (int i = 0; i < sequences * kPrompt; ++i) {
      if (i % kPrompt <= i / kPrompt % kPrompt)
        owners.push_back(i / kPrompt), positions.push_back(i % kPrompt);
    }
    args.prompt = {put(owners), put(Dense(dtype, std::ssize(owners), 128)), [&](size_t block) -> Matrix {
                     Dense out = get(args.prompt.queries);
                     const Dense keys = get({blocks[block].keys, dtype, cache_rows(shape), 32});
                     const Dense values = get({blocks[block].values, dtype, cache_rows(shape), 32});
                     for (int64_t i = 0; i < out.rows; ++i) {
                       const KnownAttention seen{shape,
                                                 {},
                                                 {},
                                                 blocks[block].window,
                                                 cached(keys, shape, owners[i], kPrompt),
                                                 cached(values, shape, owners[i], kPrompt)};
                       const Row row = seen.attend(row_of(out, i), positions[i]);
                       for (int64_t k = 0; k < out.cols; ++k) out.set(i, k, static_cast<float>(row[k]));
                     }
                     return put(out);
                   }};
    for (int step = 0; step <= kSteps; ++step) {
      const Dense x = random(dtype, std::ssize(owners), kWidth, 3);
      args.x = put(x), args.y = put(Dense(dtype, x.rows, kWidth, 8)), args.positions = put(positions);
      run_decoder(args, workspace_for(args));
      Rows expected = rows_of(x);
      for (int64_t i = 0; i < x.rows; ++i) {
        for (KnownBlock& block : known) expected[i] = block(expected[i], owners[i]);
        expected[i] = normalised(expected[i], final_norm, kEpsilon);
      }
      ASSERT_TRUE(is_near(rows_of(get(args.y)), expected, 6 * step_of(dtype), 12 * step_of(dtype)))
          << name(dtype) << ", " << sequences << " sequences, step " << step;
      args.prompt = {};
      owners.resize(sequences), positions.resize(sequences);
      for (int i = 0; i < sequences; ++i)
        owners[i] = i, positions[i] = static_cast<int32_t>(known[0].sequences[i].keys.size());
    }

    positions[0] = shape.capacity, std::fill(positions.begin() + 1, positions.end(), 0);
    args.positions = put(positions);
    run_decoder(args, workspace_for(args));
    const Rows beyond = rows_of(get(args.y));
    for (int i = 0; i < sequences; ++i) EXPECT_EQ(std::isnan(rms(beyond[i])), i == 0);
    blocks[1].qkv.pop_back();
    EXPECT_TRUE(refuses("block 1: ", [&] { workspace_bytes(args); }));
  }
};

INSTANTIATE_TEST_SUITE_P(Device, Decoder, testing::Bool(), device_name);

TEST_P(Decoder, AttentionWithEveryShapeOfHeads) {
  for (const DType dtype : dtypes()) {
    for (const auto& [heads, kv_heads, dim] :
         {std::array{8, 2, 128}, {3, 3, 64}, {7, 1, 16}, {20, 2, 96}, {2, 1, 48}}) {
      const AttentionShape shape{
          .heads = heads, .kv_heads = kv_heads, .head_dim = dim, .adjacent_pairs = rng_() % 2 == 0};
      expect_attention(dtype, shape, {0, 15, 16, 127, 128, 300}, rng_() % 2 == 0, 0);
    }
  }
}

TEST_P(Decoder, AttentionOverLongContextsAndWindows) {
  const AttentionShape shape{.heads = 4, .kv_heads = 1, .head_dim = 128};
  expect_attention(DType::bf16, shape, {8191}, true, 0);
  expect_attention(DType::f16, shape, {1300, 2, 999}, false, 1000);
  expect_attention(DType::f16, {.heads = 16, .kv_heads = 8, .head_dim = 16}, std::vector(17, 290), false, 0);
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
  }
}

}  // namespace
}  // namespace nybble::test
