// The kernels as a program without XLA, for sanitizers and emulators. standalone.py talks to it.
//
// Every field of a request is a 64-bit size and then that many bytes. A reply is one such field:
// the result, or else nothing and then a field with the error.
#include <cstring>
#include <iostream>
#include <string>
#include <thread>
#include <vector>

#include "call.h"

namespace {

// Each field is an allocation of exactly its size, so that a sanitizer sees any overrun.
template <class T>
std::vector<T> Read() {
  int64_t bytes = 0;
  std::cin.read(reinterpret_cast<char*>(&bytes), sizeof(bytes));
  std::vector<T> field(bytes / sizeof(T));
  std::cin.read(reinterpret_cast<char*>(field.data()), bytes);
  return field;
}

void Write(const void* data, int64_t bytes) {
  std::cout.write(reinterpret_cast<const char*>(&bytes), sizeof(bytes));
  std::cout.write(static_cast<const char*>(data), bytes).flush();
}

void Serve(const std::string& operation, const char* instruction_set) {
  const std::vector<int64_t> sizes = Read<int64_t>();  // The arrays, and the floats of the result
  jmoe::Call call = {instruction_set, Read<int64_t>(), Read<float>(), {}, {}};
  std::vector<std::vector<char>> arrays(sizes[0]);
  for (std::vector<char>& array : arrays) {
    array = Read<char>();
    call.arrays.push_back({array.data(), static_cast<int64_t>(array.size())});
  }
  std::vector<float> result(sizes[1], 12345);
  call.result = {result.data(), sizes[1] * 4};
  std::vector<std::thread> threads;
  const jmoe::Team team = {3, [&](std::function<void()> work) { threads.emplace_back(work); }};
  try {
    (operation == "jmoe_run_experts" ? jmoe::CallRunExperts : jmoe::CallGroupedMatmul)(call, team);
    Write(result.data(), call.result.bytes);
  } catch (const std::exception& error) {
    Write("", 0);
    Write(error.what(), static_cast<int64_t>(std::strlen(error.what())));
  }
  for (std::thread& thread : threads) thread.join();
}

}  // namespace

// NOLINTNEXTLINE(misc-const-correctness): the standard fixes this signature.
int main(int /*count*/, char** arguments) {
  for (std::vector<char> name = Read<char>(); !name.empty(); name = Read<char>()) {
    Serve({name.begin(), name.end()}, arguments[1]);
  }
}
