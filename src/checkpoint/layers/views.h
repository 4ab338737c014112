// Layers made of the rows of others: one expert of a stack, a stack of separate experts, gate and up as one
// matrix. No codes are copied until a piece is read.
#pragma once

#include "checkpoint/layers/storage.h"

namespace nybble {

/// Rows of a matrix of `from`, which are to be rows of a view. It starts as the whole matrix.
Run run_of(std::shared_ptr<const Layer> from, int64_t expert = 0);

/// The first half of a run, or with an `index` of 1 the second. If they are `interleaved`, its even or odd
/// rows.
Run half_of(Run run, int index, bool interleaved);

/// The runs of a matrix in which these follow each other, or alternate.
std::vector<Run> one_after_another(std::vector<Run> runs, bool interleaved = false);

/// Why the codes of these runs cannot make one layer as they are. Empty if they can.
std::string why_no_view(const Runs& runs);

/// It has the runs' codes if they have any, and the scales and biases of its rows. A stack's bias is [E, N].
/// Throws for why_no_view().
Layer view_of(const std::string& module, Runs runs, bool is_stack);

/// A view that is not quantised. It has the values of any runs of one width, with their extras folded in.
Layer values_of(const std::string& module, Runs runs, bool is_stack);

/// That for all of one layer, under its name and in its dense form.
Layer unquantized_view(const Layer& layer);

/// A piece of a view's codes and scales.
OwnedWeight gather_piece(const Layer& view, const Piece& piece);

/// The values of a piece of any layer, quantised or not: in the file if they lie there so, or else in
/// `buffer`.
Matrix read_values(const Layer& layer, const Piece& piece, std::vector<uint8_t>& buffer);

/// The largest magnitude in one of its matrices. Throws on NaN and Inf.
float largest_value(const Layer& layer, int64_t expert, int64_t piece_elements);

/// How much of its checkpoint is read for it.
size_t source_bytes(const Layer& layer);

}  // namespace nybble
