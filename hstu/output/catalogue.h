// The items of a retrieval model, scored against users' states. It runs on the CPU on any device.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "hstu/backend/cpu/linear.h"
#include "hstu/input/prepared_request.h"
#include "hstu/weights/weights.h"
#include "reckv/hstu.h"

namespace reckv {

class Catalogue {
 public:
  // Borrows the item table's ids.
  static Result<std::unique_ptr<Catalogue>> Open(const Weights& weights, int threads);

  // Turns the users' states, which the runner has left in `outputs`, into what each request asks
  // for. `answers` has one for each.
  void Complete(std::span<PreparedRequest> batch, std::span<Answer> answers) const;

 private:
  explicit Catalogue(const IdTable& ids) : ids_(ids) {}

  // Gives the same bits as a scan does. An id that is not listed scores 0.
  std::vector<float> Score(std::vector<float>& state, std::span<const int64_t> items) const;
  // Reads the catalogue once, and fills in the `ranked` of these requests.
  void Scan(std::span<const size_t> chosen, std::span<PreparedRequest> batch,
            std::span<Answer> answers) const;
  // Writes the scores of one panel of items, for each row of `states`.
  void ScorePanel(int64_t panel, cpu::Matrix states, int rows, cpu::Matrix scores,
                  bool read_ahead) const;

  const IdTable& ids_;
  const cpu::Kernels& kernels_ = *cpu::SupportedKernels(CpuMath::kFp32).front();
  std::unique_ptr<cpu::ThreadPool> pool_;
  cpu::PackedLinears packed_;
};

}  // namespace reckv
