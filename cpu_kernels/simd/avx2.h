// AVX2 with FMA and F16C. vectors.h says what each name is for.
#pragma once

#include <immintrin.h>

namespace jmoe {
namespace {

constexpr int64_t kVectors = 1;
constexpr int64_t kIntegerRows = 2;
constexpr int64_t kFloatRows = 6;
// AddDots keeps two 16-bit sums a lane, of 16 products each: 16 * 24 * 85 < 2^15.
constexpr bool kSumsAreWide = false;
constexpr int kLargestCode = 24;
constexpr int kLargestDigit = 85;
constexpr int kLowDigitBits = 7;

JMOE_INLINE Words WidenBytes(const void* from) {
  return BitCast<Words>(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(Load<int64_t>(from))));
}

JMOE_INLINE Words WidenShorts(const void* from) {
  return BitCast<Words>(_mm256_cvtepu16_epi32(Load<__m128i>(from)));
}

JMOE_INLINE HalfShorts WidenSignedBytes(const void* from) {
  return BitCast<HalfShorts>(_mm_cvtepi8_epi16(_mm_cvtsi64_si128(Load<int64_t>(from))));
}

JMOE_INLINE Floats LoadHalves(const void* from) { return _mm256_cvtph_ps(Load<__m128i>(from)); }

JMOE_INLINE Words Lookup(Words table, Words indices) {
  return BitCast<Words>(_mm256_shuffle_epi8(BitCast<__m256i>(table), BitCast<__m256i>(indices)));
}

JMOE_INLINE FloatPair SplitHalves(Words halves) {
  const Words order = Table({0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15});
  const __m256i sorted = _mm256_permute4x64_epi64(BitCast<__m256i>(Lookup(halves, order)), 0xD8);
  return {_mm256_cvtph_ps(_mm256_castsi256_si128(sorted)),
          _mm256_cvtph_ps(_mm256_extracti128_si256(sorted, 1))};
}

JMOE_INLINE Words PackBytes(const Ints* four) {
  const auto pair = [four](int i) {
    return _mm256_packs_epi32(BitCast<__m256i>(four[i]), BitCast<__m256i>(four[i + 1]));
  };
  const Ints order = {0, 4, 1, 5, 2, 6, 3, 7};
  const __m256i interleaved = _mm256_packs_epi16(pair(0), pair(2));
  return BitCast<Words>(_mm256_permutevar8x32_epi32(interleaved, BitCast<__m256i>(order)));
}

// Combines the lanes in three halving steps.
template <class Combine>
JMOE_INLINE int32_t Reduce(Ints ints, Combine combine) {
  const auto all = BitCast<__m256i>(ints);
  __m128i part = combine(_mm256_castsi256_si128(all), _mm256_extracti128_si256(all, 1));
  part = combine(part, _mm_shuffle_epi32(part, 0x4E));
  return _mm_cvtsi128_si32(combine(part, _mm_shuffle_epi32(part, 0xB1)));
}

JMOE_INLINE int32_t LargestLane(Ints ints) {
  return Reduce(ints, [](__m128i a, __m128i b) { return _mm_max_epi32(a, b); });
}

JMOE_INLINE int32_t SumOfLanes(Ints ints) {
  return Reduce(ints, [](__m128i a, __m128i b) { return _mm_add_epi32(a, b); });
}

JMOE_INLINE Ints AddDots(Ints sums, Words codes, int32_t digits) {
  const __m256i pairs = _mm256_maddubs_epi16(BitCast<__m256i>(codes), _mm256_set1_epi32(digits));
  // NOLINTNEXTLINE(misc-const-correctness): the assembly writes it.
  __m256i total = _mm256_add_epi16(BitCast<__m256i>(sums), pairs);
  asm("" : "+x"(total));  // Or GCC takes all the products first, and runs out of registers.
  return BitCast<Ints>(total);
}

JMOE_INLINE Ints JoinDigits(Ints high, Ints low) {
  const auto widen = [](Ints sums, int16_t factor) {
    return BitCast<Ints>(_mm256_madd_epi16(BitCast<__m256i>(sums), _mm256_set1_epi16(factor)));
  };
  return widen(high, 1 << kLowDigitBits) + widen(low, 1);
}

}  // namespace
}  // namespace jmoe
