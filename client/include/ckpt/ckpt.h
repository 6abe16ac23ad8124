/* The C ABI of libckpt. The C++ API in ckpt.hpp is a header over these functions.
 *
 * Conventions
 *  - A function that can fail returns a ckpt_error, which the caller frees, or NULL on success.
 *    After a failure its out-parameters are untouched.
 *  - Every struct starts with its own size, and only ever grows at the end. Start from zeroes and
 *    set `struct_size`; zero means the default for every field. A NULL options pointer means all
 *    defaults. The library refuses a larger struct whose unknown fields are not zero.
 *  - Names of tensors and blobs are UTF-8, and are passed with their length.
 *  - Handles may be used from any thread, and freed in any order. A ckpt_state must not be changed
 *    while a call reads it.
 *  - Handles belong to the process that made them. In a forked child, calls on them fail and
 *    freeing them does nothing.
 */
#ifndef CKPT_CKPT_H_
#define CKPT_CKPT_H_

/* NOLINTBEGIN(modernize-*): this is C. */
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define CKPT_API __attribute__((visibility("default")))

/* The library's version, such as "0.1.0". */
CKPT_API const char* ckpt_version(void);
/* Whether this build can save and restore GPU memory. */
CKPT_API int ckpt_has_gpu_support(void);

/* ---- Errors ---- */

typedef enum ckpt_code {
  CKPT_OK = 0,
  CKPT_FAILED = 1,           /* Anything that has no code of its own, such as an I/O error. */
  CKPT_INVALID_ARGUMENT = 2, /* A bad URL, name, shape or option. */
  CKPT_NOT_FOUND = 3,        /* The server answered that there is no such checkpoint. */
  CKPT_UNAVAILABLE = 4,      /* No answer from the server, or none in time. Try again. */
  CKPT_MISMATCH = 5,         /* The state does not fit the checkpoint, or ranks disagree. */
  CKPT_CORRUPT = 6,          /* Stored or delivered bytes do not match their digests. */
  CKPT_CONFLICT = 7,         /* With the run's steps, pins or history; or an arena's state. */
  CKPT_NO_SPACE = 8,         /* The server's disks or a quota are full; or an arena's GPU. */
  CKPT_ABORTED = 9,          /* Memory changed before it was captured, or a rank was lost. */
  CKPT_CANCELLED = 10,       /* The caller cancelled. */
  CKPT_OUTCOME_UNKNOWN = 11, /* The save may have been committed, whole; look it up. */
  CKPT_PENDING = 12,         /* A wait's own time ran out. A save goes on. */
  CKPT_DENIED = 13           /* The token does not allow it, or the two ends disagree on TLS. */
} ckpt_code;

typedef struct ckpt_error ckpt_error;

CKPT_API ckpt_code ckpt_error_code(const ckpt_error* error);
CKPT_API const char* ckpt_error_message(const ckpt_error* error);
CKPT_API void ckpt_error_free(ckpt_error* error);
/* The code in lower case, such as "not_found". */
CKPT_API const char* ckpt_code_name(ckpt_code code);

/* ---- Data types: those of safetensors, little-endian ---- */

typedef enum ckpt_dtype {
  CKPT_DTYPE_UNKNOWN = 0,
  CKPT_DTYPE_BOOL = 1,
  CKPT_DTYPE_U8 = 2,
  CKPT_DTYPE_I8 = 3,
  CKPT_DTYPE_U16 = 4,
  CKPT_DTYPE_I16 = 5,
  CKPT_DTYPE_U32 = 6,
  CKPT_DTYPE_I32 = 7,
  CKPT_DTYPE_U64 = 8,
  CKPT_DTYPE_I64 = 9,
  CKPT_DTYPE_F16 = 10,
  CKPT_DTYPE_BF16 = 11,
  CKPT_DTYPE_F32 = 12,
  CKPT_DTYPE_F64 = 13,
  CKPT_DTYPE_C64 = 14,
  CKPT_DTYPE_F8_E4M3 = 15,
  CKPT_DTYPE_F8_E5M2 = 16,
  CKPT_DTYPE_F8_E8M0 = 17,
  CKPT_DTYPE_F8_E4M3FNUZ = 18,
  CKPT_DTYPE_F8_E5M2FNUZ = 19,
  CKPT_DTYPE_F6_E2M3 = 20,
  CKPT_DTYPE_F6_E3M2 = 21,
  CKPT_DTYPE_F4 = 22
} ckpt_dtype;

/* The safetensors name, such as "BF16"; "" for an unknown dtype. */
CKPT_API const char* ckpt_dtype_name(ckpt_dtype dtype);
/* CKPT_DTYPE_UNKNOWN if no dtype has this name. */
CKPT_API ckpt_dtype ckpt_dtype_from_name(const char* name);
/* Bits an element; 0 for an unknown dtype. */
CKPT_API uint32_t ckpt_dtype_bits(ckpt_dtype dtype);

/* ---- Ids: of checkpoints, and of attempts ---- */

typedef struct ckpt_id {
  uint8_t bytes[16];
} ckpt_id;

/* A random id for one start of a job. Make it on one rank and send it to the others. */
CKPT_API void ckpt_new_attempt(ckpt_id* attempt);

/* ---- State: named views of the caller's memory, on the host or on a GPU ---- */

/* The view is plain bytes: `dtype` is CKPT_DTYPE_U8 and `shape` is its one length. */
#define CKPT_VIEW_BLOB 1u
/* Each rank has its own value under this name. */
#define CKPT_VIEW_PER_RANK 2u
/* With CKPT_VIEW_PER_RANK, in a restore: read the value of `of_rank`, not the caller's. */
#define CKPT_VIEW_OF_RANK 4u
/* In a save: if the ranks' copies differ, keep the lowest rank's rather than fail. */
#define CKPT_VIEW_MAY_DIFFER 8u
/* In a save: always copy it at the call, so that it may change at once; on a GPU, by later work in
 * the save's stream. It goes to host memory, beyond the budget, if the GPU has no room. */
#define CKPT_VIEW_COPY 16u

typedef struct ckpt_view {
  size_t struct_size;
  const char* name;
  size_t name_length;
  void* data; /* The first element. A save only reads it. */
  ckpt_dtype dtype;
  uint32_t flags; /* CKPT_VIEW_* */
  size_t ndim;
  const int64_t* shape;        /* Of the part that `data` holds. */
  const int64_t* strides;      /* In elements. NULL: dense, row-major. */
  const int64_t* global_shape; /* Of the whole tensor. NULL: `shape`. */
  const int64_t* offset;       /* Of this part in the whole. NULL: zeroes. */
  /* Keeps `data` alive: called once, from any thread, when neither the state nor a save needs the
   * memory any more. Also called if ckpt_state_add refuses a view whose size it accepts. */
  void (*release)(void* release_context);
  void* release_context;
  int64_t of_rank;
} ckpt_view;

typedef struct ckpt_state ckpt_state;

CKPT_API ckpt_state* ckpt_state_new(void);
/* Has the same views. It is far quicker than adding them again. */
CKPT_API ckpt_state* ckpt_state_copy(const ckpt_state* state);
/* Copies the description, not the data. A name may be added again for another part of a tensor. */
CKPT_API ckpt_error* ckpt_state_add(ckpt_state* state, const ckpt_view* view);
CKPT_API void ckpt_state_free(ckpt_state* state);

/* ---- Runs ---- */

typedef struct ckpt_run_options {
  size_t struct_size;
  int32_t rank;
  int32_t world_size; /* 0 means 1. */
  ckpt_id attempt;    /* Required with several ranks. */
  int64_t keep_last;  /* After a save, remove all but this many checkpoints. 0 keeps all. */
  /* "auto" (NULL), "rdma", "shm", "tcp" or "gds". One asked for by name never falls back. */
  const char* transport;
  /* How long anything may go without progress. 0 means 60,000. */
  int64_t timeout_ms;
  int64_t full_saves; /* Non-zero: send even the blocks that the latest checkpoint has. */
  /* Paths. Each that is NULL or "" is taken from the environment: CKPT_TOKEN_FILE, CKPT_TLS_CA,
   * CKPT_TLS_CERT and CKPT_TLS_KEY. `tls_ca` turns TLS on, and the last two are for mutual TLS. */
  const char* token_file;
  const char* tls_ca;
  const char* tls_cert;
  const char* tls_key;
  /* Non-zero: until this handle has restored, it may save only to a run that has no checkpoint.
   * And after a restore, its next save may follow only that checkpoint. */
  int64_t must_resume;
  /* More rules of retention. A checkpoint is kept if any rule keeps it, and the latest always is.
   */
  int64_t keep_every; /* The steps that are multiples of this. */
  int64_t keep_best;  /* This many checkpoints with the lowest `best_metric`. NaN never is. */
  const char* best_metric;
  int64_t best_is_highest; /* Non-zero: those with the highest. */
  /* "auto" (NULL) compresses a save where that makes it faster. "on" and "off" force it. Nothing is
   * lost by it, and a restore reads either kind. */
  const char* compression;
  /* Non-zero: store each shard as its difference from the last save, where that is much smaller.
   * For this the handle keeps a copy of the state within the save's budgets, and reads the rest
   * back from the store. Every step stays an ordinary checkpoint. */
  int64_t deltas;
} ckpt_run_options;

typedef struct ckpt_run ckpt_run;

/* Opens ckpt://HOST[:PORT]/RUN, and checks that the server answers. The run need not exist.
 * Several nodes of a cluster may be named, with commas between.
 *
 * Wherever a URL is taken, so is a folder's path that starts with "/", "./", "../" or "~". The
 * library then starts a ckptd for it, and the first save makes it. */
CKPT_API ckpt_error* ckpt_run_open(const char* url, const ckpt_run_options* options,
                                   ckpt_run** run);
/* Waits for the last save, and returns its failure if nobody has seen that yet. */
CKPT_API ckpt_error* ckpt_run_wait(ckpt_run* run);
/* Waits for the last save. If that failed unseen, the process's exit status will be 1. */
CKPT_API void ckpt_run_free(ckpt_run* run);

/* ---- Reports ---- */

typedef struct ckpt_name {
  const char* data;
  size_t length;
} ckpt_name;

/* Made by the library; free it with ckpt_report_free. */
typedef struct ckpt_report {
  size_t struct_size;
  int64_t step;
  ckpt_id id;
  uint64_t bytes;        /* In this rank's views. */
  uint64_t bytes_sent;   /* That crossed a link. What the store has already is not sent. */
  uint64_t bytes_staged; /* Of those, copied through the library's buffers in host memory. */
  double seconds;        /* From the call until durable, or until restored. */
  double seconds_to_capture;
  /* "rdma", "shm", "tcp" or "gds". With a cluster, all that were used, joined by "+", or "none". */
  const char* transport;
  const char* registration; /* Over rdma, those used of "dma-buf", "peermem", "host", with "+". */
  const char* fallback;     /* Why a faster path was not taken or it took another try, or "". */
  size_t missing_count;     /* Names in the state and not in the checkpoint. */
  const ckpt_name* missing;
  size_t unread_count; /* Names in the checkpoint and not in the state. */
  const ckpt_name* unread;
  uint64_t bytes_copied_on_gpu; /* By a save, to be captured early. The rest was read in place. */
  uint64_t bytes_copied_to_host;
  /* CKPT_VIEW_MAY_DIFFER names found to differ. One of two ranks is told. */
  size_t differing_count;
  const ckpt_name* differing;
  uint64_t bytes_discarded; /* By an arena. */
  /* After an arena's suspend: what the process still has on that GPU. Where NVML does not know the
   * process, as in most containers, it is what all processes have. */
  uint64_t bytes_outside;
  /* Over rdma, the NICs that moved bytes, such as "mlx5_0 to mlx5_2, mlx5_1 to mlx5_3". Or "". */
  const char* nics;
  uint64_t bytes_on_link; /* What `bytes_sent` came to as it crossed the link, compressed. */
} ckpt_report;

CKPT_API void ckpt_report_free(ckpt_report* report);

/* Called about ten times a second, one call at a time, with a total of 0 until that is known.
 * Return non-zero to cancel. It must not wait for the operation that it reports on. */
typedef int (*ckpt_progress_fn)(void* context, uint64_t bytes_done, uint64_t bytes_total);

/* ---- Saving ---- */

/* As a step to save: one above the latest, or 0 in a new run. For a single rank only. */
#define CKPT_STEP_NEXT (-2)

/* As a budget: copy nothing there. */
#define CKPT_NO_BUDGET (-1)

/* A number that describes a checkpoint, such as its loss. */
typedef struct ckpt_metric {
  const char* name; /* 1 to 128 bytes of UTF-8. */
  double value;
} ckpt_metric;

typedef struct ckpt_save_options {
  size_t struct_size;
  /* The CUDA stream whose work produces the state. NULL is the legacy default stream, which also
   * stands in on every other GPU that the state is on. */
  void* stream;
  ckpt_progress_fn progress; /* Called from a thread of the library. */
  void* progress_context;
  int64_t overwrite; /* Non-zero: replace the step if it exists. */
  /* To be captured early, a save copies what fits into GPU memory, then into pinned host memory.
   * These are the most bytes that it may take, of each GPU and of the host. 0 leaves it to the
   * library: the GPU memory that training has not needed; and of the host's, 256 MiB, or a share of
   * what is free if the caller would otherwise wait for the store. */
  int64_t gpu_budget;
  int64_t host_budget;
  /* For the default gpu_budget: how many more bytes than now the caller may allocate, from 1 up.
   * With 0 the library finds out by watching the GPU, and the run's first save takes none.
   * Nor does a save of step 0, whatever this says. */
  int64_t gpu_headroom;
  int64_t hold;       /* Non-zero: nothing is committed until this rank calls ckpt_save_commit. */
  int64_t standalone; /* Non-zero: it may follow any checkpoint, as a new handle's save may. */
  /* For a job that opens a handle for each save: a random id, the same in all of its saves. Unless
   * it is all zeroes, the job's history takes the place of the handle's. The run's latest
   * checkpoint must then be one that was saved with this `job`, or one of the up to 64 in
   * `restored`. */
  ckpt_id job;
  const ckpt_id* restored;
  size_t restored_count;
  const ckpt_metric* metrics; /* Up to 64. With several ranks, those of rank 0 are stored. */
  size_t metric_count;
} ckpt_save_options;

typedef struct ckpt_save ckpt_save;

/* Starts saving the state as it is now: host memory as of this call, GPU memory as of this point
 * in the stream. Changing it before it is captured fails the save with CKPT_ABORTED.
 *
 * If the server restarts, the save starts over by itself, within the timeout. That needs the bytes:
 * either they were all copied, or no call has said yet that they are captured.
 *
 * A run has one history. Once rank 0's handle has restored, saved or found the run empty, the save
 * is a CKPT_CONFLICT unless the run's latest checkpoint is one that the handle last saved or has
 * restored since. Checkpoints that are known to be damaged are passed over.
 *
 * Waits first for the run's previous save, and returns its failure if nobody has seen that. Every
 * rank must save the same steps, and try each equally often; a call that only returned the
 * previous failure is no try. */
CKPT_API ckpt_error* ckpt_save_start(ckpt_run* run, int64_t step, const ckpt_state* state,
                                     const ckpt_save_options* options, ckpt_save** save);
/* For a rank that cannot build its state: counts as its try, and fails the save on the others. */
CKPT_API void ckpt_save_decline(ckpt_run* run, int64_t step, const char* reason);
/* What the checkpoint will be found by, also after CKPT_OUTCOME_UNKNOWN. The id is new each
 * time that the save starts over, so it is final only once the save has ended. */
CKPT_API int64_t ckpt_save_step(const ckpt_save* save);
CKPT_API ckpt_id ckpt_save_id(const ckpt_save* save);
/* Returns once the memory may be changed or freed, which also holds after any failure but
 * CKPT_PENDING. A negative `wait_ms` waits as long as the save makes progress. */
CKPT_API ckpt_error* ckpt_save_wait_captured(ckpt_save* save, int64_t wait_ms);
/* Returns once the checkpoint, from all ranks, would survive a power cut. `report` may be NULL. */
CKPT_API ckpt_error* ckpt_save_wait_durable(ckpt_save* save, int64_t wait_ms, ckpt_report** report);
typedef enum ckpt_moment { CKPT_CAPTURED = 1, CKPT_DURABLE = 2 } ckpt_moment;
/* Whether that wait would now return, after at most `wait_ms`. A failure stays unseen. */
CKPT_API int ckpt_save_reached(ckpt_save* save, ckpt_moment moment, int64_t wait_ms);
/* Lets a save that is held go on. Freeing one that is still held cancels it. */
CKPT_API void ckpt_save_commit(ckpt_save* save);
/* Asks the save to stop, on every rank. A commit that has begun still finishes; a wait tells. */
CKPT_API void ckpt_save_cancel(ckpt_save* save);
/* Waits for the save. A failure that nobody has seen is logged, and kept for the run to return. */
CKPT_API void ckpt_save_free(ckpt_save* save);

/* ---- Finding and restoring ---- */

/* As a step to find: the highest committed one. */
#define CKPT_STEP_LATEST (-1)

typedef struct ckpt_info {
  size_t struct_size;
  const char* run;
  int64_t step;
  ckpt_id id;
  int64_t created_unix_ms;
  uint64_t bytes;        /* Of all tensors and blobs. */
  uint64_t stored_bytes; /* Compressed, and with equal shards counted once. */
  uint64_t tensors;
  uint64_t blobs;
  int32_t world_size;
  int32_t pinned;
  const char* damage; /* Why its manifest is unreadable, or "". Then only step and id are known. */
  int64_t suspect;    /* Non-zero: a file that it uses has failed a check. A verify says more. */
  int64_t damaged;    /* Non-zero: `damage` is set, or bytes of its own have failed a check. */
  const char* writer; /* Who saved it: the name of a token or a user, or an address. May be "". */
  const char* origin; /* The host and process that saved it, by their own word. May be "". */
  const ckpt_metric* metrics;
  size_t metric_count;
  int64_t
      best; /* Non-zero, in a listing: it is the best by the keep_best of the run's last save. */
  int32_t archived;      /* Non-zero: the server's archive has it. */
  int32_t only_archived; /* Non-zero: it has left the disks, so a restore first brings it back. */
} ckpt_info;

/* A tensor or blob in a checkpoint. A per-rank name has one entry for each rank that saved it. */
typedef struct ckpt_entry {
  size_t struct_size;
  const char* name;
  size_t name_length;
  ckpt_dtype dtype;
  uint32_t flags; /* CKPT_VIEW_BLOB, CKPT_VIEW_PER_RANK */
  size_t ndim;
  const int64_t* shape; /* Of the whole tensor. */
  uint64_t bytes;
  int64_t rank; /* -1 unless per-rank. */
} ckpt_entry;

typedef struct ckpt_checkpoint ckpt_checkpoint;

/* Finds a checkpoint, and keeps its bytes on the server until the handle is freed. If that hold
 * lapses, in a long pause or a restart of the server, the handle finds the same checkpoint again.
 * These two are the only calls on the way to a restore that return CKPT_NOT_FOUND. */
CKPT_API ckpt_error* ckpt_find(ckpt_run* run, int64_t step, ckpt_checkpoint** checkpoint);
CKPT_API ckpt_error* ckpt_find_id(ckpt_run* run, const ckpt_id* id, ckpt_checkpoint** checkpoint);

/* How far a follower has come. Start with the `step` to go on after, or -1, and the rest zero. */
typedef struct ckpt_cursor {
  size_t struct_size;
  int64_t step;
  int64_t created_unix_ms;
  /* Set by ckpt_follow: the last of the steps that were removed or damaged before their turn, or
   * -1. */
  int64_t missed_step;
} ckpt_cursor;

/* Waits for the next checkpoint, finds it, and moves the cursor to it. After a rewind or an
 * overwrite, a step may come again. CKPT_PENDING if none has come after `wait_ms`, unless that is
 * negative. */
CKPT_API ckpt_error* ckpt_follow(ckpt_run* run, ckpt_cursor* cursor, int64_t wait_ms,
                                 ckpt_checkpoint** checkpoint);

/* Valid while the handle lives. */
CKPT_API const ckpt_info* ckpt_checkpoint_info(const ckpt_checkpoint* checkpoint);
/* Visits every entry, ordered by name and rank. An entry is valid during its visit. */
CKPT_API ckpt_error* ckpt_checkpoint_entries(ckpt_checkpoint* checkpoint,
                                             void (*visit)(void* context, const ckpt_entry* entry),
                                             void* context);
CKPT_API void ckpt_checkpoint_free(ckpt_checkpoint* checkpoint);

typedef struct ckpt_restore_options {
  size_t struct_size;
  /* The restore waits for the work queued on this CUDA stream before it writes; see the save. */
  void* stream;
  ckpt_progress_fn progress; /* Called from the caller's thread. */
  void* progress_context;
  int64_t relaxed; /* Non-zero: missing and unread names go into the report, not into an error. */
  int64_t peek;    /* Non-zero: the job does not go on from this, so its saves may not follow it. */
  int64_t gpu_headroom; /* For a fetch. It is as in ckpt_save_options. */
} ckpt_restore_options;

/* Fills the state's memory and checks it there. Names, dtypes and shapes are compared first: after
 * CKPT_MISMATCH nothing was written. Nothing is in flight once the call has returned. If the server
 * restarts, it goes on where it was, within the timeout. */
CKPT_API ckpt_error* ckpt_checkpoint_restore(ckpt_checkpoint* checkpoint, const ckpt_state* state,
                                             const ckpt_restore_options* options,
                                             ckpt_report** report);
/* Has the server read every byte from its disks and check it. CKPT_CORRUPT names what is damaged.
 * Only `progress` is used of the options. */
CKPT_API ckpt_error* ckpt_checkpoint_verify(ckpt_checkpoint* checkpoint,
                                            const ckpt_restore_options* options,
                                            ckpt_report** report);

/* ---- Updating a state that is in use ---- */

typedef struct ckpt_update ckpt_update;

/* Finds from its digests what the state lacks of the checkpoint, and brings that. It only reads the
 * state, which may stay in use but must not change or move. Differences wait in host memory.
 * Anything else waits in spare GPU memory, and then in host memory. The checkpoint may be freed
 * afterwards. */
CKPT_API ckpt_error* ckpt_checkpoint_fetch(ckpt_checkpoint* checkpoint, const ckpt_state* state,
                                           const ckpt_restore_options* options,
                                           ckpt_update** update);
/* Waits for the work on the stream, changes the state in place and checks it. Nothing else may use
 * the state meanwhile. It needs no server, and works once.
 *
 * CKPT_CORRUPT means that the state is now a mixture, which another update mends. After any other
 * failure nothing was written: CKPT_ABORTED says that the state has changed since the fetch.
 *
 * In the report, `seconds` is the time of this call, and `seconds_to_capture` that of the fetch.
 * The bytes that were copied are those that had no differences, by where they waited. */
CKPT_API ckpt_error* ckpt_update_apply(ckpt_update* update, void* stream, ckpt_report** report);
CKPT_API void ckpt_update_free(ckpt_update* update);

/* ---- Managing checkpoints ---- */

/* An info is valid during its visit. */
typedef void (*ckpt_info_fn)(void* context, const ckpt_info* info);

/* Visits the run's checkpoints by ascending step; none, if there is no such run. */
CKPT_API ckpt_error* ckpt_run_list(ckpt_run* run, ckpt_info_fn visit, void* context);
/* Visits, by run and step, the checkpoints of all runs on ckpt://HOST[:PORT], or with
 * ckpt://HOST[:PORT]/PREFIX those of the run PREFIX and of the runs under PREFIX/. */
CKPT_API ckpt_error* ckpt_list(const char* url, const ckpt_run_options* options, ckpt_info_fn visit,
                               void* context);
/* Removing a pinned checkpoint is a CKPT_CONFLICT. Restores that are under way finish. */
CKPT_API ckpt_error* ckpt_run_remove(ckpt_run* run, int64_t step);
/* Removes nothing if any checkpoint of the run is pinned. `removed` may be NULL. */
CKPT_API ckpt_error* ckpt_run_remove_all(ckpt_run* run, uint64_t* removed);
/* Waits for the last save, and removes the steps above this one, all or none. CKPT_NOT_FOUND if the
 * run lacks this step, and CKPT_CONFLICT if a later one is pinned. `removed` may be NULL. */
CKPT_API ckpt_error* ckpt_run_rewind(ckpt_run* run, int64_t step, uint64_t* removed);
/* A pinned checkpoint is safe from retention, removal and overwriting. */
CKPT_API ckpt_error* ckpt_run_set_pinned(ckpt_run* run, int64_t step, int pinned);

/* ---- Arenas: GPU memory that can be given up, and put back at the same addresses ---- */

typedef struct ckpt_arena ckpt_arena;

/* On the GPU with this ordinal, in its primary context. Only that GPU can reach the memory. */
CKPT_API ckpt_error* ckpt_arena_create(int device, ckpt_arena** arena);
/* Frees its memory too, once all of ckpt_arena_pool_allocate's is freed. The checkpoint of a
 * suspended arena stays pinned. */
CKPT_API void ckpt_arena_destroy(ckpt_arena* arena);

/* The memory is not saved, and is zeroes after a resume. */
#define CKPT_ARENA_DISCARD 1u

/* Takes whole pages of the GPU, which are 2 MiB, so allocate large blocks and divide them. */
CKPT_API ckpt_error* ckpt_arena_allocate(ckpt_arena* arena, size_t bytes, uint32_t flags,
                                         void** data);
/* Waits for the GPU, as cudaFree does. It works on a suspended arena too. */
CKPT_API ckpt_error* ckpt_arena_free(ckpt_arena* arena, void* data);

typedef struct ckpt_arena_options {
  size_t struct_size;
  const char* transport; /* These two are as in ckpt_run_options. */
  int64_t timeout_ms;
  ckpt_progress_fn progress; /* It must not call the arena. */
  void* progress_context;
  /* Non-zero in a resume: leave the checkpoint pinned, for other copies of this process. */
  int64_t keep;
  /* As in ckpt_run_options. A resume that gives none of them uses the suspend's. */
  const char* token_file;
  const char* tls_ca;
  const char* tls_cert;
  const char* tls_key;
} ckpt_arena_options;

/* Saves the memory as the next step of ckpt://HOST[:PORT]/RUN, or as its @STEP, and pins that. Then
 * it closes its connections and unmaps the memory, which nothing may touch from this call until a
 * resume. After a failure the memory is as it was, unless ckpt_arena_suspended says otherwise. The
 * checkpoint of the last suspend is removed if it is in the same run, and not pinned. */
CKPT_API ckpt_error* ckpt_arena_suspend(ckpt_arena* arena, const char* url,
                                        const ckpt_arena_options* options, ckpt_report** report);
/* Maps and fills the memory, and unpins the checkpoint. After a failure the arena is still
 * suspended, and this can be tried again. */
CKPT_API ckpt_error* ckpt_arena_resume(ckpt_arena* arena, const ckpt_arena_options* options,
                                       ckpt_report** report);
CKPT_API int ckpt_arena_suspended(ckpt_arena* arena);

/* For caching allocators that take two plain functions, as PyTorch's CUDAPluggableAllocator does.
 * They allocate from the arena that the calling thread has chosen, which may be NULL for none. A
 * failure gives NULL. */
CKPT_API ckpt_error* ckpt_arena_pool_choose(ckpt_arena* arena, uint32_t flags);
CKPT_API void* ckpt_arena_pool_allocate(size_t bytes, int device, void* stream);
CKPT_API void ckpt_arena_pool_free(void* data, size_t bytes, int device, void* stream);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*) */

#endif /* CKPT_CKPT_H_ */
