// Transforms that a decode launch shares out among its own CTAs.
#include "../support/steps.h"
#include "cuda/linear/launch.h"
#include "ops/fused.h"

namespace nybble::test {
namespace {

class Mail : public Steps {};

INSTANTIATE_TEST_SUITE_P(Device, Mail, testing::Values(true), device_name);

/// Calls take turns with two boxes. With more CTAs than a GPU can run at once, some mail never comes.
TEST_P(Mail, RotationsGiveTheBitsOfTheirOwnLaunch) {
  if (!cuda::gpu(0).is_hopper()) GTEST_SKIP() << "needs Hopper";
  TurnOfMail mail{memory(TurnOfMail::kBytes).data(), memory(TurnOfMail::kBytes).data()};
  for (const auto& [dtype, cols, tokens, count, swiglu] : {std::tuple{DType::bf16, 384, 3, 3, false},
                                                           {DType::f16, 2560, 4, 2, true},
                                                           {DType::bf16, 640, 8, 1, false},
                                                           {DType::f16, 9600, 2, 1, false},
                                                           {DType::bf16, 10240, 1, 2, true}}) {
    std::vector<Projection> parts;
    for (int i = 0; i < count; ++i) {
      KnownProjection known = projection(Format::mxfp4, dtype, 48, cols, true);
      rotate(known), parts.push_back(known.projection);
    }
    const auto output = [&] { return put(Dense(dtype, tokens, swiglu ? 48 : 48 * count)); };
    FusedArgs args{.parts = parts,
                   .x = put(random(dtype, tokens, cols)),
                   .y = output(),
                   .device = device(),
                   .swiglu = swiglu};
    fused_linear(args, workspace_for(args));
    const Dense expected = get(std::exchange(args.y, output()));

    const void* const box = mail.own;
    FusedLayer layer(args);
    layer.offer_mail(mail);
    Arena::run({}, [&](Arena arena) { layer.run(arena); });
    EXPECT_EQ(get(args.y).bytes, expected.bytes) << cols;
    EXPECT_EQ(mail.other, box);
    if (cols < 10240) continue;

    std::vector<Product> products;
    args.y = output();
    for (const Projection& part : parts)
      products.push_back(
          {{part.weight, args.x, args.y, part.bias, device()}, nullptr, nullptr, false, part.transform});
    cuda::Gpu larger = cuda::gpu(0);
    larger.sms *= 2;
    const cuda::DecodeProblem problem{parts[0].weight.shape, tokens, true, {},
                                      Epilogue::swiglu,      true,   1,    true};
    cuda::decode_linear(products, plan_decode(problem, larger), {.mail = mail});
    EXPECT_EQ(get(args.y).bytes, expected.bytes);
  }
}

}  // namespace
}  // namespace nybble::test
