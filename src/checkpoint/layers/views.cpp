#include "checkpoint/layers/views.h"

#include <algorithm>
#include <numeric>

#include "checkpoint/layers/dense.h"

// NOLINTBEGIN(misc-no-recursion): a view may be of views, at most a few deep.

namespace nybble {
namespace {

/// Calls visit(run, the piece of its source, copy) for each run that has rows in `piece`. `copy(work)` calls
/// work(row of the source's piece, row of `piece`) for each of those.
template <class Visit>
void for_each_run(const Layer& view, const Piece& piece, Visit visit) {
  for (const Run& run : view.runs[piece.expert]) {
    const auto index_of = [&](int64_t row) {
      return std::min(ceil_div(std::max<int64_t>(row - run.to_first, 0), run.to_step), run.rows);
    };
    const int64_t begin = index_of(piece.first), end = index_of(piece.first + piece.rows);
    if (begin == end) continue;
    const int64_t granule = piece_granule(*run.from),
                  first = (run.first + begin * run.step) / granule * granule;
    const int64_t last =
        std::min(round_up(run.first + (end - 1) * run.step + 1, granule), run.from->shape.rows);
    visit(run, Piece{run.expert, first, last - first}, [&](auto work) {
      for (int64_t i = begin; i < end; ++i)
        work(run.first + i * run.step - first, run.to_first + i * run.to_step - piece.first);
    });
  }
}

void copy_row(const void* from, int64_t from_row, void* to, int64_t to_row, size_t bytes) {
  std::memcpy(static_cast<char*>(to) + to_row * bytes, static_cast<const char*>(from) + from_row * bytes,
              bytes);
}

/// For each row of the view, its value in a tensor of its source: one for all rows, one an expert or one a
/// row.
template <class TensorOf>
std::vector<float> row_by_row(const Layer& view, TensorOf tensor_of) {
  std::vector<float> values(view.matrices() * view.shape.rows);
  for (int64_t matrix = 0; matrix < view.matrices(); ++matrix) {
    for (const Run& run : view.runs[matrix]) {
      const Tensor tensor = tensor_of(*run.from);
      const int64_t each = std::max<int64_t>(tensor.elements() / run.from->matrices(), 1);
      const std::vector<float> own = floats_at(tensor, run.expert * each % tensor.elements(), each);
      for (int64_t i = 0; i < run.rows; ++i)
        values[matrix * view.shape.rows + run.to_first + i * run.to_step] =
            own[(run.first + i * run.step) % each];
    }
  }
  return values;
}

/// The bits of its input scale, since it may be NaN.
std::optional<uint32_t> input_scale_of(const Run& run) {
  if (!run.from->has(Part::input_scale)) return {};
  const Tensor& scales = (*run.from)[Part::input_scale];
  return bits_of(floats_at(scales, run.expert % scales.elements(), 1)[0]);
}

/// With its shape and its bias.
Layer outline_of(const std::string& module, Runs runs, bool is_stack) {
  const Layer& first = *runs[0][0].from;
  const auto rows_of = [](const std::vector<Run>& matrix) {
    return std::accumulate(matrix.begin(), matrix.end(), int64_t{0},
                           [](int64_t sum, const Run& run) { return sum + run.rows; });
  };
  Layer view{
      module, {first.shape.format, rows_of(runs[0]), first.shape.cols}, is_stack ? std::ssize(runs) : 0};
  for (const std::vector<Run>& matrix : runs) {
    for (const Run& run : matrix) {
      const Layer& other = *run.from;
      if (rows_of(matrix) == view.shape.rows && other.shape.cols == first.shape.cols &&
          other.has(Part::bias) == first.has(Part::bias))
        continue;
      fail("{}: expected parts that agree in size and in having a bias, found {} and {}", module,
           first.module, other.module);
    }
  }
  view.runs = std::move(runs);
  if (!first.has(Part::bias)) return view;
  const Tensor bias = dense_bias(first);
  const Shape shape = is_stack ? Shape{view.experts, view.shape.rows} : Shape{view.shape.rows};
  view.parts[Part::bias] =
      Tensor::of({module + (is_stack ? "_bias" : ".bias"), bias.dtype, shape}, row_by_row(view, dense_bias));
  return view;
}

/// The type in which read_values() gives it.
DType type_of(const Layer& layer) {
  if (layer.unquantized) return layer.unquantized->float_type().value();
  if (layer.is_packed()) return DType::f32;
  const DType first = type_of(*layer.runs[0][0].from);
  const auto agrees = [&](const Run& run) { return type_of(*run.from) == first; };
  return std::ranges::all_of(layer.runs,
                             [&](const auto& matrix) { return std::ranges::all_of(matrix, agrees); })
             ? first
             : DType::f32;
}

}  // namespace

Run run_of(std::shared_ptr<const Layer> from, int64_t expert) {
  const int64_t rows = from->shape.rows;
  return {.from = std::move(from), .expert = expert, .rows = rows};
}

Run half_of(Run run, int index, bool interleaved) {
  if (run.rows % 2 != 0)
    fail("{}: expected as many rows of gate as of up, found {} in all", run.from->module, run.rows);
  run.rows /= 2;
  run.first += index * (interleaved ? 1 : run.rows) * run.step;
  if (interleaved) run.step *= 2;
  return run;
}

std::vector<Run> one_after_another(std::vector<Run> runs, bool interleaved) {
  int64_t next = 0;
  for (Run& run : runs) {
    if (interleaved && run.rows != runs[0].rows)
      fail("{}: expected {} rows like {}, found {}", run.from->module, runs[0].rows, runs[0].from->module,
           run.rows);
    run.to_first = next, run.to_step = interleaved ? std::ssize(runs) : 1;
    next += interleaved ? 1 : run.rows;
  }
  return runs;
}

std::string why_no_view(const Runs& runs) {
  const auto scheme = [](const Layer& l) {
    return std::tuple(l.is_packed(), l.shape.format, l.e5m2, l.int8, l.has(Part::row_scales),
                      l.row_scales_divide, l.activations, l.exact_tokens, l.has(Part::input_scale),
                      l.input_scale_divides);
  };
  const Layer& first = *runs[0][0].from;
  const int tile = traits_of(first.shape.format).block_rows;
  for (const std::vector<Run>& matrix : runs) {
    for (const Run& run : matrix) {
      const Layer& layer = *run.from;
      if (layer.has_extras()) return formatted("a transform or correction on {}", layer.module);
      if (scheme(layer) != scheme(first))
        return formatted("different schemes in {} and {}", first.module, layer.module);
      if (input_scale_of(run) != input_scale_of(matrix[0]))
        return formatted("different input scales in {} and {}", matrix[0].from->module, layer.module);
      if (tile > 1 && (run.step > 1 || run.to_step > 1 || run.first % tile != 0 || run.to_first % tile != 0))
        return "tiles of scales that gate and up would share";
    }
  }
  return "";
}

Layer view_of(const std::string& module, Runs runs, bool is_stack) {
  if (const std::string reason = why_no_view(runs); !reason.empty())
    fail("{}: expected layers that split and join without loss, found {}", module, reason);
  Layer view = outline_of(module, std::move(runs), is_stack);
  const Layer& first = *view.runs[0][0].from;
  view.e5m2 = first.e5m2, view.int8 = first.int8;
  view.row_scales_divide = first.row_scales_divide, view.input_scale_divides = first.input_scale_divides;
  view.activations = first.activations, view.exact_tokens = first.exact_tokens;
  view.scale_type = first.scale_type;
  for (const std::vector<Run>& matrix : view.runs) {
    for (const Run& run : matrix)
      view.scale_type = run.from->scale_type == first.scale_type ? view.scale_type : DType::f32;
  }
  if (!first.is_packed()) return view;

  const WeightSizes sizes = weight_sizes(view.shape);
  for (const auto& [part, bytes] :
       {std::pair{Part::codes, sizes.codes}, {Part::block_scales, sizes.block_scales}}) {
    if (bytes > 0)
      view.parts[part] = {{first[part].name, "U8", {view.matrices(), static_cast<int64_t>(bytes)}}};
  }
  if (first.has(Part::row_scales)) {
    view.parts[Part::row_scales] =
        Tensor::of({first[Part::row_scales].name, "F32", {view.matrices() * view.shape.rows}},
                   row_by_row(view, [](const Layer& layer) { return layer[Part::row_scales]; }));
    shrink_row_scales(view);
  }
  if (first.has(Part::input_scale)) {
    std::vector<float> scales;
    for (const std::vector<Run>& matrix : view.runs)
      scales.push_back(float_of(input_scale_of(matrix[0]).value()));
    view.parts[Part::input_scale] =
        Tensor::of({first[Part::input_scale].name, "F32", is_stack ? Shape{view.experts} : Shape{}}, scales);
  }
  return view;
}

Layer values_of(const std::string& module, Runs runs, bool is_stack) {
  Layer view = outline_of(module, std::move(runs), is_stack);
  view.shape.format = {};
  return view;
}

Layer unquantized_view(const Layer& layer) {
  const auto source = std::make_shared<Layer>(layer);
  Runs runs;
  for (int64_t expert = 0; expert < layer.matrices(); ++expert) runs.push_back({run_of(source, expert)});
  Layer view = values_of(layer.module, std::move(runs), layer.experts > 0);
  view.dense_form = layer.dense_form;
  return view;
}

OwnedWeight gather_piece(const Layer& view, const Piece& piece) {
  OwnedWeight out;
  const Format format = view.shape.format;
  const MutableWeight to = out.allocate({format, piece.rows, view.shape.cols});
  const WeightSizes row = weight_sizes({format, 1, view.shape.cols});
  const int tile = traits_of(format).block_rows;
  for_each_run(view, piece, [&](const Run& run, const Piece& source, auto copy) {
    const OwnedWeight from = read_piece(*run.from, source);
    out.view.row_scales_divide = from.view.row_scales_divide;
    copy([&](int64_t i, int64_t j) {
      copy_row(from.view.codes, i, to.codes, j, row.codes);
      copy_row(from.view.row_scales, i, to.row_scales, j, sizeof(float));
      if (row.block_scales > 0)
        copy_row(from.view.block_scales, i / tile, to.block_scales, j / tile, row.block_scales);
    });
  });
  return out;
}

Matrix read_values(const Layer& layer, const Piece& piece, std::vector<uint8_t>& buffer) {
  if (layer.unquantized) return read_dense_piece(*layer.unquantized, layer, piece, buffer);
  if (!layer.is_packed()) {
    const std::vector<Run>& runs = layer.runs[piece.expert];
    const Run& run = runs[0];
    if (runs.size() == 1 && run.step == 1 && (run.from->unquantized || run.rows == run.from->shape.rows))
      return read_values(*run.from, {run.expert, run.first + piece.first, piece.rows}, buffer);
  }
  const DType dtype = type_of(layer);
  const int64_t cols = layer.shape.cols;
  buffer.resize(piece.rows * cols * size_of(dtype));
  const MutableMatrix out{buffer.data(), dtype, piece.rows, cols};
  if (layer.is_packed()) return read_dense(layer, piece, out), out;
  for_each_run(layer, piece, [&](const Run& run, const Piece& source, auto copy) {
    std::vector<uint8_t> own;
    const Matrix values = read_values(*run.from, source, own);
    copy([&](int64_t i, int64_t j) {
      values.dtype == dtype ? copy_row(values.data, i, out.data, j, cols * size_of(dtype))
                            : read_floats(values, i, 0, cols, static_cast<float*>(out.data) + j * cols);
    });
  });
  return out;
}

float largest_value(const Layer& layer, int64_t expert, int64_t piece_elements) {
  float largest = 0;
  std::vector<uint8_t> buffer;
  for (const Piece& piece : pieces_of(layer, piece_elements)) {
    if (piece.expert == expert)
      naming_piece(layer.source_name(), layer, piece,
                   [&] { largest = std::max(largest, max_abs(read_values(layer, piece, buffer))); });
  }
  return largest;
}

size_t source_bytes(const Layer& layer) {
  size_t bytes = layer.unquantized ? layer.unquantized->bytes() : 0;
  for (const auto& [part, tensor] : layer.parts)
    bytes += layer.runs.empty() && part <= Part::row_scales ? tensor.bytes() : 0;
  for (const std::vector<Run>& matrix : layer.runs) {
    for (const Run& run : matrix)
      bytes += source_bytes(*run.from) / run.from->matrices() * run.rows / run.from->shape.rows;
  }
  return bytes;
}

}  // namespace nybble

// NOLINTEND(misc-no-recursion)
