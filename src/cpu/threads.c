/* One pool of threads for the process, which serves one call at a time.
 *
 * The caller publishes its tasks, offers some seats, and works too. It then withdraws the seats and
 * waits only for threads that took one, so a thread that is slow to wake delays nobody. A thread
 * counts itself active before it takes a seat, which keeps the tasks alive while it can see them.
 */
#include "cpu/cpu.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <time.h>

enum { MAX_THREADS = 256, WORK_PER_THREAD = 1 << 14, SPIN_MICROSECONDS = 100 };

typedef struct queue {
    cpu_task task;
    void *argument;
    int64_t count;
    _Atomic int64_t next;
} queue;

static struct thread_pool {
    atomic_bool taken; /* its holder alone writes the next three */
    queue *tasks;
    int started;
    pthread_t threads[MAX_THREADS];

    atomic_int seats, active, sleeping;
    atomic_bool stopping;
    pthread_mutex_t lock;
    pthread_cond_t wake;
} pool;

double cpu_microseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec * 1e6 + (double)now.tv_nsec / 1e3;
}

static void drain(queue *tasks) {
    for (int64_t index; (index = tasks->next++) < tasks->count;)
        tasks->task(tasks->argument, index);
}

static bool is_idle(void) { return pool.seats <= 0 && !pool.stopping; }

static void wait_for_work(void) {
    double deadline = cpu_microseconds() + SPIN_MICROSECONDS;
    while (is_idle() && cpu_microseconds() < deadline)
        sched_yield();
    if (!is_idle())
        return;
    pthread_mutex_lock(&pool.lock);
    pool.sleeping++;
    while (is_idle())
        pthread_cond_wait(&pool.wake, &pool.lock);
    pool.sleeping--;
    pthread_mutex_unlock(&pool.lock);
}

static void wake_sleepers(void) {
    if (!pool.sleeping)
        return;
    pthread_mutex_lock(&pool.lock);
    pthread_cond_broadcast(&pool.wake);
    pthread_mutex_unlock(&pool.lock);
}

static void *serve(void *unused) {
    DEFAULT_FLOAT_MODE();
    for (wait_for_work(); !pool.stopping; wait_for_work()) {
        pool.active++;
        if (pool.seats-- > 0)
            drain(pool.tasks);
        pool.active--;
    }
    return unused;
}

/* A forked child has none of its parent's threads, and starts its own. */
static void reset_pool(void) {
    pool =
        (struct thread_pool){.lock = PTHREAD_MUTEX_INITIALIZER, .wake = PTHREAD_COND_INITIALIZER};
}

__attribute__((constructor)) static void open_pool(void) {
    reset_pool();
    pthread_atfork(NULL, NULL, reset_pool);
}

/* No thread may outlive the library's code. A pool in use belongs to a process that is exiting. */
__attribute__((destructor)) static void close_pool(void) {
    if (atomic_exchange(&pool.taken, true))
        return;
    pool.stopping = true;
    wake_sleepers();
    while (pool.started)
        pthread_join(pool.threads[--pool.started], NULL);
}

/* They take no signals. Others do the share of any thread that cannot start. */
static void start_threads(int count) {
    if (pool.started >= count)
        return;
    sigset_t all, saved;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &saved);
    while (pool.started < count && !pthread_create(&pool.threads[pool.started], NULL, serve, NULL))
        pthread_setname_np(pool.threads[pool.started++], "nibble");
    pthread_sigmask(SIG_SETMASK, &saved, NULL);
}

static int quota;

static void read_quota(void) { quota = cpu_quota("/proc/self/cgroup", "/sys/fs/cgroup"); }

int cpu_thread_count(const nib_options *options) {
    if (options && options->cpu_threads)
        return (int)min_i64(options->cpu_threads, MAX_THREADS);
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, read_quota);
    cpu_set_t cores;
    int count = sched_getaffinity(0, sizeof cores, &cores) ? MAX_THREADS : CPU_COUNT(&cores);
    return (int)min_i64(min_i64(count, quota), MAX_THREADS);
}

void cpu_replace_threads(nib_options *options, const nib_threads *threads) {
    if (!threads)
        return;
    options->cpu_threads = cpu_thread_count(&(nib_options){.cpu_threads = (int32_t)threads->count});
    options->parallel_for = threads->parallel_for;
    options->parallel_context = threads->context;
}

void cpu_start_threads(const nib_options *options) {
    if (options->parallel_for || atomic_exchange(&pool.taken, true))
        return;
    start_threads(cpu_thread_count(options) - 1);
    pool.taken = false;
}

static void run_on_callers_thread(void *argument, int64_t index) {
    DEFAULT_FLOAT_MODE();
    const queue *tasks = argument;
    tasks->task(tasks->argument, index);
}

void cpu_parallel(const nib_options *options, cpu_task task, void *argument, int64_t count,
                  double work) {
    queue tasks = {task, argument, count};
    if (options && options->parallel_for) {
        options->parallel_for(options->parallel_context, run_on_callers_thread, &tasks, count);
        return;
    }
    int64_t threads = min_i64(count, (int64_t)(work / WORK_PER_THREAD));
    if (threads > 1)
        threads = min_i64(threads, cpu_thread_count(options));
    if (threads <= 1 || atomic_exchange(&pool.taken, true)) {
        drain(&tasks);
        return;
    }
    start_threads((int)threads - 1);
    pool.tasks = &tasks;
    pool.seats = (int)threads - 1;
    wake_sleepers();
    drain(&tasks);
    pool.seats = 0;
    while (pool.active)
        sched_yield();
    pool.tasks = NULL;
    pool.taken = false;
}
