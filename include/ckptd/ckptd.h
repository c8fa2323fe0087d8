/* The C ABI. No exception crosses it: a call that fails returns a status other than CKPTD_OK, and
 * ckptd_last_error() then says why. Whatever a call creates, the caller frees. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "ckptd/export.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef enum ckptd_status {
  CKPTD_OK = 0,
  CKPTD_INVALID_ARGUMENT = 1,
  CKPTD_NOT_FOUND = 2,
  CKPTD_CORRUPT = 3,
  CKPTD_MISMATCH = 4,
  CKPTD_BUSY = 5,
  CKPTD_OUT_OF_MEMORY = 6,
  CKPTD_IO = 7,
  CKPTD_TIMEOUT = 8,
  CKPTD_DAEMON = 9
} ckptd_status;

typedef struct ckptd_run ckptd_run;
typedef struct ckptd_state ckptd_state; /* a state tree, addressed by paths such as "model/fc.weight" */
typedef struct ckptd_snapshot ckptd_snapshot;

/* Each struct starts with its own size, so that later releases can add to it. Zero it, then set `size` to its
 * sizeof. A null pointer to options means the defaults, and so does a field that is null or 0. */
typedef struct ckptd_options {
  size_t size;
  const char* config_file;
  const char* config; /* TOML text */
  const char* run_id;
  const char* settings; /* JSON */
  int fresh;
  uint32_t rank;
  uint32_t world_size; /* 0: both come from the launcher */
  void (*on_warning)(const char* message, void* context);
  void* context;
  /* Several ranks need these two, which work as MPI_Iallreduce with MPI_MAX in place, and MPI_Test. The first
   * returns a request. The second returns 1 once that is done, 0 before, and -1 if it failed. */
  void* (*all_reduce_max)(int64_t* values, size_t count, void* context);
  int (*is_done)(void* request, void* context);
  /* Copies between nodes need these two too, which work as Transport in shards.hpp does. Each returns a
   * request for `is_done`. A `rank` of -1 means any. */
  void* (*send)(int64_t rank, int tag, const void* data, size_t size, void* context);
  void* (*receive)(int64_t rank, int tag, void* data, size_t size, void* context);
} ckptd_options;

typedef struct ckptd_save_options {
  size_t size;
  const char* metrics;  /* a JSON object of numbers or lists of them; "nan" and "inf" are strings */
  const char* metadata; /* JSON */
  int persist;
  /* With ring.capture = "overlap": the paths of tensors that are neither changed nor freed until ckptd_fence.
   * They are copied in the background. */
  const char* const* guarded;
  size_t guarded_count;
} ckptd_save_options;

typedef enum ckptd_pick { CKPTD_NEWEST = 0, CKPTD_BEST = 1, CKPTD_HEALTHY = 2, CKPTD_AT_STEP = 3 } ckptd_pick;

typedef struct ckptd_restore_options {
  size_t size;
  ckptd_pick pick;
  int64_t step; /* for CKPTD_AT_STEP */
  const char* const* keys;
  size_t key_count;
  int lenient; /* load what fits instead of failing with CKPTD_MISMATCH */
} ckptd_restore_options;

typedef struct ckptd_restored {
  size_t size;
  int found; /* 0 when the run holds nothing */
  int from_memory;
  int64_t step;
  size_t differences;
  int from_remote;
  int64_t from_peer;
} ckptd_restored;

typedef struct ckptd_tensor {
  size_t size;
  const char* dtype; /* "float32", "bfloat16", "int64" and so on */
  size_t dimensions;
  const int64_t* shape;
  const int64_t* strides; /* in bytes; null means row-major */
  void* data;
  int on_cuda;
  const int64_t* full_shape; /* these two are null unless it is a box of a larger tensor */
  const int64_t* offset;
  void* stream; /* with on_cuda: as Tensor::stream in tensor.hpp */
} ckptd_tensor;

/* Valid until this thread's next failing call. */
CKPTD_API const char* ckptd_last_error(void);

CKPTD_API ckptd_status ckptd_state_new(ckptd_state** state);
CKPTD_API void ckptd_state_free(ckptd_state* state);
/* A tensor's memory is borrowed; all else is copied. */
CKPTD_API ckptd_status ckptd_state_set_tensor(ckptd_state* state, const char* path,
                                              const ckptd_tensor* tensor);
CKPTD_API ckptd_status ckptd_state_set_int(ckptd_state* state, const char* path, int64_t value);
CKPTD_API ckptd_status ckptd_state_set_real(ckptd_state* state, const char* path, double value);
CKPTD_API ckptd_status ckptd_state_set_string(ckptd_state* state, const char* path, const char* value);
CKPTD_API ckptd_status ckptd_state_set_bytes(ckptd_state* state, const char* path, const void* data,
                                             size_t size);
/* Says that the value at `path` belongs to this rank alone. */
CKPTD_API ckptd_status ckptd_state_mark_per_rank(ckptd_state* state, const char* path);
/* Says that all ranks should hold it alike, as `replicated` in shards.hpp does. */
CKPTD_API ckptd_status ckptd_state_mark_replicated(ckptd_state* state, const char* path);
/* The pointers that these give are valid until the state changes. */
CKPTD_API ckptd_status ckptd_state_get_tensor(const ckptd_state* state, const char* path,
                                              ckptd_tensor* tensor);
CKPTD_API ckptd_status ckptd_state_get_int(const ckptd_state* state, const char* path, int64_t* value);
CKPTD_API ckptd_status ckptd_state_get_real(const ckptd_state* state, const char* path, double* value);
CKPTD_API ckptd_status ckptd_state_get_string(const ckptd_state* state, const char* path, const char** value);
CKPTD_API ckptd_status ckptd_state_get_bytes(const ckptd_state* state, const char* path, const void** data,
                                             size_t* size);
/* Calls `visit` with the path of each value that is not a list or a dict. */
CKPTD_API ckptd_status ckptd_state_each(const ckptd_state* state,
                                        void (*visit)(const char* path, void* context), void* context);

CKPTD_API ckptd_status ckptd_open(const char* directory, const ckptd_options* options, ckptd_run** run);
/* `snapshot` may be null. Otherwise it gets a handle, or null when the snapshot was skipped. */
CKPTD_API ckptd_status ckptd_save(ckptd_run* run, int64_t step, const ckptd_state* state,
                                  const ckptd_save_options* options, ckptd_snapshot** snapshot);
/* Waits for a snapshot that is being copied in the background, and fails if it had to be dropped. */
CKPTD_API ckptd_status ckptd_fence(ckptd_run* run);
/* Has the ring made in the background, for a state that will be larger than this one by `growth_bytes`. */
CKPTD_API ckptd_status ckptd_reserve(ckptd_run* run, const ckptd_state* state, uint64_t growth_bytes);
/* A negative timeout waits for as long as the daemon makes progress. */
CKPTD_API ckptd_status ckptd_snapshot_wait(ckptd_snapshot* snapshot, double timeout_s);
CKPTD_API void ckptd_snapshot_free(ckptd_snapshot* snapshot);
CKPTD_API ckptd_status ckptd_should_checkpoint(ckptd_run* run, int64_t step, const char* metrics,
                                               int* answer);
/* Both fill the state's tensors in place. An empty state gets the whole tree, and owns its memory. */
CKPTD_API ckptd_status ckptd_restore(ckptd_run* run, ckptd_state* state, const ckptd_restore_options* options,
                                     ckptd_restored* restored);
CKPTD_API ckptd_status ckptd_load(const char* directory, ckptd_state* state,
                                  const ckptd_restore_options* options, ckptd_restored* restored);
/* The names of the alarms that this thread's last ckptd_save raised, such as "loss_spike", joined by commas.
 * Empty if there were none. Valid until its next one. */
CKPTD_API const char* ckptd_last_alarms(void);
/* Restores the newest state from before the trouble, as Checkpointer::rollback does. */
CKPTD_API ckptd_status ckptd_rollback(ckptd_run* run, ckptd_state* state, ckptd_restored* restored);
/* Checkpointer::stats as a JSON object. Release it with free(). */
CKPTD_API ckptd_status ckptd_stats(const ckptd_run* run, char** json);
/* What `ckpt ls --json` prints. Release it with free(). */
CKPTD_API ckptd_status ckptd_history(const char* directory, char** json);
CKPTD_API ckptd_status ckptd_flush(ckptd_run* run, double timeout_s);
/* Persists the final state and marks the run finished. The handle still needs ckptd_close. */
CKPTD_API ckptd_status ckptd_finish(ckptd_run* run, int64_t step, const ckptd_state* state);
/* Makes the newest snapshot durable. It frees the handle even when it fails. */
CKPTD_API ckptd_status ckptd_close(ckptd_run* run);

#ifdef __cplusplus
}
#endif
