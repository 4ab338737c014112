// Every pass that a back end has to run. quant/pass.h says what a pass is.
#pragma once

#include <variant>

#include "backend/grouped.h"
#include "quant/compare.h"
#include "quant/repack.h"
#include "quant/search.h"

namespace nybble {

template <template <Format> class... Pass>
struct InEveryFormat {
  template <class... Other>
  using With = std::variant<Other..., Pass<Format::nvfp4>..., Pass<Format::mxfp4>..., Pass<Format::mxfp8>...,
                            Pass<Format::fp8>..., Pass<Format::fp8_block>...>;
};

struct AnyPass {
  InEveryFormat<PackAtomsPass, UnpackPass, FeedbackPass>::With<
      MeasurePass, QuantizePass, SearchPass<Format::nvfp4>, SearchPass<Format::mxfp4>, DequantizePass,
      ComparePass, PackRowsPass, WidenInputPass, CopyPass, GatingPass, FoldWeightPass,
      NativeWeightPass<Format::nvfp4>, NativeWeightPass<Format::mxfp8>>
      pass;
};

}  // namespace nybble
