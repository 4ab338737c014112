// Runs one layer of a checkpoint on a token of ones:  run_layer CHECKPOINT [MODULE]
#include <nybble/checkpoint.h>

#include <algorithm>
#include <cstdio>

int main(int argc, char** argv) try {
  using namespace nybble;
  if (argc != 2 && argc != 3) return std::fputs("usage: run_layer CHECKPOINT [MODULE]\n", stderr), 2;

  const CheckpointReader checkpoint(argv[1]);
  if (checkpoint.layers().empty()) throw Error("expected a quantised checkpoint, found a plain one");
  const std::string module = argc == 3 ? argv[2] : checkpoint.layers().front();
  const LoadedLayer layer = checkpoint.load(module, DType::f32);

  const auto [format, rows, cols] = layer.projection.weight.shape;
  std::vector<float> x(cols, 1), y(rows);
  const FusedArgs args{.parts = {&layer.projection, 1},
                       .x = {x.data(), DType::f32, 1, cols},
                       .y = {y.data(), DType::f32, 1, rows}};
  std::vector<std::byte> workspace(workspace_bytes(args));
  fused_linear(args, workspace);

  std::printf("%s in %s:", module.c_str(), std::string(name(format)).c_str());
  for (int64_t row = 0; row < std::min<int64_t>(rows, 4); ++row) std::printf(" %g", y[row]);
  std::puts("");
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
