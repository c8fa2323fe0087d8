// Makes the large pages of qemu-user behave as a kernel's do. The emulator takes any address that is a
// multiple of 4 KiB, and cannot map shared memory at a fixed address unless it fills whole pages.
#define _GNU_SOURCE
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

// A kernel would return EINVAL, which the callers of a mere hint ignore.
static void require_page_start(const char* call, uintptr_t place) {
  if (place % (uintptr_t)getpagesize() == 0) return;
  fprintf(stderr, "%s at %#lx, which is within a page\n", call, place);
  abort();
}

void* mmap(void* address, size_t size, int protection, int flags, int fd, off_t offset) {
  require_page_start("mmap", (uintptr_t)offset);
  if (flags & MAP_FIXED) require_page_start("mmap", (uintptr_t)address);
  if (!(flags & MAP_FIXED) || !(flags & MAP_SHARED))
    return (void*)syscall(SYS_mmap, address, size, protection, flags, fd, offset);
  void* anywhere = mmap(NULL, size, protection, flags & ~MAP_FIXED, fd, offset);
  if (anywhere == MAP_FAILED) return MAP_FAILED;
  return mremap(anywhere, size, size, MREMAP_MAYMOVE | MREMAP_FIXED, address);
}

int munmap(void* address, size_t size) {
  require_page_start("munmap", (uintptr_t)address);
  return (int)syscall(SYS_munmap, address, size);
}

int madvise(void* address, size_t size, int advice) {
  require_page_start("madvise", (uintptr_t)address);
  return (int)syscall(SYS_madvise, address, size, advice);
}
