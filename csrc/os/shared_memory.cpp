#include "os/shared_memory.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <stdexcept>

namespace ipcrc {

namespace {

Descriptor create_sealed_file(const char* name, size_t size, int seals) {
  Descriptor file(
      checked(::memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING), "create a memory file"));
  checked(::ftruncate(file.get(), static_cast<off_t>(size)), "size a memory file");
  checked(::fcntl(file.get(), F_ADD_SEALS, seals), "seal a memory file");
  return file;
}

}  // namespace

Descriptor create_memory_file(const char* name, size_t size) {
  return create_sealed_file(name, size, F_SEAL_SHRINK | F_SEAL_GROW);
}

Descriptor create_growing_file(const char* name, size_t size) {
  return create_sealed_file(name, size, F_SEAL_SHRINK | F_SEAL_SEAL);
}

bool is_memory_file(const Descriptor& file, size_t size) {
  const int seals = ::fcntl(file.get(), F_GET_SEALS);
  struct stat status;
  if (seals < 0 || (seals & F_SEAL_SHRINK) == 0 || ::fstat(file.get(), &status) != 0) return false;
  const auto actual = static_cast<size_t>(status.st_size);
  return (seals & F_SEAL_GROW) != 0 ? actual == size : actual >= size;
}

SharedMemory::SharedMemory(const Descriptor& file, size_t size, Access access) : size_(size) {
  if (!is_memory_file(file, size)) {
    throw std::runtime_error(
        "a peer's shared records have another layout. Run the same version of torch_ipcrc in "
        "every process.");
  }
  const int protection = access == Access::kRead ? PROT_READ : PROT_READ | PROT_WRITE;
  data_ = ::mmap(nullptr, size, protection, MAP_SHARED | MAP_NORESERVE, file.get(), 0);
  if (data_ == MAP_FAILED) throw_errno("map a memory file");
  ::madvise(data_, size, MADV_DONTFORK);
  // These files are large and sparse, and a core dump would fill them in.
  ::madvise(data_, size, MADV_DONTDUMP);
}

SharedMemory::~SharedMemory() {
  ::munmap(data_, size_);
}

}  // namespace ipcrc
