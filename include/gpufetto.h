/* gpufetto: a GPU tracer native to Perfetto. Link with -lgpufetto.
 *
 * Any thread may call any function. Strings are UTF-8 and are copied; NULL is
 * taken for an empty string. Settings are KEY=VALUE pairs separated by spaces.
 *
 * SPDX-License-Identifier: Apache-2.0
 */
#ifndef GPUFETTO_H
#define GPUFETTO_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Starts recording this process to the file at `path`. CUDA may already be
 * running. In `path`, %r is the rank, %p the pid, %h the host and %% a percent
 * sign. If the trace cannot have that name, for example because another
 * recording is using it, the trace is saved under another name, which is
 * printed on standard error.
 * Returns a handle for gpufetto_finish, or 0 on error. */
uint64_t gpufetto_record(const char *path, const char *settings);

/* Ends a recording and waits until its file is complete. A recording that is
 * still running at exit is finished then. Returns 0, or -1 on error. */
int gpufetto_finish(uint64_t recording);

/* Makes this process a dormant data source of `traced`, which need not be
 * running yet. Returns 0, or -1 on error. */
int gpufetto_register(const char *settings);

/* Returns the message of the last call that failed on this thread. The string
 * is valid until another call fails on this thread. */
const char *gpufetto_last_error(void);

/* Returns nonzero if any session is recording. */
int gpufetto_is_recording(void);

/* Begins a range on this thread, which is also drawn on the GPU over the work
 * launched inside it. Ranges nest, with each other and with NVTX's. */
void gpufetto_range_push(const char *name);

/* Ends this thread's innermost range. */
void gpufetto_range_pop(void);

/* Marks this moment on this thread. */
void gpufetto_mark(const char *name);

/* Sets the process's counter track called `name`. */
void gpufetto_counter(const char *name, double value);

/* Fires a trigger in the `traced` sessions that wait for `name`, and in each `record --last`. */
void gpufetto_trigger(const char *name);

#ifdef __cplusplus
}
#endif

#endif /* GPUFETTO_H */
