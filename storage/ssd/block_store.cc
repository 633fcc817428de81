#include "storage/ssd/block_store.h"

#include <algorithm>
#include <array>
#include <utility>

#include "base/units.h"

namespace reckv {
namespace {

// A callback that passes an error to `done`, and otherwise hands `done` to the next step.
template <typename Next>
IoCallback Then(IoCallback done, Next next) {
  return [done = std::move(done), next = std::move(next)](int error) mutable {
    error != 0 ? done(error) : next(std::move(done));
  };
}

}  // namespace

void BlockStore::Read(SlotId slot, std::byte* image, uint64_t begin, uint64_t end,
                      IoCallback done) {
  const IoRequest read = {.op = IoOp::kRead,
                          .fd = files_.data().fd(),
                          .offset = files_.format().ImageOffset(slot) + begin,
                          .bytes = {image + begin, image + end}};
  // Whoever asks for a part of a slot is in a hurry for that part.
  const bool whole = end - begin == files_.format().image().image_bytes();
  whole ? io_.AddMergeable(read, std::move(done)) : io_.Add(read, std::move(done));
}

void BlockStore::Write(SlotId slot, const SlotRecord& record, std::byte* image, IoCallback done) {
  const auto write_record = [=, this](IoCallback last) {
    WriteRecord(slot, record, std::move(last));
  };
  const auto write_image = [=, this](IoCallback last) {
    WriteData(files_.format().ImageOffset(slot), {image, files_.format().image().image_bytes()},
              Then(std::move(last), write_record));
  };
  WriteRecord(slot, {.state = SlotState::kMixed}, Then(std::move(done), write_image));
}

void BlockStore::Unlist(SlotId slot, const BlockInfo& info, IoCallback done) {
  WriteRecord(slot, {.state = SlotState::kDropped, .info = info}, std::move(done));
}

void BlockStore::Erase(SlotId slot, IoCallback done) {
  const uint64_t begin = files_.format().ImageOffset(slot);
  WriteZeros(begin, begin + files_.format().image().image_bytes(), std::move(done));
}

void BlockStore::Vacate(SlotId slot, IoCallback done) { WriteRecord(slot, {}, std::move(done)); }

void BlockStore::Sync(IoCallback done) {
  io_.Add({.op = IoOp::kSync, .fd = files_.data().fd()},
          Then(std::move(done), [this](IoCallback last) {
            io_.Add({.op = IoOp::kSync, .fd = files_.index().fd()}, std::move(last));
          }));
}

void BlockStore::StampClosed(IoCallback done) {
  struct alignas(kSectorBytes) Header : std::array<std::byte, kFileHeaderBytes> {};
  const auto header = std::make_shared<Header>();
  EncodeFileHeader({files_.format().geometry(), NewClosingStamp()}, *header);
  WriteData(0, *header, Then(std::move(done), [this, header](IoCallback last) {
              io_.Add({.op = IoOp::kWrite, .fd = files_.index().fd(), .bytes = *header},
                      [header, last = std::move(last)](int error) { last(error); });
            }));
}

void BlockStore::WriteRecord(SlotId slot, const SlotRecord& record, IoCallback done) {
  auto bytes = std::make_shared<RecordBytes>(files_.format().Encode(slot, record));
  io_.Add({.op = IoOp::kWrite,
           .fd = files_.index().fd(),
           .offset = SlotFormat::RecordOffset(slot),
           .bytes = *bytes},
          [bytes, done = std::move(done)](int error) { done(error); });
}

void BlockStore::WriteData(uint64_t offset, std::span<std::byte> bytes, IoCallback done) {
  io_.Add({.op = IoOp::kWrite, .fd = files_.data().fd(), .offset = offset, .bytes = bytes},
          std::move(done));
}

void BlockStore::WriteZeros(uint64_t begin, uint64_t end, IoCallback done) {
  alignas(kSectorBytes) static std::array<std::byte, kMiB> zeros;  // Never written.
  if (begin == end) return done(0);
  const size_t size = std::min<uint64_t>(end - begin, zeros.size());
  WriteData(begin, std::span(zeros).first(size), Then(std::move(done), [=, this](IoCallback last) {
              WriteZeros(begin + size, end, std::move(last));
            }));
}

}  // namespace reckv
