#include "os/units.h"

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <ctime>
#include <iterator>

namespace ipcrc {

Duration coarse_time() {
  timespec time{};
  ::clock_gettime(CLOCK_MONOTONIC_COARSE, &time);
  return std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
}

Duration from_seconds(double seconds) {
  const std::chrono::duration<double> capped(std::clamp(seconds, 0.0, 1e9));
  return std::chrono::duration_cast<Duration>(capped);
}

double to_seconds(Duration duration) {
  return std::chrono::duration<double>(duration).count();
}

std::string format_size(size_t bytes) {
  static constexpr const char* kUnits[] = {"B", "KiB", "MiB", "GiB", "TiB"};
  auto value = static_cast<double>(bytes);
  size_t unit = 0;
  for (; value >= 1024 && unit + 1 < std::size(kUnits); ++unit) value /= 1024;
  char text[48];
  std::snprintf(text, sizeof(text), "%.*f %s", value == std::floor(value) ? 0 : 2, value,
                kUnits[unit]);
  return text;
}

}  // namespace ipcrc
