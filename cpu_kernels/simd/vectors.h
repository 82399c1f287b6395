// Vectors of 32-bit lanes, on which the compiler's own operators work. What they cannot express
// comes from one thin header for each instruction set, which defines:
//
//   kVectors                  how many vectors of columns the registers hold a step's weights for
//   kIntegerRows, kFloatRows  how many rows' sums they hold beside those
//   WidenBytes, WidenShorts   kLanes unsigned 8- or 16-bit numbers in memory -> Words
//   WidenSignedBytes          kLanes signed bytes in memory -> HalfShorts
//   LoadHalves                kLanes float16 in memory -> Floats
//   SplitHalves               Words -> the float16 in each lane's low half, and in its high half
//   Lookup                    each byte, below 16, picks from the same 16 bytes of a table
//   PackBytes                 four vectors of numbers that fit a signed byte -> one of those bytes
//   LargestLane, SumOfLanes
//   AddDots                   adds the product of a lane's four codes with four signed digits
//   kSumsAreWide              whether its sums have 32 bits, and so can start from an offset
//   JoinDigits                (high << kLowDigitBits) + low, for two results of AddDots
//   kLargestCode, kLargestDigit, kLowDigitBits    within which 8 AddDots cannot overflow
//
// Everything is in an unnamed namespace: the linker must not share code between instruction sets.
#pragma once

#include <cstdint>
#include <cstring>

#define JMOE_INLINE inline __attribute__((always_inline))
#define JMOE_LAMBDA __attribute__((always_inline))
#define JMOE_UNROLL _Pragma("GCC unroll 16")

namespace jmoe {
namespace {

#if defined(__AVX512F__)
constexpr int64_t kLanes = 16;
#elif defined(__AVX2__)
constexpr int64_t kLanes = 8;
#else
constexpr int64_t kLanes = 4;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));
using HalfShorts = int16_t __attribute__((vector_size(2 * kLanes)));

struct FloatPair {
  Floats low;
  Floats high;
};

template <class To, class From>
JMOE_INLINE To BitCast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof(to));
  return to;
}

template <class Vector>
JMOE_INLINE Vector Load(const void* from) {
  Vector vector;
  std::memcpy(&vector, from, sizeof(vector));
  return vector;
}

template <class Vector>
JMOE_INLINE void Store(void* to, Vector vector) {
  std::memcpy(to, &vector, sizeof(vector));
}

// Subtracting zero compiles to nothing. Adding it would not, because of -0.
template <class Vector, class Scalar>
JMOE_INLINE Vector Splat(Scalar value) {
  return value - Vector{};
}

JMOE_INLINE Floats ToFloats(Ints ints) { return __builtin_convertvector(ints, Floats); }

// The nearest integers, for magnitudes below 2^22: adding 1.5 * 2^23 leaves them in the low bits.
JMOE_INLINE Ints Nearest(Floats x) { return BitCast<Ints>(x + 0x1.8p23F) - 0x4B400000; }

// The same 16 bytes in every 16 of a vector.
JMOE_INLINE Words Table(const uint8_t (&bytes)[16]) {
  Words table;
  JMOE_UNROLL
  for (int64_t lane = 0; lane < kLanes; ++lane)
    table[lane] = Load<uint32_t>(bytes + 4 * (lane % 4));
  return table;
}

}  // namespace
}  // namespace jmoe

#if defined(__AVX512F__)
#include "avx512.h"
#elif defined(__AVX2__)
#include "avx2.h"
#else
#include "neon.h"
#endif
