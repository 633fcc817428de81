#pragma once

#include <array>
#include <vector>

#include "hstu/backend/cuda/linears.h"
#include "hstu/backend/cuda/pass_layout.h"

namespace reckv::cuda {

// Queues the kernels of a pass's stages on a stream; see RunStages for their contract. What it
// queues depends on these fields alone: on `rows.candidates` in the last segment, and on `rows.all`
// before.
struct Stages {
  static Status Embed() { return {}; }  // The first norm does it.
  Status Project(int layer) const;
  Status Restore(int layer) const;
  Status Mix(int layer) const;
  Status Head() const;

  // For each shape of the layers' linears over `count` rows, that of several layers.
  std::array<std::vector<Product>, 4> LargeProducts(int32_t count) const;

  const DeviceModel& model;
  Linears& linears;
  cudaStream_t stream = nullptr;
  RowCounts rows = {};
  bool stores_inputs = false;
  bool restores_normed = false;  // Else a restored input is x, which is yet to be normed.
  const PassView* view = nullptr;
  const RowSource* sources = nullptr;
  Activations memory = {};

 private:
  struct Rows {
    int32_t first;
    int32_t count;
  };

  bool IsLast(int layer) const { return layer + 1 == model.config.num_layers; }
  float* XOf(int64_t row) const { return memory.x + row * model.dims.hidden; }
  std::byte* NormedOf(int64_t row) const;
  std::byte* UvqkOf(int64_t row, Part part) const;

  Status RunNorm(int layer, Rows some) const;
  Status MoveInputs(int layer, Rows some, bool store) const;
  // The uvqk linear, for the parts from `first` to before `end`.
  Product Uvqk(int layer, Rows some, Part first, Part end) const;
  Status RunUvqk(int layer, Rows some, Part first, Part end) const {
    return linears.Run(Uvqk(layer, some, first, end), stream);
  }
  Product Projection(int layer, int32_t count) const;
  Status RunActivate(int layer, Rows some, ActivateArgs::Rows which) const;
};

}  // namespace reckv::cuda
