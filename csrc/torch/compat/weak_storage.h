// A weak reference to a storage as a bare pointer, for the layers that know nothing of PyTorch.
#pragma once

#include <c10/core/Storage.h>

namespace ipcrc {

inline void* make_weak_storage(const c10::Storage& storage) {
  return c10::raw::intrusive_ptr::make_weak(storage.unsafeGetStorageImpl());
}

// Empty if the storage has been destroyed.
inline c10::Storage lock_weak_storage(void* weak) {
  return c10::Storage(c10::intrusive_ptr<c10::StorageImpl>::reclaim(
      c10::raw::weak_intrusive_ptr::lock(static_cast<c10::StorageImpl*>(weak))));
}

inline void drop_weak_storage(void* weak) {
  c10::raw::weak_intrusive_ptr::decref(static_cast<c10::StorageImpl*>(weak));
}

}  // namespace ipcrc
