#include "checkpoint/layers/storage.h"

#include <numeric>

#include "checkpoint/layers/views.h"
#include "formats/format.h"
#include "formats/input.h"
#include "support/fail.h"

namespace nybble {
namespace {

using ByteVector = std::vector<uint8_t>;

/// One matrix of bytes, as a file holds it.
struct ByteMatrix {
  Layout layout;
  int64_t rows, cols;

  ByteMatrix(const Layer& layer, Part part)
      : layout(part == Part::codes ? layer.code_layout : layer.scale_layout),
        rows(layer.shape.rows),
        cols(part == Part::codes ? code_bytes(layer.shape.format, layer.shape.cols)
                                 : scale_cols(layer.shape)) {}

  /// Of `count` rows, in the layouts that keep rows together.
  int64_t bytes(int64_t count) const {
    if (layout == Layout::swizzled) return round_up(count, 128) * round_up(cols, 4);
    if (layout == Layout::per_32_rows) return ceil_div(count, 32) * cols;
    return count * (layout == Layout::per_32 ? cols / 2 : cols);
  }

  int64_t swizzled_at(int64_t row, int64_t col) const {
    return native_scale_index(row, col, round_up(cols, 4));
  }
};

/// to[c][r] = from[r][c]. Pitches count elements.
template <class T>
void transpose(const void* from, int64_t from_pitch, void* to, int64_t to_pitch, int64_t rows, int64_t cols) {
  constexpr int64_t kTile = 32;
#pragma omp parallel for collapse(2) if (rows * cols > 1 << 16)
  for (int64_t r0 = 0; r0 < rows; r0 += kTile) {
    for (int64_t c0 = 0; c0 < cols; c0 += kTile) {
      for (int64_t c = c0; c < std::min(c0 + kTile, cols); ++c) {
        for (int64_t r = r0; r < std::min(r0 + kTile, rows); ++r)
          store(to, c * to_pitch + r, load<T>(from, r * from_pitch + c));
      }
    }
  }
}

void swap_nibbles(const uint8_t* from, ByteVector& to) {
  std::transform(from, from + to.size(), to.begin(), [](uint8_t byte) { return byte << 4 | byte >> 4; });
}

/// Returns the piece's rows in linear order: in the file if they are so there, or else in `buffer`.
const void* read_bytes(const Layer& layer, Part part, const Piece& piece, ByteVector& buffer) {
  const ByteMatrix m(layer, part);
  const auto* matrix = reinterpret_cast<const uint8_t*>(layer[part].data) +
                       layer[part].bytes() / layer.matrices() * piece.expert;
  const uint8_t* rows = matrix + m.bytes(piece.first);
  if (m.layout == Layout::linear) return rows;
  buffer.resize(piece.rows * m.cols);
  switch (m.layout) {
    case Layout::high_nibble_first: swap_nibbles(rows, buffer); break;
    case Layout::transposed:
      transpose<uint8_t>(matrix + piece.first, m.rows, buffer.data(), m.cols, m.cols, piece.rows);
      break;
    case Layout::k_major:
      transpose<uint32_t>(matrix + 4 * piece.first, m.rows, buffer.data(), m.cols / 4, m.cols / 4,
                          piece.rows);
      break;
    case Layout::per_32:
      for (size_t i = 0; i < buffer.size(); ++i) buffer[i] = rows[i / 2];
      break;
    case Layout::per_32_rows:
      for (int64_t row = 0; row < piece.rows; ++row)
        std::copy_n(rows + row / 32 * m.cols, m.cols, &buffer[row * m.cols]);
      break;
    case Layout::linear: break;
    case Layout::swizzled:
      for (int64_t row = 0; row < piece.rows; ++row) {
        for (int64_t col = 0; col < m.cols; ++col) buffer[row * m.cols + col] = rows[m.swizzled_at(row, col)];
      }
  }
  return buffer.data();
}

/// Writes `data`, which is [piece.rows, cols] of T, into a [cols, rows] matrix that starts at byte `base`.
template <class T>
void write_transposed(SafetensorsWriter& writer, const std::string& name, size_t base, int64_t rows,
                      int64_t cols, const Piece& piece, const void* data) {
  std::vector<T> turned(piece.rows * cols);
  transpose<T>(data, cols, turned.data(), piece.rows, piece.rows, cols);
  if (piece.rows == rows) return writer.write(name, base, turned.data(), turned.size() * sizeof(T));
  for (int64_t col = 0; col < cols; ++col) {
    writer.write(name, base + (col * rows + piece.first) * sizeof(T), &turned[col * piece.rows],
                 piece.rows * sizeof(T));
  }
}

void write_bytes(SafetensorsWriter& writer, const Layer& layer, Part part, const Piece& piece,
                 const void* data) {
  const ByteMatrix m(layer, part);
  const std::string& name = layer[part].name;
  const auto* rows = static_cast<const uint8_t*>(data);
  const size_t stride = layer[part].bytes() / layer.matrices(), base = stride * piece.expert,
               size = m.bytes(piece.rows);
  if (m.layout == Layout::transposed)
    return write_transposed<uint8_t>(writer, name, base, m.rows, m.cols, piece, data);
  if (m.layout == Layout::k_major)
    return write_transposed<uint32_t>(writer, name, base, m.rows, m.cols / 4, piece, data);

  ByteVector buffer(m.layout == Layout::linear ? 0 : size);
  if (m.layout == Layout::high_nibble_first) swap_nibbles(rows, buffer);
  if (m.layout == Layout::per_32) {
    for (size_t i = 0; i < size; ++i) buffer[i] = rows[2 * i];
  }
  if (m.layout == Layout::swizzled) {
    for (int64_t row = 0; row < piece.rows; ++row) {
      for (int64_t col = 0; col < m.cols; ++col) buffer[m.swizzled_at(row, col)] = rows[row * m.cols + col];
    }
  }
  writer.write(name, base + m.bytes(piece.first), buffer.empty() ? rows : buffer.data(), size);
  if (piece.first + piece.rows == m.rows) {
    const ByteVector padding(stride - m.bytes(m.rows));
    writer.write(name, base + m.bytes(m.rows), padding.data(), padding.size());
  }
}

void write_floats_at(SafetensorsWriter& writer, const Tensor& tensor, int64_t first,
                     const std::vector<float>& values) {
  const Tensor stored = Tensor::of({tensor.name, tensor.dtype, {std::ssize(values)}}, values);
  writer.write(tensor.name, tensor.bytes() / tensor.elements() * first, stored.data, stored.bytes());
}

int64_t first_tile(const Layer& layer, const Piece& piece) {
  return (piece.expert * scale_rows(layer.shape) + piece.first / kScaleTile) * scale_cols(layer.shape);
}

/// Where a piece's row scales are in their tensor: a run of them, or one for all its rows.
std::pair<int64_t, int64_t> row_scale_range(const Layer& layer, const Piece& piece) {
  const int64_t count = layer[Part::row_scales].elements();
  if (count > layer.matrices()) return {piece.expert * layer.shape.rows + piece.first, piece.rows};
  return {count == 1 ? 0 : piece.expert, 1};
}

}  // namespace

// NOLINTNEXTLINE(misc-no-recursion): a view may be of views, at most a few deep.
int64_t piece_granule(const Layer& layer) {
  const int64_t own = std::lcm<int64_t>(kScaleTile, std::max<int64_t>(layer.output_blocks.size, 1));
  return layer.runs.empty() ? own : std::lcm(own, piece_granule(*layer.runs[0][0].from));
}

std::vector<Piece> pieces_of(const Layer& layer, int64_t elements) {
  const int64_t rows = round_up(ceil_div(elements, layer.shape.cols), piece_granule(layer));
  std::vector<Piece> pieces;
  for (int64_t expert = 0; expert < layer.matrices(); ++expert) {
    for (int64_t first = 0; first < layer.shape.rows; first += rows) {
      pieces.push_back({expert, first, std::min(rows, layer.shape.rows - first)});
    }
  }
  return pieces;
}

MutableWeight OwnedWeight::allocate(const WeightShape& shape, const void* kept_codes) {
  const WeightSizes sizes = weight_sizes(shape);
  if (kept_codes == nullptr) codes.resize(sizes.codes);
  block_scales.resize(sizes.block_scales), row_scales.resize(shape.rows);
  view = {shape, kept_codes != nullptr ? kept_codes : codes.data(), block_scales.data(), row_scales.data()};
  return {shape, kept_codes != nullptr ? nullptr : codes.data(), block_scales.data(), row_scales.data()};
}

size_t stored_bytes(const Layer& layer, Part part) {
  const ByteMatrix m(layer, part);
  const int columns = m.layout == Layout::k_major ? 4 : m.layout == Layout::per_32 ? 2 : 1;
  if (m.cols % columns != 0) {
    fail("expected a multiple of {} columns, found {}", columns * block_size(layer.shape.format),
         layer.shape.cols);
  }
  return m.bytes(m.rows);
}

// NOLINTNEXTLINE(misc-no-recursion): a view may be of views, at most a few deep.
OwnedWeight read_piece(const Layer& layer, const Piece& piece) {
  if (!layer.runs.empty()) return gather_piece(layer, piece);
  OwnedWeight out;
  Weight& weight = out.view;
  weight.shape = {layer.shape.format, piece.rows, layer.shape.cols};
  weight.codes = read_bytes(layer, Part::codes, piece, out.codes);
  if (has_byte_scales(layer.shape.format)) {
    weight.block_scales = read_bytes(layer, Part::block_scales, piece, out.block_scales);
  } else if (layer.shape.format == Format::fp8_block) {
    const auto tiles = floats_at(layer[Part::block_scales], first_tile(layer, piece),
                                 scale_rows(weight.shape) * scale_cols(weight.shape));
    const auto* bytes = reinterpret_cast<const uint8_t*>(tiles.data());
    out.block_scales.assign(bytes, bytes + tiles.size() * sizeof(float));
    weight.block_scales = out.block_scales.data();
  }
  out.row_scales = {1};
  if (layer.has(Part::row_scales)) {
    const auto [first, count] = row_scale_range(layer, piece);
    out.row_scales = floats_at(layer[Part::row_scales], first, count);
    weight.row_scales_divide = layer.row_scales_divide;
  }
  out.row_scales.resize(piece.rows, float{out.row_scales[0]});
  weight.row_scales = out.row_scales.data();
  return out;
}

void write_piece(SafetensorsWriter& writer, const Layer& layer, const Piece& piece, const Weight& weight) {
  const auto floats = [](const void* data, int64_t count) {
    return Tensor{{"", "F32", {count}}, static_cast<const char*>(data)}.floats();
  };
  write_bytes(writer, layer, Part::codes, piece, weight.codes);
  if (has_byte_scales(layer.shape.format)) {
    write_bytes(writer, layer, Part::block_scales, piece, weight.block_scales);
  } else if (layer.shape.format == Format::fp8_block) {
    const auto tiles = floats(weight.block_scales, scale_rows(weight.shape) * scale_cols(weight.shape));
    const Tensor& tensor = layer[Part::block_scales];
    if (tensor.float_type()) {
      write_floats_at(writer, tensor, first_tile(layer, piece), tiles);
    } else {
      ByteVector exponents(tiles.size());
      std::ranges::transform(tiles, exponents.begin(), [](float scale) { return bits_of(scale) >> 23; });
      writer.write(tensor.name, first_tile(layer, piece), exponents.data(), exponents.size());
    }
  }
  if (!layer.has(Part::row_scales)) return;
  const int64_t stored = layer[Part::row_scales].elements();
  if (stored <= layer.matrices() && (piece.first > 0 || piece.expert >= stored)) return;  // Written already.
  const auto [first, count] = row_scale_range(layer, piece);
  std::vector<float> scales = floats(weight.row_scales, count);
  if (weight.row_scales_divide != layer.row_scales_divide) {
    for (float& scale : scales) scale = 1 / scale;
  }
  write_floats_at(writer, layer[Part::row_scales], first, scales);
}

Matrix read_dense_piece(const Tensor& dense, const Layer& layer, const Piece& piece, ByteVector& buffer) {
  const DType dtype = dense.float_type().value();
  const auto [format, rows, cols] = layer.shape;
  const char* matrix = dense.data + piece.expert * rows * cols * size_of(dtype);
  if (!is_transposed(layer.dense_form)) {
    return {matrix + piece.first * cols * size_of(dtype), dtype, piece.rows, cols};
  }
  buffer.resize(piece.rows * cols * size_of(dtype));
  const auto turn = dtype == DType::f32 ? transpose<uint32_t> : transpose<uint16_t>;
  turn(matrix + piece.first * size_of(dtype), rows, buffer.data(), cols, cols, piece.rows);
  return {buffer.data(), dtype, piece.rows, cols};
}

void write_dense_piece(SafetensorsWriter& writer, const Layer& layer, const Piece& piece,
                       const Matrix& values) {
  const std::string name = layer.dense_spec(values.dtype).name;
  const auto [format, rows, cols] = layer.shape;
  const size_t row_bytes = cols * size_of(values.dtype), base = piece.expert * rows * row_bytes;
  if (!is_transposed(layer.dense_form)) {
    return writer.write(name, base + piece.first * row_bytes, values.data, piece.rows * row_bytes);
  }
  const auto write = values.dtype == DType::f32 ? write_transposed<uint32_t> : write_transposed<uint16_t>;
  write(writer, name, base, rows, cols, piece, values.data);
}

}  // namespace nybble
