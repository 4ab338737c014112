// Prefill for any GPU from sm_80 on, with mma.sync and cp.async.
//
// A CTA has one tile and one slice of k. Each warp expands two strips and passes all the tile's tokens over
// them, so no weight is expanded twice. An expanded A operand is also two B operands, of 8 rows each. Using
// it that way puts neighbouring rows in one thread, and the result can be stored as it is.
//
// For experts, a tile's tokens are a group. There is a CTA for each that there could be.
#include "backend/grouped.h"
#include "cuda/device/atom.cuh"
#include "cuda/linear/generic/finish.h"
#include "cuda/linear/launch.h"
#include "cuda/runtime/runtime.h"

namespace nybble::cuda {
namespace {

struct MmaParams {
  MmaPlan plan;
  const char* atoms;
  const float* factors;
  const float* token_scales;
  Matrix bias;
  const uint16_t* x;
  uint16_t* y;
  float* sums;
  int64_t x_stride, y_stride;
  int tokens, rows, cols;
  GroupTables tables;  // Empty, but for experts.
  int64_t expert_bytes;
  int repeats;
};

template <Format kFormat, DType kType, int kWidth>
class MmaCta {
 public:
  NYBBLE_DEVICE MmaCta(const MmaParams& params, uint32_t shared)
      : p_(params),
        shared_(shared),
        token_(static_cast<int>(blockIdx.x) % p_.plan.token_tiles * kWidth),
        strip_((static_cast<int>(blockIdx.x) / p_.plan.token_tiles % p_.plan.row_tiles * kMmaWarps + warp()) *
               kMmaWarpStrips),
        slice_(static_cast<int>(blockIdx.x) / p_.plan.token_tiles / p_.plan.row_tiles) {}

  NYBBLE_DEVICE void run() {
    if (!find_tokens()) return;
    const int begin = slice_ * p_.plan.slice_columns, end = min(begin + p_.plan.slice_columns, columns());
    const auto request = [&](int column) {
      if (column < end) load(column);
      ptx::commit_copies();
    };
#pragma unroll
    for (int ahead = 0; ahead < kMmaStages - 1; ++ahead) request(begin + ahead);
#pragma unroll 1
    for (int column = begin; column < end; ++column) {
      ptx::wait_for_copies<kMmaStages - 2>(kMmaStages - 2);
      __syncthreads();  // This column has landed, and all are done with the last.
      request(column + kMmaStages - 1);
      multiply(stage_of(column));
    }
    if constexpr (Operand::kLateScale) rescale(change_unit(unit_, 1));
    store();
  }

 private:
  using Operand = Atom<kFormat, kType, MxScales::folded>;
  static constexpr int kAtomBytes = atom_bytes(kFormat), kOctets = 2 * kMmaWarpStrips;

  NYBBLE_DEVICE static int warp() { return static_cast<int>(threadIdx.x / 32); }
  NYBBLE_DEVICE int columns() const { return ceil_div(p_.cols, kAtomCols); }
  NYBBLE_DEVICE uint32_t stage_of(int column) const {
    return shared_ + column % kMmaStages * mma_stage_bytes(kFormat, kWidth);
  }
  NYBBLE_DEVICE static uint32_t atoms_in(uint32_t stage) {
    return stage + kWidth * 128 + warp() * kMmaWarpStrips * kAtomBytes;
  }

  NYBBLE_DEVICE bool is_routed() const { return p_.tables.count != nullptr; }

  /// False for a group that is not there.
  NYBBLE_DEVICE bool find_tokens() {
    tokens_ = p_.tokens - token_;
    if (is_routed()) {
      if (token_ / kWidth >= *p_.tables.count) return false;
      const Group group = p_.tables.groups[token_ / kWidth];
      expert_ = group.expert, tokens_ = group.pairs;
    }
    // Tokens past the end repeat the last; nobody stores their sums.
    if (const int token = static_cast<int>(threadIdx.x); token < kWidth) {
      const int place = token_ + min(token, tokens_ - 1), row = is_routed() ? p_.tables.pairs[place] : place;
      rows_of(token) = {row / p_.repeats, row};
    }
    __syncthreads();
    return true;
  }

  /// A token's row in x, and in y.
  NYBBLE_DEVICE int2& rows_of(int token) const {
    return ptx::shared<int2>(shared_ + kMmaStages * mma_stage_bytes(kFormat, kWidth) + 8 * token);
  }

  /// A token's eight pieces of 16 bytes are swizzled, so that ldmatrix meets no bank twice.
  NYBBLE_DEVICE static uint32_t piece_in(uint32_t stage, int token, int piece) {
    return stage + token * 128 + (piece ^ token % 8) * 16;
  }

  /// Strips past the end repeat the last too.
  NYBBLE_DEVICE void load(int column) const {
    const uint32_t stage = stage_of(column);
    const int piece = static_cast<int>(threadIdx.x % 8), k = column * kAtomCols + 8 * piece;
#pragma unroll
    for (int i = 0; i < kWidth; i += 4 * kMmaWarps) {
      const int token = i + static_cast<int>(threadIdx.x / 8);
      const uint16_t* from = p_.x + rows_of(token).x * p_.x_stride + (k < p_.cols ? k : 0);
      ptx::copy_16_async(piece_in(stage, token, piece), from, 2 * max(min(p_.cols - k, 8), 0));
    }
#pragma unroll
    for (int s = 0; s < kMmaWarpStrips; ++s) {
      const int64_t strip = min(strip_ + s, (p_.rows - 1) / kAtomRows);
      const char* atom = p_.atoms + expert_ * p_.expert_bytes + (strip * columns() + column) * kAtomBytes;
#pragma unroll
      for (int first = 0; first < kAtomBytes; first += 512) {
        const int at = first + 16 * ptx::lane_index();
        if (at < kAtomBytes) ptx::copy_16_async(atoms_in(stage) + s * kAtomBytes + at, atom + at);
      }
    }
  }

  NYBBLE_DEVICE void multiply(uint32_t stage) {
    const int lane = ptx::lane_index();
    Operand atoms[kMmaWarpStrips];
#pragma unroll
    for (int s = 0; s < kMmaWarpStrips; ++s) {
      atoms[s].load(atoms_in(stage) + Operand::codes_offset(lane),
                    atoms_in(stage) + Operand::scales_offset(lane), s);
    }
    if constexpr (Operand::kLateScale) {  // A warp's strips lie under one tile of scales.
      if (const float scale = atoms[0].late_scale(0, 0); scale != unit_) rescale(change_unit(unit_, scale));
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      uint32_t w[kMmaWarpStrips][2][4];
#pragma unroll
      for (int s = 0; s < kMmaWarpStrips; ++s) atoms[s].expand(half, w[s]);
#pragma unroll
      for (int i = 0; i < kWidth / 8; ++i) {
        const int step = i / (kWidth / 16), block = i % (kWidth / 16);
        uint32_t x[4];
        ptx::load_matrices(x, piece_in(stage, lane % 16, 4 * half + 2 * step + lane / 16) + block * 16 * 128);
#pragma unroll
        for (int o = 0; o < kOctets; ++o) {
          ptx::mma<kType>(sums_[block][o], x, w[o / 2][step][o % 2], w[o / 2][step][2 + o % 2]);
        }
      }
    }
  }

  NYBBLE_DEVICE void rescale(float ratio) {
#pragma unroll
    for (int i = 0; i < kWidth / 4 * kOctets; ++i) sums_[i / 4 / kOctets][i / 4 % kOctets][i % 4] *= ratio;
  }

  /// Calls visit(its rows_of(), octet, sums of two rows) for each token that exists.
  template <class Visit>
  NYBBLE_DEVICE void for_each_pair(Visit visit) const {
#pragma unroll
    for (int i = 0; i < kWidth / 8; ++i) {
      const int token = 8 * i + ptx::lane_index() / 4;
      if (token >= tokens_) break;
      const int2 rows = rows_of(token);
#pragma unroll
      for (int o = 0; o < kOctets; ++o)
        visit(rows, o, float2{sums_[i / 2][o][i % 2 * 2], sums_[i / 2][o][i % 2 * 2 + 1]});
    }
  }

  NYBBLE_DEVICE void store() const {
    const int row = strip_ * kAtomRows + ptx::lane_index() % 4 * 2;
    if (p_.plan.slices > 1) {
      return for_each_pair([&](int2 token, int o, float2 sums) {
        const int64_t line = int64_t{slice_} * p_.tokens + token.y;
        *reinterpret_cast<float2*>(p_.sums + line * p_.plan.row_tiles * kMmaRows + row + 8 * o) = sums;
      });
    }
    float factors[kOctets][2], biases[kOctets][2];
#pragma unroll
    for (int i = 0; i < 2 * kOctets; ++i) {
      const int real = min(row + i / 2 * 8 + i % 2, p_.rows - 1);
      factors[i / 2][i % 2] = p_.factors[expert_ * p_.expert_bytes / 4 + real];
      biases[i / 2][i % 2] = bias_value(load_bias(p_.bias, expert_ * p_.bias.stride + real), p_.bias.dtype);
    }
    const bool in_pairs = (reinterpret_cast<uintptr_t>(p_.y) / 2 | p_.y_stride | p_.rows) % 2 == 0;
    for_each_pair([&](int2 token, int o, float2 sums) {
      const float scale = p_.token_scales != nullptr ? __ldg(p_.token_scales + token.x) : 1;
      const uint32_t pair = Pair<kType>::from({fmaf(sums.x * scale, factors[o][0], biases[o][0]),
                                               fmaf(sums.y * scale, factors[o][1], biases[o][1])});
      uint16_t* to = p_.y + token.y * p_.y_stride + row + 8 * o;
      if (in_pairs && row + 8 * o < p_.rows) *reinterpret_cast<uint32_t*>(to) = pair;
      ptx::store_global_if(!in_pairs && row + 8 * o < p_.rows, to, pair);
      ptx::store_global_if(!in_pairs && row + 8 * o + 1 < p_.rows, to + 1, pair >> 16);
    });
  }

  const MmaParams& p_;
  uint32_t shared_;
  int token_, strip_, slice_;  // The tile's first token, and the warp's first strip.
  int tokens_ = 0, expert_ = 0;
  float unit_ = 0;
  float sums_[kWidth / 16][kOctets][4] = {};  // [16 tokens][8 rows][token g, g + 8 x row 2 t, 2 t + 1]
};

template <Format kFormat, DType kType, int kWidth>
__global__ void __launch_bounds__(kMmaWarps * 32, kWidth == 128 ? 2 : 3)
    mma_prefill(const __grid_constant__ MmaParams params) {
  extern __shared__ __align__(128) char shared[];  // NOLINT(bugprone-dynamic-static-initializers)
  MmaCta<kFormat, kType, kWidth>(params, ptx::shared_address(shared)).run();
}

template <Format kFormat, DType kType>
const void* kernel_for(int width) {
  void (*const kernels[])(MmaParams) = {mma_prefill<kFormat, kType, kMmaWidths[0]>,
                                        mma_prefill<kFormat, kType, kMmaWidths[1]>,
                                        mma_prefill<kFormat, kType, kMmaWidths[2]>};
  return reinterpret_cast<const void*>(kernels[width / kMmaWidths[1]]);
}

MmaParams params_of(const Product& args, const MmaPlan& plan) {
  return {.plan = plan,
          .atoms = static_cast<const char*>(args.weight.data),
          .factors = row_factors(args.weight),
          .token_scales = args.token_scales,
          .bias = args.bias,
          .x = static_cast<const uint16_t*>(args.x.data),
          .y = static_cast<uint16_t*>(args.y.data),
          .x_stride = args.x.stride,
          .y_stride = args.y.stride,
          .tokens = static_cast<int>(args.x.rows),
          .rows = static_cast<int>(args.weight.shape.rows),
          .cols = static_cast<int>(args.weight.shape.cols),
          .repeats = 1};
}

void launch_mma(const Product& args, const MmaParams& params) {
  const MmaPlan& plan = params.plan;
  const Format format = args.weight.shape.format;
  const void* kernel = with_format(format, [&](auto constant) {
    constexpr Format kFormat = decltype(constant)::value;
    return args.x.dtype == DType::bf16 ? kernel_for<kFormat, DType::bf16>(plan.width)
                                       : kernel_for<kFormat, DType::f16>(plan.width);
  });
  launch(kernel,
         {plan.row_tiles * plan.token_tiles * plan.slices, kMmaWarps * 32,
          kMmaStages * mma_stage_bytes(format, plan.width) + 8 * plan.width},
         &params, args.device);
}

}  // namespace

void mma_experts(const GroupedProduct& product, const GroupTables& tables, const Device& device) {
  const auto& [weight, bias] = product.parts[0];
  const PackedLayout layout(weight.shape);
  const Product args{{weight, product.x, product.y, bias, device}, product.token_scales};
  MmaParams params =
      params_of(args, {tables.group_pairs, static_cast<int>(ceil_div(weight.shape.rows, kMmaRows)),
                       tables.max_groups, 1, static_cast<int>(layout.columns)});
  params.tables = tables, params.expert_bytes = layout.bytes(), params.repeats = product.repeats;
  launch_mma(args, params);
}

void mma_linear(const Product& args, const MmaPlan& plan, std::byte* workspace) {
  MmaParams params = params_of(args, plan);
  params.sums = reinterpret_cast<float*>(workspace);
  launch_mma(args, params);
  if (plan.slices == 1) return;
  finish_sums(args,
              {params.sums, 0, args.x.rows, 0, params.rows, int64_t{plan.row_tiles} * kMmaRows, plan.slices});
}

}  // namespace nybble::cuda
