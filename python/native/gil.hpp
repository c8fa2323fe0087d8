#pragma once

// Releasing and taking the GIL, in a way that is safe on a daemon thread when the interpreter ends.

#include <Python.h>

#include <optional>

namespace ckptd::python {

// Every call from Python holds one.
//
// Once the interpreter is finalizing, Python before 3.13.8 ends any other thread that wants the GIL with
// pthread_exit, also in the middle of Python code that C++ has called. That unwinds the C++ frames without
// the GIL, and aborts at the first destructor or `catch (...)`. While this lives, such a thread sleeps until
// the process ends instead, as it does in later versions.
class NativeCall {
 public:
  NativeCall();
  NativeCall(const NativeCall&) = delete;
  NativeCall& operator=(const NativeCall&) = delete;
  ~NativeCall();
};

class WithoutGil {
 public:
  WithoutGil();
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;
  ~WithoutGil();

 private:
  NativeCall call_;
  PyThreadState* state_;
};

// On any thread, which may hold the GIL already.
class WithGil {
 public:
  WithGil();
  WithGil(const WithGil&) = delete;
  WithGil& operator=(const WithGil&) = delete;
  ~WithGil();

 private:
  NativeCall call_;
  PyThreadState* resumed_;
  std::optional<PyGILState_STATE> ensured_;
};

// It stays true after the interpreter has gone.
bool is_finalizing();

}  // namespace ckptd::python
