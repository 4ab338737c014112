// One sublayer's attention as the kernels see it.
#pragma once

#include "backend/prologue.h"
#include "backend/tokens.h"

namespace nybble {

/// Its scale and its window are never zero.
struct AttentionJob : AttentionHeads {
  Tokens tokens;
  KvCache cache;
  Matrix qkv;
  MutableMatrix out;    // The result; or the queries, for a call that only appends.
  MutableMatrix gates;  // Where such a call leaves the gates, if there are any.

  /// Where a token goes.
  struct Place {
    int sequence, position;
    bool valid;
  };

  NYBBLE_HD int slots() const { return cache.table_width * cache.page_tokens; }

  NYBBLE_HD bool is_fp8() const { return cache.scales != nullptr; }
  NYBBLE_HD int element_bytes() const { return is_fp8() ? 1 : size_of(qkv.dtype); }
  NYBBLE_HD float key_scale(int kv_head) const { return is_fp8() ? cache.scales[kv_head] : 1; }
  NYBBLE_HD float value_scale(int kv_head) const { return key_scale(kv_heads + kv_head); }

  NYBBLE_HD Place place(int row) const {
    const TokenRun run = tokens.run_of(row);
    const int position = run.first_position + row - run.first_row;
    const bool fits = run.end_position() <= slots() || window + run.rows - 1 <= slots();
    const bool valid = run.valid && fits && has_page(page_of(run.sequence, position % slots()));
    return valid ? Place{run.sequence, position, true} : Place{};
  }

  /// Of a token's head, from the start of the keys or of the values. A page that does not exist reads as the
  /// first.
  NYBBLE_HD int64_t cache_offset(int sequence, int kv_head, int position) const {
    int slot = position < slots() ? position : position % slots();
    const int page = page_of(sequence, slot);
    if (slot >= cache.page_tokens) slot %= cache.page_tokens;
    return (has_page(page) ? page : 0) * cache.page_stride + kv_head * cache.head_stride +
           slot * cache.token_stride;
  }

  NYBBLE_HD int first_seen(int position) const { return greater(position + 1 - window, 0); }

  NYBBLE_HD int64_t first_angle(int row, const Place& place) const {
    return place.sequence * rotary.sequence_stride +
           int64_t{rotary.by_row ? row : place.position} * rotary.pairs;
  }

  /// A token's new heads count through the queries, the keys and the values.
  NYBBLE_HD int new_heads() const { return source == KeysAndValues::cached ? heads : heads + 2 * kv_heads; }
  NYBBLE_HD bool is_value(int index) const { return index >= heads + kv_heads; }

  /// In `qkv`. A query's gates follow it.
  NYBBLE_HD int column_of(int index) const {
    if (is_value(index) && source == KeysAndValues::keys) index -= kv_heads;
    return (index + (gated ? lesser(index, heads) : 0)) * head_dim;
  }

  NYBBLE_HD int inputs() const { return column_of(new_heads() - 1) + head_dim * (1 + is_only_gated()); }

 private:
  NYBBLE_HD bool is_only_gated() const { return gated && source == KeysAndValues::cached; }
  NYBBLE_HD bool has_page(int page) const { return page >= 0 && page < cache.pages; }

  NYBBLE_HD int page_of(int sequence, int slot) const {
    if (cache.page_table == nullptr) return sequence;
    return cache.page_table[int64_t{sequence} * cache.table_width + slot / cache.page_tokens];
  }
};

}  // namespace nybble
