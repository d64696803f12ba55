// Repeats an op's planned launches without running any Python. pypto_ops/runtime/shortcuts.py makes
// the tuples that this reads, and says what is in them.
#include <vector>

#include "host/core.h"
#include "host/python.h"

namespace pypto {

// A launch whose pointers are yet to be given. Mirrored in pypto_ops/targets/host/executable.py.
struct Prepared {
  const Fault* (*replay)(const Prepared*, const int64_t* addresses);  // the kernel's own engine's
  const Kernel* kernel;
  const Host* host;
  Print print;
  int64_t cell_count;
  // The cells follow. An Argument holds an index into `addresses`, nothing, and a size in bytes.
  // If that size is zero, it holds an address in place of the index.
};

extern "C" const Fault* pypto_replay(const Prepared* prepared, const int64_t* addresses) {
  const auto* const pattern = reinterpret_cast<const int64_t*>(prepared + 1);
  std::vector<int64_t> cells(pattern, pattern + prepared->cell_count);
  for (int i = 0; i < prepared->kernel->pointer_count; ++i) {
    int64_t* const argument = &cells[1 + 3 * i];
    // Without a size, the argument already is a null pointer or that of an empty tensor.
    if (!argument[2]) {
      argument[1] = argument[2] = argument[0];
      continue;
    }
    argument[0] = argument[1] = addresses[argument[0]];
    argument[2] += argument[0];
  }
  return pypto_launch(prepared->kernel, cells.data(), prepared->host, nullptr, prepared->print);
}

namespace {

using namespace python;

enum TableField {
  kKnown,
  kNone,
  kTensor,
  kList,
  kPlainTypes,
  kShapeOf,
  kAddressOf,
  kImplName,
  kStorageGetters,
  kSettingGetters,
  kCountLaunch
};
enum ShortcutField {
  kPattern,
  kAreAlike,
  kSettings,
  kExtents,
  kDistances,
  kAllocators,
  kSteps,
  kPickResult
};
enum StepField { kPrepared, kRaiseFault };

// Whether `args` are what the pattern spells out. If so, `tensors` has what stands where it has
// the class `Tensor`.
bool match(Tuple table, Tuple args, Tuple pattern, std::vector<Object*>& tensors) {
  if (args.size() != pattern.size()) return false;
  for (Size i = 0, count = args.size(); i < count; ++i) {
    Object *const given = args[i], *const wanted = pattern[i];
    if (wanted == table[kTensor]) {
      tensors.push_back(given);
    } else if (given != wanted) {
      const Owned type(PyObject_Type(given));
      if (type != Owned(PyObject_Type(wanted))) return false;
      const bool is_same = type == table[kList]
                               ? match(table, {Owned(PySequence_Tuple(given))},
                                       {Owned(PySequence_Tuple(wanted))}, tensors)
                               : truth(PyObject_RichCompareBool(given, wanted, kEqual));
      if (!is_same) return false;
    }
  }
  return true;
}

bool suits(Tuple table, Tuple shortcut, Tuple args, std::vector<Object*>& tensors) {
  tensors.clear();
  if (!match(table, args, {shortcut[kPattern]}, tensors)) return false;
  const Owned listed(PyTuple_New(tensors.size()));
  for (std::size_t i = 0; i < tensors.size(); ++i) PyTuple_SetItem(listed, i, shared(tensors[i]));
  if (!PyLong_AsLongLong(Owned(PyObject_CallObject(shortcut[kAreAlike], listed)))) return false;
  const Tuple getters{table[kSettingGetters]}, settings{shortcut[kSettings]};
  for (Size i = 0, count = getters.size(); i < count; ++i) {
    if (!truth(PyObject_RichCompareBool(call(getters[i]), settings[i], kEqual))) return false;
  }
  return true;
}

// Two functions of torch's stable C interface. A tensor is passed as the address of a pointer to
// its TensorImpl.
struct StorageGetters {
  int (*bytes)(void** tensor, int64_t* result);
  int (*offset)(void** tensor, int64_t* result);
};

struct Extent {
  int64_t element_bytes, bytes;
};

// A storage can be resized under its tensor, and torch's guards do not look at it.
bool have_storage(Tuple table, Object* packed_extents, const std::vector<Object*>& inputs) {
  const auto* get =
      reinterpret_cast<const StorageGetters*>(PyBytes_AsString(table[kStorageGetters]));
  const auto* extent = reinterpret_cast<const Extent*>(PyBytes_AsString(packed_extents));
  Object* const impl_name = table[kImplName];
  for (Object* input : inputs) {
    void* impl = PyLong_AsVoidPtr(Owned(PyObject_GetAttr(input, impl_name)));
    int64_t bytes, offset;
    if (get->bytes(&impl, &bytes) || get->offset(&impl, &offset)) return false;
    if (offset * extent->element_bytes + extent->bytes > bytes) return false;
    ++extent;
  }
  return true;
}

bool keeps_distances(Tuple distances, const std::vector<int64_t>& addresses) {
  for (Size i = 0, count = distances.size(); i < count; ++i) {
    const auto item = [&](Size which) { return PyLong_AsLongLong(Tuple{distances[i]}[which]); };
    if (addresses[item(1)] - addresses[item(0)] != item(2)) return false;
  }
  return true;
}

void launch(Tuple step, const int64_t* addresses) {
  const auto* const prepared = reinterpret_cast<const Prepared*>(PyBytes_AsString(step[kPrepared]));
  void* const thread = PyEval_SaveThread();
  const Fault* const fault = prepared->replay(prepared, addresses);
  PyEval_RestoreThread(thread);
  if (fault) call(step[kRaiseFault], Owned(PyLong_FromVoidPtr(fault)));
}

Object* follow(Tuple table, Tuple shortcut, const std::vector<Object*>& inputs) {
  if (!have_storage(table, shortcut[kExtents], inputs)) return shared(table[kNone]);
  const Tuple allocators{shortcut[kAllocators]}, steps{shortcut[kSteps]};
  std::vector<int64_t> addresses;
  addresses.reserve(inputs.size() + allocators.size());
  const auto add_address = [&](Object* tensor) {
    addresses.push_back(PyLong_AsLongLong(call(table[kAddressOf], tensor)));
  };
  for (Object* input : inputs) add_address(input);
  if (!keeps_distances({shortcut[kDistances]}, addresses)) return shared(table[kNone]);

  const Owned made(PyTuple_New(allocators.size()));
  for (Size i = 0, count = allocators.size(); i < count; ++i) {
    const Owned output = call(allocators[i]);
    add_address(output);
    PyTuple_SetItem(made, i, shared(output));
  }
  for (Size i = 0, count = steps.size(); i < count; ++i) {
    call(table[kCountLaunch]);
    launch({steps[i]}, addresses.data());
  }
  Object* const pick = shortcut[kPickResult];
  return pick == table[kNone] ? shared(Tuple{made}[0]) : shared(call(pick, made));
}

// The shortcuts for calls whose first tensor has this one's shape, or null.
Object* candidates(Tuple table, Tuple args) {
  if (!args.size()) return nullptr;
  const Owned type(PyObject_Type(args[0]));
  if (type == table[kList]) return candidates(table, {Owned(PySequence_Tuple(args[0]))});
  if (!truth(PySequence_Contains(table[kPlainTypes], type))) return nullptr;
  Object* const shape = PyObject_CallFunctionObjArgs(table[kShapeOf], args[0], nullptr);
  Object* const found = shape ? PyDict_GetItemWithError(table[kKnown], Owned(shape)) : nullptr;
  if (found || !PyErr_Occurred()) return found;
  // A ragged tensor has no shape, and a symbolic shape no hash.
  if (!PyErr_ExceptionMatches(PyExc_Exception)) throw Raised{};
  PyErr_Clear();
  return nullptr;
}

Object* find_and_follow(Tuple table, Tuple args) {
  Object* const found = candidates(table, args);
  if (!found) return shared(table[kNone]);
  // Another thread can drop these from the table while a launch runs.
  const Owned held(shared(found));
  const Tuple shortcuts{held};
  std::vector<Object*> tensors;
  tensors.reserve(8);
  for (Size i = 0, count = shortcuts.size(); i < count; ++i) {
    if (suits(table, {shortcuts[i]}, args, tensors)) return follow(table, {shortcuts[i]}, tensors);
  }
  return shared(table[kNone]);
}

Object* run(Object* table, Object* args) {
  try {
    return find_and_follow({table}, {args});
  } catch (const Raised&) {
    return nullptr;
  }
}

}  // namespace

extern "C" Object* pypto_shortcut_runner(Object* table) {
  static Method method{"run_shortcut", run};
  return PyCFunction_NewEx(&method, table, nullptr);
}

}  // namespace pypto
