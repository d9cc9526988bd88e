#include "cuda/nvrtc.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "backend/backend.h"
#include "base/base.h"

nvrtc_library nvrtc;

static pthread_mutex_t load_lock = PTHREAD_MUTEX_INITIALIZER;

static const char *const usual_names[] = {
    "libnvrtc.so.13",
    "libnvrtc.so.12",
    "/usr/local/cuda/lib64/libnvrtc.so.13",
    "/usr/local/cuda/lib64/libnvrtc.so.12",
};

const char *environment(const char *name) {
    const char *value = secure_getenv(name);
    return value ? value : "";
}

static void *open_library(int flags) {
    const char *chosen = environment("NIBBLE_NVRTC");
    if (*chosen)
        return dlopen(chosen, flags);
    void *library = NULL;
    for (int i = 0; i < NIB_COUNT(usual_names) && !library; i++)
        library = dlopen(usual_names[i], flags);
    return library;
}

/* NVRTC opens its builtins by bare name, which misses a folder off the search path, such as pip's,
 * or finds another installation's. A library that is already loaded under that name wins. */
static void preload_builtins(int major, int minor) {
    const char *slash = strrchr(nvrtc.path, '/');
    char path[PATH_MAX + 64];
    snprintf(path, sizeof path, "%.*slibnvrtc-builtins.so.%d.%d",
             slash ? (int)(slash + 1 - nvrtc.path) : 0, nvrtc.path, major, minor);
    (void)dlopen(path, RTLD_LAZY);
}

static nib_status bind_library(void *library) {
    static const struct {
        const char *symbol;
        void **slot;
    } imports[] = {
#define IMPORT(name, result, ...) {#name, (void **)&nvrtc.name},
        NVRTC_FUNCTIONS(IMPORT)
#undef IMPORT
    };

    for (int i = 0; i < NIB_COUNT(imports); i++) {
        *imports[i].slot = dlsym(library, imports[i].symbol);
        if (!*imports[i].slot)
            return nib_set_error(
                NIB_ERROR_COMPILE,
                "NIBBLE_NVRTC must name NVRTC 12 or 13, such as libnvrtc.so.13: %s", dlerror());
    }
    Dl_info file;
    if (!dladdr(*imports[0].slot, &file) || !realpath(file.dli_fname, nvrtc.path))
        nvrtc.path[0] = '\0';
    int major = 0, minor = 0;
    nvrtc.nvrtcVersion(&major, &minor);
    preload_builtins(major, minor);
    nvrtc.version = 1000 * major + 10 * minor;
    return NIB_OK;
}

static nib_status find_library(void) {
    void *library = open_library(RTLD_LAZY | RTLD_NOLOAD);
    if (!library)
        library = open_library(RTLD_LAZY);
    if (library) {
        nib_status status = bind_library(library);
        if (status != NIB_OK)
            dlclose(library);
        return status;
    }
    if (*environment("NIBBLE_NVRTC"))
        return nib_set_error(NIB_ERROR_COMPILE, "cannot load the NVRTC that NIBBLE_NVRTC names: %s",
                             dlerror());
    return nib_set_error(NIB_ERROR_COMPILE,
                         "cannot find NVRTC (libnvrtc.so.13 or libnvrtc.so.12): install the CUDA "
                         "toolkit, or `pip install nvidia-cuda-nvrtc` and set NIBBLE_NVRTC to the "
                         "library, or set NIBBLE_CACHE_DIR to a bundle from `nibble compile`");
}

nib_status nvrtc_load(void) {
    pthread_mutex_lock(&load_lock);
    nib_status status = nvrtc.version ? NIB_OK : find_library();
    pthread_mutex_unlock(&load_lock);
    return status;
}

bool nvrtc_resident(void) {
    pthread_mutex_lock(&load_lock);
    bool loaded = nvrtc.version != 0;
    pthread_mutex_unlock(&load_lock);
    void *library = loaded ? NULL : open_library(RTLD_LAZY | RTLD_NOLOAD);
    if (library)
        dlclose(library);
    return loaded || library;
}

nib_status cuda_compiler_version(int32_t *version) {
    NIB_TRY(nvrtc_load());
    *version = nvrtc.version;
    return NIB_OK;
}
