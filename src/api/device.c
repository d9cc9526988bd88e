/* Devices, memory and timing. */
#include "api/handles.h"

nib_status nib_device_count(int32_t *count) {
    REQUIRE(count);
    return cuda_device_count(count);
}

nib_status nib_device_get(int32_t index, nib_device *device) {
    DEFAULT_FLOAT_MODE();
    NIB_TRY(check_struct_size("device", device, SIZE_THROUGH(nib_device, flops)));
    NIB_TRY(check_integer("", "index", index, -1, MAX_EXTENT));
    nib_device found = {.size = sizeof found};
    NIB_TRY(cuda_device_get(index, &found));
    struct_write(device, device->size, &found, sizeof found);
    return NIB_OK;
}

nib_status nib_compiler_version(int32_t *version) {
    REQUIRE(version);
    return cuda_compiler_version(version);
}

nib_status nib_alloc(nib_target target, size_t bytes, void **memory) {
    REQUIRE(memory);
    *memory = NULL;
    NIB_TRY(check_enum("", "target", NAME_TARGET, target));
    return backend_of(target)->alloc(bytes ? bytes : 1, memory);
}

void nib_free(nib_target target, void *memory) {
    if (memory)
        backend_of(target)->free(memory);
}

nib_status nib_copy(nib_target target, void *to, const void *from, size_t bytes) {
    NIB_TRY(check_enum("", "target", NAME_TARGET, target));
    if (!bytes)
        return NIB_OK;
    REQUIRE(to);
    REQUIRE(from);
    if (target != NIB_CPU &&
        ((uintptr_t)to - (uintptr_t)from < bytes || (uintptr_t)from - (uintptr_t)to < bytes) &&
        to != from)
        return BAD_ARGUMENT("to overlaps from; on a GPU they must be the same or share no byte");
    return backend_of(target)->copy(to, from, bytes);
}

nib_status nib_time(nib_target target, nib_timed_work work, void *context, int32_t calls,
                    double *microseconds) {
    NIB_TRY(check_enum("", "target", NAME_TARGET, target));
    if (!work)
        return BAD_ARGUMENT("work is NULL; it is required");
    NIB_TRY(check_integer("", "calls", calls, 1, MAX_EXTENT));
    REQUIRE(microseconds);
    return backend_of(target)->time(work, context, calls, microseconds);
}
