/* Device memory, pointer checks and mailboxes. */
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "cuda/driver.h"
#include "cuda/gpu.h"

nib_status gpu_alloc(size_t bytes, void **memory) {
    void *context;
    *memory = NULL;
    NIB_TRY(context_ensure(&context));
    return driver_check(driver.cuMemAlloc(memory, bytes), "allocating %zu bytes on the GPU", bytes);
}

void gpu_free(void *memory) {
    void *context;
    if (memory && context_ensure(&context) == NIB_OK)
        driver.cuMemFree(memory);
}

nib_status gpu_copy(void *to, const void *from, size_t bytes) {
    void *context;
    NIB_TRY(context_ensure(&context));
    /* cuMemcpy neither waits for non-blocking streams nor always finishes before it returns. */
    NIB_TRY(driver_check(driver.cuCtxSynchronize(), "earlier work on the GPU"));
    int result = driver.cuMemcpy(to, from, bytes);
    return driver_check(result ? result : driver.cuCtxSynchronize(),
                        "copying %zu bytes from %p to %p", bytes, from, to);
}

nib_status gpu_wait(void *stream) {
    NIB_TRY(driver_load());
    return driver_check(driver.cuStreamSynchronize(stream), "waiting for the stream");
}

nib_status gpu_check_pointer(const void *pointer, const char *name) {
    if (!pointer)
        return NIB_OK;
    NIB_TRY(driver_load());
    void *address = NULL;
    int result = driver.cuPointerGetAttribute((void *)&address, POINTER_DEVICE_ADDRESS, pointer);
    if (result == DRIVER_INVALID_VALUE || (result == 0 && address != pointer))
        return BAD_ARGUMENT("%s (%p) is host memory, freed, or on another GPU; it must be device "
                            "memory of the current GPU",
                            name, pointer);
    return driver_check(result, "checking %s", name);
}

nib_status gpu_check_weights(const void *packed) {
    int holder, current;
    NIB_TRY(gpu_check_pointer(packed, "the packed weights' memory"));
    NIB_TRY(DRIVER_CALL(cuPointerGetAttribute, &holder, POINTER_DEVICE_INDEX, packed));
    NIB_TRY(DRIVER_CALL(cuCtxGetDevice, &current));
    if (holder == current)
        return NIB_OK;
    return BAD_ARGUMENT("the packed weights lie on device %d, but the current device is %d", holder,
                        current);
}

/* ---- Mailboxes ---- */

/* Pinning is slow, so pages are kept. Each serves one context, as it is freed along with it. */
enum { PAGE_MAILBOXES = 64, MAILBOX_BYTES = MAILBOX_WORDS * sizeof(int32_t) };

typedef struct mailbox_page {
    struct mailbox_page *next;
    unsigned long long context_id;
    int32_t (*mailboxes)[MAILBOX_WORDS];
    uint64_t taken; /* a bit for each */
} mailbox_page;

static pthread_mutex_t pages_lock = PTHREAD_MUTEX_INITIALIZER;
static mailbox_page *pages; /* newest first, so a reused address finds its present owner */

static nib_status take_from_pages(unsigned long long context_id, int32_t **words) {
    mailbox_page *page = pages;
    while (page && (page->context_id != context_id || page->taken == UINT64_MAX))
        page = page->next;
    if (!page) {
        page = malloc(sizeof *page);
        CHECK_ALLOCATED(page);
        void *memory;
        int result = driver.cuMemHostAlloc(&memory, (size_t)PAGE_MAILBOXES * MAILBOX_BYTES,
                                           HOST_ALLOC_PORTABLE | HOST_ALLOC_MAPPED);
        if (result) {
            free(page);
            return driver_check(result, "allocating pinned host memory");
        }
        *page = (mailbox_page){.next = pages, .context_id = context_id, .mailboxes = memory};
        pages = page;
    }
    int slot = __builtin_ctzll(~page->taken);
    page->taken |= UINT64_C(1) << slot;
    *words = memset(page->mailboxes[slot], 0, MAILBOX_BYTES);
    return NIB_OK;
}

nib_status mailbox_take(int32_t **words) {
    void *context;
    unsigned long long context_id;
    *words = NULL;
    NIB_TRY(context_ensure(&context));
    NIB_TRY(DRIVER_CALL(cuCtxGetId, context, &context_id));
    pthread_mutex_lock(&pages_lock);
    nib_status status = take_from_pages(context_id, words);
    pthread_mutex_unlock(&pages_lock);
    return status;
}

void mailbox_return(int32_t *words) {
    pthread_mutex_lock(&pages_lock);
    for (mailbox_page *page = pages; page; page = page->next) {
        uintptr_t slot = ((uintptr_t)words - (uintptr_t)page->mailboxes) / MAILBOX_BYTES;
        if (slot < PAGE_MAILBOXES) {
            page->taken &= ~(UINT64_C(1) << slot);
            break;
        }
    }
    pthread_mutex_unlock(&pages_lock);
}
