// The gated delta rule, a token at a time, with a head's state in registers.
//
// The state's rows, one for each value channel, are independent. Eight lanes share a row, and lane t has the
// key channels 32 j + 4 t. For a tile of tokens, a thread first convolves one channel of q or k and perhaps
// one of v; then eight lanes find each token's scalars; and then the tokens go through the rows in turn.
//
// In a step a CTA loads its state while the previous kernel still runs, and also applies the gated norm. One
// SM would take too long over a head's 64 KB, so while there are SMs to spare, each has a slice of the rows,
// and the last collects the others' outputs from their mailboxes. Prompts are always sliced, and their norm
// is a second launch.
//
// In a pool the convolution's inputs move up a row in every step. Several CTAs read those of q and k, so they
// count themselves, and the last to have read them moves them.
#include "cuda/device/atom.cuh"
#include "cuda/device/mail.cuh"
#include "cuda/device/split_norm.cuh"
#include "cuda/device/token.cuh"
#include "cuda/mixers/launch.h"
#include "cuda/runtime/runtime.h"

namespace nybble::cuda {
namespace {

constexpr int kThreads = kTokenThreads, kRowLanes = 8, kRowsAtOnce = kThreads / kRowLanes;
constexpr int kQuads = kMaxDeltaDim / 4 / kRowLanes;  // Of a row, in a lane.

constexpr int kHeadSlices = kMaxDeltaDim / kRowsAtOnce;
constexpr int kGateTurns = 4;
constexpr int kFinishingWarp = 4;  // The first that convolves no values.

using Four = Chunks<1, 2>;
using Head = DeltaJob::Head;

NYBBLE_DEVICE float add_dot(float sum, float4 a, float4 b) {
  return fmaf(a.x, b.x, fmaf(a.y, b.y, fmaf(a.z, b.z, fmaf(a.w, b.w, sum))));
}

/// One channel. It gives zeros if that is past the head's end.
template <DType kType, int kTile>
class Convolution {
 public:
  NYBBLE_DEVICE Convolution(const DeltaJob& job, const TokenRun& run, DeltaJob::PastRows past, int part,
                            Head head, int index)
      : column_(index < job.dim_of(part) ? job.column_of(part, head) + index : -1) {
    if (column_ < 0) return;
    const int channel = job.channel_of(part, head) + index;
    const auto* taps = static_cast<const uint16_t*>(job.convolution.data) + channel * job.convolution.stride;
    const auto* inputs = static_cast<const uint16_t*>(job.kept_inputs(run.sequence).data) + channel;
#pragma unroll
    for (int i = 0; i < kConvolutionTaps; ++i) taps_[i] = ptx::load_global_if(true, taps + i);
#pragma unroll
    for (int i = 0; i < kPastInputs; ++i) {
      const int position = run.first_position - kPastInputs + i;
      past_[i] = ptx::load_global_if(position >= 0, inputs + past[i] * job.channels());
    }
  }

  NYBBLE_DEVICE void load(const Matrix& in, int first, int count) {
    const uint16_t* from = static_cast<const uint16_t*>(in.data) + first * in.stride + column_;
#pragma unroll
    for (int i = 0; i < kTile; ++i)
      raw_[i] = ptx::load_global_if(column_ >= 0 && i < count, from + i * in.stride);
  }

  NYBBLE_DEVICE float next(int token) {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kConvolutionTaps; ++i)
      sum = fmaf(decode_half(kType, taps_[i], 0),
                 decode_half(kType, i < kPastInputs ? past_[i] : raw_[token], 0), sum);
    past_[0] = past_[1], past_[1] = past_[2], past_[2] = raw_[token];
    return convolved(kType, sum);
  }

  /// Its latest inputs, oldest first and `pitch` apart.
  NYBBLE_DEVICE void keep(uint16_t* to, int pitch) const {
#pragma unroll
    for (int i = 0; i < kPastInputs; ++i) to[i * pitch] = static_cast<uint16_t>(past_[i]);
  }

 private:
  int column_;
  // As they were loaded. Converting one would wait for it, and so for each in turn.
  uint32_t taps_[kConvolutionTaps] = {}, past_[kPastInputs] = {}, raw_[kTile] = {};
};

/// What is left to do for a token and a head once all its rows are done. A warp does it.
template <DType kType>
class Finish {
 public:
  NYBBLE_DEVICE Finish(const DeltaJob& job, Head head)
      : job_(job), head_(head), weights_(Four::load(job.norm.weight, {0, channel()})) {}

  NYBBLE_DEVICE static int channel() { return 4 * ptx::lane_index(); }
  NYBBLE_DEVICE Walk output(int row) const { return {row, head_.index * job_.value_dim + channel()}; }
  NYBBLE_DEVICE bool is_live() const { return channel() < job_.value_dim; }

  NYBBLE_DEVICE Four gates(int row) const {
    return is_live() ? Four::load(job_.in, {row, job_.z_column(head_) + channel()}) : Four{};
  }

  NYBBLE_DEVICE void normalise(const TokenRun& run, int row, const Four& outputs, const Four& gates) const {
    const float scale = inverse_rms(lane_sum<32>(outputs.squares(kType)), job_.value_dim, job_.norm.epsilon);
    if (!is_live()) return;
    Four::of(kType, [&](int, int i) {
      return run.valid ? gated_output(kType, outputs.at(kType, 0, i), gates.at(kType, 0, i), job_.norm,
                                      weights_.at(kType, 0, i), scale)
                       : float_of(kNanBits);
    }).store(job_.out, output(row));
  }

  NYBBLE_DEVICE void keep_input(const TokenRun& run, int row, int part) const {
    const int position = run.first_position + row - run.first_row;
    const bool is_ours = part == DeltaJob::value || head_.within == 0;
    if (!run.valid || !is_ours || channel() >= job_.dim_of(part)) return;
    if (position < run.end_position() - job_.kept_rows()) return;
    Four::load(job_.in, {row, job_.column_of(part, head_) + channel()})
        .store(job_.kept_inputs(run.sequence),
               {job_.kept_row(position, run.end_position()), job_.channel_of(part, head_) + channel()});
  }

 private:
  const DeltaJob& job_;
  Head head_;
  Four weights_;
};

/// A head's b and a, from its two rows of their layers.
template <DType kType>
class Gates {
 public:
  struct Shared {
    Chunks<1, 4> rows[2][kGateTurns][kThreads];
    float2 sums[kThreads / 32];
    float scale;
  };

  NYBBLE_DEVICE Gates(const DeltaJob& job, Shared& shared) : input_(job.gate_input), shared_(shared) {}

  NYBBLE_DEVICE void fetch_rows(const DeltaJob& job, Head head) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int row = (i == 0 ? job.b_column(head) : job.a_column(head)) - job.first_gate();
      const bool is_second = row >= job.gate_rows[0].rows;
      const Matrix& rows = job.gate_rows[is_second];
      const auto* from = static_cast<const uint16_t*>(rows.data) +
                         (row - (is_second ? job.gate_rows[0].rows : 0)) * rows.stride;
#pragma unroll
      for (int turn = 0; turn < kGateTurns; ++turn) {
        const int col = walk_along(0).col + turn * kTokenTurn;
        ptx::copy_16_async(ptx::shared_address(&shared_.rows[i][turn][threadIdx.x]),
                           from + (col < rows.cols ? col : 0), col < rows.cols ? 16 : 0);
      }
    }
    ptx::commit_copies();
  }

  /// By the whole CTA, which then synchronises.
  NYBBLE_DEVICE void multiply(int token) const {
    const MutableMatrix& w = input_.weighted;
    const auto x = Chunks<kGateTurns, 4>::load({w.data, kType, w.rows, w.cols, w.stride}, walk_along(token));
    if (ptx::warp_index() == kThreads / 32 - 1)
      ptx::store_shared_if(ptx::lane_index() == 0, ptx::shared_address(&shared_.scale),
                           inverse_rms_of(input_, token));
    ptx::wait_for_copies<0>(0);
    float sums[2][2] = {};
#pragma unroll
    for (int i = 0; i < 2 * kGateTurns; ++i) {
      if (i / 2 * kTokenTurn >= w.cols) break;
      const Chunks<1, 4> row = shared_.rows[i % 2][i / 2][threadIdx.x];
#pragma unroll
      for (int e = 0; e < 8; ++e)
        sums[i % 2][e % 2] = fmaf(row.at(kType, 0, e), x.at(kType, i / 2, e), sums[i % 2][e % 2]);
    }
    const float2 both{lane_sum<32>(sums[0][0] + sums[0][1]), lane_sum<32>(sums[1][0] + sums[1][1])};
    if (ptx::lane_index() == 0) shared_.sums[threadIdx.x / 32] = both;
  }

  NYBBLE_DEVICE void get(float& b, float& a) const {
    b = a = 0;
#pragma unroll
    for (const float2 sum : shared_.sums) b += sum.x, a += sum.y;
    b = round_to(kType, b * shared_.scale), a = round_to(kType, a * shared_.scale);
  }

 private:
  const SplitNorm& input_;
  Shared& shared_;
};

struct DeltaParams {
  DeltaJob job;
  float4* mail;
  uint32_t* readers;  // For each token and key head, in a pool. They count on from kNoMail.
  int sms;
};

template <int kTile>
struct DeltaShared {
  float4 queries_keys[kTile][2][kMaxDeltaDim / 4];
  float values[kTile][kMaxDeltaDim];
  alignas(16) float outputs[kMaxDeltaDim];
  DeltaStep steps[kTile];
  uint16_t kept[2][kPastInputs][kThreads];  // The next past inputs of q and k, and of v.
  bool is_last_reader;
};

/// Four values of a state, as the cache has them. Widening one would wait for its load.
template <DType kType, bool kIsNarrow>
struct StateQuad {
  std::conditional_t<kIsNarrow, uint2, float4> stored;

  NYBBLE_DEVICE float4 get() const {
    if constexpr (kIsNarrow) {
      return {decode_half(kType, stored.x, 0), decode_half(kType, stored.x, 1),
              decode_half(kType, stored.y, 0), decode_half(kType, stored.y, 1)};
    } else {
      return stored;
    }
  }

  NYBBLE_DEVICE void set(float4 values) {
    if constexpr (kIsNarrow) {
      stored = {encode_pair(kType, values.x, values.y), encode_pair(kType, values.z, values.w)};
    } else {
      stored = values;
    }
  }
};

template <DType kType, bool kIsStep, int kSlices, bool kIsNarrow>
class DeltaCta {
 public:
  static constexpr int kTile = kIsStep ? 1 : kRowsAtOnce;
  static constexpr bool kTakesGates = kIsStep && kSlices > 1;

  struct Shared : DeltaShared<kTile> {
    typename Gates<kType>::Shared gates;
  };

  NYBBLE_DEVICE DeltaCta(const DeltaParams& params, Shared& shared)
      : p_(params),
        job_(params.job),
        shared_(shared),
        head_(job_.head(static_cast<int>(blockIdx.x) / kSlices % job_.value_heads)),
        first_row_(static_cast<int>(blockIdx.x % kSlices) * kRowsAtOnce),
        run_(job_.run(static_cast<int>(blockIdx.x) / kSlices / job_.value_heads)) {}

  NYBBLE_DEVICE void run() {
    if (run_.first_position > 0)
      for_each_quad(run_.first_position - 1, [](Quad& own, Quad& kept) { own = kept; });
    if (kIsStep && kSlices == 1 && ptx::warp_index() == kThreads / 32 - 1) prefetch_later_state();
    const bool has_value = thread() < kRows * kRowsAtOnce;
    const DeltaJob::PastRows past = job_.past_rows(run_.first_position);
    Convolution<kType, kTile> query_key(job_, run_, past, thread() / kMaxDeltaDim, head_,
                                        thread() % kMaxDeltaDim);
    Convolution<kType, kTile> value(job_, run_, past, DeltaJob::value, head_,
                                    has_value ? first_row_ + thread() : kMaxDeltaDim);
    const uint32_t log_rate = load_bias(job_.log_rates, head_.index),
                   time_bias = load_bias(job_.time_bias, head_.index);
    const bool has_gates = kTakesGates && job_.gate_rows[0].data != nullptr;
    const Gates<kType> products(job_, shared_.gates);
    if (has_gates) products.fetch_rows(job_, head_);
    const Finish<kType> finish(job_, head_);
    wait_for_input();
    const bool finishes = kIsStep && ptx::warp_index() == kFinishingWarp;
    const Four gates = finishes ? finish.gates(run_.first_row) : Four{};

#pragma unroll 1
    for (int done = 0; done < (kIsStep ? 1 : run_.rows); done += kTile) {
      const int first = run_.first_row + done, count = min(kTile, run_.rows - done);
      const int token = min(thread() / kRowLanes, count - 1);
      query_key.load(job_.in, first, count), value.load(job_.in, first, count);
      float a = has_gates ? 0 : float_at(job_.in, first + token, job_.a_column(head_), kType);
      float b = has_gates ? 0 : float_at(job_.in, first + token, job_.b_column(head_), kType);
      if (has_gates) products.multiply(first);
      if (done > 0) __syncthreads();
#pragma unroll
      for (int i = 0; i < kTile; ++i)
        reinterpret_cast<float*>(shared_.queries_keys[i])[thread()] = query_key.next(i);
      if (has_value) {
#pragma unroll
        for (int i = 0; i < kTile; ++i) shared_.values[i][first_row_ + thread()] = value.next(i);
      }
      if (is_pooled())
        query_key.keep(&shared_.kept[0][0][thread()], kThreads),
            value.keep(&shared_.kept[1][0][thread()], kThreads);
      __syncthreads();
      const bool is_last_reader = is_pooled() && thread() == kThreads - 1 && count_reader();
      if (has_gates) products.get(b, a);
      const DeltaStep step = measure(token, a + bias_value(time_bias, job_.time_bias.dtype), b,
                                     bias_value(log_rate, job_.log_rates.dtype));
      if constexpr (kIsStep) {
        advance(step, 0, 0);
        if (thread() == kThreads - 1) shared_.is_last_reader = is_last_reader;
      } else {
        if (thread() % kRowLanes == 0 && thread() / kRowLanes < count) shared_.steps[token] = step;
        __syncthreads();
#pragma unroll 2
        for (int i = 0; i < count; ++i) advance(shared_.steps[i], i, done + i);
      }
    }
    if constexpr (kIsStep) {
      __syncthreads();
      const int warp = ptx::warp_index();
      if (is_pooled()) {
        if (shared_.is_last_reader) move_inputs(0, thread() / kMaxDeltaDim, thread() % kMaxDeltaDim);
        if (has_value) move_inputs(1, DeltaJob::value, first_row_ + thread());
      } else if (warp <= DeltaJob::value && first_row_ == 0) {
        finish.keep_input(run_, run_.first_row, warp);
      }
      if (!finishes) return;
      float4 outputs = reinterpret_cast<const float4*>(shared_.outputs)[ptx::lane_index()];
      if (kSlices > 1 && !collect(outputs)) return;
      const float values[] = {outputs.x, outputs.y, outputs.z, outputs.w};
      finish.normalise(run_, run_.first_row, Four::of(kType, [&](int, int i) { return values[i]; }), gates);
    }
  }

 private:
  using Quad = StateQuad<kType, kIsNarrow>;

  static constexpr int kRows = kMaxDeltaDim / kRowsAtOnce / kSlices;  // Of a thread.

  NYBBLE_DEVICE static int thread() { return static_cast<int>(threadIdx.x); }
  NYBBLE_DEVICE static int quad(int j) { return j * kRowLanes + thread() % kRowLanes; }
  NYBBLE_DEVICE int row(int r) const { return first_row_ + r * kRowsAtOnce + thread() / kRowLanes; }

  /// A lane has four outputs, which are its CTA's if they are in its slice. Returns whether it now has all.
  NYBBLE_DEVICE bool collect(float4& outputs) const {
    const int slice = ptx::lane_index() / (32 / kSlices), own = first_row_ / kRowsAtOnce;
    float4* const mailbox = p_.mail + blockIdx.x / kSlices * 32 + ptx::lane_index();
    if (own < kSlices - 1) {
      if (slice == own) ptx::store_relaxed(mailbox, outputs);
      return false;
    }
    if (slice != own) {
      do outputs = ptx::load_relaxed(mailbox);
      while (highest_bits(outputs) == kNoMail);
      *mailbox = no_mail();
    }
    __syncwarp();
    return true;
  }

  NYBBLE_DEVICE bool is_pooled() const { return kIsStep && job_.is_pooled() && run_.valid; }

  /// For the CTA that comes one to each SM later. Without it, memory would idle while CTAs start and end.
  NYBBLE_DEVICE void prefetch_later_state() const {
    const int later = static_cast<int>(blockIdx.x) + p_.sms;
    if (later / job_.value_heads >= job_.tokens.batch.runs) return;
    const TokenRun run = job_.run(later / job_.value_heads);
    if (run.first_position == 0) return;
    prefetch_range(job_.state(run.sequence, later % job_.value_heads, run.first_position - 1).data,
                   job_.value_dim * job_.key_dim / 4 * sizeof(Quad));
  }

  /// Returns whether every other CTA of this key head has been counted.
  NYBBLE_DEVICE bool count_reader() const {
    uint32_t* const count = p_.readers + run_.first_row * job_.key_heads + head_.key;
    const bool is_last = atomicAdd(count, 1) - kNoMail == job_.group * kSlices - 1;
    if (is_last) *count = kNoMail;
    return is_last;
  }

  NYBBLE_DEVICE void move_inputs(int whose, int part, int index) const {
    if (index >= job_.dim_of(part)) return;
    auto* const to =
        static_cast<uint16_t*>(job_.kept_inputs(run_.sequence).data) + job_.channel_of(part, head_);
#pragma unroll
    for (int i = 0; i < kPastInputs; ++i) to[i * job_.channels() + index] = shared_.kept[whose][i][thread()];
  }

  /// Calls visit(four values of the state, their place in the cache).
  template <class Visit>
  NYBBLE_DEVICE void for_each_quad(int position, Visit visit) {
    Quad* const first = static_cast<Quad*>(job_.state(run_.sequence, head_.index, position).data) + quad(0);
    const auto visit_all = [&](int key_dim, int value_dim) {
#pragma unroll
      for (int i = 0; i < kRows * kQuads; ++i) {
        const int r = i / kQuads, j = i % kQuads;
        if (row(r) < value_dim && 4 * quad(j) < key_dim)
          visit(state_[r][j],
                (first + row(0) * (key_dim / 4))[r * kRowsAtOnce * (key_dim / 4) + j * kRowLanes]);
      }
    };
    // With the usual sizes there are no bounds to check, and every offset is a constant.
    const int index = thread();
    __builtin_assume(index >= 0 && index < kThreads);
    const bool is_usual = job_.key_dim == kMaxDeltaDim && job_.value_dim == kMaxDeltaDim;
    is_usual ? visit_all(kMaxDeltaDim, kMaxDeltaDim) : visit_all(job_.key_dim, job_.value_dim);
  }

  NYBBLE_DEVICE DeltaStep measure(int token, float a, float b, float log_rate) const {
    float squares[2] = {}, query_key = 0;
#pragma unroll
    for (int j = 0; j < kQuads; ++j) {
      const float4 q = shared_.queries_keys[token][0][quad(j)], k = shared_.queries_keys[token][1][quad(j)];
      squares[0] = add_dot(squares[0], q, q), squares[1] = add_dot(squares[1], k, k);
      query_key = add_dot(query_key, q, k);
    }
    return DeltaStep::of(kType, a, b, log_rate, job_.key_dim,
                         {lane_sum<kRowLanes>(squares[0]), lane_sum<kRowLanes>(squares[1])},
                         lane_sum<kRowLanes>(query_key));
  }

  /// For a token of the tile, which has this index in the run.
  NYBBLE_DEVICE void advance(const DeltaStep step, int token, int index) {
    float by_query[kRows] = {}, by_key[kRows] = {};
#pragma unroll
    for (int j = 0; j < kQuads; ++j) {
      const float4 q = shared_.queries_keys[token][0][quad(j)], k = shared_.queries_keys[token][1][quad(j)];
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        const float4 s = state_[r][j].get();
        by_query[r] = add_dot(by_query[r], s, q), by_key[r] = add_dot(by_key[r], s, k);
      }
    }
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const float change = step.change(shared_.values[token][row(r)], lane_sum<kRowLanes>(by_key[r]));
      const auto output =
          static_cast<uint16_t>(encode_pair(kType, step.output(change, lane_sum<kRowLanes>(by_query[r])), 0));
#pragma unroll
      for (int j = 0; j < kQuads; ++j) {
        const float4 k = shared_.queries_keys[token][1][quad(j)], s = state_[r][j].get();
        state_[r][j].set({fmaf(change, k.x, step.decay * s.x), fmaf(change, k.y, step.decay * s.y),
                          fmaf(change, k.z, step.decay * s.z), fmaf(change, k.w, step.decay * s.w)});
      }
      if constexpr (kIsStep) {
        if (thread() % kRowLanes == 0) shared_.outputs[row(r)] = decode_half(kType, output, 0);
      } else {
        auto* to = static_cast<uint16_t*>(job_.out.data) + (run_.first_row + index) * job_.out.stride;
        ptx::store_global_if(thread() % kRowLanes == 0 && row(r) < job_.value_dim,
                             to + head_.index * job_.value_dim + row(r), output);
      }
    }
    if (run_.valid && index >= run_.rows - job_.cache.history)
      for_each_quad(run_.first_position + index, [](Quad& own, Quad& kept) { kept = own; });
  }

  const DeltaParams& p_;
  const DeltaJob& job_;
  Shared& shared_;
  Head head_;
  int first_row_;
  TokenRun run_;
  Quad state_[kRows][kQuads] = {};
};

template <DType kType, bool kIsStep, int kSlices, bool kIsNarrow>
__global__ void __maxnreg__(kIsStep ? kMaxRegistersBetweenDecodes : 128)
    delta(const __grid_constant__ DeltaParams p) {
  extern __shared__ __align__(16) char shared[];  // NOLINT(bugprone-dynamic-static-initializers)
  using Cta = DeltaCta<kType, kIsStep, kSlices, kIsNarrow>;
  release_next_kernel();
  if (blockIdx.x / kSlices / p.job.value_heads >= p.job.tokens.batch.runs) return keep_place();
  Cta(p, *reinterpret_cast<typename Cta::Shared*>(shared)).run();
}

/// A warp for each token and head.
template <DType kType>
__global__ void __launch_bounds__(kThreads) finish_delta(const __grid_constant__ DeltaJob job) {
  const int64_t item = int64_t{blockIdx.x} * (kThreads / 32) + ptx::warp_index();
  release_next_kernel();
  wait_for_input();
  if (item >= job.in.rows * job.value_heads) return;
  const auto row = static_cast<int>(item / job.value_heads);
  const Finish<kType> finish(job, job.head(static_cast<int>(item % job.value_heads)));
  const TokenRun run = job.tokens.run_of(row);
  const Matrix outputs{job.out.data, kType, job.out.rows, job.out.cols, job.out.stride};
  finish.normalise(run, row, finish.is_live() ? Four::load(outputs, finish.output(row)) : Four{},
                   finish.gates(row));
  for (int part = 0; part <= DeltaJob::value; ++part) finish.keep_input(run, row, part);
}

template <DType kType, bool kIsStep, int kSlices, bool kIsNarrow = false>
void launch_delta(const DeltaParams& params, const Device& device) {
  const DeltaJob& job = params.job;
  const Gpu& card = gpu(device.cuda_index);
  const Launch shape{job.tokens.batch.runs * job.value_heads * kSlices, kThreads,
                     sizeof(typename DeltaCta<kType, kIsStep, kSlices, kIsNarrow>::Shared)};
  launch(reinterpret_cast<const void*>(delta<kType, kIsStep, kSlices, kIsNarrow>),
         between_products(shape, job.in.rows, card), &params, device);
  if (kIsStep) return;
  const Launch warps{static_cast<int>(ceil_div(job.in.rows * job.value_heads, kThreads / 32)), kThreads};
  launch(reinterpret_cast<const void*>(finish_delta<kType>), between_products(warps, job.in.rows, card), &job,
         device);
}

size_t mailbox_bytes(const Gpu& gpu) { return gpu.sms / kHeadSlices * sizeof(float) * kMaxDeltaDim; }

bool is_sliced_step(const DeltaJob& job, const Gpu& gpu) {
  return job.tokens.is_step() && job.in.rows * job.value_heads * kHeadSlices <= gpu.sms;
}

template <DType kType>
void run_in(const DeltaParams& params, const Device& device) {
  if (!params.job.tokens.is_step()) return launch_delta<kType, false, kHeadSlices>(params, device);
  const bool is_narrow = params.job.cache.pool.state_type != DType::f32;
  if (is_sliced_step(params.job, gpu(device.cuda_index)))
    return (is_narrow ? launch_delta<kType, true, kHeadSlices, true>
                      : launch_delta<kType, true, kHeadSlices>)(params, device);
  (is_narrow ? launch_delta<kType, true, 1, true> : launch_delta<kType, true, 1>)(params, device);
}

}  // namespace

size_t delta_mail_bytes(const DeltaJob& job, const Gpu& gpu) {
  return mailbox_bytes(gpu) + (job.is_pooled() ? sizeof(uint32_t) * job.tokens.rows * job.key_heads : 0);
}

bool takes_delta_gates(const DeltaJob& job, const Gpu& gpu) {
  return is_sliced_step(job, gpu) && job.gate_input.weighted.cols <= int64_t{kGateTurns} * kTokenTurn;
}

void run_delta(const DeltaJob& job, std::byte* mailboxes, const Device& device) {
  const DeltaParams params{job, reinterpret_cast<float4*>(mailboxes),
                           reinterpret_cast<uint32_t*>(mailboxes + mailbox_bytes(gpu(device.cuda_index))),
                           gpu(device.cuda_index).sms};
  job.in.dtype == DType::f16 ? run_in<DType::f16>(params, device) : run_in<DType::bf16>(params, device);
}

}  // namespace nybble::cuda
