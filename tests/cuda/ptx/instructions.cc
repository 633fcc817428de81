#include "tests/cuda/ptx/instructions.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <map>
#include <type_traits>
#include <utility>

#include "base/float16.h"
#include "tests/cuda/sim/gpu_memory.h"
#include "tests/cuda/sim/lanes.h"

namespace reckv::ptx {
namespace {

using Table = std::map<std::string, Opcode>;
using sim::Require;

// An instruction that gives its first operand `Function` of the others.
template <typename Function, typename... In>
Opcode Computing(Function /*function*/) {
  return {1 + sizeof...(In), [](Thread& thread) {
            [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
              thread.Set(0, Function()(thread.Get<In>(1 + kIndex)...));
            }
            (std::index_sequence_for<In...>());
          }};
}
template <typename T, typename Function>
Opcode Unary(Function function) {
  return Computing<Function, T>(function);
}
template <typename T, typename Function>
Opcode Binary(Function function) {
  return Computing<Function, T, T>(function);
}
template <typename T, typename Function>
Opcode Ternary(Function function) {
  return Computing<Function, T, T, T>(function);
}

const std::byte* GlobalAt(const Thread& thread, int operand, size_t bytes) {
  const auto* const address =
      reinterpret_cast<const std::byte*>(  // NOLINT(performance-no-int-to-ptr)
          thread.Get<uint64_t>(operand) + thread.Get<uint64_t>(operand + 1));
  sim::RequireGlobal(address, bytes);
  return address;
}

// The simulator checks it where it is used.
std::byte* SharedAt(const Thread& thread, int operand) {
  const uint32_t address = thread.Get<uint32_t>(operand) + thread.Get<uint32_t>(operand + 1);
  return sim::SharedMemory() + (address - kSharedBase);
}

template <typename T, int kCount, bool kFromArgument>
void Load(Thread& thread) {
  T values[kCount];
  if constexpr (kFromArgument) {
    const auto offset = thread.Get<uint64_t>(kCount) + thread.Get<uint64_t>(kCount + 1);
    Require(offset + sizeof(values) <= thread.argument.size(), "a load lies past the argument");
    std::memcpy(values, &thread.argument[offset], sizeof(values));
  } else {
    std::memcpy(values, GlobalAt(thread, kCount, sizeof(values)), sizeof(values));
    ++global_loads;
  }
  // A register may be wider than what is loaded into it.
  using Wide = std::conditional_t<std::is_same_v<T, int32_t>, int64_t, T>;
  for (int i = 0; i < kCount; ++i) thread.Set<Wide>(i, values[i]);
}

template <typename T, int kCount>
void Store(Thread& thread) {
  T values[kCount];
  for (int i = 0; i < kCount; ++i) values[i] = thread.Get<T>(2 + i);
  std::memcpy(const_cast<std::byte*>(GlobalAt(thread, 0, sizeof(values))), values, sizeof(values));
}

template <typename T, int kCount>
void AddSharedAccesses(Table& table, const std::string& type) {
  table["ld.shared" + type] = {kCount + 2, [](Thread& thread) {
                                 T values[kCount];
                                 sim::RequireShared(SharedAt(thread, kCount), sizeof(values));
                                 std::memcpy(values, SharedAt(thread, kCount), sizeof(values));
                                 for (int i = 0; i < kCount; ++i) thread.Set(i, values[i]);
                               }};
  table["st.shared" + type] = {kCount + 2, [](Thread& thread) {
                                 T values[kCount];
                                 for (int i = 0; i < kCount; ++i) values[i] = thread.Get<T>(2 + i);
                                 sim::RequireShared(SharedAt(thread, 0), sizeof(values));
                                 std::memcpy(SharedAt(thread, 0), values, sizeof(values));
                               }};
}

template <typename T, int kCount>
void AddAccesses(Table& table, const std::string& type) {
  table["ld.param" + type] = {kCount + 2, Load<T, kCount, true>};
  table["ld.global" + type] = table["ld" + type] = {kCount + 2, Load<T, kCount, false>};
  table["st.global" + type] = {kCount + 2, Store<T, kCount>};
}

template <typename T>
void AddAnyType(Table& table, const std::string& type) {
  AddAccesses<T, 1>(table, type);
  AddAccesses<T, 2>(table, ".v2" + type);
  AddAccesses<T, 4>(table, ".v4" + type);
  AddSharedAccesses<T, 1>(table, type);
  AddSharedAccesses<T, 2>(table, ".v2" + type);
  AddSharedAccesses<T, 4>(table, ".v4" + type);
  table["mov" + type] = Unary<T>([](T a) { return a; });
  table["selp" + type] = {
      4, [](Thread& thread) { thread.Set(0, thread.Get<T>(thread.Get<bool>(3) ? 1 : 2)); }};
  table["setp.eq" + type] = Binary<T>(std::equal_to<>());
  if constexpr (std::is_integral_v<T>) table["setp.ne" + type] = Binary<T>(std::not_equal_to<>());
}

template <typename T>
void AddBits(Table& table, const std::string& type) {
  AddAnyType<T>(table, type);
  table["and" + type] = Binary<T>(std::bit_and<>());
  table["or" + type] = Binary<T>(std::bit_or<>());
  table["xor" + type] = Binary<T>(std::bit_xor<>());
  table["not" + type] = Unary<T>(std::bit_not<>());
  table["shl" + type] = Binary<T>([](T a, T by) { return by < 8 * sizeof(T) ? a << by : 0; });
}

template <typename T>
void AddInteger(Table& table, const std::string& type) {
  using U = std::make_unsigned_t<T>;  // These wrap.
  AddAnyType<T>(table, type);
  table["add" + type] = Binary<U>(std::plus<>());
  table["sub" + type] = Binary<U>(std::minus<>());
  table["mul.lo" + type] = Binary<U>(std::multiplies<>());
  table["mad.lo" + type] = Ternary<U>([](U a, U b, U c) { return a * b + c; });
  table["div" + type] = Binary<T>(std::divides<>());
  table["rem" + type] = Binary<T>(std::modulus<>());
  table["min" + type] = Binary<T>([](T a, T b) { return std::min(a, b); });
  table["max" + type] = Binary<T>([](T a, T b) { return std::max(a, b); });
  table["shr" + type] = Binary<T>([](T a, T by) {
    Require(static_cast<U>(by) < 8 * sizeof(T), "a shift by the whole width is not simulated");
    return a >> by;
  });
  table["setp.lt" + type] = Binary<T>(std::less<>());
  table["setp.le" + type] = Binary<T>(std::less_equal<>());
  table["setp.gt" + type] = Binary<T>(std::greater<>());
  table["setp.ge" + type] = Binary<T>(std::greater_equal<>());
}

void Unpack(Thread& thread) {
  const auto pair = thread.Get<uint32_t>(2);
  thread.Set<uint16_t>(0, pair & 0xFFFF);
  thread.Set<uint16_t>(1, pair >> 16);
}

void AddScalars(Table& table) {
  AddBits<uint32_t>(table, ".b32");
  AddBits<uint64_t>(table, ".b64");
  AddInteger<int32_t>(table, ".s32");
  AddInteger<uint32_t>(table, ".u32");
  AddInteger<int64_t>(table, ".s64");
  AddInteger<uint64_t>(table, ".u64");
  AddAnyType<float>(table, ".f32");
  AddAnyType<uint16_t>(table, ".u16");
  AddAnyType<uint16_t>(table, ".b16");
  table.merge(Table{
      {"abs.s64", Unary<int64_t>([](int64_t a) { return std::abs(a); })},
      {"neg.s32", Unary<uint32_t>(std::negate<>())},
      {"neg.s64", Unary<uint64_t>(std::negate<>())},
      {"mul.wide.s32", Binary<int32_t>([](int64_t a, int64_t b) { return a * b; })},
      {"mul.wide.u32", Binary<uint32_t>([](uint64_t a, uint64_t b) { return a * b; })},
      {"cvt.s64.s32", Unary<int32_t>([](int64_t a) { return a; })},
      {"cvt.u64.u32", Unary<uint32_t>([](uint64_t a) { return a; })},
      {"cvt.u32.u64", Unary<uint64_t>([](uint64_t a) { return static_cast<uint32_t>(a); })},
      {"cvt.u32.u16", Unary<uint16_t>([](uint32_t a) { return a; })},
      {"mov.b32 pack",
       Binary<uint16_t>([](uint32_t low, uint32_t high) { return high << 16 | low; })},
      {"mov.b32 unpack", {3, Unpack}},
      {"cvta.to.global.u64", table["mov.u64"]},
      {"mov.pred", Unary<uint64_t>([](uint64_t a) { return a != 0; })},  // True may be -1.
      {"and.pred", Binary<bool>(std::logical_and<>())},
      {"or.pred", Binary<bool>(std::logical_or<>())},
      {"not.pred", Unary<bool>(std::logical_not<>())},
      {"setp.neu.f32", Binary<float>(std::not_equal_to<>())},
      {"add.f32", Binary<float>(std::plus<>())},
      {"sub.f32", Binary<float>(std::minus<>())},
      {"cvt.rn.f32.u32", Unary<uint32_t>([](uint32_t a) { return static_cast<float>(a); })},
      {"cvt.rn.f32.s32", Unary<int32_t>([](int32_t a) { return static_cast<float>(a); })},
      {"mul.f32", Binary<float>(std::multiplies<>())},
      {"fma.rn.f32", Ternary<float>([](float a, float b, float c) { return std::fma(a, b, c); })},
      {"ex2.approx.ftz.f32", Unary<float>([](float a) { return std::exp2(a); })},
      {"rcp.approx.ftz.f32", Unary<float>([](float a) { return 1 / a; })},
      {"cvt.f32.f16", Unary<uint16_t>([](uint16_t a) { return Fp16ToFloat(a); })},
      {"cvt.rn.f16.f32", Unary<float>([](float a) { return FloatToFp16(a); })},
      {"cvt.rn.bf16.f32", Unary<float>([](float a) { return FloatToBf16(a); })},
      // The first source is the high half, as in the toolkit's own __floats2bfloat162_rn.
      {"cvt.rn.bf16x2.f32", Binary<float>([](float high, float low) {
         return uint32_t{FloatToBf16(high)} << 16 | FloatToBf16(low);
       })},
      {"cvt.rn.f16x2.f32", Binary<float>([](float high, float low) {
         return uint32_t{FloatToFp16(high)} << 16 | FloatToFp16(low);
       })},
  });
}

void InsertBits(Thread& thread) {
  const auto position = thread.Get<uint8_t>(3);
  const auto mask =
      static_cast<uint32_t>(((uint64_t{1} << thread.Get<uint8_t>(4)) - 1) << position);
  thread.Set(0, (thread.Get<uint32_t>(2) & ~mask) | (thread.Get<uint32_t>(1) << position & mask));
}

void Branch(Thread& thread) { thread.next = thread.Get<uint64_t>(0); }

void Barrier(Thread& thread) {
  Require(thread.Get<uint32_t>(0) == 0, "only barrier 0 is simulated");
  sim::SyncBlock();
}

void BarrierWithVote(Thread& thread) {
  Require(thread.Get<uint32_t>(1) == 0, "only barrier 0 is simulated");
  thread.Set(0, sim::SyncBlock(thread.Get<bool>(2)));
}

void Shuffle(Thread& thread) {
  Require(thread.Get<uint32_t>(4) == 31, "only shuffles across a whole warp are simulated");
  thread.Set(0, sim::ShuffleXor(thread.Get<uint32_t>(5), thread.Get<float>(2), thread.Get<int>(3)));
  thread.Set(1, true);
}

void CopyAsync(Thread& thread) {
  Require(thread.Get<uint32_t>(4) == 16, "only copies of 16 bytes are simulated");
  const bool present = !thread.Get<bool>(5);
  sim::CopyAsync(SharedAt(thread, 0), present ? GlobalAt(thread, 2, 16) : nullptr, present);
}

template <bool kTransposed>
void LoadMatrices(Thread& thread) {
  uint32_t loaded[4];
  sim::LoadMatrices(kTransposed, loaded, SharedAt(thread, 4));
  for (int i = 0; i < 4; ++i) thread.Set(i, loaded[i]);
}

// The operands are D, A, B and C.
template <DType kType>
void Mma(Thread& thread) {
  uint32_t a[4];
  float sum[4];
  for (int i = 0; i < 4; ++i) {
    a[i] = thread.Get<uint32_t>(4 + i);
    sum[i] = thread.Get<float>(10 + i);
  }
  sim::Mma(kType, sum, a, thread.Get<uint32_t>(8), thread.Get<uint32_t>(9));
  for (int i = 0; i < 4; ++i) thread.Set(i, sum[i]);
}

Table MakeTable() {
  Table table = {
      {"bfi.b32", {5, InsertBits}},
      {"bra", {1, Branch}},
      {"bra.uni", {1, Branch}},
      {"ret", {0, [](Thread& thread) { thread.ended = true; }}},
      {"bar.sync", {1, Barrier}},
      {"bar.red.or.pred", {3, BarrierWithVote}},
      {"shfl.sync.bfly.b32", {6, Shuffle}},
      {"cp.async.cg.shared.global", {6, CopyAsync}},
      {"cp.async.wait_all", {0, [](Thread&) { sim::WaitForCopies(); }}},
      {"ldmatrix.sync.aligned.m8n8.x4.shared.b16", {6, LoadMatrices<false>}},
      {"ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16", {6, LoadMatrices<true>}},
      {"mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32", {14, Mma<DType::kBf16>}},
      {"mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32", {14, Mma<DType::kFp16>}},
      {"mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32", {14, Mma<DType::kFp32>}},
  };
  AddScalars(table);
  return table;
}

}  // namespace

const Opcode* FindOpcode(const std::string& name) {
  static const Table table = MakeTable();
  const auto found = table.find(name);
  return found == table.end() ? nullptr : &found->second;
}

}  // namespace reckv::ptx
