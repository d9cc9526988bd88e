#include "cuda/cache.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <unistd.h>

#include <xxhash.h>

#include "cuda/nvrtc.h"

enum { MAX_FILE_BYTES = 256 << 20 };

/* ---- Paths, each in a buffer of PATH_MAX ---- */

__attribute__((format(printf, 2, 3))) static bool format_path(char *path, const char *format, ...) {
    va_list values;
    va_start(values, format);
    int length = vsnprintf(path, PATH_MAX, format, values);
    va_end(values);
    if (length >= PATH_MAX)
        errno = ENAMETOOLONG;
    return length > 0 && length < PATH_MAX;
}

static bool root_path(char *path) {
    const char *chosen = environment("NIBBLE_CACHE_DIR");
    const char *xdg = environment("XDG_CACHE_HOME");
    const char *home = environment("HOME");
    if (*chosen)
        return format_path(path, "%s", chosen);
    if (*xdg == '/')
        return format_path(path, "%s/nibble", xdg);
    return *home && format_path(path, "%s/.cache/nibble", home);
}

static bool version_path(char *path, const char *root, int version) {
    return format_path(path, "%s/nvrtc-%d.%d", root, version / 1000, version % 1000 / 10);
}

static bool entry_path(char *path, const char *folder, const cubin *entry) {
    return format_path(path, "%s/%s-%016" PRIx64 ".cubin", folder, entry->spec->entry, entry->key);
}

static void make_parents(char *path) {
    for (char *slash = strchr(path + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        mkdir(path, 0777);
        *slash = '/';
    }
}

/* ---- Checksummed files. The key seeds the checksum, so one under another's name fails it. ---- */

static void *read_checked(const char *path, uint64_t key, size_t *bytes) {
    int file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (file < 0)
        return NULL;
    struct stat info;
    uint64_t checksum = 0;
    void *data = NULL;
    if (fstat(file, &info) == 0 && info.st_size > (off_t)sizeof checksum &&
        info.st_size <= MAX_FILE_BYTES) {
        *bytes = (size_t)info.st_size - sizeof checksum;
        data = malloc(*bytes);
    }
    if (data && (read(file, data, *bytes) != (ssize_t)*bytes ||
                 read(file, &checksum, sizeof checksum) != sizeof checksum ||
                 checksum != XXH3_64bits_withSeed(data, *bytes, key))) {
        free(data);
        data = NULL;
    }
    close(file);
    return data;
}

/* A failure leaves its reason in errno. */
static bool write_checked(const char *path, uint64_t key, const void *data, size_t bytes) {
    /* Not mkstemp, whose files other users cannot read. */
    char temporary[PATH_MAX];
    uint64_t unique;
    if (getentropy(&unique, sizeof unique) != 0 ||
        !format_path(temporary, "%s.%016" PRIx64 ".tmp", path, unique))
        return false;
    FILE *file = fopen(temporary, "wbxe");
    if (!file)
        return false;
    uint64_t checksum = XXH3_64bits_withSeed(data, bytes, key);
    bool written = fwrite(data, bytes, 1, file) && fwrite(&checksum, sizeof checksum, 1, file);
    if (fclose(file) == 0 && written && rename(temporary, path) == 0)
        return true;
    int reason = errno;
    unlink(temporary);
    errno = reason;
    return false;
}

/* ---- The note of which NVRTC is installed ---- */

typedef struct compiler_note {
    int64_t version;
    uint64_t identity;
    char path[PATH_MAX];
} compiler_note;

/* Changes when the file is replaced or removed. */
static uint64_t file_identity(const char *path) {
    struct stat info;
    if (stat(path, &info) != 0)
        return 0;
    const int64_t fields[] = {info.st_size, info.st_mtim.tv_sec, info.st_mtim.tv_nsec};
    return XXH3_64bits(fields, sizeof fields);
}

/* There is a note for each state of the things that steer the search for NVRTC. */
static bool note_path(nib_target target, char *path, uint64_t *key) {
    static const char *const variables[] = {"NIBBLE_NVRTC", "LD_LIBRARY_PATH"};
    version_range wanted = nvrtc_wanted(target);
    *key = XXH3_64bits_withSeed(&wanted, sizeof wanted, file_identity("/etc/ld.so.cache"));
    for (size_t i = 0; i < sizeof variables / sizeof variables[0]; i++) {
        const char *value = environment(variables[i]);
        *key = XXH3_64bits_withSeed(value, strlen(value) + 1, *key);
    }
    char root[PATH_MAX];
    return root_path(root) && format_path(path, "%s/compiler-%016" PRIx64, root, *key);
}

static int noted_version(const char *path, uint64_t key) {
    size_t bytes = 0;
    compiler_note *note = read_checked(path, key, &bytes);
    bool current = note && bytes == sizeof *note && !note->path[PATH_MAX - 1] && note->identity &&
                   note->identity == file_identity(note->path);
    int version = current ? (int)note->version : 0;
    free(note);
    return version;
}

int cache_compiler_version(nib_target target) {
    const nvrtc_library *nvrtc;
    if (nvrtc_resident(target))
        return nvrtc_load(target, &nvrtc) == NIB_OK ? nvrtc->version : 0;

    char path[PATH_MAX];
    uint64_t key;
    bool has_cache = note_path(target, path, &key);
    int version = has_cache ? noted_version(path, key) : 0;
    if (version || nvrtc_load(target, &nvrtc) != NIB_OK)
        return version;
    if (has_cache) {
        compiler_note note = {.version = nvrtc->version, .identity = file_identity(nvrtc->path)};
        memcpy(note.path, nvrtc->path, strlen(nvrtc->path) + 1);
        make_parents(path);
        write_checked(path, key, &note, sizeof note);
    }
    return nvrtc->version;
}

/* ---- Entries ---- */

static bool read_entry(const char *folder, cubin *entry) {
    char path[PATH_MAX];
    if (entry_path(path, folder, entry))
        entry->data = read_checked(path, entry->key, &entry->bytes);
    return entry->data != NULL;
}

bool bundle_read(cubin *entry) {
    const char *folder = environment("NIBBLE_CACHE_DIR");
    return *folder && read_entry(folder, entry);
}

bool cache_read(cubin *entry, int version) {
    char root[PATH_MAX], folder[PATH_MAX];
    if (!root_path(root))
        return false;
    if (version)
        return version_path(folder, root, version) && read_entry(folder, entry);

    DIR *listing = opendir(root);
    if (!listing)
        return false;
    bool found = false;
    for (const struct dirent *item; !found && (item = readdir(listing));)
        found = strncmp(item->d_name, "nvrtc-", strlen("nvrtc-")) == 0 &&
                format_path(folder, "%s/%s", root, item->d_name) && read_entry(folder, entry);
    closedir(listing);
    return found;
}

void cache_write(const cubin *entry, int version) {
    char root[PATH_MAX], folder[PATH_MAX], path[PATH_MAX];
    if (root_path(root) && version_path(folder, root, version) && entry_path(path, folder, entry)) {
        make_parents(path);
        write_checked(path, entry->key, entry->data, entry->bytes);
    }
}

FILE *cache_open(const char *name, const char *mode) {
    char root[PATH_MAX], path[PATH_MAX];
    errno = ENOENT;
    if (!root_path(root) || !format_path(path, "%s/%s", root, name))
        return NULL;
    if (*mode != 'r')
        make_parents(path);
    return fopen(path, mode);
}

static nib_status bundle_failure(const char *folder) {
    return nib_set_error(NIB_ERROR_FILE, "cannot write a bundle into \"%s\": %s", folder,
                         strerror(errno));
}

nib_status bundle_check_folder(const char *folder) {
    char inside[PATH_MAX];
    bool usable = access(folder, F_OK) == 0 && format_path(inside, "%s/.", folder) &&
                  access(inside, W_OK) == 0;
    return usable ? NIB_OK : bundle_failure(folder);
}

nib_status bundle_write(const cubin *entries, int count, const char *folder) {
    bool *added = calloc((size_t)count + 1, sizeof *added);
    CHECK_ALLOCATED(added);
    char path[PATH_MAX];
    nib_status status = NIB_OK;
    for (int i = 0; i < count && status == NIB_OK; i++) {
        const cubin *entry = &entries[i];
        bool named = entry_path(path, folder, entry);
        added[i] = named && access(path, F_OK) != 0;
        if (!named || !write_checked(path, entry->key, entry->data, entry->bytes))
            status = bundle_failure(folder);
    }
    for (int i = 0; i < count && status != NIB_OK; i++)
        if (added[i] && entry_path(path, folder, &entries[i]))
            unlink(path);
    free(added);
    return status;
}
