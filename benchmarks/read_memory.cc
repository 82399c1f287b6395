// Reads memory as fast as plain loads can, for the bandwidth that benchmarks/cpu.py compares with.
#include <cstdint>

using Line = uint64_t __attribute__((vector_size(64), aligned(8)));

// A core fetches more at once from several places, so this walks `streams` parts side by side.
extern "C" uint64_t read_memory(const Line* lines, int64_t count, int64_t streams) {
  const int64_t part = count / streams - 3;  // Not a power of two, which would share cache sets.
  Line sum = {};
  for (int64_t line = 0; line < part; ++line) {
    for (int64_t stream = 0; stream < streams; ++stream) sum += lines[stream * part + line];
  }
  return sum[0] + sum[1] + sum[2] + sum[3] + sum[4] + sum[5] + sum[6] + sum[7];
}
