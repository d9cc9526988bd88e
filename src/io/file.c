/* Mapping files, and reading the JSON ones. */
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "model.h"

static nib_status map_descriptor(int descriptor, const char *path, mapped_file *file) {
    struct stat info;
    if (fstat(descriptor, &info) != 0)
        return FILE_ERROR(path, "%s", strerror(errno));
    if (!S_ISREG(info.st_mode))
        return FILE_ERROR(path, "not a regular file, so it cannot be mapped");
    file->path = strdup(path);
    CHECK_ALLOCATED(file->path);
    if (info.st_size == 0)
        return NIB_OK;
    void *data = mmap(NULL, (size_t)info.st_size, PROT_READ, MAP_PRIVATE, descriptor, 0);
    if (data == MAP_FAILED)
        return FILE_ERROR(path, "cannot be mapped: %s", strerror(errno));
    file->data = data;
    file->bytes = (size_t)info.st_size;
    file->device = info.st_dev;
    file->inode = info.st_ino;
    return NIB_OK;
}

nib_status file_map(const char *path, mapped_file *file) {
    *file = (mapped_file){0};
    /* Without O_NONBLOCK, opening a named pipe would wait for a writer. */
    int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (descriptor < 0) {
        int cause = errno;
        struct stat link;
        if (cause == ENOENT && lstat(path, &link) == 0)
            return FILE_ERROR(path, "a symbolic link to a file that does not exist");
        return FILE_ERROR(path, "%s", strerror(cause));
    }
    nib_status status = map_descriptor(descriptor, path, file);
    close(descriptor);
    if (status != NIB_OK)
        file_unmap(file);
    return status;
}

void file_unmap(mapped_file *file) {
    if (file->data)
        munmap((void *)file->data, file->bytes);
    free(file->path);
    *file = (mapped_file){0};
}

nib_status refuse_other_file(const mapped_file *file, const char *kind, const char *cause) {
    static const struct {
        const char *magic, *what, *advice;
    } others[] = {
        {"version https://git-lfs", "a Git LFS pointer", ": run `git lfs pull`"},
        {"GGUF", "a GGUF file", ": give its own path"},
        {"PK\x03\x04", "a zip archive or a PyTorch pickle", ""},
        {"\x93NUMPY", "a NumPy array", ""},
        {"tjgg", "an old GGML file", ": convert it"},
        {"<", "a web page", ": download it again"},
        {"{", "a JSON file", ": give the model's folder"},
    };
    for (int i = 0; i < NIB_COUNT(others); i++) {
        size_t length = strlen(others[i].magic);
        if (file->bytes >= length && !memcmp(file->data, others[i].magic, length))
            return FILE_ERROR(file->path, "%s, not a %s file%s", others[i].what, kind,
                              others[i].advice);
    }
    return FILE_ERROR(file->path, "not a %s file, or a damaged one: %s", kind, cause);
}

/* Python writes Infinity and NaN, which JSON lacks and published configs hold. No setting that
 * Nibble reads can be one, so each becomes a zero of the same width. */
static void blank_non_finite(char *text) {
    bool in_string = false;
    for (char *at = text; *at; at++) {
        if (in_string && at[0] == '\\' && at[1]) {
            at++;
        } else if (*at == '"') {
            in_string = !in_string;
        } else if (!in_string && (!strncmp(at, "Infinity", 8) || !strncmp(at, "NaN", 3))) {
            memset(at, ' ', *at == 'I' ? 8 : 3);
            *at = '0';
        }
    }
}

static size_t count_items(const char *text, size_t bytes) {
    size_t items = 0;
    bool in_string = false;
    for (size_t i = 0; i < bytes; i++) {
        if (text[i] == '"')
            in_string = !in_string;
        else if (in_string)
            i += text[i] == '\\';
        else
            items += text[i] == '{' || text[i] == '[' ? 4 : text[i] == ',';
    }
    return items;
}

/* Jansson reports most failed allocations as bad syntax. */
nib_status parse_json(const char *path, const char *text, size_t bytes, size_t most_items,
                      size_t flags, json_t **value, json_error_t *error) {
    if (count_items(text, bytes) > most_items)
        return FILE_ERROR(path, "its JSON is over the limit of %zu items", most_items);
    errno = 0;
    *value = json_loadb(text, bytes, flags, error);
    return !*value && errno == ENOMEM ? OUT_OF_MEMORY() : NIB_OK;
}

static nib_status read_object(const mapped_file *file, const json_limits *limits, json_t **object,
                              char **text) {
    if (file->bytes == 0)
        return FILE_ERROR(file->path, "the file is empty");
    if (file->bytes > limits->bytes)
        return FILE_ERROR(file->path, "%zu bytes of JSON, and the limit is %zu", file->bytes,
                          limits->bytes);
    if (memchr(file->data, 0, file->bytes))
        return FILE_ERROR(file->path, "not UTF-8 text: it holds a zero byte");
    size_t mark = file->bytes >= 3 && !memcmp(file->data, "\xEF\xBB\xBF", 3) ? 3 : 0;
    const char *start = (const char *)file->data + mark;
    char *copy = strndup(start, file->bytes - mark);
    CHECK_ALLOCATED(copy);
    blank_non_finite(copy);
    json_error_t error;
    nib_status status = parse_json(file->path, copy, file->bytes - mark, limits->items,
                                   JSON_DECODE_INT_AS_REAL | JSON_ALLOW_NUL, object, &error);
    free(copy);
    NIB_TRY(status);
    if (!*object)
        return FILE_ERROR(file->path, "not valid JSON at line %d: %s", error.line, error.text);
    if (!json_is_object(*object))
        return FILE_ERROR(file->path, "not a JSON object");
    if (text)
        *text = strndup(start, file->bytes - mark);
    return text && !*text ? OUT_OF_MEMORY() : NIB_OK;
}

nib_status file_read_json(const char *path, const json_limits *limits, json_t **object,
                          char **text) {
    mapped_file file;
    *object = NULL;
    NIB_TRY(file_map(path, &file));
    nib_status status = read_object(&file, limits, object, text);
    file_unmap(&file);
    if (status != NIB_OK) {
        json_decref(*object);
        *object = NULL;
    }
    return status;
}
