#include "kernels.h"

#include <cxxabi.h>

#include <cstdio>
#include <cstring>
#include <optional>
#include <span>

#include "copies.h"

namespace standin {
namespace {

constexpr double kCyclesPerSecond = 1.7e9;

// A type that can be filled in, and not added.
enum class Opaque16 : uint16_t {};

template <class T>
T argument(void** arguments, int index) {
  T value;
  std::memcpy(&value, arguments[index], sizeof(value));
  return value;
}

// torch.cuda._sleep(cycles).
Command spin(void** arguments) {
  const std::chrono::duration<double> time(argument<int64_t>(arguments, 0) / kCyclesPerSecond);
  return [time, began = std::optional<Clock::time_point>()]() mutable {
    if (!began) began = Clock::now();
    return Clock::now() - *began >= time;
  };
}

// On dense tensors, an elementwise kernel's arguments are a count, a functor, and the addresses of
// its output and inputs.
template <class T>
Command elementwise(const std::string& name, const std::string& type, void** arguments,
                    int device) {
  const auto has = [&](const std::string& functor) { return name.find(functor) != name.npos; };
  const size_t count = argument<int>(arguments, 0);
  const auto* tensors = static_cast<const CUdeviceptr*>(arguments[2]);
  if (has("::FillFunctor<" + type + ">")) {
    return [=, out = tensors[0], value = bytes_of(argument<T>(arguments, 1))] {
      return store(device, out, value, count), true;
    };
  }
  if constexpr (!std::is_same_v<T, Opaque16>) {
    const auto each = [&](auto function) {
      return [=, out = tensors[0], in = tensors[1]] {
        std::string bytes = load(device, in, count * sizeof(T));
        for (T& x : std::span(reinterpret_cast<T*>(bytes.data()), count)) x = function(x);
        return store(device, out, bytes), true;
      };
    };
    // The first has a number and its factor. The second has an empty struct and a number.
    const T* const fields = static_cast<const T*>(arguments[1]);
    if (has("::CUDAFunctorOnSelf_add<" + type + ">")) {
      return each([addend = fields[0] * fields[1]](T x) { return x + addend; });
    }
    if (has("::AUnaryFunctor<" + type + ",") && has("::MulFunctor<" + type + ">")) {
      return each([factor = fields[1]](T x) { return x * factor; });
    }
  }
  return nullptr;
}

}  // namespace

Command kernel_command(const char* mangled, void** arguments, int device) {
  // The name of a kernel with internal linkage has a prefix.
  const char* const start = std::strstr(mangled, "_ZN2at");
  const std::unique_ptr<char, void (*)(void*)> demangled(
      abi::__cxa_demangle(start ? start : mangled, nullptr, nullptr, nullptr), std::free);
  const std::string name = demangled ? demangled.get() : mangled;
  if (name.find("spin_kernel") != name.npos) return spin(arguments);
  const bool casts = name.find("WithCast") != name.npos;
  if (!casts && (name.find("::vectorized_elementwise_kernel<") != name.npos ||
                 name.find("::unrolled_elementwise_kernel<") != name.npos)) {
    for (const Command& command : {
             elementwise<uint8_t>(name, "bool", arguments, device),
             elementwise<uint8_t>(name, "unsigned char", arguments, device),
             elementwise<int8_t>(name, "signed char", arguments, device),
             elementwise<int16_t>(name, "short", arguments, device),
             elementwise<int32_t>(name, "int", arguments, device),
             elementwise<int64_t>(name, "long", arguments, device),
             elementwise<float>(name, "float", arguments, device),
             elementwise<double>(name, "double", arguments, device),
             elementwise<Opaque16>(name, "c10::Half", arguments, device),
             elementwise<Opaque16>(name, "c10::BFloat16", arguments, device),
         }) {
      if (command) return command;
    }
  }
  if (std::getenv("STANDIN_SHOW_SKIPPED")) {
    std::fprintf(stderr, "stand-in CUDA: skipped %.300s\n", name.c_str());
  }
  return [] { return true; };
}

}  // namespace standin
