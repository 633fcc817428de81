// Turns what the layers have computed for a batch into its answers.
#pragma once

#include <span>
#include <vector>

#include "hstu/input/prepared_request.h"
#include "hstu/output/catalogue.h"
#include "hstu/output/finish_meter.h"
#include "hstu/output/pacer.h"

namespace reckv {

// Any number of threads may share it.
class Finisher {
 public:
  // It borrows `catalogue`, which is null unless the model retrieves.
  Finisher(const Catalogue* catalogue, int num_outputs)
      : catalogue_(catalogue), num_outputs_(num_outputs), meter_(catalogue) {}

  // Takes the requests' `outputs`: a ranking model's logits, or a retrieval model's states.
  Result<std::vector<Answer>> Finish(std::span<PreparedRequest> batch, Pacer& pacer) const;

  FinishCost CostOf(const PreparedRequest& request) const { return meter_.CostOf(request); }
  // The most memory that Finish holds for a request beside its outputs, with its answer. The
  // request need not be valid.
  uint64_t PeakBytes(const Request& request, const RankingOptions& resolved) const;

 private:
  // Fills in `ranked` for the requests that have `retrieve`.
  Status Retrieve(std::span<const PreparedRequest> batch, std::span<Answer> answers,
                  Pacer& pacer) const;

  const Catalogue* const catalogue_;
  const int num_outputs_;
  mutable FinishMeter meter_;
};

}  // namespace reckv
