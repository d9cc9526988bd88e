/* From a kernel's specification to its cubin. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <xxhash.h>

#include "cuda/gpu.h"
#include "cuda/nvrtc.h"
#include "cuda/sources.h"

static const char *const fixed_options[] = {
    "--std=c++17",      "--ftz=false",         "--prec-div=true",
    "--prec-sqrt=true", "--no-source-include", "--ptxas-options=-v",
};

enum { DEFINES_BYTES = sizeof((kernel_spec){0}).defines };

typedef struct option_list {
    int count;
    const char *items[NIB_COUNT(fixed_options) + 2 + DEFINES_BYTES / 2];
    char architecture[32];
    char defines[2 * DEFINES_BYTES];
} option_list;

static void list_options(const kernel_spec *spec, option_list *options) {
    memcpy((void *)options->items, (const void *)fixed_options, sizeof fixed_options);
    options->count = NIB_COUNT(fixed_options);

    if (spec->capability)
        snprintf(options->architecture, sizeof options->architecture, "-arch=sm_%d",
                 spec->capability);
    else
        snprintf(options->architecture, sizeof options->architecture, "-arch=%s",
                 profile_of(spec->target)->architecture);
    options->items[options->count++] = options->architecture;

    char *end = options->defines;
    for (const char *word = spec->defines; *(word += strspn(word, " "));) {
        int length = (int)strcspn(word, " ");
        options->items[options->count++] = end;
        end += sprintf(end, "-D%.*s", length, word) + 1;
        word += length;
    }
}

static uint64_t hash_text(uint64_t hash, const char *text) {
    return XXH3_64bits_withSeed(text, strlen(text) + 1, hash);
}

static uint64_t sources_hash;

static void hash_sources(void) {
    for (int i = 0; i < kernel_source_count; i++) {
        sources_hash = hash_text(sources_hash, kernel_source_names[i]);
        sources_hash = hash_text(sources_hash, kernel_source_texts[i]);
    }
}

uint64_t kernel_key(const kernel_spec *spec) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, hash_sources);
    option_list options;
    list_options(spec, &options);
    uint64_t key = hash_text(hash_text(sources_hash, spec->source), spec->entry);
    for (int i = 0; i < options.count; i++)
        key = hash_text(key, options.items[i]);
    return key;
}

nib_status compiler_check_target(int version, nib_target target) {
    const profile *row = profile_of(target);
    version_range suits = row->compilers;
    if (suits.least <= version && version <= suits.most)
        return NIB_OK;
    return nib_set_error(NIB_ERROR_COMPILE,
                         "NVRTC %d.%d cannot compile for %s: install NVRTC %d.%d or a later %s "
                         "and set NIBBLE_NVRTC to its library",
                         version / 1000, version % 1000 / 10, row->name, suits.least / 1000,
                         suits.least % 1000 / 10,
                         suits.most < 13000 ? "12.x (`pip install nvidia-cuda-nvrtc-cu12`)"
                                            : "one (`pip install nvidia-cuda-nvrtc`)");
}

static nib_status check_result(const nvrtc_library *nvrtc, int result, const kernel_spec *spec,
                               const char *log) {
    if (result == 0)
        return NIB_OK;
    if (result == NVRTC_OUT_OF_MEMORY)
        return OUT_OF_MEMORY();
    /* Warnings must not push the first error out of the message. */
    const char *line = strstr(log, "error");
    while (line && line > log && line[-1] != '\n')
        line--;
    return nib_set_error(NIB_ERROR_COMPILE, "compiling %s for sm%d failed (%s): %.600s [%s]",
                         spec->source, spec->capability ? spec->capability : (int)spec->target,
                         nvrtc->nvrtcGetErrorString(result), line ? line : log, spec->defines);
}

static nib_status create_program(const nvrtc_library *nvrtc, const kernel_spec *spec,
                                 void **program) {
    int count = kernel_source_count, main_file = 0;
    while (main_file < count && strcmp(kernel_source_names[main_file], spec->source) != 0)
        main_file++;
    if (main_file >= count)
        return nib_set_error(NIB_ERROR_COMPILE, "there is no kernel source %s", spec->source);

    int result = nvrtc->nvrtcCreateProgram(program, kernel_source_texts[main_file], spec->source,
                                           count, kernel_source_texts, kernel_source_names);
    return check_result(nvrtc, result, spec, "");
}

static nib_status build_program(const nvrtc_library *nvrtc, void *program, const kernel_spec *spec,
                                void **cubin, size_t *bytes, char **log) {
    option_list options;
    list_options(spec, &options);
    /* Before 12.9, NVRTC has no families of GPUs. From then on it has a cache of its own, which
     * would start the driver, and a hit in which has no resource report. */
    char *suffix = strchr(options.architecture, '\0') - 1;
    if (nvrtc->version >= 12090)
        options.items[options.count++] = "--no-cache";
    else if (*suffix == 'f')
        *suffix = 'a';
    int result = nvrtc->nvrtcCompileProgram(program, options.count, options.items);

    size_t log_bytes = 0;
    NIB_TRY(check_result(nvrtc, nvrtc->nvrtcGetProgramLogSize(program, &log_bytes), spec, ""));
    *log = calloc(log_bytes + 1, 1);
    CHECK_ALLOCATED(*log);
    NIB_TRY(check_result(nvrtc, nvrtc->nvrtcGetProgramLog(program, *log), spec, ""));
    NIB_TRY(check_result(nvrtc, result, spec, *log));

    NIB_TRY(check_result(nvrtc, nvrtc->nvrtcGetCUBINSize(program, bytes), spec, ""));
    *cubin = malloc(*bytes);
    CHECK_ALLOCATED(*cubin);
    return check_result(nvrtc, nvrtc->nvrtcGetCUBIN(program, *cubin), spec, "");
}

nib_status kernel_compile(const kernel_spec *spec, void **cubin, size_t *bytes, char **log) {
    *cubin = *log = NULL;
    *bytes = 0;
    if (strlen(spec->defines) >= DEFINES_BYTES - 1)
        return nib_set_error(NIB_ERROR_COMPILE, "the defines of %s exceed %d characters",
                             spec->source, DEFINES_BYTES - 2);
    const nvrtc_library *nvrtc;
    NIB_TRY(nvrtc_load(spec->target, &nvrtc));
    NIB_TRY(compiler_check_target(nvrtc->version, spec->target));

    void *program = NULL;
    NIB_TRY(create_program(nvrtc, spec, &program));
    nib_status status = build_program(nvrtc, program, spec, cubin, bytes, log);
    nvrtc->nvrtcDestroyProgram(&program);
    if (status != NIB_OK) {
        free(*cubin);
        free(*log);
        *cubin = *log = NULL;
    }
    return status;
}
