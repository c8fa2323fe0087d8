#pragma once

namespace ckptd::python {

// A save makes five small objects for each tensor: its key, view, path and two shapes. In a trainer's heap,
// which is full of holes, `malloc` scatters them, and that makes the save four times slower. A restore
// suffers too. While one of these exists, this module's `new` puts the calling thread's small objects side by
// side instead. They may outlive it, and any thread may delete them.
class SmallObjects {
 public:
  SmallObjects();
  SmallObjects(const SmallObjects&) = delete;
  SmallObjects& operator=(const SmallObjects&) = delete;
  ~SmallObjects();

 private:
  bool is_owner_;  // of the one region; a second thread makes do with `malloc`
};

}  // namespace ckptd::python
