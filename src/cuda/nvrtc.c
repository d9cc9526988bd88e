#include "cuda/nvrtc.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "backend/backend.h"
#include "cuda/driver.h"

nvrtc_library nvrtc_libraries[NVRTC_NAMES];

static pthread_mutex_t load_lock = PTHREAD_MUTEX_INITIALIZER;

/* In the order of preference, after $NIBBLE_NVRTC. */
static const struct {
    const char *file;
    int major;
} usual_names[NVRTC_NAMES - 1] = {
    {"libnvrtc.so.13", 13},
    {"libnvrtc.so.12", 12},
    {"/usr/local/cuda/lib64/libnvrtc.so.13", 13},
    {"/usr/local/cuda/lib64/libnvrtc.so.12", 12},
};

static const version_range ANY_VERSION = {0, INT_MAX};

const char *environment(const char *name) {
    const char *value = secure_getenv(name);
    return value ? value : "";
}

/* NVRTC opens its builtins by bare name, which misses a folder off the search path, such as pip's,
 * or finds another installation's. A library that is already loaded under that name wins. */
static void preload_builtins(const char *library, int major, int minor) {
    const char *slash = strrchr(library, '/');
    char path[PATH_MAX + 64];
    snprintf(path, sizeof path, "%.*slibnvrtc-builtins.so.%d.%d",
             slash ? (int)(slash + 1 - library) : 0, library, major, minor);
    (void)dlopen(path, RTLD_LAZY);
}

static bool bind_library(void *handle, nvrtc_library *library) {
    const struct {
        const char *symbol;
        void **slot;
    } imports[] = {
#define IMPORT(name, result, ...) {#name, (void **)&library->name},
        NVRTC_FUNCTIONS(IMPORT)
#undef IMPORT
    };

    for (int i = 0; i < NIB_COUNT(imports); i++) {
        *imports[i].slot = dlsym(handle, imports[i].symbol);
        if (!*imports[i].slot)
            return false;
    }
    Dl_info file;
    if (!dladdr(*imports[0].slot, &file) || !realpath(file.dli_fname, library->path))
        library->path[0] = '\0';
    int major = 0, minor = 0;
    library->nvrtcVersion(&major, &minor);
    preload_builtins(library->path, major, minor);
    library->version = 1000 * major + 10 * minor;
    return true;
}

/* NULL, with the loader's `reason`, if the file cannot be loaded or is not NVRTC. */
static const nvrtc_library *open_library(nvrtc_library *library, const char *file, int flags,
                                         char reason[PATH_MAX]) {
    if (library->version)
        return library;
    void *handle = dlopen(file, flags);
    if (handle && bind_library(handle, library))
        return library;
    const char *error = dlerror();
    snprintf(reason, PATH_MAX, "%s", error ? error : "");
    if (handle)
        dlclose(handle);
    return NULL;
}

static const nvrtc_library *find_library(version_range wanted, int flags, char reason[PATH_MAX]) {
    const char *chosen = environment("NIBBLE_NVRTC");
    pthread_mutex_lock(&load_lock);
    const nvrtc_library *found =
        *chosen ? open_library(nvrtc_libraries, chosen, flags, reason) : NULL;
    for (int i = 0; i < NIB_COUNT(usual_names) && !*chosen && !found; i++) {
        if (usual_names[i].major < wanted.least / 1000 || usual_names[i].major > wanted.most / 1000)
            continue;
        found = open_library(&nvrtc_libraries[i + 1], usual_names[i].file, flags, reason);
        if (found && found->version < wanted.least)
            found = NULL;
    }
    pthread_mutex_unlock(&load_lock);
    return found;
}

static version_range versions_for(nib_target target) {
    return target == NIB_CPU ? ANY_VERSION : profile_of(target)->compilers;
}

/* A driver loads cubins from any NVRTC of its own major version or an earlier one. */
version_range nvrtc_wanted(nib_target target) {
    version_range wanted = versions_for(target);
    int major = driver_version / 1000;
    if (major)
        wanted.most = (int)min_i64(wanted.most, 1000 * major + 999);
    return wanted;
}

nib_status nvrtc_load(nib_target target, const nvrtc_library **library) {
    const version_range ranges[] = {nvrtc_wanted(target), versions_for(target), ANY_VERSION};
    char reason[PATH_MAX];
    *library = NULL;
    for (int i = 0; i < NIB_COUNT(ranges) && !*library; i++) {
        *library = find_library(ranges[i], RTLD_LAZY | RTLD_NOLOAD, reason);
        if (!*library)
            *library = find_library(ranges[i], RTLD_LAZY, reason);
    }
    if (*library)
        return NIB_OK;
    if (*environment("NIBBLE_NVRTC"))
        return nib_set_error(NIB_ERROR_COMPILE,
                             "NIBBLE_NVRTC must name NVRTC 12 or 13, such as libnvrtc.so.13: %s",
                             reason);
    return nib_set_error(NIB_ERROR_COMPILE,
                         "cannot find NVRTC (libnvrtc.so.13 or libnvrtc.so.12): install the CUDA "
                         "toolkit, or `pip install nvidia-cuda-nvrtc` and set NIBBLE_NVRTC to the "
                         "library, or set NIBBLE_CACHE_DIR to a bundle from `nibble compile`");
}

bool nvrtc_resident(nib_target target) {
    char reason[PATH_MAX];
    return find_library(nvrtc_wanted(target), RTLD_LAZY | RTLD_NOLOAD, reason);
}

nib_status cuda_compiler_version(int32_t *version) {
    const nvrtc_library *library;
    NIB_TRY(nvrtc_load(NIB_CPU, &library));
    *version = library->version;
    return NIB_OK;
}
