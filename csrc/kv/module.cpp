// The table's Python module, which torch_ipcrc/kv/_library.py describes.
//
// It uses neither torch nor pybind11, so that it compiles in seconds. A call's locks are taken and
// released by __enter__ and __exit__, which Ctrl-C can't cut in two as it can Python code.
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <algorithm>
#include <array>
#include <stdexcept>
#include <system_error>
#include <tuple>

#include "kv/call.h"
#include "kv/open_files.h"
#include "os/interrupt.h"

namespace ipcrc::kv {
namespace {

// Python's error indicator is set.
struct PythonError {};

struct Table {
  Folder folder;
  // Null once the table is closed. Each call keeps its own reference.
  std::shared_ptr<Store> store = std::make_shared<Store>(folder);

  ~Table() { let_go(); }

  void let_go() {
    // See kv/open_files.h on why a child leaks.
    if (store && store->is_inherited()) std::construct_at(&store);
    store.reset();
  }
};

struct TableObject {
  PyObject ob_base;
  Table* table;
};

struct CallObject {
  PyObject ob_base;
  TableObject* owner;
  Range rows_to_write;
  // These are set between __enter__ and __exit__.
  Call* call;
  unsigned long thread;
  bool has_rows;
};

// The GIL guards these. The list is never destroyed, since daemon threads may outlive it otherwise.
std::vector<CallObject*>& calls_in_flight = *new std::vector<CallObject*>;
PyTypeObject* call_type = nullptr;
PyObject* explain_error = nullptr;

PyObject* raise_in_python(const std::exception_ptr& thrown) {
  try {
    std::rethrow_exception(thrown);
  } catch (const PythonError&) {
  } catch (const FileError& error) {
    PyObject* explained = PyObject_CallFunction(explain_error, "iys", error.code,
                                                error.path.c_str(), error.damage.c_str());
    if (explained == nullptr) return nullptr;
    PyErr_SetObject(PyExceptionInstance_Class(explained), explained);
    Py_DECREF(explained);
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::system_error& error) {
    errno = error.code().value();
    PyErr_SetFromErrno(PyExc_OSError);
  } catch (const std::out_of_range& error) {
    PyErr_SetString(PyExc_IndexError, error.what());
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

template <class Work>
std::exception_ptr attempt(Work work) {
  try {
    work();
    return nullptr;
  } catch (...) {
    return std::current_exception();
  }
}

// Returns None, or null with an error set. No destructor takes the GIL back, since Python ends a
// daemon thread there by unwinding it.
template <class Work>
PyObject* without_gil(Work work) {
  PyThreadState* const thread = PyEval_SaveThread();
  const std::exception_ptr error = attempt(work);
  PyEval_RestoreThread(thread);
  return error ? raise_in_python(error) : Py_NewRef(Py_None);
}

void run_signal_handlers() {
  const PyGILState_STATE state = PyGILState_Ensure();
  const int result = PyErr_CheckSignals();
  PyGILState_Release(state);
  if (result != 0) throw PythonError{};
}

void free_object(void* self) {
  PyTypeObject* type = Py_TYPE(static_cast<PyObject*>(self));
  type->tp_free(self);
  Py_DECREF(type);
}

template <class Predicate>
bool any_call(Predicate predicate) {
  return std::ranges::any_of(calls_in_flight, [&](const CallObject* other) {
    return !other->call->store().is_inherited() && predicate(*other);
  });
}

bool have_same_folder(const CallObject& a, const CallObject& b) {
  return a.owner->table->folder.identity == b.owner->table->folder.identity;
}

bool write_same_rows(const CallObject& a, const CallObject& b) {
  return have_same_folder(a, b) && overlap(a.rows_to_write, b.rows_to_write).size > 0;
}

void end_call(CallObject* self) {
  std::erase(calls_in_flight, self);
  Call* call = std::exchange(self->call, nullptr);
  if (call != nullptr && !call->store().is_inherited()) delete call;
}

// False if the rows to write are still to be waited for.
bool begin_call(CallObject* self) {
  Table& table = *self->owner->table;
  if (self->call != nullptr) throw std::logic_error("this call has begun already.");
  if (!table.store) throw FileError{EBADF, table.folder.path};
  if (table.store->is_inherited()) {
    auto own = std::make_shared<Store>(table.folder);
    table.let_go();
    table.store = std::move(own);
  }
  self->thread = PyThread_get_thread_ident();
  self->has_rows = false;
  const bool would_wait_for_itself = any_call([&](const CallObject& other) {
    return other.thread == self->thread && write_same_rows(other, *self);
  });
  if (would_wait_for_itself) {
    throw std::logic_error(
        "a signal handler or a progress function can't write to the rows that the call around "
        "it is writing. Write them once that call has ended.");
  }
  // Those who wait may be waiting for the write around this one.
  const bool jumps_the_queue = any_call([&](const CallObject& other) {
    return other.thread == self->thread && other.rows_to_write.size > 0;
  });
  self->call = new Call(table.store);
  Locks& locks = self->call->locks();
  for (const CallObject* other : calls_in_flight) {
    if (jumps_the_queue || other->has_rows || other->call->store().is_inherited()) continue;
    if (write_same_rows(*other, *self)) locks.queue_behind(other->call->locks());
  }
  const bool has_rows = locks.try_lock_rows(self->rows_to_write);
  calls_in_flight.push_back(self);
  return has_rows;
}

PyObject* call_enter(CallObject* self, PyObject*) {
  bool has_rows = false;
  std::exception_ptr error = attempt([&] { has_rows = begin_call(self); });
  if (!error && !has_rows) {
    PyThreadState* const thread = PyEval_SaveThread();
    error = attempt([&] { self->call->locks().lock_rows(self->rows_to_write); });
    PyEval_RestoreThread(thread);
  }
  self->has_rows = !error;
  if (!error) return Py_NewRef(self);
  end_call(self);
  return raise_in_python(error);
}

PyObject* call_exit(CallObject* self, PyObject*) {
  end_call(self);
  Py_RETURN_NONE;
}

void call_dealloc(CallObject* self) {
  end_call(self);
  Py_DECREF(self->owner);
  free_object(self);
}

// The arguments of a call's methods are all numbers: addresses, rows and counts.
template <size_t kArguments, class Work>
PyObject* run_method(CallObject* self, PyObject* args, Work work) {
  std::array<size_t, kArguments> numbers;
  for (Py_ssize_t place = 0; size_t& number : numbers) {
    PyObject* argument = PyTuple_GetItem(args, place++);
    if (argument != nullptr) number = PyLong_AsSize_t(argument);
    if (PyErr_Occurred()) return nullptr;
  }
  return without_gil([&] {
    if (self->call == nullptr || self->call->store().is_inherited()) {
      throw std::logic_error("this call has ended, or began before the process forked. Repeat it.");
    }
    std::apply([&](auto... each) { work(*self->call, each...); }, numbers);
  });
}

std::byte* bytes_at(Address address, size_t count) {
  if (address == 0 && count > 0) {
    throw std::logic_error(
        "a KVTensor can't be used where new tensors have no memory, as under FakeTensorMode or "
        "torch.export. Look the rows up outside, and pass them in.");
  }
  return static_cast<std::byte*>(pointer_at(address));
}

std::span<const int64_t> ids_at(Address address, size_t count) {
  return {reinterpret_cast<const int64_t*>(bytes_at(address, count)), count};
}

PyObject* call_read_range(CallObject* self, PyObject* args) {
  return run_method<3>(self, args, [](Call& call, size_t start, size_t count, Address out) {
    call.read_range({start, count}, bytes_at(out, count));
  });
}

PyObject* call_write_range(CallObject* self, PyObject* args) {
  return run_method<3>(self, args, [](Call& call, size_t start, size_t count, Address data) {
    call.write_range({start, count}, bytes_at(data, count));
  });
}

PyObject* call_read_rows(CallObject* self, PyObject* args) {
  return run_method<3>(self, args, [](Call& call, Address ids, size_t count, Address out) {
    call.read_rows(ids_at(ids, count), bytes_at(out, count));
  });
}

PyObject* call_write_rows(CallObject* self, PyObject* args) {
  return run_method<3>(self, args, [](Call& call, Address ids, size_t count, Address data) {
    call.write_rows(ids_at(ids, count), bytes_at(data, count));
  });
}

PyObject* call_replace(CallObject* self, PyObject* args) {
  return run_method<5>(
      self, args,
      [](Call& call, size_t start, size_t length, Address ids, size_t count, Address data) {
        call.replace({start, length}, ids_at(ids, count), bytes_at(data, count));
      });
}

PyObject* call_stored_runs(CallObject* self, PyObject* args) {
  std::vector<Range> runs;
  PyObject* none =
      run_method<3>(self, args, [&](Call& call, size_t start, size_t count, size_t gap) {
        runs = call.stored_runs({start, count}, gap);
      });
  if (none == nullptr) return nullptr;
  Py_DECREF(none);
  return PyByteArray_FromStringAndSize(reinterpret_cast<const char*>(runs.data()),
                                       runs.size() * sizeof(Range));
}

PyObject* call_count_commits(CallObject* self, PyObject* args) {
  size_t count = 0;
  PyObject* none = run_method<0>(self, args, [&](Call& call) { count = call.count_commits(); });
  if (none == nullptr) return nullptr;
  Py_DECREF(none);
  return PyLong_FromSize_t(count);
}

PyObject* table_new(PyTypeObject* type, PyObject* args, PyObject*) {
  const char* path;
  int writable;
  unsigned long device, inode;
  Layout layout;
  if (!PyArg_ParseTuple(args, "y(kk)p(kkkkk)", &path, &device, &inode, &writable, &layout.rows,
                        &layout.row_bytes, &layout.shards, &layout.block_rows,
                        &layout.stripe_blocks)) {
    return nullptr;
  }
  std::unique_ptr<Table> table;
  const Access access = writable ? Access::kWrite : Access::kRead;
  const auto error =
      attempt([&] { table.reset(new Table{{path, {device, inode}, access, layout}}); });
  if (error) return raise_in_python(error);
  TableObject* self = PyObject_New(TableObject, type);
  if (self != nullptr) self->table = table.release();
  return reinterpret_cast<PyObject*>(self);
}

void table_dealloc(TableObject* self) {
  delete self->table;
  free_object(self);
}

PyObject* table_call(TableObject* self, PyObject* args) {
  Range rows;
  if (!PyArg_ParseTuple(args, "|kk", &rows.start, &rows.size)) return nullptr;
  CallObject* call = PyObject_New(CallObject, call_type);
  if (call == nullptr) return nullptr;
  Py_INCREF(self);
  call->owner = self;
  call->rows_to_write = rows;
  call->call = nullptr;
  return reinterpret_cast<PyObject*>(call);
}

PyObject* table_close(TableObject* self, PyObject*) {
  self->table->let_go();
  Py_RETURN_NONE;
}

PyObject* table_is_closed(TableObject* self, PyObject*) {
  return PyBool_FromLong(!self->table->store);
}

// A signal handler may ask in the middle of a write. Until that returns, others can't get its rows,
// and nor can those who queue behind them.
PyObject* table_has_calls_to_wait_for(TableObject* self, PyObject*) {
  const unsigned long thread = PyThread_get_thread_ident();
  return PyBool_FromLong(any_call([&](const CallObject& other) {
    const auto holds_it_up = [&](const CallObject& own) {
      return own.thread == thread && own.rows_to_write.size > 0 && !other.has_rows &&
             have_same_folder(own, other);
    };
    return other.owner == self && other.thread != thread && !any_call(holds_it_up);
  }));
}

PyObject* configure(PyObject*, PyObject* args) {
  const char* library;
  PyObject* explain;
  if (!PyArg_ParseTuple(args, "yO", &library, &explain)) return nullptr;
  Py_XSETREF(explain_error, Py_NewRef(explain));
  return PyBool_FromLong(mdb::load(library));
}

PyObject* create_shard(PyObject*, PyObject* args) {
  const char* path;
  if (!PyArg_ParseTuple(args, "y", &path)) return nullptr;
  return without_gil([&] {
    OpenFiles& files = OpenFiles::of_this_process();
    files.close(files.open_shard(path, 0, 0, Access::kWrite));
  });
}

template <class Self>
PyMethodDef method(const char* name, PyObject* (*function)(Self*, PyObject*),
                   int flags = METH_VARARGS) {
  return {name, reinterpret_cast<PyCFunction>(function), flags, nullptr};
}

PyMethodDef call_methods[] = {
    method("__enter__", call_enter, METH_NOARGS),
    method("__exit__", call_exit),
    method("read_range", call_read_range),
    method("write_range", call_write_range),
    method("read_rows", call_read_rows),
    method("write_rows", call_write_rows),
    method("replace", call_replace),
    method("count_commits", call_count_commits),
    method("stored_runs", call_stored_runs),
    {},
};
PyType_Slot call_slots[] = {
    {Py_tp_dealloc, reinterpret_cast<void*>(call_dealloc)},
    {Py_tp_methods, call_methods},
    {},
};
PyType_Spec call_spec = {"torch_ipcrc_kv.Call", sizeof(CallObject), 0,
                         Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, call_slots};

PyMethodDef table_methods[] = {
    method("call", table_call),
    method("close", table_close, METH_NOARGS),
    method("is_closed", table_is_closed, METH_NOARGS),
    method("has_calls_to_wait_for", table_has_calls_to_wait_for, METH_NOARGS),
    {},
};
PyType_Slot table_slots[] = {
    {Py_tp_new, reinterpret_cast<void*>(table_new)},
    {Py_tp_dealloc, reinterpret_cast<void*>(table_dealloc)},
    {Py_tp_methods, table_methods},
    {},
};
PyType_Spec table_spec = {"torch_ipcrc_kv.Table", sizeof(TableObject), 0, Py_TPFLAGS_DEFAULT,
                          table_slots};

PyMethodDef functions[] = {
    method("configure", configure), method("create_shard", create_shard), {}};
PyModuleDef definition = {PyModuleDef_HEAD_INIT,
                          "torch_ipcrc_kv",
                          nullptr,
                          -1,
                          functions,
                          nullptr,
                          nullptr,
                          nullptr,
                          nullptr};

PyObject* make_module() {
  set_interrupt_check(run_signal_handlers);
  // It registers for forks. With the GIL held, no fork finds it half made.
  OpenFiles::of_this_process();
  PyObject* module = PyModule_Create(&definition);
  const auto add = [&](PyType_Spec& spec) {
    auto* type = reinterpret_cast<PyTypeObject*>(PyType_FromSpec(&spec));
    return type != nullptr && PyModule_AddType(module, type) == 0 ? type : nullptr;
  };
  if (module != nullptr && add(table_spec) && (call_type = add(call_spec))) return module;
  Py_XDECREF(module);
  return nullptr;
}

}  // namespace
}  // namespace ipcrc::kv

PyMODINIT_FUNC PyInit_torch_ipcrc_kv() {
  return ipcrc::kv::make_module();
}
