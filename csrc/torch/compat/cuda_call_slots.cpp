#include "torch/compat/cuda_call_slots.h"

#include <dlfcn.h>
#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <map>
#include <memory>
#include <span>

#include "os/units.h"

namespace ipcrc {
namespace {

// `is_wanted` is given each callee's symbol and name.
void** find_slot(const link_map& library, auto is_wanted) {
  // The dynamic linker has turned the offsets among these into addresses.
  std::map<Elf64_Sxword, Address> tags;
  for (const Elf64_Dyn* entry = library.l_ld; entry->d_tag != DT_NULL; ++entry) {
    tags[entry->d_tag] = entry->d_un.d_ptr;
  }
  if (tags[DT_PLTREL] != DT_RELA || tags[DT_JMPREL] < library.l_addr) return nullptr;

  const auto* symbols = static_cast<const Elf64_Sym*>(pointer_at(tags[DT_SYMTAB]));
  const auto* names = static_cast<const char*>(pointer_at(tags[DT_STRTAB]));
  const std::span calls(static_cast<const Elf64_Rela*>(pointer_at(tags[DT_JMPREL])),
                        tags[DT_PLTRELSZ] / sizeof(Elf64_Rela));
  for (const Elf64_Rela& call : calls) {
    const Elf64_Sym& callee = symbols[ELF64_R_SYM(call.r_info)];
    if (is_wanted(callee, names + callee.st_name)) {
      return static_cast<void**>(pointer_at(library.l_addr + call.r_offset));
    }
  }
  return nullptr;
}

}  // namespace

void** call_slot_of(void* function) {
  Dl_info info;
  link_map* library = nullptr;
  if (::dladdr1(function, &info, reinterpret_cast<void**>(&library), RTLD_DL_LINKMAP) == 0) {
    return nullptr;
  }
  return find_slot(*library, [&](const Elf64_Sym& callee, const char*) {
    return library->l_addr + callee.st_value == address_of(function);
  });
}

void** call_slot_in(const char* library, const char* symbol) {
  const std::unique_ptr<void, int (*)(void*)> handle(::dlopen(library, RTLD_LAZY | RTLD_NOLOAD),
                                                     &::dlclose);
  link_map* loaded = nullptr;
  if (!handle || ::dlinfo(handle.get(), RTLD_DI_LINKMAP, &loaded) != 0) return nullptr;
  return find_slot(*loaded, [&](const Elf64_Sym& callee, const char* name) {
    return callee.st_shndx == SHN_UNDEF && std::strcmp(name, symbol) == 0;
  });
}

bool make_writable(void** slot) {
  const auto page = static_cast<size_t>(::getpagesize());
  const Address start = address_of(slot) - address_of(slot) % page;
  return ::mprotect(pointer_at(start), page, PROT_READ | PROT_WRITE) == 0;
}

}  // namespace ipcrc
