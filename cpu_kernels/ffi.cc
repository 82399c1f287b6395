// What the library exports: XLA's handlers, and a few questions for jmoe/backends/cpu/library.py.
#include "xla/ffi/api/ffi.h"

#include <algorithm>
#include <exception>
#include <string>
#include <utility>

#include "call.h"
#include "projection.h"

namespace {

namespace ffi = xla::ffi;

jmoe::Array ArrayOf(const ffi::AnyBuffer& buffer) {
  return {buffer.untyped_data(), static_cast<int64_t>(buffer.size_bytes())};
}

template <void (*kOperation)(const jmoe::Call&, jmoe::Team)>
ffi::Error Handle(ffi::ThreadPool pool, std::string_view instruction_set,
                  ffi::Span<const int64_t> integers, ffi::Span<const float> reals,
                  ffi::RemainingArgs arrays, ffi::Result<ffi::AnyBuffer> result) {
  try {
    jmoe::Call call = {instruction_set,
                       {integers.begin(), integers.end()},
                       {reals.begin(), reals.end()},
                       {},
                       ArrayOf(*result)};
    for (size_t i = 0; i < arrays.size(); ++i) {
      call.arrays.push_back(ArrayOf(arrays.get<ffi::AnyBuffer>(i).value()));
    }
    const auto schedule = [&pool](std::function<void()> work) { pool.Schedule(std::move(work)); };
    kOperation(call, {std::max<int64_t>(pool.num_threads(), 1), schedule});
  } catch (const std::exception& error) {
    return ffi::Error::Internal(std::string("native-cpu: ") + error.what());
  }
  return ffi::Error::Success();
}

auto Binding() {
  return ffi::Ffi::Bind()
      .Ctx<ffi::ThreadPool>()
      .Attr<std::string_view>("instruction_set")
      .Attr<ffi::Span<const int64_t>>("integers")
      .Attr<ffi::Span<const float>>("reals")
      .RemainingArgs()
      .Ret<ffi::AnyBuffer>();
}

}  // namespace

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(jmoe_grouped_matmul, Handle<jmoe::CallGroupedMatmul>, Binding());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jmoe_run_experts, Handle<jmoe::CallRunExperts>, Binding());

// The name of this processor's instruction set of this rank, or null after the last.
extern "C" const char* jmoe_instruction_set(size_t rank) {
  const auto& sets = jmoe::InstructionSets();
  return rank < sets.size() ? sets[rank].name : nullptr;
}

extern "C" int64_t jmoe_take_peak_scratch_bytes() { return jmoe::Scratch::TakePeak(); }

#pragma GCC visibility pop
