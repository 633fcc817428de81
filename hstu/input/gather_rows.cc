#include "hstu/input/gather_rows.h"

#include <algorithm>
#include <memory>
#include <vector>

#include "base/bad_alloc.h"
#include "base/status.h"

namespace reckv {
namespace {

// Each row costs a system call however short it is, so they are limited in number too.
constexpr size_t kMaxGatheredTokens = 8192;

bool ReadsFromFile(const Weights& weights, const Backend& backend, int32_t table) {
  return weights.embeddings[table].only_in_file() && !backend.HoldsTable(table);
}

struct WantedRow {
  bool operator==(const WantedRow&) const = default;

  IdToken token;
  uint64_t file_offset;
  size_t place = 0;  // The row's offset in the buffer.
};

// Lists the rows that the request lacks, as far as it has room for them. A token may be repeated.
std::vector<WantedRow> WantedRows(const Weights& weights, const Backend& backend,
                                  std::span<const TokenRange> history, const IdInputs& ids,
                                  const GatheredRows& gathered) {
  std::vector<bool> from_file;
  size_t row_bytes = 1;
  for (const Tensor& table : weights.embeddings) {
    from_file.push_back(ReadsFromFile(weights, backend, static_cast<int32_t>(from_file.size())));
    if (from_file.back()) row_bytes = std::max(row_bytes, table.row_bytes());
  }
  const size_t most = std::min(kMaxGatheredTokens, kMaxGatheredBytes / row_bytes);

  std::vector<WantedRow> wanted;
  const auto want = [&](IdToken token) {
    if (!from_file[token.table] || gathered.rows.size() + wanted.size() >= most) return;
    if (gathered.rows.contains(token)) return;
    const Tensor& table = weights.embeddings[token.table];
    const int64_t row = weights.id_tables[token.table].RowOfId(token.id);
    if (row != IdTable::kUnlisted)
      wanted.push_back({token, table.file_offset + row * table.row_bytes()});
  };
  for (const auto [begin, end] : history) {
    for (int32_t position = begin; position < end; ++position) want(ids.HistoryToken(position));
  }
  for (size_t index = 0; index < std::min(ids.candidates.size(), most); ++index)
    want(ids.CandidateToken(index));
  return wanted;
}

Status ReadRows(const Weights& weights, std::vector<WantedRow> wanted, GatheredRows& gathered) {
  if (wanted.empty()) return {};
  std::ranges::sort(wanted, {}, &WantedRow::file_offset);
  wanted.erase(std::unique(wanted.begin(), wanted.end()), wanted.end());

  std::vector<WeightsFile::Floats> runs;  // Rows that are neighbours in the file make one run.
  size_t bytes = 0;
  for (WantedRow& row : wanted) {
    const Tensor& table = weights.embeddings[row.token.table];
    if (runs.empty() || runs.back().dtype != table.dtype ||
        runs.back().range.end() != row.file_offset) {
      runs.push_back({{row.file_offset, 0}, table.dtype});
    }
    runs.back().range.size_bytes += table.row_bytes();
    row.place = bytes;
    bytes += table.row_bytes();
  }

  auto buffer = std::make_unique_for_overwrite<std::byte[]>(bytes);
  RECKV_RETURN_IF_ERROR(weights.file->Checked(
      [&](WeightsFile::Reader& reader) { reader.ReadScattered(runs, buffer.get()); }));
  gathered.rows.reserve(gathered.rows.size() + wanted.size());
  const std::byte* const rows = gathered.buffers.emplace_back(std::move(buffer)).get();
  for (const WantedRow& row : wanted) gathered.rows.emplace(row.token, rows + row.place);
  return {};
}

}  // namespace

bool ReadsRowsFromFile(const Weights& weights, const Backend& backend) {
  for (int32_t table = 0; table < std::ssize(weights.embeddings); ++table) {
    if (ReadsFromFile(weights, backend, table)) return true;
  }
  return false;
}

Status GatherRows(const Weights& weights, const Backend& backend,
                  std::span<const TokenRange> history, PreparedRequest& request) {
  const auto* const ids = std::get_if<IdInputs>(&request.inputs);
  if (ids == nullptr) return {};
  return CatchingBadAlloc([&] {
    return ReadRows(weights, WantedRows(weights, backend, history, *ids, request.gathered),
                    request.gathered);
  });
}

}  // namespace reckv
