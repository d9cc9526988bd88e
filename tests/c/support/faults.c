/* The linker's --wrap sends the library's calls here. */
#include "faults.h"

#include <errno.h>
#include <pthread.h>
#include <stdatomic.h>

static atomic_int calls_left = -1;
static _Atomic fault struck;
static _Thread_local long allocations;

void fault_arm(int call) {
    struck = FAULT_NONE;
    calls_left = call;
}

fault fault_disarm(void) {
    calls_left = -1;
    return struck;
}

/* The first test is relaxed, so that it orders nothing and hides no race. */
bool fault_strikes(fault kind) {
    allocations += kind == FAULT_HOST;
    if (atomic_load_explicit(&calls_left, memory_order_relaxed) < 0 || calls_left-- != 0)
        return false;
    struck = kind;
    errno = ENOMEM;
    return true;
}

long host_allocations_of_this_thread(void) { return allocations; }

// NOLINTBEGIN(bugprone-macro-parentheses)
#define WRAP(result, name, failure, parameters, arguments)                                         \
    result __real_##name parameters;                                                               \
    result __wrap_##name parameters {                                                              \
        return fault_strikes(FAULT_HOST) ? failure : __real_##name arguments;                      \
    }

WRAP(void *, malloc, NULL, (size_t bytes), (bytes))
WRAP(void *, calloc, NULL, (size_t count, size_t bytes), (count, bytes))
WRAP(void *, reallocarray, NULL, (void *old, size_t count, size_t bytes), (old, count, bytes))
WRAP(char *, strdup, NULL, (const char *text), (text))
WRAP(char *, strndup, NULL, (const char *text, size_t most), (text, most))
WRAP(int, posix_memalign, ENOMEM, (void **to, size_t unit, size_t bytes), (to, unit, bytes))
WRAP(int, pthread_create, EAGAIN,
     (pthread_t * thread, const pthread_attr_t *how, void *(*start)(void *), void *argument),
     (thread, how, start, argument))
// NOLINTEND(bugprone-macro-parentheses)
