#include "python/native/gil.hpp"

#include <pthread.h>
#include <unistd.h>

#include <cstddef>
#include <utility>

#ifdef __GLIBC__
// glibc's function forms of pthread_cleanup_push and pthread_cleanup_pop, which its headers do not declare.
extern "C" void _pthread_cleanup_push(_pthread_cleanup_buffer*, void (*)(void*), void*);
extern "C" void _pthread_cleanup_pop(_pthread_cleanup_buffer*, int);
#endif

namespace ckptd::python {
namespace {

// Set while a WithoutGil has released the GIL. Asking Python for it fails once the interpreter has gone.
thread_local PyThreadState* released_state = nullptr;

#ifdef __GLIBC__
thread_local std::size_t native_calls = 0;
thread_local _pthread_cleanup_buffer* exit_handler = nullptr;

void sleep_if_finalizing(void* /*unused*/) {
  while (is_finalizing()) ::pause();
}
#endif

}  // namespace

#ifdef __GLIBC__
// glibc runs a handler when the unwinding has passed its buffer. One that is not on the stack therefore runs
// first, before any destructor.
NativeCall::NativeCall() {
  if (native_calls == 0) {
    exit_handler = new _pthread_cleanup_buffer;
    _pthread_cleanup_push(exit_handler, sleep_if_finalizing, nullptr);
  }
  ++native_calls;
}

NativeCall::~NativeCall() {
  if (--native_calls > 0) return;
  _pthread_cleanup_pop(exit_handler, 0);
  delete exit_handler;
}
#else
// musl's pthread_exit unwinds nothing.
NativeCall::NativeCall() = default;
NativeCall::~NativeCall() = default;
#endif

WithoutGil::WithoutGil() : state_(PyEval_SaveThread()) { released_state = state_; }

WithoutGil::~WithoutGil() {
  released_state = nullptr;
  PyEval_RestoreThread(state_);
}

WithGil::WithGil() : resumed_(std::exchange(released_state, nullptr)) {
  if (resumed_ != nullptr) {
    PyEval_RestoreThread(resumed_);
  } else {
    ensured_ = PyGILState_Ensure();
  }
}

WithGil::~WithGil() {
  if (ensured_) {
    PyGILState_Release(*ensured_);
  } else {
    released_state = PyEval_SaveThread();
  }
}

bool is_finalizing() {
#if PY_VERSION_HEX >= 0x030d0000
  return Py_IsFinalizing() != 0;
#else
  return _Py_IsFinalizing() != 0;
#endif
}

}  // namespace ckptd::python
