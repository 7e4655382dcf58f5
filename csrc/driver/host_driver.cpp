#include "driver/host_driver.h"

#include <sys/mman.h>
#include <sys/sysinfo.h>
#include <unistd.h>

#include <stdexcept>

#include "os/shared_memory.h"

namespace ipcrc {
namespace {

constexpr int kReserveFlags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

Driver::Handle handle_for(Descriptor file) {
  return reinterpret_cast<Driver::Handle>(new Descriptor(std::move(file)));
}

Descriptor* file_of(Driver::Handle handle) {
  return reinterpret_cast<Descriptor*>(handle);
}

}  // namespace

Capacity HostDriver::capacity() {
  struct sysinfo info;
  checked(::sysinfo(&info), "read the size of memory");
  return {(info.freeram + info.freeswap) * info.mem_unit,
          (info.totalram + info.totalswap) * info.mem_unit};
}

std::optional<Address> HostDriver::reserve(size_t size, size_t alignment) {
  void* padded = ::mmap(nullptr, size + alignment, PROT_NONE, kReserveFlags, -1, 0);
  if (padded == MAP_FAILED) return std::nullopt;
  const Address first = address_of(padded);
  const Address start = round_up(first, alignment);
  if (start != first) ::munmap(padded, start - first);
  ::munmap(pointer_at(start + size), first + alignment - start);
  return start;
}

std::optional<Driver::Handle> HostDriver::create(size_t size) {
  return handle_for(create_memory_file("ipcrc-extent", size));
}

Descriptor HostDriver::export_handle(Handle handle) {
  return Descriptor::duplicate(file_of(handle)->get());
}

Driver::Handle HostDriver::import_handle(const Descriptor& file) {
  return handle_for(Descriptor::duplicate(file.get()));
}

void HostDriver::map(Range range, Handle handle) {
  const Descriptor& file = *file_of(handle);
  if (!is_memory_file(file, range.size)) {
    throw std::runtime_error("an extent can only be mapped whole");
  }
  if (::mmap(pointer_at(range.start), range.size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED,
             file.get(), 0) == MAP_FAILED) {
    throw_errno("map an extent");
  }
}

void HostDriver::unreserve(Range range) noexcept {
  ::munmap(pointer_at(range.start), range.size);
}

void HostDriver::release(Handle handle) noexcept {
  delete file_of(handle);
}

void HostDriver::unmap(Range range) noexcept {
  // Mapping over it keeps the addresses reserved.
  ::mmap(pointer_at(range.start), range.size, PROT_NONE, kReserveFlags | MAP_FIXED, -1, 0);
}

void HostDriver::discard(Range range) noexcept {
  const auto page = static_cast<size_t>(::getpagesize());
  const Address start = round_up(range.start, page), end = range.end() / page * page;
  if (start < end) ::madvise(pointer_at(start), end - start, MADV_REMOVE);
}

}  // namespace ipcrc
