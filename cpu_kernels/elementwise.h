// What happens to rows between and after the matmuls: jmoe.Activation, and the weighted sum.
// NaN and infinity come out as they do from the same formulas in JAX.
#pragma once

#include <cmath>

#include "kernels.h"
#include "simd/vectors.h"

namespace jmoe {
namespace {

// Both keep NaN.
JMOE_INLINE Floats AtMost(Floats x, float limit) { return x > limit ? Splat<Floats>(limit) : x; }
JMOE_INLINE Floats AtLeast(Floats x, float limit) { return x < limit ? Splat<Floats>(limit) : x; }

// e^x = 2^n * e^r with |r| <= ln(2) / 2, where the series to r^6 is within 2e-7.
JMOE_INLINE Floats Exp(Floats x) {
  x = AtLeast(AtMost(x, 89), -88);  // There, 2^n has the bits of infinity and of zero.
  const Ints n = Nearest(x * 1.442695041F);
  // ln(2) in two parts, of which the first times n is exact.
  const Floats r = x - ToFloats(n) * 0.693359375F + ToFloats(n) * 2.12194440e-4F;
  auto series = Splat<Floats>(1.0F / 720);
  for (const float term : {1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F}) {
    series = series * r + term;
  }
  return series * BitCast<Floats>((BitCast<Words>(n) + 127) << 23);
}

// The normal distribution function, from formula 7.1.26 of Abramowitz and Stegun: within 1e-7.
JMOE_INLINE Floats NormalCdf(Floats x) {
  const Floats z = (x < 0 ? -x : x) * 0.707106781F;
  const Floats t = 1 / (1 + 0.3275911F * z);
  Floats series = {};
  for (const float term :
       {1.061405429F, -1.453152027F, 1.421413741F, -0.284496736F, 0.254829592F}) {
    series = (series + term) * t;
  }
  const Floats tail = 0.5F * series * Exp(-z * z);
  return x < 0 ? tail : 1 - tail;
}

JMOE_INLINE Floats Apply(const Activation& activation, Floats x) {
  switch (activation.function) {
    case Activation::Function::kSilu:
      return x / (1 + Exp(-activation.alpha * x));
    case Activation::Function::kGelu:
      return x * NormalCdf(x);
    case Activation::Function::kGeluTanh:  // (1 + tanh(u)) / 2 = 1 / (1 + e^(-2u))
      return x / (1 + Exp(-1.595769122F * (x + 0.044715F * x * x * x)));
    case Activation::Function::kRelu:
      return AtLeast(x, 0);
    case Activation::Function::kRelu2:
      return AtLeast(x, 0) * AtLeast(x, 0);
  }
  return x;
}

inline void Activate(const Activation& activation, const float* gate, float* up, int64_t n) {
  const auto activate = [&](int64_t first, int64_t count) JMOE_LAMBDA {
    Floats gates = {};
    Floats ups = {};
    std::memcpy(&ups, up + first, count * sizeof(float));
    if (gate) std::memcpy(&gates, gate + first, count * sizeof(float));
    Floats hidden = Apply(activation, gate ? AtMost(gates, activation.limit) : ups);
    if (gate) hidden *= AtLeast(AtMost(ups, activation.limit), -activation.limit) + activation.beta;
    std::memcpy(up + first, &hidden, count * sizeof(float));
  };
  int64_t done = 0;
  for (; done + kLanes <= n; done += kLanes) activate(done, kLanes);
  if (done < n) activate(done, n - done);
}

inline void AddWeighted(const float* row, float weight, float* sums, int64_t n) {
  int64_t i = 0;
  for (; i + kLanes <= n; i += kLanes) {
    Store(sums + i, Load<Floats>(sums + i) + Load<Floats>(row + i) * weight);
  }
  for (; i < n; ++i) sums[i] += row[i] * weight;
}

}  // namespace
}  // namespace jmoe
