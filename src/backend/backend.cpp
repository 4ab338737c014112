#include "backend/backend.h"

#include "quant/activations.h"

namespace nybble {

void Backend::clear_for(const InputQuantizer& quantizer, const Device& device) const {
  const InputLayout& layout = quantizer.layout;
  if (quantizer.measures_input()) fill(quantizer.input_max(), 0, sizeof(uint64_t), device);
  if (layout.form == InputForm::native && layout.tokens % kNativeScaleRows != 0) {
    fill(quantizer.out + layout.block_scales(), 0, layout.block_scale_bytes(), device);
  }
}

}  // namespace nybble
