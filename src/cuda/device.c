/* Devices and contexts. */
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "backend/backend.h"
#include "cuda/driver.h"
#include "cuda/gpu.h"

typedef struct device_facts {
    struct device_facts *next;
    int index;
    size_t memory_bytes;
    gpu gpu; /* with no context */
} device_facts;

static nib_status read_attribute(int index, int attribute, int *value) {
    return DRIVER_CALL(cuDeviceGetAttribute, value, attribute, index);
}

static nib_status query_facts(int index, device_facts *facts) {
    char *name = facts->gpu.name;
    int major = 0, minor = 0, clock_khz = 0, memory_khz = 0, bus_bits = 0;
    NIB_TRY(read_attribute(index, DEVICE_CAPABILITY_MAJOR, &major));
    NIB_TRY(read_attribute(index, DEVICE_CAPABILITY_MINOR, &minor));
    NIB_TRY(read_attribute(index, DEVICE_CLOCK_KHZ, &clock_khz));
    NIB_TRY(read_attribute(index, DEVICE_MEMORY_CLOCK_KHZ, &memory_khz));
    NIB_TRY(read_attribute(index, DEVICE_MEMORY_BUS_BITS, &bus_bits));
    NIB_TRY(DRIVER_CALL(cuDeviceGetName, name, sizeof facts->gpu.name - 1, index));
    NIB_TRY(DRIVER_CALL(cuDeviceTotalMem, &facts->memory_bytes, index));

    int capability = 10 * major + minor;
    const profile *known = profile_serving(capability);
    if (!known)
        return nib_set_error(NIB_ERROR_DEVICE,
                             "device %d (%s) has compute capability %d.%d; Nibble needs 6.0 or "
                             "later",
                             index, name, major, minor);
    facts->index = index;
    facts->gpu.unknown_capability = (int)known->target == capability ? 0 : capability;
    profile *device = &facts->gpu.profile;
    *device = *known;
    NIB_TRY(read_attribute(index, DEVICE_MULTIPROCESSORS, &device->multiprocessors));
    NIB_TRY(read_attribute(index, DEVICE_SMEM_PER_BLOCK_OPT_IN, &device->smem_per_block));
    NIB_TRY(read_attribute(index, DEVICE_SMEM_PER_SM, &device->smem_per_sm));
    device->bytes_per_second = 2e3 * memory_khz * bus_bits / 8; /* two transfers a clock */
    device->clock_hz = 1e3 * clock_khz;
    device->is_geforce = strstr(name, "GeForce") != NULL;
    return NIB_OK;
}

/* Remembered, because the driver is slow to report clock rates. */
static nib_status facts_of(int index, device_facts *facts) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static device_facts *known;

    nib_status status = NIB_OK;
    pthread_mutex_lock(&lock);
    device_facts *entry = known;
    while (entry && entry->index != index)
        entry = entry->next;
    *facts = entry ? *entry : (device_facts){.next = known};
    if (!entry) {
        status = query_facts(index, facts);
        entry = status == NIB_OK ? malloc(sizeof *entry) : NULL;
        if (entry) {
            *entry = *facts;
            known = entry;
        }
    }
    pthread_mutex_unlock(&lock);
    return status;
}

nib_status cuda_device_count(int32_t *count) {
    *count = 0;
    NIB_TRY(driver_load());
    NIB_TRY(DRIVER_CALL(cuDeviceGetCount, count));
    return *count ? NIB_OK : nib_set_error(NIB_ERROR_DEVICE, "the NVIDIA driver finds no GPU");
}

nib_status cuda_device_get(int32_t index, nib_device *device) {
    int32_t count;
    NIB_TRY(cuda_device_count(&count));
    if (index < -1 || index >= count)
        return BAD_ARGUMENT("device index is %d; it must be from -1 to %d", index, count - 1);
    if (index == -1) {
        void *context;
        NIB_TRY(DRIVER_CALL(cuCtxGetCurrent, &context));
        index = 0;
        if (context)
            NIB_TRY(DRIVER_CALL(cuCtxGetDevice, &index));
    }
    device_facts facts;
    NIB_TRY(facts_of(index, &facts));
    memcpy(device->name, facts.gpu.name, sizeof device->name);
    device->target = facts.gpu.profile.target;
    device->multiprocessors = facts.gpu.profile.multiprocessors;
    device->memory_bytes = (int64_t)facts.memory_bytes;
    device->bytes_per_second = facts.gpu.profile.bytes_per_second;
    device->flops = profile_flops(&facts.gpu.profile);
    return NIB_OK;
}

nib_status context_ensure(void **context) {
    NIB_TRY(driver_load());
    NIB_TRY(DRIVER_CALL(cuCtxGetCurrent, context));
    if (*context)
        return NIB_OK;
    NIB_TRY(DRIVER_CALL(cuDevicePrimaryCtxRetain, context, 0));
    return DRIVER_CALL(cuCtxSetCurrent, *context);
}

nib_status gpu_current(gpu *device) {
    void *context;
    int index;
    device_facts facts;
    NIB_TRY(context_ensure(&context));
    NIB_TRY(DRIVER_CALL(cuCtxGetDevice, &index));
    NIB_TRY(facts_of(index, &facts));
    *device = facts.gpu;
    device->context = context;
    return NIB_OK;
}

static nib_status device_of(void *context, int *index) {
    NIB_TRY(DRIVER_CALL(cuCtxPushCurrent, context));
    nib_status status = DRIVER_CALL(cuCtxGetDevice, index);
    driver.cuCtxPopCurrent(&context);
    return status;
}

nib_status gpu_enter(const gpu *device) {
    void *current;
    NIB_TRY(driver_load());
    NIB_TRY(DRIVER_CALL(cuCtxGetCurrent, &current));
    if (current == device->context)
        return NIB_OK;
    if (!current)
        return DRIVER_CALL(cuCtxSetCurrent, device->context);

    int owner, caller;
    NIB_TRY(device_of(device->context, &owner));
    NIB_TRY(device_of(current, &caller));
    return BAD_ARGUMENT("the handle was made in a context of device %d, but this thread's current "
                        "context is another one, of device %d",
                        owner, caller);
}
