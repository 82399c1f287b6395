// AVX-512 with VNNI. vectors.h says what each name is for.
#pragma once

#include <immintrin.h>

namespace jmoe {
namespace {

constexpr int64_t kVectors = 2;
constexpr int64_t kIntegerRows = 2;
constexpr int64_t kFloatRows = 4;
constexpr bool kSumsAreWide = true;
constexpr int kLargestCode = 255;
constexpr int kLargestDigit = 127;
constexpr int kLowDigitBits = 8;

JMOE_INLINE Words WidenBytes(const void* from) {
  return BitCast<Words>(_mm512_cvtepu8_epi32(Load<__m128i>(from)));
}

JMOE_INLINE Words WidenShorts(const void* from) {
  return BitCast<Words>(_mm512_cvtepu16_epi32(Load<__m256i>(from)));
}

JMOE_INLINE HalfShorts WidenSignedBytes(const void* from) {
  return BitCast<HalfShorts>(_mm256_cvtepi8_epi16(Load<__m128i>(from)));
}

JMOE_INLINE Floats LoadHalves(const void* from) { return _mm512_cvtph_ps(Load<__m256i>(from)); }

JMOE_INLINE FloatPair SplitHalves(Words halves) {
  const Shorts order = {0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30,
                        1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31};
  const __m512i sorted =
      _mm512_permutexvar_epi16(BitCast<__m512i>(order), BitCast<__m512i>(halves));
  return {_mm512_cvtph_ps(_mm512_castsi512_si256(sorted)),
          _mm512_cvtph_ps(_mm512_extracti64x4_epi64(sorted, 1))};
}

JMOE_INLINE Words Lookup(Words table, Words indices) {
  return BitCast<Words>(_mm512_shuffle_epi8(BitCast<__m512i>(table), BitCast<__m512i>(indices)));
}

JMOE_INLINE Words PackBytes(const Ints* four) {
  const auto pair = [four](int i) {
    return _mm512_packs_epi32(BitCast<__m512i>(four[i]), BitCast<__m512i>(four[i + 1]));
  };
  const Ints order = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
  const __m512i interleaved = _mm512_packs_epi16(pair(0), pair(2));
  return BitCast<Words>(_mm512_permutexvar_epi32(BitCast<__m512i>(order), interleaved));
}

JMOE_INLINE int32_t LargestLane(Ints ints) {
  return _mm512_reduce_max_epi32(BitCast<__m512i>(ints));
}

JMOE_INLINE int32_t SumOfLanes(Ints ints) {
  return _mm512_reduce_add_epi32(BitCast<__m512i>(ints));
}

// In assembly, because GCC copies the sums to another register around the intrinsic.
JMOE_INLINE Ints AddDots(Ints sums, Words codes, int32_t digits) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(codes), "v"(Splat<Ints>(digits)));
  return sums;
}

JMOE_INLINE Ints JoinDigits(Ints high, Ints low) { return high * (1 << kLowDigitBits) + low; }

}  // namespace
}  // namespace jmoe
