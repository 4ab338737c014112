// Which sequence and position each row of a decoder's call has.
#pragma once

#include "formats/portable.h"
#include "nybble/decoder.h"

namespace nybble {

/// Consecutive rows that continue one sequence.
struct TokenRun {
  int first_row, rows;
  int sequence, first_position;
  bool valid;  // Whether it fits the cache. If not, the sequence and the position are zero.

  NYBBLE_HD int end_position() const { return first_position + rows; }
};

struct Tokens {
  Batch batch;  // In a step too, it counts the runs.
  const int32_t* lengths;
  int rows, sequences, capacity;

  NYBBLE_HD bool is_step() const { return batch.starts == nullptr; }

  NYBBLE_HD TokenRun run(int index) const {
    TokenRun run{index, 1, index};
    if (!is_step()) {
      run.first_row = lesser(greater(batch.starts[index], 0), rows);
      run.rows = lesser(greater(batch.starts[index + 1], run.first_row), rows) - run.first_row;
      run.sequence = batch.sequences[index];
    }
    const int length = run.sequence >= 0 && run.sequence < sequences ? lengths[run.sequence] : -1;
    run.valid = length >= 0 && length <= capacity - run.rows;
    run.sequence = run.valid ? run.sequence : 0, run.first_position = run.valid ? length : 0;
    return run;
  }

  NYBBLE_HD TokenRun run_of(int row) const {
    if (is_step()) return run(row);
    int low = 0;
    for (int high = batch.runs; high - low > 1;) {
      const int middle = (low + high) / 2;
      (batch.starts[middle] <= row ? low : high) = middle;
    }
    const TokenRun found = run(low);
    return row >= found.first_row && row < found.first_row + found.rows ? found : TokenRun{row, 1};
  }
};

}  // namespace nybble
