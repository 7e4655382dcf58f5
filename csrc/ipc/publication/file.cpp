#include "ipc/publication/file.h"

#include <unistd.h>

#include "ipc/wire/ticket.h"

namespace ipcrc {

PublicationFile::PublicationFile(std::string_view name, std::string_view ticket, size_t nbytes,
                                 bool is_on_gpu)
    : locks_(create_growing_file("ipcrc-publication", kBytes)) {
  auto at = static_cast<off_t>(kBytes);
  for (std::string_view rest : {name, ticket}) {
    while (!rest.empty()) {
      const ssize_t count = ::pwrite(locks_.file().get(), rest.data(), rest.size(), at);
      if (count < 0) throw_errno("write a publication's ticket");
      rest.remove_prefix(count);
      at += count;
    }
  }
  Records& fresh = records();
  fresh.id = Peer::random().name;
  fresh.nbytes = nbytes;
  fresh.name_size = name.size();
  fresh.ticket_size = ticket.size();
  fresh.is_on_gpu = is_on_gpu;
}

Descriptor PublicationFile::for_peer() const {
  Descriptor file = reopen(locks_.file());
  if (!file) throw_errno("open a publication's file through /proc");
  return file;
}

std::string PublicationFile::read(size_t offset, size_t size) const {
  require_in_range(offset <= Ticket::kLargest && size <= Ticket::kLargest);
  std::string bytes(size, 0);
  const ssize_t count =
      ::pread(locks_.file().get(), bytes.data(), size, static_cast<off_t>(kBytes + offset));
  if (count != std::ssize(bytes)) throw bad_message("is cut short");
  return bytes;
}

std::span<PublicationFile::Seat> PublicationFile::seats() const {
  return {records().seats, std::min<size_t>(records().seats_used.load(), kSeats)};
}

std::vector<int64_t> PublicationFile::pids() const {
  std::set<int64_t> pids;
  for (size_t index = 0; const Seat& seat : seats()) {
    if (locks_.find_other({index++, 1}) && seat.name.load() != 0 && seat.is_open.load() != 0)
      pids.insert(seat.identity.pid);
  }
  return {pids.begin(), pids.end()};
}

}  // namespace ipcrc
