/* The test for overlapping arrays, against one that marks every byte. */
#include "api/overlap.h"

#include <setjmp.h>
#include <stdarg.h>
#include <string.h>

#include <cmocka.h>

static int64_t below(int64_t limit) {
    static uint64_t state;
    state = state * 6364136223846793005U + 1442695040888963407U;
    return (int64_t)(state >> 33) % limit;
}

static uint8_t marks[2][2048];

/* Adds a view of random strides to `use`. Returns whether it has any byte twice. */
static bool add_view(memory_use *use, access_kind access, uint8_t *marked) {
    const int64_t usual[] = {2, 4, 8, 12, 24, 48};
    int64_t strides[MAX_AXES], extents[MAX_AXES], start = below(40), count = 1;
    for (int i = 0; i < MAX_AXES; i++) {
        strides[i] = below(2) ? usual[below(NIB_COUNT(usual))] : 1 + below(70);
        count *= extents[i] = below(2) ? 1 : 1 + below(4);
    }
    nib_view view = {marks[0] + start, strides[4], strides[3], strides[2], strides[1], strides[0]};
    use_view(use, access, "view", &view, NIB_F16, extents);
    bool repeats = false;
    for (int64_t element = 0; element < count; element++) {
        int64_t at = start, rest = element;
        for (int i = 0; i < MAX_AXES; rest /= extents[i++])
            at += rest % extents[i] * strides[i];
        repeats |= marked[at] || marked[at + 1];
        marked[at] = marked[at + 1] = 1;
    }
    return repeats;
}

static void the_test_is_exact(void **state) {
    (void)state;
    enum { CASES = 20000 };
    int refused = 0;
    for (int i = 0; i < CASES; i++) {
        memory_use use = {0};
        memset(marks, 0, sizeof marks);
        add_view(&use, READ, marks[0]);
        bool overlap = add_view(&use, WRITTEN, marks[1]);
        for (size_t at = 0; at < sizeof marks[0]; at++)
            overlap |= marks[0][at] & marks[1][at];
        assert_int_equal(check_overlaps(&use), overlap ? NIB_ERROR_ARGUMENT : NIB_OK);
        refused += overlap;
    }
    assert_in_range(refused, CASES / 5, CASES - CASES / 5);
}

/* A step for each row would not end. */
static void slices_of_one_buffer_take_a_few_steps(void **state) {
    (void)state;
    for (int start = 2; start <= 3; start++) {
        memory_use use = {0};
        use_rows(&use, READ, "left", marks[0], 3, 8, MAX_AREA / 8);
        use_rows(&use, RESULT, "right", marks[0] + start, 5, 8, MAX_AREA / 8);
        assert_int_equal(check_overlaps(&use), start < 3 ? NIB_ERROR_ARGUMENT : NIB_OK);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_test_is_exact),
        cmocka_unit_test(slices_of_one_buffer_take_a_few_steps),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
