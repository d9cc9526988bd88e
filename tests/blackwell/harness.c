/* Makes a copy of the library take an H100 for a Blackwell GPU, and run its kernels over the model.
 *
 *   NIBBLE_MODEL_TARGET  sm100 or sm120; or an earlier target, whose kernels need no model
 *   NIBBLE_MODEL_EDIT    FILE:LINE:TEXT, a line of a kernel source to replace
 *   NIBBLE_MODEL_LOADS   if set, tcgen05 has no tensor core at all, and runs at full speed on every
 *                        multiprocessor. Its results are garbage; see time_loads.py.
 *
 * The linker sends the library's calls of four functions here. Sources under kernels/, beside
 * this file, take the place of the library's of the same name, or else those under kernels/loads/.
 */
#include "base/base.h"
#include "cuda/driver.h"
#include "cuda/gpu.h"
#include "cuda/nvrtc.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <xxhash.h>

/* With so few multiprocessors, a persistent block has several tiles of even a small problem. */
enum { MULTIPROCESSORS = 3, CORE_THREADS = 128, MAX_SOURCES = 256, MAX_FUNCTIONS = 4096 };

extern const char *const model_source_names[], *const model_source_texts[];
extern const int model_source_count;

static driver_functions real_driver;
static nvrtc_library real_nvrtc, patched_nvrtc;
static _Atomic(void *) tcgen05_functions[MAX_FUNCTIONS];
static atomic_int tcgen05_count;

static bool only_loads(void) { return *environment("NIBBLE_MODEL_LOADS"); }

static const profile *posed_profile(void) {
    for (int i = 0; profile_at(i); i++)
        if (strcmp(profile_at(i)->name, environment("NIBBLE_MODEL_TARGET")) == 0)
            return profile_at(i);
    return profile_of(NIB_SM100);
}

static int get_attribute(int *value, int attribute, int device) {
    const profile *posed = posed_profile();
    int result = real_driver.cuDeviceGetAttribute(value, attribute, device);
    if (attribute == DEVICE_CAPABILITY_MAJOR)
        *value = (int)posed->target / 10;
    else if (attribute == DEVICE_CAPABILITY_MINOR)
        *value = (int)posed->target % 10;
    else if (attribute == DEVICE_MULTIPROCESSORS && !only_loads())
        *value = MULTIPROCESSORS;
    else if (attribute == DEVICE_SMEM_PER_SM)
        *value = posed->smem_per_sm;
    else if (attribute == DEVICE_SMEM_PER_BLOCK_OPT_IN)
        *value = posed->smem_per_block;
    return result;
}

static int get_function(void **function, void *module, const char *name) {
    int result = real_driver.cuModuleGetFunction(function, module, name);
    if (result == 0 && strcmp(name, "nibble_tcgen05") == 0 && !only_loads())
        tcgen05_functions[tcgen05_count++ % MAX_FUNCTIONS] = *function;
    return result;
}

/* Launches do not overlap, since they would share the model's state. */
static int launch_kernel(const launch_config *config, void *function, void **arguments,
                         void **extra) {
    launch_config changed = *config;
    if (changed.attribute_count &&
        changed.attributes[changed.attribute_count - 1].id == LAUNCH_PROGRAMMATIC_SERIALIZATION)
        changed.attribute_count--;
    for (int i = 0; i < MAX_FUNCTIONS; i++)
        if (tcgen05_functions[i] == function)
            changed.block[0] = config->block[0] + CORE_THREADS;
    return real_driver.cuLaunchKernelEx(&changed, function, arguments, extra);
}

/* Other kernels stay as they are, even where they share an edited file. */
static bool is_modelled(const char *source) { return strncmp(source, "sm1", strlen("sm1")) == 0; }

/* The text with NIBBLE_MODEL_EDIT applied, to be freed; NULL if that is for another file. */
static char *edited(const char *name, const char *text) {
    const char *edit = environment("NIBBLE_MODEL_EDIT");
    size_t length = strlen(name);
    if (strncmp(edit, name, length) != 0 || edit[length] != ':')
        return NULL;
    char *replacement, *result;
    const char *start = text;
    for (long line = strtol(edit + length + 1, &replacement, 10); line > 1; line--)
        start = strchr(start, '\n') + 1;
    if (asprintf(&result, "%.*s%s%s", (int)(start - text), text, replacement + 1,
                 strchr(start, '\n')) < 0)
        abort();
    return result;
}

static int create_program(void **program, const char *text, const char *name, int count,
                          const char *const *header_texts, const char *const *header_names) {
    if (!is_modelled(name))
        return real_nvrtc.nvrtcCreateProgram(program, text, name, count, header_texts,
                                             header_names);
    const char *texts[MAX_SOURCES], *names[MAX_SOURCES];
    char *changed = NULL;
    if (count + model_source_count > MAX_SOURCES)
        abort();
    for (int i = 0; i < count; i++) {
        char *copy = changed ? NULL : edited(header_names[i], header_texts[i]);
        changed = copy ? copy : changed;
        names[i] = header_names[i];
        texts[i] = copy ? copy : header_texts[i];
    }
    for (int i = 0; i < model_source_count; i++) {
        const char *stands_for = model_source_names[i], *folder = only_loads() ? "loads/" : "";
        if (strncmp(stands_for, folder, strlen(folder)) != 0)
            continue;
        stands_for += strlen(folder);
        int place = 0;
        while (place < count && strcmp(names[place], stands_for) != 0)
            place++;
        count += place == count;
        names[place] = stands_for;
        texts[place] = model_source_texts[i];
        text = strcmp(name, names[place]) == 0 ? texts[place] : text;
    }
    int result = real_nvrtc.nvrtcCreateProgram(program, text, name, count, texts, names);
    free(changed);
    return result;
}

/* The tcgen05 model takes far longer to compile than to run, unless it is compiled in haste. */
static int compile_program(void *program, int count, const char *const *options) {
    const char *changed[count + 1];
    bool hasty = false;
    for (int i = 0; i < count; i++) {
        changed[i] = strncmp(options[i], "-arch=", strlen("-arch=")) ? options[i] : "-arch=sm_90a";
        hasty |= strstr(options[i], "TMEM_COLUMNS") && !only_loads();
    }
    changed[count] = "--Ofast-compile=mid";
    return real_nvrtc.nvrtcCompileProgram(program, count + hasty, changed);
}

/* NOLINTBEGIN(bugprone-reserved-identifier, cert-dcl37-c, cert-dcl51-cpp): the linker's names */
nib_status __real_driver_load(void);
nib_status __real_nvrtc_load(nib_target target, const nvrtc_library **library);
uint64_t __real_kernel_key(const kernel_spec *spec);
verdict __real_kernel_verdict(const kernel *code);

static void patch_driver(void) {
    real_driver = driver;
    driver.cuDeviceGetAttribute = get_attribute;
    driver.cuModuleGetFunction = get_function;
    driver.cuLaunchKernelEx = launch_kernel;
}

static void patch_nvrtc(void) {
    const nvrtc_library *found;
    if (__real_nvrtc_load(NIB_SM120, &found) != NIB_OK)
        abort();
    real_nvrtc = patched_nvrtc = *found;
    patched_nvrtc.version = (int)min_i64(found->version, posed_profile()->compilers.most);
    patched_nvrtc.nvrtcCreateProgram = create_program;
    patched_nvrtc.nvrtcCompileProgram = compile_program;
}

nib_status __wrap_driver_load(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    NIB_TRY(__real_driver_load());
    pthread_once(&once, patch_driver);
    return NIB_OK;
}

nib_status __wrap_nvrtc_load(nib_target target, const nvrtc_library **library) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    NIB_TRY(__real_nvrtc_load(target, library));
    pthread_once(&once, patch_nvrtc);
    *library = &patched_nvrtc;
    return NIB_OK;
}

/* No key here is that of a real Blackwell kernel, which may lie in the same cache. */
uint64_t __wrap_kernel_key(const kernel_spec *spec) {
    const char *edit = is_modelled(spec->source) ? environment("NIBBLE_MODEL_EDIT") : "";
    uint64_t key = XXH3_64bits_withSeed(edit, strlen(edit), __real_kernel_key(spec) + only_loads());
    for (int i = 0; i < model_source_count && is_modelled(spec->source); i++)
        key = XXH3_64bits_withSeed(model_source_texts[i], strlen(model_source_texts[i]), key);
    return key;
}

verdict __wrap_kernel_verdict(const kernel *code) {
    return only_loads() ? VERDICT_RIGHT : __real_kernel_verdict(code);
}
/* NOLINTEND(bugprone-reserved-identifier, cert-dcl37-c, cert-dcl51-cpp) */
