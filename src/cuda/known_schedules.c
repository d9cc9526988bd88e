/* Planning takes milliseconds, and a model repeats a few shapes in every block. So the latest
 * schedules are kept, under all that they follow from. */
#include "cuda/op.h"

#include <pthread.h>
#include <string.h>

enum { KEPT = 32 };

static struct {
    schedule_key key;
    plan_schedule schedule;
} known[KEPT];
static int next_place;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

/* Keys are compared as bytes. Padding that differs costs only the time to plan. */
void schedule_key_of(const cuda_op *op, schedule_key *key) {
    memset(key, 0, sizeof *key);
    memcpy(&key->desc, &op->desc, offsetof(nib_weights_desc, padding));
    memcpy(&key->options, &op->options, sizeof key->options);
    memcpy(&key->device, &op->device, sizeof key->device);
    /* Layers differ in range, but those that the same routes hold have the same plans. */
    key->options.range = next_route_range(&op->desc, op->options.range);
    key->tuned_plans = tuned_plans_stamp();
}

bool schedule_recall(const schedule_key *key, plan_schedule *schedule) {
    pthread_mutex_lock(&lock);
    int place = 0;
    // NOLINTNEXTLINE(bugprone-suspicious-memory-comparison)
    while (place < KEPT && memcmp(&known[place].key, key, sizeof *key) != 0)
        place++;
    if (place < KEPT)
        *schedule = known[place].schedule;
    pthread_mutex_unlock(&lock);
    return place < KEPT;
}

void schedule_remember(const schedule_key *key, const plan_schedule *schedule) {
    pthread_mutex_lock(&lock);
    memcpy(&known[next_place].key, key, sizeof *key);
    known[next_place].schedule = *schedule;
    next_place = (next_place + 1) % KEPT;
    pthread_mutex_unlock(&lock);
}
