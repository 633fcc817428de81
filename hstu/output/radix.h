// Stable sorting and selection by a 64-bit key, least first. Unlike the standard library's, they
// take linear time, do not branch on the keys, and can be interrupted.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <numeric>
#include <span>
#include <vector>

#include "hstu/output/pacer.h"

namespace reckv::radix {

// Four digits cover the 35 bits in which floats differ, once they are widened to doubles.
inline constexpr int kDigitBits = 9;
// Up to so many values, clearing and summing the counts would take longer than the sort.
inline constexpr size_t kMaxInsertionSort = 48;

using Counts = std::array<size_t, size_t{1} << kDigitBits>;

constexpr size_t Digit(uint64_t key, int shift) {
  return (key >> shift) % std::tuple_size_v<Counts>;
}

template <typename T, typename KeyOf>
void InsertionSort(std::vector<T>& values, KeyOf key_of) {
  std::array<uint64_t, kMaxInsertionSort> keys;
  for (size_t sorted = 0; sorted < values.size(); ++sorted) {
    const T value = values[sorted];
    const uint64_t key = key_of(value);
    size_t place = sorted;
    for (; place > 0 && key < keys[place - 1]; --place) {
      keys[place] = keys[place - 1];
      values[place] = values[place - 1];
    }
    keys[place] = key;
    values[place] = value;
  }
}

// Needs memory for a copy of `values`.
template <typename T, typename KeyOf>
Status Sort(std::vector<T>& values, KeyOf key_of, Pacer& pacer) {
  const size_t size = values.size();
  if (size <= kMaxInsertionSort) {
    InsertionSort(values, key_of);
    return {};
  }
  uint64_t unsorted_bits = 0;
  RECKV_RETURN_IF_ERROR(pacer.For(size, [&](size_t begin, size_t end) {
    const uint64_t first = key_of(values[0]);
    uint64_t bits = 0;
    for (size_t i = begin; i < end; ++i) bits |= key_of(values[i]) ^ first;
    unsorted_bits |= bits;
  }));
  if (unsorted_bits == 0) return {};

  int shift = std::countr_zero(unsorted_bits);
  Counts counts = {};
  RECKV_RETURN_IF_ERROR(pacer.For(size, [&](size_t begin, size_t end) {
    for (size_t i = begin; i < end; ++i) ++counts[Digit(key_of(values[i]), shift)];
  }));
  std::vector<T> moved;
  RECKV_RETURN_IF_ERROR(pacer.Resize(moved, size));
  // Each pass moves the values by one digit, and counts the next.
  while (unsorted_bits != 0) {
    unsorted_bits &= ~(uint64_t{counts.size() - 1} << shift);
    const int next_shift = std::countr_zero(unsorted_bits) % 64;
    Counts places;
    std::exclusive_scan(counts.begin(), counts.end(), places.begin(), size_t{0});
    counts = {};
    RECKV_RETURN_IF_ERROR(pacer.For(size, [&](size_t begin, size_t end) {
      for (const T& value : std::span(values).subspan(begin, end - begin)) {
        const uint64_t key = key_of(value);
        moved[places[Digit(key, shift)]++] = value;
        ++counts[Digit(key, next_shift)];
      }
    }));
    values.swap(moved);
    shift = next_shift;
  }
  return {};
}

// Keeps, in their order, the `count` values that Sort would put first, and gives the greatest of
// their keys. `count` is from 1 to the size. Needs memory for the keys.
template <typename T, typename KeyOf>
Result<uint64_t> Select(std::vector<T>& values, size_t count, KeyOf key_of, Pacer& pacer) {
  // The wanted key is the `rank`th least of `keys`, which each pass narrows to one top digit.
  std::vector<uint64_t> keys;
  size_t rank = count;
  RECKV_RETURN_IF_ERROR(pacer.Resize(keys, values.size()));
  const uint64_t first = key_of(values[0]);
  uint64_t differing = 0;
  RECKV_RETURN_IF_ERROR(pacer.For(keys.size(), [&](size_t begin, size_t end) {
    uint64_t bits = 0;
    for (size_t i = begin; i < end; ++i) bits |= (keys[i] = key_of(values[i])) ^ first;
    differing |= bits;
  }));
  while (differing != 0) {
    const int shift = std::max(64 - std::countl_zero(differing) - kDigitBits, 0);
    Counts counts = {};
    RECKV_RETURN_IF_ERROR(pacer.For(keys.size(), [&](size_t begin, size_t end) {
      for (size_t i = begin; i < end; ++i) ++counts[Digit(keys[i], shift)];
    }));
    size_t digit = 0;
    while (counts[digit] < rank) rank -= counts[digit++];
    size_t size = 0;
    RECKV_RETURN_IF_ERROR(pacer.For(keys.size(), [&](size_t begin, size_t end) {
      size_t to = size;
      for (size_t i = begin; i < end; ++i) to += Digit(keys[to] = keys[i], shift) == digit ? 1 : 0;
      size = to;
    }));
    keys.resize(size);
    differing = 0;
    RECKV_RETURN_IF_ERROR(pacer.For(size, [&](size_t begin, size_t end) {
      uint64_t bits = 0;
      for (size_t i = begin; i < end; ++i) bits |= keys[i] ^ keys[0];
      differing |= bits;
    }));
  }

  // The first `rank` values that have that key stay.
  const uint64_t last = keys[0];
  size_t size = 0;
  RECKV_RETURN_IF_ERROR(pacer.For(values.size(), [&, last](size_t begin, size_t end) {
    size_t to = size;
    for (size_t i = begin; i < end; ++i) {
      const uint64_t key = key_of(values[i]);
      values[to] = values[i];
      to += key < last ? 1 : 0;
      if (key == last && rank > 0) {
        --rank;
        ++to;
      }
    }
    size = to;
  }));
  values.resize(count);
  return last;
}

}  // namespace reckv::radix
