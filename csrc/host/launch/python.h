// The little of Python's stable C interface that the engine calls, so that it needs no headers of
// Python's and one build serves every version. The GIL must be held.
#pragma once

#include <cstddef>
#include <cstdint>

namespace pypto::python {

struct Object;
using Size = std::ptrdiff_t;

struct Method {
  const char* name;
  Object* (*function)(Object* self, Object* args);
  int flags = 1;  // METH_VARARGS
  const char* doc = nullptr;
};

constexpr int kEqual = 2;

extern "C" {
void Py_IncRef(Object*);
void Py_DecRef(Object*);
void* PyEval_SaveThread();
void PyEval_RestoreThread(void*);
int PyErr_ExceptionMatches(Object*);
void PyErr_Clear();
Object* PyErr_Occurred();
extern Object* PyExc_Exception;
Object* PyCFunction_NewEx(Method*, Object* self, Object* module);
Object* PyObject_Type(Object*);
Object* PyObject_GetAttr(Object*, Object* name);
Object* PyObject_CallNoArgs(Object*);
Object* PyObject_CallObject(Object*, Object* args);
Object* PyObject_CallFunctionObjArgs(Object*, ...);
int PySequence_Contains(Object*, Object*);
int PyObject_RichCompareBool(Object*, Object*, int comparison);
Object* PyTuple_New(Size);
Size PyTuple_Size(Object*);
Object* PyTuple_GetItem(Object*, Size);
int PyTuple_SetItem(Object*, Size, Object* stolen);
Object* PySequence_Tuple(Object*);
Object* PyDict_GetItemWithError(Object*, Object* key);
char* PyBytes_AsString(Object*);
long long PyLong_AsLongLong(Object*);
double PyFloat_AsDouble(Object*);
Object* PyTuple_GetSlice(Object*, Size first, Size end);
Object* PySequence_List(Object*);
void* PyLong_AsVoidPtr(Object*);
Object* PyLong_FromVoidPtr(const void*);
}

// Thrown once Python's exception is set.
struct Raised {};

// Owns a new reference.
class Owned {
 public:
  explicit Owned(Object* object) : object_(object) {
    if (!object) throw Raised{};
  }
  Owned(const Owned&) = delete;
  ~Owned() { Py_DecRef(object_); }
  operator Object*() const { return object_; }

 private:
  Object* object_;
};

inline Object* shared(Object* object) { return Py_IncRef(object), object; }

inline Owned call(Object* function) { return Owned(PyObject_CallNoArgs(function)); }
inline Owned call(Object* function, Object* argument) {
  return Owned(PyObject_CallFunctionObjArgs(function, argument, nullptr));
}

inline bool truth(int answer) {
  if (answer < 0) throw Raised{};
  return answer;
}

// A borrowed tuple.
struct Tuple {
  Object* object;

  Size size() const { return PyTuple_Size(object); }
  Object* operator[](Size index) const { return PyTuple_GetItem(object, index); }
};

}  // namespace pypto::python
