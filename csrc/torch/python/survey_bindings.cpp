// What torch_ipcrc/_ps.py asks of other processes.
#include "ipc/transport/survey.h"
#include "torch/python/bindings.h"

namespace ipcrc {
namespace {

py::object to_python(const Report& report) {
  py::list rows;
  for (const UsageSummary::Row& row : report.rows) {
    if (row.kind == UsageSummary::Kind::kNothing) continue;
    rows.append(py::make_tuple(static_cast<uint32_t>(row.kind), row.device_index,
                               format_uuid(row.device), row.pid, row.count, row.bytes,
                               row.limbo_bytes, to_seconds(Duration(row.oldest_ns))));
  }
  return py::make_tuple(report.pid, py::bytes(report.command.data(), report.command.size()), rows,
                        report.rows_left_out);
}

}  // namespace

void bind_survey(py::module_& module) {
  module.def("survey", [](const std::string& folder, double timeout) {
    const std::vector<Surveyed> all = [&] {
      const GilRelease release;
      return survey(Rendezvous(folder), from_seconds(timeout));
    }();
    py::list processes;
    for (const Surveyed& one : all) {
      processes.append(py::make_tuple(one.name, one.pid,
                                      one.report ? to_python(*one.report) : py::none(), one.fault));
    }
    return processes;
  });

  module.def(
      "revoke_in",
      [](const std::string& folder, uint64_t name, int64_t pid, double age, double timeout) {
        return revoke_in(Rendezvous(folder), {name, 0, pid}, from_seconds(age),
                         from_seconds(timeout));
      },
      WithoutGil());
  module.def("format_size", &format_size);
}

}  // namespace ipcrc
