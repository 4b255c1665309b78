/* Threads that wait between jobs, and barriers among them. */
#ifndef OT_POOL_H
#define OT_POOL_H

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>

struct ot_barrier {
  _Alignas(64) atomic_uint count;
  atomic_int sleepers;
  pthread_mutex_t mutex;
  pthread_cond_t opened;
};

/* Returns once each of the threads, numbered from 0, has called it. */
void ot_barrier_wait(struct ot_barrier *barrier, int thread, int threads);

/* `barriers` holds one barrier for each thread, for the job to use as it likes. */
typedef void ot_job(void *argument, int thread, struct ot_barrier *barriers);

/* Runs `job` on `threads` threads, the caller being thread 0. False if they cannot be started. */
bool ot_parallel(int threads, ot_job *job, void *argument);

#endif
