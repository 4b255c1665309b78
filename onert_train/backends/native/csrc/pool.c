#ifndef _POSIX_C_SOURCE
#define _POSIX_C_SOURCE 200809L
#endif
#include "pool.h"

#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

/* Waking a sleeper takes longer than most waits, so a waiter first spins for a few microseconds. It then
 * yields, which hands its core to any thread that wants it, for longer than Python takes between two steps.
 */
enum { SPINS = 200, YIELDING_NANOSECONDS = 2000000 };
enum { GENERATION = 1 << 24 }; /* In a barrier's count. More than there are threads. */

static long long nanoseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1000000000LL + now.tv_nsec;
}

static void relax(void) {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  __asm__ volatile("isb");
#endif
}

static unsigned generation_of(struct ot_barrier *barrier) { return atomic_load(&barrier->count) / GENERATION; }

/* The threads' amounts add up to a generation, so the last one opens the barrier by arriving. That is one
 * transfer of a cache line between cores, which may take a quarter of a microsecond. */
void ot_barrier_wait(struct ot_barrier *barrier, int thread, int threads) {
  unsigned amount = thread ? 1 : GENERATION - (unsigned)(threads - 1);
  unsigned before = atomic_fetch_add(&barrier->count, amount), generation = before / GENERATION;
  if ((before + amount) % GENERATION == 0) {
    if (atomic_load(&barrier->sleepers) == 0) return;
    pthread_mutex_lock(&barrier->mutex);
    pthread_cond_broadcast(&barrier->opened);
    pthread_mutex_unlock(&barrier->mutex);
    return;
  }
  for (int spin = 0; spin < SPINS; spin++) {
    if (generation_of(barrier) != generation) return;
    relax();
  }
  for (long long end = nanoseconds() + YIELDING_NANOSECONDS; nanoseconds() < end; sched_yield()) {
    if (generation_of(barrier) != generation) return;
  }
  pthread_mutex_lock(&barrier->mutex);
  atomic_fetch_add(&barrier->sleepers, 1);
  while (generation_of(barrier) == generation) pthread_cond_wait(&barrier->opened, &barrier->mutex);
  atomic_fetch_sub(&barrier->sleepers, 1);
  pthread_mutex_unlock(&barrier->mutex);
}

/* Serves one caller at a time; concurrent callers get a pool each. Pools last as long as the process. */
struct pool {
  struct pool *next_idle;
  int threads, numbered;
  bool complete;
  ot_job *job;
  void *argument;
  struct ot_barrier gate, barriers[];
};

static pthread_mutex_t registry = PTHREAD_MUTEX_INITIALIZER;
static struct pool *idle_pools;

static void lock_registry(void) { pthread_mutex_lock(&registry); }
static void unlock_registry(void) { pthread_mutex_unlock(&registry); }

/* A pool, then a barrier and a handle for each thread. */
#define POOL_BYTES(threads) (sizeof(struct pool) + (size_t)(threads) * 2 * sizeof(struct ot_barrier))

#ifdef OT_THREADS
/* An exported library allocates nothing, so it has one pool. */
static _Alignas(struct pool) unsigned char only_pool[POOL_BYTES(OT_THREADS)];
static atomic_bool is_pool_taken;
static struct pool *allocate_pool(int threads) {
  return threads > OT_THREADS || atomic_exchange(&is_pool_taken, true) ? NULL : (void *)only_pool;
}
static void free_pool(struct pool *pool) { (void)pool, atomic_store(&is_pool_taken, false); }
#else
static struct pool *allocate_pool(int threads) { return aligned_alloc(_Alignof(struct pool), POOL_BYTES(threads)); }
static void free_pool(struct pool *pool) { free(pool); }
#endif

/* A forked child has none of its parent's workers. */
static void forget_pools(void) {
  idle_pools = NULL;
  free_pool(NULL);
  unlock_registry();
}

static void watch_forks(void) { pthread_atfork(lock_registry, unlock_registry, forget_pools); }

static void take_part(struct pool *pool, int thread) {
  ot_barrier_wait(&pool->gate, thread, pool->threads);
  pool->job(pool->argument, thread, pool->barriers);
  ot_barrier_wait(&pool->gate, thread, pool->threads);
}

static void *work(void *argument) {
  struct pool *pool = argument;
  /* The creator holds this mutex until it knows whether every worker has started. */
  pthread_mutex_lock(&pool->gate.mutex);
  int thread = ++pool->numbered;
  pthread_mutex_unlock(&pool->gate.mutex);
  while (pool->complete) take_part(pool, thread);
  return NULL;
}

static bool start_workers(struct pool *pool) {
  pthread_t *workers = (void *)(pool->barriers + pool->threads);
  /* Workers inherit the mask, which leaves signals to the application's threads. */
  sigset_t all, previous;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &previous);
  pthread_mutex_lock(&pool->gate.mutex);
  int started = 0;
  while (started < pool->threads - 1 && pthread_create(&workers[started], NULL, work, pool) == 0) started++;
  pool->complete = started == pool->threads - 1;
  pthread_mutex_unlock(&pool->gate.mutex);
  pthread_sigmask(SIG_SETMASK, &previous, NULL);
  for (int i = 0; i < started; i++) {
    if (pool->complete) {
      pthread_detach(workers[i]);
    } else {
      pthread_join(workers[i], NULL);
    }
  }
  return pool->complete;
}

static void init_barrier(struct ot_barrier *barrier) {
  pthread_mutex_init(&barrier->mutex, NULL);
  pthread_cond_init(&barrier->opened, NULL);
}

static struct pool *new_pool(int threads) {
  struct pool *pool = allocate_pool(threads);
  if (!pool) return NULL;
  memset(pool, 0, POOL_BYTES(threads));
  pool->threads = threads;
  init_barrier(&pool->gate);
  for (int i = 0; i < threads; i++) init_barrier(&pool->barriers[i]);
  if (start_workers(pool)) return pool;
  free_pool(pool);
  return NULL;
}

static struct pool *acquire(int threads) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, watch_forks);
  lock_registry();
  struct pool **link = &idle_pools;
  while (*link && (*link)->threads != threads) link = &(*link)->next_idle;
  struct pool *pool = *link;
  if (pool) *link = pool->next_idle;
  unlock_registry();
  return pool ? pool : new_pool(threads);
}

bool ot_parallel(int threads, ot_job *job, void *argument) {
  struct pool *pool = acquire(threads);
  if (!pool) return false;
  pool->job = job;
  pool->argument = argument;
  take_part(pool, 0);
  lock_registry();
  pool->next_idle = idle_pools;
  idle_pools = pool;
  unlock_registry();
  return true;
}
