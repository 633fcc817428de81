#include "runtime/claim.h"

#include <algorithm>

#include "base/units.h"

namespace reckv {
namespace {

uint64_t& CountOf(TokenCounts& counts, Source source) {
  switch (source) {
    case Source::kGpu:
      return counts.gpu;
    case Source::kCpu:
      return counts.cpu;
    case Source::kSsd:
      return counts.ssd;
    case Source::kRemote:
      return counts.remote;
    case Source::kCompute:
      break;
  }
  return counts.computed;
}

}  // namespace

Claim Claim::Describe(std::span<const History> batch, const BlockKeys& keys,
                      const Options& options) {
  Claim claim;
  claim.lines.reserve(batch.size());
  int32_t pages = 0;
  for (const History& history : batch) {
    const auto tokens = static_cast<int32_t>(history.tokens.size());
    const bool under_floor = tokens < options.prefix_cache_min_tokens;
    const Line& line = claim.lines.emplace_back(Line{
        .user = history.user,
        .tokens = tokens,
        .first_block =
            claim.lines.empty() ? 0 : claim.lines.back().first_block + claim.lines.back().blocks,
        .blocks = under_floor ? 0 : tokens / options.page_size,
        .first_page = pages,
        .pages = DivCeil(tokens, options.page_size),
        .under_floor = under_floor});
    pages += line.pages;
  }
  claim.pages.resize(pages);
  claim.blocks.reserve(pages);
  for (size_t i = 0; i < batch.size(); ++i) {
    if (claim.lines[i].blocks > 0) keys.Append(batch[i], claim.blocks);
  }
  return claim;
}

Plan Claim::ToPlan(int page_size) const {
  Plan plan;
  plan.kv_indices.reserve(pages.size());
  plan.sources.reserve(pages.size());
  plan.kv_indptr.reserve(lines.size() + 1);
  plan.kv_indptr.push_back(0);
  for (const Line& line : lines) {
    std::vector<TokenRange>& compute = plan.compute.emplace_back();
    TokenCounts& counts = plan.tokens.emplace_back();
    for (int32_t i = 0; i < line.pages; ++i) {
      const Page& page = pages[line.first_page + i];
      const TokenRange range = {i * page_size, std::min((i + 1) * page_size, line.tokens)};
      plan.kv_indices.push_back(PageOf(page.lease));
      plan.sources.push_back(page.source);
      plan.loading |= page.upload != nullptr;
      CountOf(counts, page.source) += range.end - range.begin;
      if (page.source != Source::kCompute) continue;
      if (!compute.empty() && compute.back().end == range.begin) {
        compute.back().end = range.end;
      } else {
        compute.push_back(range);
      }
    }
    plan.kv_indptr.push_back(line.first_page + line.pages);
    plan.kv_last_page_len.push_back(line.tokens - std::max(line.pages - 1, 0) * page_size);
  }
  return plan;
}

}  // namespace reckv
