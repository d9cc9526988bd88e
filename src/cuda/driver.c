#include "cuda/driver.h"

#include "base/base.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>

driver_functions driver;
_Atomic int driver_version;

static char load_failure[512];

nib_status driver_check(int result, const char *action, ...) {
    if (result == 0)
        return NIB_OK;
    char text[512];
    va_list values;
    va_start(values, action);
    vsnprintf(text, sizeof text, action, values);
    va_end(values);

    const char *name = NULL, *reason = NULL;
    driver.cuGetErrorName(result, &name);
    driver.cuGetErrorString(result, &reason);
    return nib_set_error(result == DRIVER_OUT_OF_MEMORY ? NIB_ERROR_MEMORY : NIB_ERROR_DEVICE,
                         "%s failed: %s (%s, %d)", text, reason ? reason : "unknown error",
                         name ? name : "CUDA error", result);
}

static nib_status open_driver(void) {
    static const struct {
        const char *symbol;
        void **slot;
    } imports[] = {
#define IMPORT(name, suffix, ...) {#name suffix, (void **)&driver.name},
        DRIVER_FUNCTIONS(IMPORT)
#undef IMPORT
    };

    void *library = dlopen("libcuda.so.1", RTLD_NOW);
    if (!library)
        return nib_set_error(NIB_ERROR_DEVICE,
                             "no NVIDIA driver (%s): install version 525 or later to use a GPU",
                             dlerror());
    for (size_t i = 0; i < sizeof imports / sizeof imports[0]; i++) {
        *imports[i].slot = dlsym(library, imports[i].symbol);
        if (!*imports[i].slot)
            return nib_set_error(NIB_ERROR_DEVICE,
                                 "the NVIDIA driver lacks %s: install version 525 or later",
                                 imports[i].symbol);
    }
    NIB_TRY(driver_check(driver.cuInit(0), "starting the NVIDIA driver"));
    int version = 0;
    driver.cuDriverGetVersion(&version);
    driver_version = version;
    return NIB_OK;
}

static void load_once(void) {
    if (open_driver() != NIB_OK)
        snprintf(load_failure, sizeof load_failure, "%s", nib_last_error());
}

nib_status driver_load(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load_once);
    return load_failure[0] ? nib_set_error(NIB_ERROR_DEVICE, "%s", load_failure) : NIB_OK;
}
