// gpt-oss: stacks of MXFP4 experts, [E, N, K / 32, 16]. Transformers' names end in _blocks and _scales; those
// of the original release, whose config says nothing, in .blocks and .scales.
#include <algorithm>

#include "checkpoint/dialects/common.h"

namespace nybble::dialect {
namespace gpt_oss {
namespace {

bool claims(const Contents& checkpoint) {
  return quant_method(checkpoint) == "mxfp4" ||
         (checkpoint.quantization().is_null() && !stems(checkpoint, ".mlp1_weight.blocks").empty());
}

void read(Contents& checkpoint, const ReadOptions& /*options*/) {
  if (claims(checkpoint))
    expect_known_keys(checkpoint.quantization(), {"quant_method", "modules_to_not_convert", "dequantize"},
                      "quantization_config");
  for (const std::string joint : {"_", "."}) {
    read_each(checkpoint, stems(checkpoint, joint + "blocks"), [&](LayerReader& layer) {
      Tensor& codes = checkpoint.plain.at(layer.module + joint + "blocks");
      if (codes.shape.size() != 4 || codes.shape[3] != 16)
        fail("expected [experts, rows, blocks, 16] in {}, found {}", codes.name, codes.type_and_shape());
      codes.shape = {codes.shape[0], codes.shape[1], codes.shape[2] * 16};
      layer.take_codes(Format::mxfp4, joint + "blocks");
      layer.take_block_scales(joint + "scales", Layout::linear, {layer.shape.rows, scale_cols(layer.shape)});
      layer.dense_form = joint == "_" ? DenseForm::bare_transposed : DenseForm::bare;
    });
  }
  compare_with_exclusions(checkpoint, texts_in(checkpoint.quantization(), "modules_to_not_convert"), false);
}

Fit lay_out(const Layer& source) {
  LayerWriter layer(source, LayerWriter::kStacks);
  const std::string joint = source.dense_form == DenseForm::bare ? "." : "_";
  layer.put(Part::codes, joint + "blocks", "U8", {source.shape.rows, scale_cols(source.shape), 16});
  layer.put_block_scales(joint + "scales");
  return layer;
}

void describe(Draft& draft) {
  draft.config["quantization_config"] = {{"quant_method", "mxfp4"},
                                         {"modules_to_not_convert", draft.ignored()}};
}

}  // namespace
}  // namespace gpt_oss

const Dialect kGptOss{.name = "gpt-oss",
                      .formats = {Format::mxfp4},
                      .claims = gpt_oss::claims,
                      .read = gpt_oss::read,
                      .lay_out = gpt_oss::lay_out,
                      .describe = gpt_oss::describe,
                      .stacks = Stacks::always};

}  // namespace nybble::dialect
