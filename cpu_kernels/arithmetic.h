// Ways to add one step of inputs to the sums of a few columns, for every row of a panel.
//
// Each decodes the step's weights into registers once, and then streams the rows past them. So the
// same code serves one row, where memory is the limit, and many, where multiplying is. Each has:
//
//   kServesFewRows  whether it is chosen when experts have a row or two
//   kStep           the inputs of a step
//   Row             those inputs of one row, encoded
//   Encode          float x[kStep] -> Row; false if a Row cannot hold them
//   Add             sums[row, kVectors * kLanes columns] += Row * weights
#pragma once

#include <algorithm>
#include <type_traits>

#include "decoders.h"
#include "kernels.h"

namespace jmoe {
namespace {

// One step's weights, from some column on.
struct Weights {
  const std::byte* cells;
  int64_t stride;       // Bytes from one row of cells to the next
  const float* scales;  // For each column, times the decoder's gain
  const float* zeros;   // For each column, if the format has zero points

  template <class D>
  [[nodiscard]] JMOE_INLINE Weights From(int64_t column) const {
    return {cells + column * BytesPerCell(D::kElement), stride, scales + column,
            zeros ? zeros + column : nullptr};
  }

  template <class D>
  [[nodiscard]] JMOE_INLINE const std::byte* At(int64_t row, int64_t vector) const {
    return cells + row * stride + vector * kLanes * BytesPerCell(D::kElement);
  }
};

// Calls `add(count, first)` for rows [first, first + count), with a constant count: kMost, or 1.
// Several rows at once give the processor independent sums to work on.
template <int64_t kMost, class Add>
JMOE_INLINE void InRowGroups(int64_t rows, Add add) {
  int64_t first = 0;
  if constexpr (kMost > 1) {
    for (; first + kMost <= rows; first += kMost)
      add(std::integral_constant<int64_t, kMost>(), first);
  }
  for (; first < rows; ++first) add(std::integral_constant<int64_t, 1>(), first);
}

// Rounds a step's inputs to 15 or 16 bits of their largest, and splits them into two digits of a
// byte each. Two integer dot products then do the work of four float multiply-adds.
template <class D, int64_t kInputs, bool kHasZeros>
struct IntegerArithmetic {
  using Decoder = D;
  static constexpr bool kServesFewRows = true;
  static constexpr int64_t kStep = kInputs;
  static constexpr int64_t kDots = kStep / 4;
  static constexpr int kLargestInput = kLargestDigit << kLowDigitBits;
  static_assert(D::kLargest <= kLargestCode && kDots <= 8);

  struct Row {
    int32_t digits[2 * kDots];  // The high ones, then the low, in the order of the decoder's planes
    int32_t offset;  // Minus the sum of the inputs, times the zero if all columns have the same
    float unit;
  };

  static JMOE_INLINE bool Encode(const float* x, Row& row) {
    // Magnitudes order as their bits do, with infinity and NaN last.
    Ints largest = {};
    JMOE_UNROLL
    for (int64_t i = 0; i < kStep; i += kLanes) {
      const Ints magnitude = Load<Ints>(x + i) & 0x7FFFFFFF;
      largest = magnitude > largest ? magnitude : largest;
    }
    const auto peak = BitCast<float>(LargestLane(largest));
    const bool is_ordinary = peak >= 0x1p-100F && peak <= 0x1p100F;
    if (!is_ordinary) {
      row = {};
      return peak == 0;
    }
    constexpr int64_t kParts = kStep / kLanes;
    Ints digits[RoundUp(2 * kParts, 4)] = {};
    Ints sum = {};
    JMOE_UNROLL
    for (int64_t i = 0; i < kParts; ++i) {
      const Ints rounded = Nearest(Load<Floats>(x + i * kLanes) * (kLargestInput / peak));
      digits[i] = (rounded + (1 << (kLowDigitBits - 1))) >> kLowDigitBits;
      digits[kParts + i] = rounded - digits[i] * (1 << kLowDigitBits);
      sum += rounded;
    }
    JMOE_UNROLL
    for (int64_t i = 0; i < 2 * kParts; i += 4) {
      const Words bytes = Lookup(PackBytes(digits + i), PlaneOrder());
      std::memcpy(row.digits + i * kLanes / 4, &bytes, std::min(sizeof(bytes), sizeof(row.digits)));
    }
    row.offset = -SumOfLanes(sum) * (kHasZeros ? 1 : D::kZero);
    row.unit = peak * (1.0F / kLargestInput);
    return true;
  }

  static JMOE_INLINE void Add(const Weights& weights, const Row* x, int64_t rows, float* sums) {
    Words codes[kVectors][kDots];
    Floats scales[kVectors];
    Ints zeros[kVectors];
    JMOE_UNROLL
    for (int64_t v = 0; v < kVectors; ++v) {
      JMOE_UNROLL
      for (int64_t dot = 0; dot < kDots; ++dot) {
        codes[v][dot] = D::Plane(Load<Words>(weights.At<D>(dot / D::kPlanes, v)), dot % D::kPlanes);
      }
      scales[v] = Load<Floats>(weights.scales + v * kLanes);
      zeros[v] = kHasZeros ? Nearest(Load<Floats>(weights.zeros + v * kLanes)) : Splat<Ints>(1);
    }
    InRowGroups<kIntegerRows>(rows, [&](auto count, int64_t first) JMOE_LAMBDA {
      constexpr int64_t kRows = decltype(count)::value;
      Ints high[kRows][kVectors] = {};
      Ints low[kRows][kVectors];
      JMOE_UNROLL
      for (int64_t r = 0; r < kRows; ++r) {
        JMOE_UNROLL
        for (int64_t v = 0; v < kVectors; ++v) {
          low[r][v] = kSumsAreWide ? x[first + r].offset * zeros[v] : Ints{};
        }
      }
      JMOE_UNROLL
      for (int64_t dot = 0; dot < kDots; ++dot) {
        JMOE_UNROLL
        for (int64_t r = 0; r < kRows; ++r) {
          const int32_t* digits = x[first + r].digits;
          JMOE_UNROLL
          for (int64_t v = 0; v < kVectors; ++v) {
            high[r][v] = AddDots(high[r][v], codes[v][dot], digits[dot]);
            low[r][v] = AddDots(low[r][v], codes[v][dot], digits[kDots + dot]);
          }
        }
      }
      JMOE_UNROLL
      for (int64_t r = 0; r < kRows; ++r) {
        const Row& row = x[first + r];
        JMOE_UNROLL
        for (int64_t v = 0; v < kVectors; ++v) {
          Ints dots = JoinDigits(high[r][v], low[r][v]);
          if (!kSumsAreWide) dots += row.offset * zeros[v];
          float* sum = sums + (first + r) * kStrip + v * kLanes;
          Store(sum, Load<Floats>(sum) + ToFloats(dots) * row.unit * scales[v]);
        }
      }
    });
  }

 private:
  // Byte b of plane p of a word is that word's input b * kPlanes + p.
  static JMOE_INLINE Words PlaneOrder() {
    uint8_t order[16];
    JMOE_UNROLL
    for (int i = 0; i < 16; ++i) {
      order[i] = i / D::kInputs * D::kInputs + i % 4 * D::kPlanes + i % D::kInputs / 4;
    }
    return Table(order);
  }
};

// A step's values, less their zero, for vector `v` of the columns.
template <class D, int64_t kStep>
JMOE_INLINE void DecodeStep(const Weights& weights, int64_t v, Floats (&values)[kStep]) {
  const Floats zero = D::kZero != 0 && weights.zeros ? Load<Floats>(weights.zeros + v * kLanes)
                                                     : Splat<Floats>(float{D::kZero});
  JMOE_UNROLL
  for (int64_t row = 0; row < kStep / D::kInputs; ++row) {
    D::Decode(weights.At<D>(row, v), zero, values + row * D::kInputs);
  }
}

template <class D>
JMOE_INLINE Floats ScalesOf(const Weights& weights, int64_t v) {
  return IsQuantized(D::kElement) ? Load<Floats>(weights.scales + v * kLanes) : Splat<Floats>(1.0F);
}

// Float32 throughout. With many rows it is cheaper to scale the weights, and with few the sums.
template <class D, bool kManyRows>
struct FloatArithmetic {
  using Decoder = D;
  static constexpr bool kServesFewRows = !kManyRows;
  static constexpr int64_t kStep = std::max<int64_t>(8, D::kInputs);

  struct Row {
    float inputs[kStep];
  };

  static JMOE_INLINE bool Encode(const float* x, Row& row) {
    std::memcpy(row.inputs, x, sizeof(row));
    return true;
  }

  static JMOE_INLINE void Add(const Weights& weights, const Row* x, int64_t rows, float* sums) {
    Floats values[kVectors][kStep];
    Floats scales[kVectors];
    JMOE_UNROLL
    for (int64_t v = 0; v < kVectors; ++v) {
      DecodeStep<D>(weights, v, values[v]);
      scales[v] = ScalesOf<D>(weights, v);
      if constexpr (kManyRows) {
        JMOE_UNROLL
        for (Floats& value : values[v]) value *= scales[v];
      }
    }
    InRowGroups<kManyRows ? kFloatRows : 1>(rows, [&](auto count, int64_t first) JMOE_LAMBDA {
      constexpr int64_t kRows = decltype(count)::value;
      const auto sum = [&](int64_t r, int64_t v) {
        return sums + (first + r) * kStrip + v * kLanes;
      };
      Floats dots[kRows][kVectors];
      JMOE_UNROLL
      for (int64_t i = 0; i < kStep; ++i) {
        JMOE_UNROLL
        for (int64_t r = 0; r < kRows; ++r) {
          JMOE_UNROLL
          for (int64_t v = 0; v < kVectors; ++v) {
            // Adding to -0 compiles to nothing.
            if (i == 0) dots[r][v] = kManyRows ? Load<Floats>(sum(r, v)) : Splat<Floats>(-0.0F);
            dots[r][v] += values[v][i] * x[first + r].inputs[i];
          }
        }
      }
      JMOE_UNROLL
      for (int64_t r = 0; r < kRows; ++r) {
        JMOE_UNROLL
        for (int64_t v = 0; v < kVectors; ++v) {
          Store(sum(r, v),
                kManyRows ? dots[r][v] : Load<Floats>(sum(r, v)) + dots[r][v] * scales[v]);
        }
      }
    });
  }
};

}  // namespace
}  // namespace jmoe
