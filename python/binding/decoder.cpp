// The decoder. A model is converted once, and a call may call back for PyTorch's attention and collectives.

#include <nanobind/stl/tuple.h>

#include "call.h"
#include "model.h"
#include "nybble/decoder.h"
#include "ops/backends.h"

namespace nybble::python {
namespace {

using Attend = nb::typed<nb::callable, TorchTensor(int, TorchTensor)>;
using AllReduce = nb::typed<nb::callable, TorchTensor(TorchTensor)>;
using Convert = nb::typed<nb::callable, nb::object(nb::any)>;
using PagesValue = std::tuple<TorchTensor, TorchTensor, MaybeTensor>;  // Keys, values and the page table.
using StatesValue =
    std::tuple<TorchTensor, TorchTensor, MaybeTensor>;  // States, inputs and the table of slots.
using BatchValue = std::optional<std::pair<TorchTensor, TorchTensor>>;  // Starts and sequences.

struct CacheValue {
  std::vector<PagesValue> attention;
  std::vector<StatesValue> delta;
  TorchTensor lengths;
  int capacity;
  std::vector<TorchTensor> scales;  // None, or those of each layer's FP8 keys and values.
};

int64_t first_size(const TorchTensor& tensor, const char* role) {
  const std::vector<int64_t> sizes = TensorView(tensor, role, Strides::any).shape();
  if (sizes.empty() || sizes[0] > INT32_MAX)
    fail("expected {} to have a first dimension, found {}", role, sizes);
  return sizes[0];
}

/// Its arguments must outlive it.
class DecoderCall {
 public:
  DecoderCall(const ModelValue& model, const CacheValue& cache, const TorchTensor& x, const TorchTensor& y,
              const MaybeTensor& side, const BatchValue& batch)
      : output_(y), call_(x) {
    const Matrix input = call_.input();
    model.place.expect_beside(call_.place());
    if (input.dtype != model.dtype)
      fail("expected the input in the blocks' type, {}; found {}", name(model.dtype), name(input.dtype));
    for (const auto& [weight, activations] : model.weights) call_.reads(weight, activations);
    sequences_ = static_cast<int>(first_size(cache.lengths, "the lengths"));
    if (input.rows > model.rows)
      fail("expected rotary tables for {} rows, found them for {}", input.rows, model.rows);
    if (cache.capacity > model.positions || sequences_ > model.sequences) {
      fail("expected rotary tables for {} sequences of {} tokens, found them for {}", sequences_,
           cache.capacity, std::min(model.positions, model.sequences));
    }
    read_layers(model, cache);
    args_ = {.sublayers = model.sublayers,
             .final_norm = model.final_norm,
             .cache = {pages_, states_, sequences_, cache.capacity,
                       integers(cache.lengths, "the lengths", sequences_)},
             .x = input,
             .side = call_.matrix(side, "the side input"),
             .y = call_.matrix(y, "the output"),
             .device = call_.device(),
             .batch_invariant = batch_invariant};
    if (!batch) return;
    const int64_t runs = first_size(batch->second, "the sequences");
    args_.batch = {static_cast<int>(runs), integers(batch->first, "the starts", runs + 1),
                   integers(batch->second, "the sequences", runs)};
  }

  void run() {
    run_in([&](size_t bytes) { return call_.workspace(bytes); });
  }

  /// The callbacks get tensors that lie in the workspace. `attend` also gets its sublayer's index.
  void run_with(const std::optional<Attend>& attend, const std::optional<AllReduce>& all_reduce) {
    TorchTensor memory, results[2];
    std::byte* first = nullptr;
    const auto call_back = [&](const Matrix& own, TorchTensor& result, const auto& function) -> Matrix {
      const nb::gil_scoped_acquire acquired;
      const int64_t offset = (static_cast<const std::byte*>(own.data) - first) / size_of(own.dtype);
      const nb::object view = memory.attr("as_strided")(nb::make_tuple(own.rows, own.cols),
                                                        nb::make_tuple(own.stride, 1), offset);
      result = nb::cast<TorchTensor>(function(view));
      return call_.matrix(result, "a callback's result");
    };
    if (attend) {
      args_.attend = [&](const PendingAttention& pending) {
        return call_back(pending.queries, results[0],
                         [&](nb::handle view) { return (*attend)(pending.sublayer, view); });
      };
    }
    if (all_reduce)
      args_.all_reduce = [&](const Matrix& own) { return call_back(own, results[1], *all_reduce); };
    run_in([&](size_t bytes) {
      memory = nb::cast<TorchTensor>(output_.attr("new_empty")(bytes / size_of(args_.x.dtype)));
      first = call_.array(memory, "the workspace", bytes);
      return std::span(first, bytes);
    });
  }

 private:
  void run_in(const auto& allocate) {
    const nb::gil_scoped_release released;  // A launch blocks when the GPU's queue is full.
    run_decoder_with(args_, [&](size_t bytes) {
      const nb::gil_scoped_acquire acquired;
      return allocate(bytes);
    });
  }

  const int32_t* integers(const TorchTensor& tensor, const char* role, int64_t count) const {
    if (TensorView(tensor, role).stored_type() != "I32") fail("expected {} in torch.int32", role);
    return call_.array<int32_t>(tensor, role, count);
  }

  /// The library cannot know the size of a cache's memory, so each is compared with the sublayers that use
  /// it.
  void read_layers(const ModelValue& model, const CacheValue& cache) {
    pages_.resize(cache.attention.size()), states_.resize(cache.delta.size());
    for (const Sublayer& sublayer : model.sublayers) {
      if (const auto* a = std::get_if<Attention>(&sublayer.operation);
          a && std::cmp_less(a->cache, pages_.size()))
        pages_.at(a->cache) = read_pages(*a, cache);
      if (const auto* d = std::get_if<GatedDelta>(&sublayer.operation);
          d && std::cmp_less(d->cache, states_.size()))
        states_.at(d->cache) = read_states(*d, cache.delta.at(d->cache));
    }
  }

  KvCache read_pages(const Attention& attention, const CacheValue& all) const {
    const auto& [key_tensor, value_tensor, table] = all.attention.at(attention.cache);
    const TensorView keys(key_tensor, "the keys", Strides::any),
        values(value_tensor, "the values", Strides::any);
    const std::vector<int64_t> sizes = keys.shape(), strides = keys.strides();
    if (sizes.size() != 4 || sizes[1] != attention.kv_heads || sizes[3] != attention.head_dim ||
        strides[3] != 1 || std::ranges::max(sizes) > INT32_MAX || sizes != values.shape() ||
        strides != values.strides()) {
      fail("expected keys and values of [pages, {}, tokens, {}] with equal strides, found {} and {}",
           attention.kv_heads, attention.head_dim, sizes, values.shape());
    }
    const bool is_fp8 = !all.scales.empty();
    const auto memory = [&](const TensorView& view) {
      view.place().expect_beside(call_.place());
      if (is_fp8 ? view.stored_type() != "U8"
                 : view.stored_type() == "U8" || view.matrix().dtype != call_.input().dtype)
        fail("expected {} in {}", view.place().role,
             is_fp8 ? "FP8, like the rest of their cache" : "the blocks' type");
      return view.data();
    };
    const auto stride = [&](int i) { return sizes[i] > 1 ? strides[i] : 0; };
    KvCache cache{memory(keys),
                  memory(values),
                  stride(0),
                  stride(1),
                  stride(2),
                  static_cast<int>(sizes[0]),
                  static_cast<int>(sizes[2])};
    if (is_fp8)
      cache.scales = call_.array<float>(all.scales.at(attention.cache), "the cache's scales",
                                        size_t{2} * attention.kv_heads);
    if (!table) return cache;
    const size_t entries = TensorView(*table, "the page table").size_in_bytes() / sizeof(int32_t);
    cache.table_width = static_cast<int>(entries / std::max(sequences_, 1));
    cache.page_table = integers(*table, "the page table", int64_t{sequences_} * cache.table_width);
    return cache;
  }

  DeltaCache read_states(const GatedDelta& delta, const StatesValue& value) const {
    const auto& [states, inputs, table] = value;
    if (table) return read_pool(delta, value);
    const std::vector<int64_t> sizes = TensorView(states, "the states").shape();
    const int64_t history = sizes.size() > 1 ? sizes[1] : 1, sequences = sequences_;
    const int64_t head = int64_t{delta.value_dim} * delta.key_dim;
    const int64_t row_bytes = delta.convolution.rows * size_of(call_.input().dtype);
    return {call_.array<float>(states, "the states", sequences * history * delta.value_heads * head),
            call_.array(inputs, "the convolution's inputs", sequences * (history + kPastInputs) * row_bytes),
            static_cast<int>(history)};
  }

  /// The states are [slots, value heads, value_dim, key_dim], and the inputs [slots, 3, channels].
  DeltaCache read_pool(const GatedDelta& delta, const StatesValue& value) const {
    const TensorView states(std::get<0>(value), "the states", Strides::any),
        inputs(std::get<1>(value), "the convolution's inputs", Strides::any);
    const int64_t slots = first_size(std::get<0>(value), "the states");
    const auto slot_stride = [&](const TensorView& view, const std::vector<int64_t>& expected) {
      view.place().expect_beside(call_.place());
      const std::vector<int64_t> sizes = view.shape(), strides = view.strides();
      bool is_dense = sizes == expected;
      int64_t elements = 1;
      for (size_t i = expected.size() - 1; i > 0 && is_dense; elements *= sizes[i--])
        is_dense = sizes[i] == 1 || strides[i] == elements;
      if (!is_dense) {
        fail("expected {} as {} with each slot dense, found {} with strides {}", view.place().role, expected,
             sizes, strides);
      }
      return slots > 1 ? strides[0] : elements;
    };
    const DeltaPool pool{
        integers(*std::get<2>(value), "the table of slots", sequences_), static_cast<int>(slots),
        slot_stride(states, {slots, delta.value_heads, delta.value_dim, delta.key_dim}),
        slot_stride(inputs, {slots, kPastInputs, delta.convolution.rows}), states.matrix().dtype};
    if (inputs.matrix().dtype != call_.input().dtype)
      fail("expected the convolution's inputs in the blocks' type");
    return {states.matrix().data, inputs.matrix().data, 1, pool};
  }

  const TorchTensor& output_;
  Call call_;
  int sequences_ = 0;
  std::vector<KvCache> pages_;
  std::vector<DeltaCache> states_;
  DecoderArgs args_;
};

void run_model(const ModelValue& model, const CacheValue& cache, const TorchTensor& x, const TorchTensor& y,
               const MaybeTensor& side, const BatchValue& batch, const std::optional<Attend>& attend,
               const std::optional<AllReduce>& all_reduce) {
  DecoderCall call(model, cache, x, y, side, batch);
  attend || all_reduce ? call.run_with(attend, all_reduce) : call.run();
}

}  // namespace

void bind_decoder(nb::module_& m) {
  m.attr("MAX_HEAD_DIM") = kMaxHeadDim, m.attr("MAX_DELTA_DIM") = kMaxDeltaDim;
  m.attr("MAX_ROUTED_EXPERTS") = kMaxRoutedExperts, m.attr("MAX_ROUTER_CHOICES") = kMaxRouterChoices;
  m.attr("MAX_JOIN_COLS") = kMaxJoinCols, m.attr("PAGE_TOKENS") = kPageTokens;
  m.attr("CONVOLUTION_TAPS") = kConvolutionTaps, m.attr("FEW_CPU_TOKENS") = kFewCpuTokens;
  nb::class_<CacheValue>(m, "Cache")
      .def(nb::init<std::vector<PagesValue>, std::vector<StatesValue>, TorchTensor, int,
                    std::vector<TorchTensor>>(),
           "attention"_a, "delta"_a, "lengths"_a, "capacity"_a, "scales"_a = nb::list());
  nb::class_<ModelValue>(m, "Model")
      .def(
          "__init__",
          [](ModelValue* self, const nb::typed<nb::sequence, nb::any>& sublayers, nb::handle final_norm,
             const nb::typed<nb::dict, nb::str, nb::any>& rotary, const TorchTensor& like,
             const Convert& convert) {
            new (self) ModelValue(read_model(sublayers, final_norm, rotary, like, convert));
          },
          "sublayers"_a, "final_norm"_a.none(), "rotary"_a, "like"_a, "convert"_a)
      .def_prop_ro(
          "signature",
          [](const ModelValue& model) { return nb::bytes(model.signature.data(), model.signature.size()); })
      .def(
          "attends_long_prompts",
          [](const ModelValue& model, const TorchTensor& x) {
            return !batch_invariant && attends_long_prompts(model.sublayers, Call(x).device());
          },
          "x"_a)
      .def("run", run_model, "cache"_a, "x"_a, "y"_a, "side"_a.none(), "batch"_a = nb::none(),
           "attend"_a = nb::none(), "all_reduce"_a = nb::none());
}

}  // namespace nybble::python
