/* Threads last for one call, so there is no pool to share, to fork or to shut down. */
#include "cpu/cpu.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>

enum { MAX_THREADS = 64, WORK_PER_THREAD = 1 << 20 };

typedef struct queue {
    cpu_task task;
    void *argument;
    int64_t count;
    _Atomic int64_t next;
} queue;

static void *drain(void *context) {
    queue *tasks = context;
    for (int64_t index; (index = tasks->next++) < tasks->count;)
        tasks->task(tasks->argument, index);
    return NULL;
}

static int usable_cores(void) {
    cpu_set_t cores;
    return sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : MAX_THREADS;
}

void cpu_parallel(const nib_options *options, cpu_task task, void *argument, int64_t count,
                  double work) {
    if (options && options->parallel_for) {
        options->parallel_for(options->parallel_context, task, argument, count);
        return;
    }
    int64_t wanted = min_i64(min_i64(count, MAX_THREADS), (int64_t)(work / WORK_PER_THREAD));
    if (wanted > 1)
        wanted = min_i64(wanted, usable_cores());

    /* The caller's thread works too, and takes the share of any thread that cannot start. */
    queue tasks = {task, argument, count, 0};
    pthread_t threads[MAX_THREADS];
    int started = 0;
    while (started + 1 < wanted && pthread_create(&threads[started], NULL, drain, &tasks) == 0)
        started++;
    drain(&tasks);
    while (started)
        pthread_join(threads[--started], NULL);
}
