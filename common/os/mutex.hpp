#pragma once

// Mutexes that Clang's -Wthread-safety can follow. Other compilers see the standard ones.

#include <condition_variable>
#include <mutex>

#ifdef __clang__
#define CKPTD_THREAD_SAFETY(attribute) __attribute__((attribute))
#else
#define CKPTD_THREAD_SAFETY(attribute)
#endif
#define CKPTD_GUARDED_BY(mutex) CKPTD_THREAD_SAFETY(guarded_by(mutex))
#define CKPTD_REQUIRES(mutex) CKPTD_THREAD_SAFETY(requires_capability(mutex))

namespace ckptd {

template <class Standard>
class CKPTD_THREAD_SAFETY(capability("mutex")) AnnotatedMutex {
 public:
  void lock() CKPTD_THREAD_SAFETY(acquire_capability()) { mutex_.lock(); }
  void unlock() CKPTD_THREAD_SAFETY(release_capability()) { mutex_.unlock(); }
  // Clang checks a lambda apart from the function that holds the mutex. This tells it, and costs nothing.
  void assume_held() const CKPTD_THREAD_SAFETY(assert_capability()) {}

 private:
  Standard mutex_;
};

using Mutex = AnnotatedMutex<std::mutex>;
using RecursiveMutex = AnnotatedMutex<std::recursive_mutex>;
// It waits on the Mutex itself.
using Condition = std::condition_variable_any;

template <class AnyMutex>
class CKPTD_THREAD_SAFETY(scoped_lockable) Lock {
 public:
  explicit Lock(AnyMutex& mutex) CKPTD_THREAD_SAFETY(acquire_capability(mutex)) : lock_(mutex) {}
  ~Lock() CKPTD_THREAD_SAFETY(release_capability()) {}  // NOLINT(modernize-use-equals-default)

  void unlock() CKPTD_THREAD_SAFETY(release_capability()) { lock_.unlock(); }
  void lock() CKPTD_THREAD_SAFETY(acquire_capability()) { lock_.lock(); }

 private:
  std::unique_lock<AnyMutex> lock_;
};

}  // namespace ckptd
