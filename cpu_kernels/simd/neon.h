// Arm NEON with the dot-product extension. vectors.h says what each name is for.
#pragma once

#include <arm_neon.h>

namespace jmoe {
namespace {

constexpr int64_t kVectors = 2;
constexpr int64_t kIntegerRows = 2;
constexpr int64_t kFloatRows = 4;
constexpr bool kSumsAreWide = true;
constexpr int kLargestCode = 127;  // The dot product takes codes as signed.
constexpr int kLargestDigit = 127;
constexpr int kLowDigitBits = 8;

JMOE_INLINE Words WidenBytes(const void* from) {
  return vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(Load<uint32_t>(from)))));
}

JMOE_INLINE Words WidenShorts(const void* from) { return vmovl_u16(Load<uint16x4_t>(from)); }

JMOE_INLINE HalfShorts WidenSignedBytes(const void* from) {
  return BitCast<HalfShorts>(vget_low_s16(vmovl_s8(vcreate_s8(Load<uint32_t>(from)))));
}

JMOE_INLINE Floats LoadHalves(const void* from) { return vcvt_f32_f16(Load<float16x4_t>(from)); }

JMOE_INLINE FloatPair SplitHalves(Words halves) {
  return {vcvt_f32_f16(vreinterpret_f16_u16(vmovn_u32(halves))),
          vcvt_f32_f16(vreinterpret_f16_u16(vshrn_n_u32(halves, 16)))};
}

JMOE_INLINE Words Lookup(Words table, Words indices) {
  return BitCast<Words>(vqtbl1q_u8(BitCast<uint8x16_t>(table), BitCast<uint8x16_t>(indices)));
}

JMOE_INLINE Words PackBytes(const Ints* four) {
  const auto pair = [four](int i) {
    return vmovn_s16(vmovn_high_s32(vmovn_s32(four[i]), four[i + 1]));
  };
  return BitCast<Words>(vcombine_s8(pair(0), pair(2)));
}

JMOE_INLINE int32_t LargestLane(Ints ints) { return vmaxvq_s32(ints); }

JMOE_INLINE int32_t SumOfLanes(Ints ints) { return vaddvq_s32(ints); }

JMOE_INLINE Ints AddDots(Ints sums, Words codes, int32_t digits) {
  return vdotq_s32(sums, BitCast<int8x16_t>(codes), BitCast<int8x16_t>(Splat<Ints>(digits)));
}

JMOE_INLINE Ints JoinDigits(Ints high, Ints low) {
  return vmlaq_n_s32(low, high, 1 << kLowDigitBits);
}

}  // namespace
}  // namespace jmoe
