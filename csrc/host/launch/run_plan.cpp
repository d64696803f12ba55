// Finds a call's cached plan and runs it, without running any Python for its launches.
// pypto_ops/runtime/call_site.py makes the tuples that this reads, and says what is in them.
#include <cstring>
#include <vector>

#include "host/launch/launch.h"
#include "host/launch/python.h"

namespace pypto {
namespace {

using namespace python;

enum TableField {
  kEntries,
  kMiss,
  kNone,
  kTensor,
  kList,
  kTuple,
  kFloat,
  kPlainTypes,
  kShapeOf,
  kAddressOf,
  kImplName,
  kAddresses,
  kSettingGetters
};
enum EntryField { kPattern, kGuard, kSettings, kHeader, kAllocators, kSteps, kResultType };
enum StepField { kPrepared, kFunction };

struct Tally {
  int64_t launches, native_calls;
};

struct Addresses {
  // From torch's stable C interface. A tensor is passed as the address of a pointer to its impl.
  int (*storage_bytes)(void** tensor, int64_t* result);
  int (*storage_offset)(void** tensor, int64_t* result);
  Tally* tally;
};

// An Extent for each slot follows it.
struct Header {
  int64_t* last_use;
  int64_t reaches_storage;
  int64_t output_count;
};

struct Extent {
  int64_t element_bytes, bytes;
};

// PyTorch gives an empty tensor a null pointer, which a kernel would take for None.
constexpr int64_t kEmptyAddress = 512;

struct Slot {
  int64_t data, begin, end;
};

template <class T>
const T& unpacked(Object* bytes) {
  return *reinterpret_cast<const T*>(PyBytes_AsString(bytes));
}

bool have_same_bits(double a, double b) { return !std::memcmp(&a, &b, sizeof(double)); }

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
      if (type == table[kList] || type == table[kTuple]) {
        const Owned items(PySequence_Tuple(given)), expected(PySequence_Tuple(wanted));
        if (!match(table, {items}, {expected}, tensors)) return false;
      } else if (type == table[kFloat]) {  // -0.0 equals 0.0, and NaN equals nothing
        if (!have_same_bits(PyFloat_AsDouble(given), PyFloat_AsDouble(wanted))) return false;
      } else if (!truth(PyObject_RichCompareBool(given, wanted, kEqual))) {
        return false;
      }
    }
  }
  return true;
}

bool suits(Tuple table, Tuple entry, Tuple args, std::vector<Object*>& tensors) {
  tensors.clear();
  if (!match(table, args, {entry[kPattern]}, tensors)) return false;
  const Owned listed(PyTuple_New(tensors.size()));
  for (std::size_t i = 0; i < tensors.size(); ++i) PyTuple_SetItem(listed, i, shared(tensors[i]));
  if (!PyLong_AsLongLong(Owned(PyObject_CallObject(entry[kGuard], listed)))) return false;
  const Tuple getters{table[kSettingGetters]}, settings{entry[kSettings]};
  for (Size i = 0, count = getters.size(); i < count; ++i) {
    if (!truth(PyObject_RichCompareBool(call(getters[i]), settings[i], kEqual))) return false;
  }
  return true;
}

Slot slot_of(Tuple table, Object* tensor, Extent extent) {
  const int64_t data = PyLong_AsLongLong(call(table[kAddressOf], tensor));
  if (!data) return {kEmptyAddress, kEmptyAddress, kEmptyAddress};
  return {data, data, data + extent.bytes};
}

// Fails if a storage has shrunk under its tensor, which torch's guards do not look at.
bool add_input(Tuple table, const Header& header, Object* tensor, Extent extent,
               std::vector<Slot>& slots) {
  const Addresses& get = unpacked<Addresses>(table[kAddresses]);
  void* impl = PyLong_AsVoidPtr(Owned(PyObject_GetAttr(tensor, table[kImplName])));
  int64_t bytes, offset;
  if (get.storage_bytes(&impl, &bytes) || get.storage_offset(&impl, &offset)) return false;
  offset *= extent.element_bytes;
  if (offset + extent.bytes > bytes) return false;
  Slot slot = slot_of(table, tensor, extent);
  if (slot.data == kEmptyAddress) {
    if (extent.bytes) return false;
  } else if (header.reaches_storage) {
    slot.begin = slot.data - offset;
    slot.end = slot.begin + bytes;
  }
  slots.push_back(slot);
  return true;
}

// Each Argument among the step's cells holds one more than its slot, or zero for no tensor, and
// then an offset in bytes.
void launch(Tuple step, const std::vector<Slot>& slots) {
  const Prepared& prepared = unpacked<Prepared>(step[kPrepared]);
  std::vector<int64_t> cells(prepared.cells(), prepared.cells() + prepared.cell_count);
  for (int i = 0; i < prepared.kernel->pointer_count; ++i) {
    int64_t* const argument = &cells[1 + 3 * i];
    if (!argument[0]) continue;
    const Slot& slot = slots[argument[0] - 1];
    argument[0] = slot.data + argument[1];
    argument[1] = slot.begin;
    argument[2] = slot.end;
  }
  void* const thread = PyEval_SaveThread();
  const Fault* const fault =
      prepared.launch(prepared.kernel, cells.data(), prepared.host, nullptr, prepared.print);
  PyEval_RestoreThread(thread);
  if (fault) call(step[kFunction], Owned(PyLong_FromVoidPtr(fault)));
}

Object* result_of(Tuple table, Object* type, Tuple tensors, Size first, Size count) {
  if (type == table[kNone]) return shared(type);
  if (type == table[kTensor]) return shared(tensors[first]);
  const Owned outputs(PyTuple_GetSlice(tensors.object, first, first + count));
  return type == table[kList] ? PySequence_List(outputs) : shared(outputs);
}

Object* run_plan(Tuple table, Tuple entry, const std::vector<Object*>& inputs) {
  const Header& header = unpacked<Header>(entry[kHeader]);
  const auto* const extents = reinterpret_cast<const Extent*>(&header + 1);
  const Tuple allocators{entry[kAllocators]}, steps{entry[kSteps]};
  const Size input_count = inputs.size(), slot_count = input_count + allocators.size();
  std::vector<Slot> slots;
  slots.reserve(slot_count);
  for (Size i = 0; i < input_count; ++i) {
    if (!add_input(table, header, inputs[i], extents[i], slots)) return shared(table[kMiss]);
  }

  const Owned tensors(PyTuple_New(slot_count));
  for (Size i = 0; i < input_count; ++i) PyTuple_SetItem(tensors, i, shared(inputs[i]));
  for (Size i = input_count; i < slot_count; ++i) {
    const Owned made = call(allocators[i - input_count]);
    slots.push_back(slot_of(table, made, extents[i]));
    PyTuple_SetItem(tensors, i, shared(made));
  }

  Tally& tally = *unpacked<Addresses>(table[kAddresses]).tally;
  ++tally.native_calls;
  *header.last_use = tally.launches;
  for (Size i = 0, count = steps.size(); i < count; ++i) {
    const Tuple step{steps[i]};
    if (step[kPrepared] == table[kNone]) {
      Owned(PyObject_CallFunctionObjArgs(step[kFunction], static_cast<Object*>(tensors),
                                         table[kNone], nullptr));
    } else {
      ++tally.launches;
      launch(step, slots);
    }
  }
  return result_of(table, entry[kResultType], {tensors}, input_count, header.output_count);
}

// The first plain tensor among the arguments, or at the front of a list among them.
Object* first_tensor(Tuple table, Tuple args) {
  for (Size i = 0, count = args.size(); i < count; ++i) {
    const Owned type(PyObject_Type(args[i]));
    if (type == table[kList]) return first_tensor(table, {Owned(PySequence_Tuple(args[i]))});
    if (truth(PySequence_Contains(table[kPlainTypes], type))) return args[i];
  }
  return nullptr;
}

// The entries for calls whose first tensor has this one's shape, or null.
Object* candidates(Tuple table, Tuple args) {
  Object* const tensor = first_tensor(table, args);
  if (!tensor) return nullptr;
  Object* const shape = PyObject_CallFunctionObjArgs(table[kShapeOf], tensor, nullptr);
  Object* const found = shape ? PyDict_GetItemWithError(table[kEntries], Owned(shape)) : nullptr;
  if (found || !PyErr_Occurred()) return found;
  // A ragged tensor has no shape, and a symbolic shape no hash.
  if (!PyErr_ExceptionMatches(PyExc_Exception)) throw Raised{};
  PyErr_Clear();
  return nullptr;
}

Object* find_and_run(Tuple table, Tuple args) {
  Object* const found = candidates(table, args);
  if (!found) return shared(table[kMiss]);
  // Another thread can evict these while a launch runs.
  const Owned held(shared(found));
  const Tuple entries{held};
  std::vector<Object*> tensors;
  tensors.reserve(8);
  for (Size i = 0, count = entries.size(); i < count; ++i) {
    if (suits(table, {entries[i]}, args, tensors)) return run_plan(table, {entries[i]}, tensors);
  }
  return shared(table[kMiss]);
}

Object* run(Object* table, Object* args) {
  try {
    return find_and_run({table}, {args});
  } catch (const Raised&) {
    return nullptr;
  }
}

}  // namespace

extern "C" Object* pypto_plan_runner(Object* table) {
  static Method method{"run_plan", run};
  return PyCFunction_NewEx(&method, table, nullptr);
}

}  // namespace pypto
