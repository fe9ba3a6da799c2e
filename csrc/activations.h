// Activations in 8 bits. _kernels/activations.py describes the encoding, and is the same in torch operations.
#pragma once

#include "codes.h"
#include "kernels.h"

namespace pp {
namespace {

constexpr int kBand = 32;  // the rows over which one worker adds up its columns
constexpr uint32_t kTopCode = 252, kInfinity = 0x7f800000u, kSign = 0x80000000u;

// On a GPU, neighbouring threads share each block of values, so that the accesses of a warp are coalesced.
#ifdef __CUDACC_RTC__
constexpr int kSharers = 8;

PP_INLINE uint32_t largest_among_sharers(uint32_t x) {
  const uint32_t sharers = ((1u << kSharers) - 1) << (threadIdx.x % 32 / kSharers * kSharers);
  for (int distance = 1; distance < kSharers; distance *= 2) x = max(x, __shfl_xor_sync(sharers, x, distance));
  return x;
}
#else
constexpr int kSharers = 1;

PP_INLINE uint32_t largest_among_sharers(uint32_t x) { return x; }
#endif

// Where one block of values lies. Its floor and step are in `range`.
struct Place {
  void* values;
  uint8_t* codes;
  float* columns;
  uint32_t* range;
  int size, whole;  // of the values, the first `whole` are taken in packs
  int sharer;       // which of the block's sharers this worker is
};

// Calls work(lanes, i) over this worker's share of a block: for whole packs first, and then for single values.
template <class L, class Work>
PP_INLINE void over(const Place& place, Work work) {
  PP_ROLLED
  for (int i = place.sharer * L::width; i < place.whole; i += kSharers * L::width) work(L{}, i);
  PP_ROLLED
  for (int i = place.whole + place.sharer; i < place.size; i += kSharers) work(Plain<1>{}, i);
}

// The largest of the integers that key(lanes, i) gives over a whole block. All its sharers must call this together.
template <class L, class Key>
PP_INLINE uint32_t largest_over(const Place& place, Key key) {
  typename L::U top{};
  PP_ROLLED
  for (int i = place.sharer * L::width; i < place.whole; i += kSharers * L::width) top = L::larger(top, key(L{}, i));
  uint32_t most = L::largest(top);
  PP_ROLLED
  for (int i = place.whole + place.sharer; i < place.size; i += kSharers)
    most = Plain<1>::larger(key(Plain<1>{}, i), Plain<1>::U{most})[0];
  return largest_among_sharers(most);
}

template <class L, class F = typename L::F, class U = typename L::U>
PP_INLINE F finite_or_zero(F x) {
  return L::if_less(magnitude<L>(x), U{} + kInfinity, x, F{});
}

// Adds each value's share of its block's largest to its column's sum for this band of rows, in `columns`.
template <class Type>
struct Survey {
  static constexpr const char* name = "Survey";
  static constexpr int rows = kBand;

  template <class L>
  static PP_INLINE void on_block(const Place& place) {
    const auto size = [&](auto lanes, int i) PP_INLINE_LAMBDA {
      using K = decltype(lanes);
      return magnitude<K>(finite_or_zero<K>(Type::template load<K>(place.values, i)));
    };
    const float top = bit_cast<float>(largest_over<L>(place, size)), inverse = 1.0f / (top < 0x1p-120f ? 0x1p-120f : top);
    over<L>(place, [&](auto lanes, int i) PP_INLINE_LAMBDA {
      using K = decltype(lanes);
      K::store(place.columns + i, K::cached(place.columns + i) + bit_cast<typename K::F>(size(lanes, i)) * inverse);
    });
  }
};

// In this step and the next, `columns` has the factor of each column.
template <class Type>
struct Encode {
  static constexpr const char* name = "Encode";
  static constexpr int rows = 1;

  template <class L>
  static PP_INLINE void on_block(const Place& place) {
    const auto scaled = [&](auto lanes, int i) PP_INLINE_LAMBDA {
      using K = decltype(lanes);
      return finite_or_zero<K>(Type::template load<K>(place.values, i) * K::cached(place.columns + i));
    };
    // The bits of the largest of the values times `sign`. The keys are integers that are ordered as the values are.
    const auto extreme = [&](uint32_t sign) PP_INLINE_LAMBDA {
      const uint32_t key = largest_over<L>(place, [&](auto lanes, int i) PP_INLINE_LAMBDA {
        using U = typename decltype(lanes)::U;
        const U bits = bit_cast<U>(scaled(lanes, i)) ^ sign;
        return bits ^ ((U{} - (bits >> 31u)) >> 1u) ^ kSign;
      });
      return (key < kSign ? ~key : key ^ kSign) ^ sign;
    };
    const uint32_t low = extreme(kSign), floor_bits = (low + (low < kSign ? 0 : 0xffffu)) >> 16;
    const float floor = bit_cast<float>(floor_bits << 16), least = (bit_cast<float>(extreme(0)) * 0.5f - floor * 0.5f) * (2.0f / kTopCode);
    const uint32_t step_bits = (bit_cast<uint32_t>(least < 0x1p-120f ? 0x1p-120f : least) + 0xffffu) >> 16;
    const float inverse = 1.0f / bit_cast<float>(step_bits << 16);
    if (place.sharer == 0) *place.range = floor_bits + (step_bits << 16);
    over<L>(place, [&](auto lanes, int i) PP_INLINE_LAMBDA {
      using K = decltype(lanes);
      using U = typename K::U;
      const auto x = Type::template load<K>(place.values, i);
      const U code = bit_cast<U>((scaled(lanes, i) - floor) * inverse + 0x1p23f);  // beside 2^23, float32 counts in ones
      const U special = K::if_nan(x, U{} + (kTopCode + 3), (bit_cast<U>(x) >> 31u) + (kTopCode + 1));
      K::store(place.codes + i, K::if_less(magnitude<K>(x), U{} + kInfinity, code, special));
    });
  }
};

template <class Type>
struct Decode {
  static constexpr const char* name = "Decode";
  static constexpr int rows = 1;

  template <class L>
  static PP_INLINE void on_block(const Place& place) {
    const float floor = bit_cast<float>(*place.range << 16), step = bit_cast<float>(*place.range & 0xffff0000u);
    over<L>(place, [&](auto lanes, int i) PP_INLINE_LAMBDA {
      using K = decltype(lanes);
      using F = typename K::F;
      using U = typename K::U;
      const U code = K::load(place.codes + i);
      const F x = ((bit_cast<F>(code ^ 0x4b000000u) - 0x1p23f) * step + floor) / K::cached(place.columns + i);
      const F bounded = K::larger(K::smaller(x, F{} + Type::highest), F{} - Type::highest);
      const U special = K::if_less(code, U{} + (kTopCode + 3), ((code - (kTopCode + 1)) << 31u) + kInfinity, U{} + 0x7fc00000u);
      Type::template store<K>(place.values, i, K::if_less(code, U{} + (kTopCode + 1), bounded, bit_cast<F>(special)));
    });
  }
};

PP_INLINE int64_t blocks_in_row(const Matrix& m) { return (m.width + kBlock - 1) / kBlock; }
PP_INLINE int64_t items_of(const Matrix& m, int rows) { return (m.rows + rows - 1) / rows * blocks_in_row(m); }
// A whole band is a long item, so a launch needs more blocks with fewer of those to keep a GPU busy.
PP_INLINE int items_in_launch_block(int rows) { return rows == 1 ? 128 : 32; }

// Runs a step over the job's matrix. An item is `Step::rows` blocks of values, one below the other, and the same
// sharers do all of it.
template <template <class> class Step, class Type>
struct Coding {
  static constexpr bool sums = false;
  static constexpr int narrowest = Type::bytes, rows = Step<Type>::rows;

  template <class L>
  static PP_INLINE Sums run(const Job& job, int64_t block, Worker worker) {
    const Matrix m = job.matrix;  // a copy, which the loop's stores cannot alias
    const int64_t across = blocks_in_row(m), items = items_of(m, rows);
    const bool aligned = reinterpret_cast<uint64_t>(m.values) % 16 == 0 && m.width % L::width == 0;
    const int64_t begin = block * items_in_launch_block(rows), end = begin + items_in_launch_block(rows);
    const int sharer = worker.index % kSharers;
    PP_ROLLED
    for (int64_t item = begin + worker.index / kSharers; item < end && item < items; item += worker.count / kSharers) {
      const int64_t band = item / across, column = (item - band * across) * kBlock;
      const int size = int(m.width - column < kBlock ? m.width - column : kBlock);
      const int whole = L::needs_alignment && !aligned ? 0 : size - size % L::width;
      PP_ROLLED
      for (int64_t row = band * rows; row < (band + 1) * rows && row < m.rows; ++row) {
        const int64_t at = row * m.width + column;
        void* values = static_cast<char*>(m.values) + at * Type::bytes;
        if constexpr (rows == 1)
          Step<Type>::template on_block<L>({values, m.codes + at, m.columns + column, m.ranges + item, size, whole, sharer});
        else  // a survey has no codes yet, and sums for each band
          Step<Type>::template on_block<L>({values, nullptr, m.columns + band * m.width + column, nullptr, size, whole, sharer});
      }
    }
    return {};
  }
};

}  // namespace
}  // namespace pp
