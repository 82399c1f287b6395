// One decoder for each element type, and one for scales and biases.
//
// A decoder reads kLanes adjacent cells, which hold kInputs inputs of kLanes columns. A code's
// value is (decoded - kZero) * kGain; a block's zero point, if there is one, replaces kZero.
#pragma once

#include <algorithm>

#include "matrix.h"
#include "simd/vectors.h"

namespace jmoe {
namespace {

template <Type kType>
struct Decoder {
  static constexpr Type kElement = kType;
  static constexpr int64_t kInputs = InputsPerCell(kType);
  static constexpr int kZero = 0;
  static constexpr float kGain = 1;
};

// A type that decodes to unsigned bytes. `Self::Plane(word, p)` gives every kPlanes-th input from
// p on, one in each byte. For 4 bits:
//
//     word      7777 6666 5555 4444 3333 2222 1111 0000
//     plane 0   ---- 6666 ---- 4444 ---- 2222 ---- 0000
//     plane 1   ---- 7777 ---- 5555 ---- 3333 ---- 1111
template <Type kType, class Self>
struct ByteDecoder : Decoder<kType> {
  static constexpr int64_t kPlanes = 8 / Bits(kType);

  static JMOE_INLINE Words Fields(Words word, int64_t plane) {
    return (word >> (plane * Bits(kType))) & (0x01010101U * ((1U << Bits(kType)) - 1));
  }

  static JMOE_INLINE void Decode(const std::byte* cells, Floats zero, Floats* values) {
    JMOE_UNROLL
    for (int64_t input = 0; input < 4 * kPlanes; ++input) {
      const Words plane = Self::Plane(Load<Words>(cells), input % kPlanes);
      values[input] = ToFloats(BitCast<Ints>((plane >> (input / kPlanes * 8)) & 255)) - zero;
    }
  }

 private:
  ByteDecoder() = default;
  friend Self;
};

template <Type kType>
struct Integer : ByteDecoder<kType, Integer<kType>> {
  static constexpr int kZero = 1 << (Bits(kType) - 1);
  static constexpr int kLargest = 2 * kZero - 1;

  static JMOE_INLINE Words Plane(Words word, int64_t plane) { return Integer::Fields(word, plane); }
};

// Twice an e2m1 value is an integer from -12 to 12.
struct E2m1 : ByteDecoder<Type::kE2m1, E2m1> {
  static constexpr int kZero = 12;
  static constexpr int kLargest = 24;
  static constexpr float kGain = 0.5;

  static JMOE_INLINE Words Plane(Words word, int64_t plane) {
    const Words values = Table({12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0});
    return Lookup(values, Fields(word, plane));
  }
};

// An e4m3 code in a float16's bits is 1/256 of its value, subnormals included:
//
//     high byte   s eeee mmm --------
//     float16     s 0eeee mmm0000000
struct E4m3 : Decoder<Type::kE4m3> {
  static constexpr float kGain = 256;

  static JMOE_INLINE FloatPair HighBytes(Words word) {
    return SplitHalves(BitCast<Words>(BitCast<Shorts>(word) >> 1) & 0xBF80BF80U);
  }

  static JMOE_INLINE void Decode(const std::byte* cells, Floats /*zero*/, Floats* values) {
    const auto word = Load<Words>(cells);
    const FloatPair even = HighBytes(word << 8);
    const FloatPair odd = HighBytes(word);
    values[0] = even.low;
    values[1] = odd.low;
    values[2] = even.high;
    values[3] = odd.high;
  }
};

// kLanes numbers that are stored one after another: plain weights, scales or biases.
template <Type kType>
JMOE_INLINE Floats LoadAs(const std::byte* from) {
  if constexpr (kType == Type::kBf16) {
    return BitCast<Floats>(WidenShorts(from) << 16);
  } else if constexpr (kType == Type::kF16) {
    return LoadHalves(from);
  } else if constexpr (kType == Type::kE4m3) {
    const HalfShorts halves =
        (WidenSignedBytes(from) * int16_t{128}) & int16_t{~0x4000};  // As in `E4m3`
    return LoadHalves(&halves) * E4m3::kGain;
  } else if constexpr (kType == Type::kE8m0) {
    return BitCast<Floats>(WidenBytes(from) << 23);  // 2^-127 is subnormal, and so counts as zero.
  } else if constexpr (kType == Type::kInt8) {
    return ToFloats(BitCast<Ints>(WidenBytes(from)));  // Unsigned, as zero points are.
  } else {
    return Load<Floats>(from);
  }
}

template <Type kType>
struct Plain : Decoder<kType> {
  static JMOE_INLINE void Decode(const std::byte* cells, Floats /*zero*/, Floats* values) {
    values[0] = LoadAs<kType>(cells);
  }
};

template <Type kType>
void DecodeNumbersAs(const std::byte* from, int64_t count, float gain, float* to) {
  constexpr int64_t kBytes = Bits(kType) / 8;
  int64_t done = 0;
  for (; done + kLanes <= count; done += kLanes) {
    Store(to + done, LoadAs<kType>(from + done * kBytes) * gain);
  }
  if (done < count) {
    std::byte rest[kLanes * kBytes] = {};
    std::memcpy(rest, from + done * kBytes, (count - done) * kBytes);
    Store(to + done, LoadAs<kType>(rest) * gain);
  }
}

// to[i] = from[i] * gain for i < count. It writes whole vectors.
inline void DecodeNumbers(Type type, const std::byte* from, int64_t count, float gain, float* to) {
  switch (type) {
    case Type::kBf16:
      DecodeNumbersAs<Type::kBf16>(from, count, gain, to);
      break;
    case Type::kF16:
      DecodeNumbersAs<Type::kF16>(from, count, gain, to);
      break;
    case Type::kE4m3:
      DecodeNumbersAs<Type::kE4m3>(from, count, gain, to);
      break;
    case Type::kE8m0:
      DecodeNumbersAs<Type::kE8m0>(from, count, gain, to);
      break;
    case Type::kInt8:
      DecodeNumbersAs<Type::kInt8>(from, count, gain, to);
      break;
    default:
      DecodeNumbersAs<Type::kF32>(from, count, gain, to);
      break;
  }
}

}  // namespace
}  // namespace jmoe
