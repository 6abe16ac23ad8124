// A call of any function of the driver, as x86-64 passes its arguments.
#ifndef CKPTD_CLIENT_PRELOAD_CALL_H_
#define CKPTD_CLIENT_PRELOAD_CALL_H_

#include <cuda.h>

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <type_traits>
#include <utility>

namespace ckptd::preload {

// More than any function has on the stack. What lies beyond its own is only read.
struct StackWords {
  std::array<uint64_t, 16> words;
};

struct Call {
  using Function = CUresult(uint64_t, uint64_t, uint64_t, uint64_t, uint64_t, uint64_t, double,
                            double, double, StackWords);

  CUresult Proceed() const {
    return real(words[0], words[1], words[2], words[3], words[4], words[5], floats[0], floats[1],
                floats[2], stack);
  }

  template <typename T>
  T Argument(size_t index) const {
    if constexpr (std::is_pointer_v<T>) {
      return std::bit_cast<T>(words[index]);
    } else if constexpr (std::is_enum_v<T>) {
      return static_cast<T>(static_cast<uint32_t>(words[index]));
    } else {
      return static_cast<T>(words[index]);
    }
  }

  Function* real;
  std::array<uint64_t, 6> words;
  std::array<double, 3> floats;
  const StackWords& stack;
};

// Calls a hook with as many of the call's first arguments as it takes.
template <typename... Arguments>
CUresult CallHook(CUresult (*hook)(Call&, Arguments...), Call& call) {
  return [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
    return hook(call, call.Argument<Arguments>(kIndex)...);
  }(std::index_sequence_for<Arguments...>());
}

}  // namespace ckptd::preload

#define RETURN_IF_CUDA_FAILS(call)                                              \
  do {                                                                          \
    if (const CUresult result_of_call = (call); result_of_call != CUDA_SUCCESS) \
      return result_of_call;                                                    \
  } while (false)

#endif  // CKPTD_CLIENT_PRELOAD_CALL_H_
