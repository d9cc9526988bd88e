/* How a C test says what it left out. `make test` ends by listing these lines. */
#ifndef NIB_TESTS_SKIPPING_H
#define NIB_TESTS_SKIPPING_H

#include <errno.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>

/* The exit status of a program that checked nothing. */
enum { SKIPPED = 77 };

#define SLOW "slow: run by `make test-full`"

static inline void report_skip(const char *what, const char *reason) {
    printf("Skipped: %s: %s, %s\n", reason, program_invocation_short_name, what);
    fflush(stdout);
}

/* Ends a cmocka test. */
#define SKIP_TEST(reason) (report_skip("some tests", reason), skip())

/* `make test-full` and `pytest --full` set this. */
static inline bool is_full_run(void) { return getenv("NIBBLE_TEST_FULL") != NULL; }

#endif
