#pragma once

// A daemon that a job starts goes on to serve other jobs, so it sheds what it has inherited from the first.

namespace ckptd {

// Closes descriptors, raises the soft limits to the hard ones, and resets the umask, the signal mask, the
// priorities and the CPUs, as far as the kernel allows. It must run before any thread is started.
void shed_inheritance();

}  // namespace ckptd
