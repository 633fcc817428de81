#include "runtime/claims.h"

#include <algorithm>
#include <utility>

#include "runtime/fence_memo.h"

namespace reckv {

Claims::Claims(const Options& options, Tiers& tiers, SsdReader& reader, RemoteReader& remote,
               Uploader& uploader, Downloader& downloader, WriteAdmission& admission)
    : tiers_(tiers),
      reader_(reader),
      remote_(remote),
      uploader_(uploader),
      downloader_(downloader),
      admission_(admission),
      lookup_(options, tiers, uploader, reader, remote),
      open_steps_(tiers.gpus.size()) {}

std::optional<Claims::Handle> Claims::TryGrant(Claim& claim, const BeginOptions& begin) {
  claim.gpu = lookup_.ChooseGpu(claim, open_steps_);
  TierIndex& pool = tiers_.gpus[claim.gpu].index;
  const Matches matches = lookup_.Match(claim, begin);
  const auto for_each_block = [&](auto visit) {
    for (const Claim::Line& line : claim.lines) {
      for (int32_t i = 0; i < line.blocks; ++i) {
        visit(claim.pages[line.first_page + i], line.first_block + i);
      }
    }
  };

  // Hits are leased first, so that no member of the batch evicts another's.
  size_t needed = claim.pages.size();
  for_each_block([&](Claim::Page& page, size_t block) {
    const Found& found = matches.blocks[block];
    page.source = found.origin.source;
    if (found.resident) page.lease = pool.Acquire(found.origin.slot);
    if (found.resident || found.origin.under_way) --needed;
  });
  if (needed > pool.available()) {
    for (Claim::Page& page : claim.pages) page = {};
    return std::nullopt;
  }
  for_each_block([&](Claim::Page& page, size_t block) {
    if (page.lease || page.source == Source::kCompute) return;
    page.upload = uploader_.Join(claim.gpu, claim.blocks[block].key, matches.blocks[block].origin);
    page.lease = page.upload->page.Share();
    wake_up_ = true;
  });
  for (Claim::Page& page : claim.pages) {
    if (!page.lease) page.lease = pool.Allocate();
  }

  for (const Claim::Line& line : claim.lines) {
    admission_.NoteVisit(line.user);
    if (line.under_floor) ++tiers_.stats.misses_short_prefix;
    if (line.match_under_floor) ++tiers_.stats.misses_short_lcp;
  }
  if (matches.recomputed_by_choice > 0) {
    // A link that the planner shuns is no longer measured, and could never show its recovery.
    tiers_.stats.blocks_recomputed_by_choice += matches.recomputed_by_choice;
    reader_.Probe(tiers_.clock.Now());
    remote_.Probe(tiers_.clock.Now());
    uploader_.Probe(claim.gpu, tiers_.clock.Now());
    wake_up_ = true;
  }
  ++open_steps_[claim.gpu];
  return open_.insert(open_.end(), std::move(claim));
}

void Claims::LeaveUpload(Claim::Page& page) {
  if (!page.upload) return;
  Uploader::Leave(*page.upload);
  wake_up_ |= static_cast<bool>(page.upload->page);  // It has not ended yet.
}

void Claims::GiveUp(Handle claim, std::span<const size_t> pages, std::vector<FencePtr> fences) {
  Claim& given_up = ending_.emplace_back(Claim{.gpu = claim->gpu, .fences = std::move(fences)});
  for (const size_t page : pages) {
    LeaveUpload(claim->pages[page]);
    given_up.pages.push_back(std::exchange(claim->pages[page], {}));
  }
  wake_up_ = true;
  Settle();
}

bool Claims::TryReplace(Handle claim, std::span<const size_t> pages) {
  TierIndex& pool = tiers_.gpus[claim->gpu].index;
  if (pages.size() > pool.available()) return false;
  for (const size_t page : pages) claim->pages[page].lease = pool.Allocate();
  return true;
}

void Claims::End(Handle claim, bool committed, std::vector<FencePtr> fences) {
  for (Claim::Page& page : claim->pages) LeaveUpload(page);
  if (committed) claim->commit = commits_.Open();
  claim->fences = std::move(fences);
  --open_steps_[claim->gpu];
  ending_.splice(ending_.end(), open_, claim);
  Settle();
  wake_up_ |= !ending_.empty();
}

void Claims::Settle() {
  FenceMemo fences;
  const auto is_over = [&](const FencePtr& fence) { return fences.Over(fence); };
  std::list<Claim> over;
  for (auto claim = ending_.begin(); claim != ending_.end();) {
    const auto current = claim++;
    if (std::ranges::all_of(current->fences, is_over)) over.splice(over.end(), ending_, current);
  }
  // After the claims' fences were polled, so that the uploads that they waited for show as done.
  uploader_.Settle();

  for (Claim& claim : over) {
    const bool device_failed = std::ranges::any_of(claim.fences, [&](const FencePtr& fence) {
      const Result<bool>& reached = fences.Reached(fence);
      if (!reached.ok()) tiers_.NoteDeviceError(reached.status());
      return !reached.ok();
    });
    const bool load_failed = std::ranges::any_of(
        claim.pages, [](const Claim::Page& page) { return page.upload && page.upload->failed; });
    if (!claim.commit) continue;
    commits_.Close(*claim.commit);
    if (device_failed || load_failed) continue;
    for (const Claim::Line& line : claim.lines) {
      if (!line.forgotten) Publish(claim, line);
    }
  }
}

void Claims::Publish(Claim& claim, const Claim::Line& line) {
  GpuTier& gpu = tiers_.gpus[claim.gpu];
  // From the end, so that a history loses its tail first and what remains is a prefix.
  for (int32_t i = line.blocks - 1; i >= 0; --i) {
    const BlockInfo& block = claim.blocks[line.first_block + i];
    Claim::Page& page = claim.pages[line.first_page + i];
    if (page.source == Source::kCompute) {
      if (gpu.index.Publish(page.lease, block, line.returning)) {
        gpu.origins[PageOf(page.lease)] = PageOrigin::kComputed;
        continue;
      }
      page.lease = gpu.index.Acquire(*gpu.index.Find(block.key));  // Another step was first.
    }
    gpu.index.Touch(page.lease.slot());
  }
  const Time now = tiers_.clock.Now();
  for (const Claim::Page& page : std::span(claim.pages).subspan(line.first_page, line.blocks)) {
    if (page.lease.listed()) wake_up_ |= downloader_.NoteUse(claim.gpu, page.lease.slot(), now);
  }
}

void Claims::Void(UserId user) {
  for (std::list<Claim>* claims : {&open_, &ending_}) {
    for (Claim& claim : *claims) {
      for (Claim::Line& line : claim.lines) line.forgotten |= line.user == user;
    }
  }
}

uint64_t Claims::LeasedPages() const {
  uint64_t pages = 0;
  for (const std::list<Claim>* claims : {&open_, &ending_}) {
    for (const Claim& claim : *claims) pages += claim.pages.size();
  }
  return pages;
}

bool Claims::Prepare(Time /*now*/) {
  if (!ending_.empty()) Settle();
  return false;
}

Duration Claims::Rest(Time /*now*/) const { return ending_.empty() ? kIdle : kFencePoll; }

}  // namespace reckv
