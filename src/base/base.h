/* Small things that every layer uses. */
#ifndef NIB_BASE_H
#define NIB_BASE_H

#include "nibble.h"

#define NIB_TRY(call)                                                                              \
    do {                                                                                           \
        nib_status status_ = (call);                                                               \
        if (status_ != NIB_OK)                                                                     \
            return status_;                                                                        \
    } while (0)

#define NIB_COUNT(array) ((int)(sizeof(array) / sizeof((array)[0])))

static inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
static inline int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }
static inline int64_t min_i64(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t max_i64(int64_t a, int64_t b) { return a > b ? a : b; }

/* Of positive numbers. */
static inline int64_t gcd_i64(int64_t a, int64_t b) { return a % b ? gcd_i64(b, a % b) : b; }
static inline int64_t lcm_i64(int64_t a, int64_t b) { return a / gcd_i64(a, b) * b; }

#endif
