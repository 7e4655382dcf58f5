#include "ipc/wire/errors.h"

namespace ipcrc {

ShareError bad_message(const std::string& fault) {
  return {ShareError::Kind::kBadMessage,
          "this message " + fault +
              ". Pass it on unchanged, and run the same version of torch_ipcrc on both sides."};
}

}  // namespace ipcrc
