#include "torch/compat/cuda_call_slots.h"

#include <dlfcn.h>
#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <map>
#include <span>

#include "os/units.h"

namespace ipcrc {

void** call_slot_of(void* function) {
  Dl_info info;
  link_map* library = nullptr;
  if (::dladdr1(function, &info, reinterpret_cast<void**>(&library), RTLD_DL_LINKMAP) == 0) {
    return nullptr;
  }
  // The dynamic linker has turned the offsets among these into addresses.
  std::map<Elf64_Sxword, Address> tags;
  for (const Elf64_Dyn* entry = library->l_ld; entry->d_tag != DT_NULL; ++entry) {
    tags[entry->d_tag] = entry->d_un.d_ptr;
  }
  if (tags[DT_PLTREL] != DT_RELA || tags[DT_JMPREL] < library->l_addr) return nullptr;

  const auto* symbols = static_cast<const Elf64_Sym*>(pointer_at(tags[DT_SYMTAB]));
  const std::span calls(static_cast<const Elf64_Rela*>(pointer_at(tags[DT_JMPREL])),
                        tags[DT_PLTRELSZ] / sizeof(Elf64_Rela));
  for (const Elf64_Rela& call : calls) {
    const Elf64_Sym& callee = symbols[ELF64_R_SYM(call.r_info)];
    if (library->l_addr + callee.st_value == address_of(function)) {
      return static_cast<void**>(pointer_at(library->l_addr + call.r_offset));
    }
  }
  return nullptr;
}

bool make_writable(void** slot) {
  const auto page = static_cast<size_t>(::getpagesize());
  const Address start = address_of(slot) - address_of(slot) % page;
  return ::mprotect(pointer_at(start), page, PROT_READ | PROT_WRITE) == 0;
}

}  // namespace ipcrc
