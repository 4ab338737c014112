// A head's screen on a GPU. One launch bounds every logit, and a second multiplies the rows that are left.
//
// The codes go from global memory straight into mma.sync, whose 8 columns are the high and low bytes of four
// tokens. A sum of integers has no order, so lane (g, t) simply takes 16 bytes of rows g and g + 8.
#include "cuda/choose/launch.h"
#include "cuda/device/chunks.cuh"
#include "cuda/runtime/runtime.h"

namespace nybble::cuda {
namespace {

using Eight = Chunks<1, 4>;

constexpr int kMakingWarps = 8, kBoundingWarps = 16, kRefiningWarps = 16;
constexpr int kRefiningThreads = 32 * kRefiningWarps, kRefinedRows = 2 * kRefiningThreads;
constexpr int kCtaGroups = 4;

NYBBLE_DEVICE int quad() { return ptx::lane_index() / 4; }
NYBBLE_DEVICE int in_quad() { return ptx::lane_index() % 4; }

/// A warp rounds a row. It calls take(column, values in steps) for eight at a time, and returns the step.
template <class Take>
NYBBLE_DEVICE float for_steps(const Matrix& matrix, int64_t row, float largest_code, const Take& take) {
  uint32_t largest = 0;  // Magnitudes of either type are ordered like their bits.
#pragma unroll 5
  for (int col = 8 * ptx::lane_index(); col < matrix.cols; col += 256) {
    const Eight values = Eight::load(matrix, {row, col});
#pragma unroll
    for (const uint32_t pair : values.words[0]) largest = __vmaxu2(largest, pair & 0x7FFF7FFF);
  }
  largest = __reduce_max_sync(~0U, max(largest >> 16, largest & 0xFFFF));
  const float step = screen_step(bits_of(decode_half(matrix.dtype, largest, 0)), largest_code),
              inverse = 1 / step;
#pragma unroll 2
  for (int col = 8 * ptx::lane_index(); col < matrix.cols; col += 256) {
    const Eight values = Eight::load(matrix, {row, col});
    float steps[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) steps[i] = values.at(matrix.dtype, 0, i) * inverse;
    take(col, steps);
  }
  return step;
}

__global__ void __launch_bounds__(32 * kMakingWarps) round_head(const __grid_constant__ Screen screen) {
  const int64_t row = int64_t{blockIdx.x} * kMakingWarps + ptx::warp_index();
  if (row >= screen.head.rows) return;
  float squares = 0, error_squares = 0;
  const float step = for_steps(screen.head, row, kMaxScreenCode, [&](int col, const float (&steps)[8]) {
    uint64_t codes = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int code = screen_code(steps[i]);
      const float error = steps[i] - static_cast<float>(code);
      codes |= uint64_t{static_cast<uint8_t>(code)} << 8 * i;
      squares += steps[i] * steps[i], error_squares += error * error;
    }
    *reinterpret_cast<uint64_t*>(screen.code(row, col)) = codes;
  });
  const ScreenRow own = ScreenRow::of(step, lane_sum<32>(squares), lane_sum<32>(error_squares),
                                      static_cast<int>(screen.head.cols));
  if (ptx::lane_index() == 0) screen.rows()[row] = own;
}

/// The inputs' bytes follow it: a row of high ones and a row of low ones for each token.
struct alignas(16) BoundingShared {
  ScreenInput inputs[kScreenTokens];
  uint32_t maxima[kScreenTokens][kCtaGroups];
};

/// Two rows then lie in different banks.
NYBBLE_HD int byte_pitch(const Matrix& x) { return static_cast<int>(x.cols) | 64; }

NYBBLE_DEVICE ScreenInput round_input(const Matrix& x, int token, char* bytes) {
  float squares = 0;
  const float step = for_steps(x, token, kMaxScreenInput, [&](int col, const float (&steps)[8]) {
    uint64_t high = 0, low = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int code = screen_code(steps[i]);
      high |= uint64_t{static_cast<uint8_t>((code + 128) >> 8)} << 8 * i;
      low |= uint64_t{static_cast<uint8_t>(code)} << 8 * i, squares += steps[i] * steps[i];
    }
    *reinterpret_cast<uint64_t*>(bytes + col) = high;
    *reinterpret_cast<uint64_t*>(bytes + byte_pitch(x) + col) = low;
  });
  return ScreenInput::of(step, lane_sum<32>(squares));
}

/// sums[q][2 r + b] is of row g + 8 r, and of byte b of token 4 q + t.
template <int kQuads>
NYBBLE_DEVICE void multiply_strip(const ScreenedProduct& job, int strip, const char* bytes,
                                  int (&sums)[kQuads][4]) {
  constexpr int kAtOnce = 4, kAtomChunks = Screen::kAtomBytes / 16;
  const auto* codes =
      reinterpret_cast<const uint4*>(job.screen.code(strip * kAtomRows, 0)) + ptx::lane_index();
  const int columns = job.screen.columns(), last_byte_row = 2 * static_cast<int>(job.x.rows) - 1;
  uint4 atoms[kAtOnce][2];
  const auto load = [&](int i, int column) {
    if (column >= columns) return;
    atoms[i][0] = __ldcs(codes + column * kAtomChunks),
    atoms[i][1] = __ldcs(codes + column * kAtomChunks + 32);
  };
#pragma unroll
  for (int i = 0; i < kAtOnce; ++i) load(i, i);
#pragma unroll 1
  for (int first = 0; first < columns; first += kAtOnce) {
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (first + i >= columns) break;
      const auto [upper, lower] = atoms[i];
#pragma unroll
      for (int q = 0; q < kQuads; ++q) {
        const uint4 x = reinterpret_cast<const uint4*>(
            bytes + min(8 * q + quad(), last_byte_row) * byte_pitch(job.x))[4 * (first + i) + in_quad()];
        ptx::mma_int8(sums[q], {upper.x, lower.x, upper.y, lower.y}, x.x, x.y);
        ptx::mma_int8(sums[q], {upper.z, lower.z, upper.w, lower.w}, x.z, x.w);
      }
      load(i, first + i + kAtOnce);
    }
  }
}

/// Neighbouring strips go to different CTAs, since a vocabulary's likely tokens are neighbours.
template <int kQuads>
__global__ void __launch_bounds__(32 * kBoundingWarps, 1)
    bound_logits(const __grid_constant__ ScreenedProduct job) {
  extern __shared__ __align__(16) char memory[];  // NOLINT(bugprone-dynamic-static-initializers)
  auto& shared = *reinterpret_cast<BoundingShared*>(memory);
  char* const bytes = memory + sizeof shared;
  const int warp = ptx::warp_index(), tokens = static_cast<int>(job.x.rows),
            ctas = static_cast<int>(gridDim.x);
  const int first_strip = warp * ctas + static_cast<int>(blockIdx.x);
  release_next_kernel();
  if (first_strip < job.screen.strips())
    prefetch_range(job.screen.code(first_strip * kAtomRows, 0),
                   min(job.screen.columns(), 4) * Screen::kAtomBytes);
  if (threadIdx.x < kScreenTokens * kCtaGroups)
    shared.maxima[threadIdx.x / kCtaGroups][threadIdx.x % kCtaGroups] = 0;
  wait_for_input();
  if (warp < tokens) {
    const ScreenInput input = round_input(job.x, warp, bytes + 2 * warp * byte_pitch(job.x));
    if (ptx::lane_index() == 0) shared.inputs[warp] = input;
  }
  __syncthreads();

  uint32_t highest[kQuads] = {};
  for (int strip = first_strip; strip < job.screen.strips(); strip += kBoundingWarps * ctas) {
    const int first_row = strip * kAtomRows + quad(), last_row = static_cast<int>(job.y.cols) - 1;
    const ScreenRow rows[] = {job.screen.rows()[min(first_row, last_row)],
                              job.screen.rows()[min(first_row + 8, last_row)]};
    int sums[kQuads][4] = {};
    multiply_strip(job, strip, bytes, sums);
#pragma unroll
    for (int i = 0; i < 2 * kQuads; ++i) {
      const int q = i / 2, r = i % 2, token = 4 * q + in_quad(), row = first_row + 8 * r;
      if (token >= tokens || row > last_row) continue;
      const int64_t dot = int64_t{sums[q][2 * r]} * 256 + sums[q][2 * r + 1];
      const LogitBounds bounds = rows[r].bounds(job.y.dtype, dot, shared.inputs[token]);
      static_cast<uint16_t*>(job.y.data)[token * job.y.stride + row] =
          encode_pair(job.y.dtype, bounds.upper, 0);
      if (!job.is_seen(token, row)) highest[q] = max(highest[q], bounds.lower_rank);
    }
  }
#pragma unroll
  for (int q = 0; q < kQuads; ++q)
    atomicMax(&shared.maxima[4 * q + in_quad()][warp % kCtaGroups], highest[q]);
  __syncthreads();
  if (warp < tokens && ptx::lane_index() < kCtaGroups)
    job.maxima[warp * kScreenGroups + blockIdx.x * kCtaGroups + ptx::lane_index()] =
        shared.maxima[warp][ptx::lane_index()];
}

struct RefiningParams {
  ScreenedProduct job;
  int groups;  // Of the maxima.
  int split, step_columns;
};

/// Each CTA lists the rows of its strips that some token needs. Sixteen at a time are then the rows of an
/// mma.
///
/// In the decode kernel a warp sums every `step_columns`-th atom of its CTA's half, and those sums are added
/// in order. A gang of warps does the same here, so the bits are the same.
template <DType kType>
class RefiningCta {
 public:
  struct alignas(16) Shared {
    float sums[kRefiningWarps][kScreenTokens][kAtomRows];
    uint32_t floors[kScreenTokens];
    int count;
    int rows[kRefinedRows];
  };

  NYBBLE_DEVICE RefiningCta(const RefiningParams& params, Shared& shared)
      : p_(params), job_(params.job), shared_(shared) {}

  NYBBLE_DEVICE void run() const {
    const int warp = ptx::warp_index(), gang_size = p_.split * p_.step_columns;
    if (threadIdx.x == 0) shared_.count = 0;
    wait_for_input();
    if (warp < tokens()) find_floor(warp);
    __syncthreads();
    list_rows();
    __syncthreads();
    if (threadIdx.x == 0 && shared_.count > 0)
      atomicAdd(reinterpret_cast<unsigned long long*>(job_.screen.undecided()), shared_.count);
    if (shared_.count <= kAtomRows) fetch_rows();
    const int gang = warp / gang_size, rows_at_once = kRefiningWarps / gang_size * kAtomRows;
    for (int done = 0; done < shared_.count; done += rows_at_once) {
      const int first = done + gang * kAtomRows;
      if (first < shared_.count) multiply(warp, warp % gang_size, first);
      __syncthreads();
      for (int i = static_cast<int>(threadIdx.x) % (32 * gang_size); i < tokens() * kAtomRows;
           i += 32 * gang_size)
        finish(gang * gang_size, i / kAtomRows, first, i % kAtomRows);
      __syncthreads();
    }
  }

 private:
  NYBBLE_DEVICE int tokens() const { return static_cast<int>(job_.x.rows); }

  NYBBLE_DEVICE void find_floor(int token) const {
    uint32_t maxima[kScreenGroups / 32], top = 0;
#pragma unroll
    for (int i = 0; i < kScreenGroups / 32; ++i) {
      const int group = 32 * i + ptx::lane_index();
      maxima[i] = group < p_.groups ? __ldcg(job_.maxima + token * kScreenGroups + group) : 0;
      top = max(top, maxima[i]);
    }
    const auto count_from = [&](uint32_t rank) {
      uint32_t count = 0;
#pragma unroll
      for (const uint32_t maximum : maxima) count += maximum >= rank;
      return __reduce_add_sync(~0U, count);
    };
    const uint32_t floor = job_.top_k == 1 ? __reduce_max_sync(~0U, top)
                                           : floor_of_highest(job_.top_k, job_.top_k / 4, count_from);
    if (ptx::lane_index() == 0) shared_.floors[token] = floor;
  }

  NYBBLE_DEVICE void list_rows() const {
    const auto row_of = [](unsigned i) {
      const unsigned own = threadIdx.x + i * kRefiningThreads;
      return static_cast<int>((own / kAtomRows * gridDim.x + blockIdx.x) * kAtomRows + own % kAtomRows);
    };
    const int last = static_cast<int>(job_.y.cols) - 1;
    bool is_needed[kRefinedRows / kRefiningThreads] = {};
#pragma unroll 4
    for (int token = 0; token < tokens(); ++token) {
#pragma unroll
      for (int i = 0; i < sizeof is_needed; ++i)
        is_needed[i] |= job_.needs(token, min(row_of(i), last), shared_.floors[token]);
    }
#pragma unroll
    for (int i = 0; i < sizeof is_needed; ++i) {
      if (is_needed[i] && row_of(i) <= last) shared_.rows[atomicAdd(&shared_.count, 1)] = row_of(i);
    }
  }

  /// Into L1, all at once, since a gang reads its rows one atom after another. The copies themselves are not
  /// used.
  NYBBLE_DEVICE void fetch_rows() const {
    const auto fetch = [&](const Matrix& matrix, int row) {
      for (int col = 8 * static_cast<int>(threadIdx.x); col < matrix.cols; col += 8 * kRefiningThreads)
        ptx::copy_16_cached(ptx::shared_address(shared_.sums) + 16 * threadIdx.x,
                            static_cast<const uint16_t*>(matrix.data) + row * matrix.stride + col);
    };
    for (int i = 0; i < shared_.count; ++i) fetch(job_.screen.head, shared_.rows[i]);
    for (int token = 0; token < tokens() && shared_.count > 0; ++token) fetch(job_.x, token);
    ptx::commit_copies(), ptx::wait_for_copies<0>(0);
    __syncthreads();
  }

  /// One mma's sum does not depend on the order of its 16 channels, so a lane takes four neighbours.
  NYBBLE_DEVICE void multiply(int warp, int in_gang, int first) const {
    const auto start_of = [](const Matrix& matrix, int row) {
      return reinterpret_cast<const uint2*>(static_cast<const uint16_t*>(matrix.data) + row * matrix.stride) +
             in_quad();
    };
    const auto listed = [&](int i) {
      return start_of(job_.screen.head, shared_.rows[min(first + i, shared_.count - 1)]);
    };
    const uint2 *upper = listed(quad()), *lower = listed(quad() + 8);
    const uint2* inputs[] = {start_of(job_.x, min(quad(), tokens() - 1)),
                             start_of(job_.x, min(quad() + 8, tokens() - 1))};
    const int columns = job_.screen.columns(), half = ceil_div(columns, p_.split);
    const int begin = in_gang / p_.step_columns * half + in_gang % p_.step_columns;
    const int end = in_gang < p_.step_columns ? half : columns;
    float sums[2][4] = {};
#pragma unroll 1
    for (int column = begin; column < end; column += p_.step_columns) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int at = 16 * column + 4 * i;
        const uint2 a = upper[at], b = lower[at];
#pragma unroll
        for (int o = 0; o < 2; ++o) {
          const uint2 x = inputs[o][at];
          ptx::mma<kType>(sums[o], {a.x, b.x, a.y, b.y}, x.x, x.y);
        }
      }
    }
#pragma unroll
    for (int i = 0; i < 8; ++i)
      shared_.sums[warp][i / 4 * 8 + 2 * in_quad() + i % 2][quad() + i / 2 % 2 * 8] = sums[i / 4][i % 4];
  }

  NYBBLE_DEVICE void finish(int warp, int token, int first, int row) const {
    if (first + row >= shared_.count) return;
    float total = 0;
    for (int half = 0; half < p_.split; ++half) {
      float sum = 0;
      for (int i = 0; i < p_.step_columns; ++i) sum += shared_.sums[warp++][token][row];
      total += sum;
    }
    static_cast<uint16_t*>(job_.y.data)[token * job_.y.stride + shared_.rows[first + row]] =
        encode_pair(kType, total, 0);
  }

  const RefiningParams& p_;
  const ScreenedProduct& job_;
  Shared& shared_;
};

template <DType kType>
__global__ void __launch_bounds__(kRefiningThreads, 2)
    refine_logits(const __grid_constant__ RefiningParams params) {
  __shared__ typename RefiningCta<kType>::Shared shared;  // NOLINT(bugprone-dynamic-static-initializers)
  release_next_kernel();
  RefiningCta<kType>(params, shared).run();
}

}  // namespace

void make_screen(const Screen& screen, const Device& device) {
  launch(reinterpret_cast<const void*>(round_head),
         {static_cast<int>(ceil_div(screen.head.rows, kMakingWarps)), 32 * kMakingWarps}, &screen, device);
}

void multiply_screened(const ScreenedProduct& job, const DecodePlan& plan, const Device& device) {
  const int sms = gpu(device.cuda_index).sms, ctas = std::min(sms, kScreenGroups / kCtaGroups);
  const auto tokens = static_cast<int>(job.x.rows);
  void (*const bound)(ScreenedProduct) = tokens <= 4   ? bound_logits<1>
                                         : tokens <= 8 ? bound_logits<2>
                                                       : bound_logits<4>;
  launch(reinterpret_cast<const void*>(bound),
         {.blocks = ctas,
          .threads = 32 * kBoundingWarps,
          .shared_bytes = static_cast<int>(sizeof(BoundingShared)) + 2 * tokens * byte_pitch(job.x),
          .overlap = true},
         &job, device);
  const RefiningParams params{job, ctas * kCtaGroups, plan.split, plan.step_columns};
  void (*const refine)(RefiningParams) =
      job.x.dtype == DType::f16 ? refine_logits<DType::f16> : refine_logits<DType::bf16>;
  launch(reinterpret_cast<const void*>(refine),
         {.blocks = std::max(2 * sms, ceil_div(job.screen.strips(), kRefinedRows / kAtomRows)),
          .threads = kRefiningThreads,
          .overlap = true},
         &params, device);
}

}  // namespace nybble::cuda
