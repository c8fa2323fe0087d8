#pragma once

// For mistakes in ckptd itself, never for bad input or a failing system.

namespace ckptd {

// Throws Error, since the library never exits its host. With CKPTD_ABORT_ON_ASSERT set, as in all tests, it
// aborts, so that no handler of ordinary failures can hide the mistake.
[[noreturn]] void assertion_failed(const char* condition, const char* file, int line);

}  // namespace ckptd

#define CKPTD_ASSERT(condition) \
  ((condition) ? static_cast<void>(0) : ::ckptd::assertion_failed(#condition, __FILE__, __LINE__))
