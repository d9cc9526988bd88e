/* Which files make up a model. */
#include <ctype.h>
#include <dirent.h>
#include <errno.h>
#include <fnmatch.h>
#include <libgen.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "model.h"

#ifndef MADV_POPULATE_READ /* before glibc 2.35 */
#define MADV_POPULATE_READ 22
#endif

nib_status path_join(char *path, const char *folder, const char *name) {
    size_t length = strlen(folder);
    const char *separator = length && folder[length - 1] == '/' ? "" : "/";
    if (snprintf(path, PATH_MAX, "%s%s%s", folder, separator, name) >= PATH_MAX)
        return FILE_ERROR(folder, "the path of %.*s is too long", quoted_length(name), name);
    return NIB_OK;
}

bool path_exists(const char *path) {
    struct stat info;
    return lstat(path, &info) == 0;
}

nib_status model_map_file(nib_model *model, const char *path) {
    mapped_file *grown = reallocarray(model->files, (size_t)model->file_count + 1, sizeof *grown);
    CHECK_ALLOCATED(grown);
    model->files = grown;
    NIB_TRY(file_map(path, &grown[model->file_count]));
    model->file_count++;
    return NIB_OK;
}

const mapped_file *model_file_of(const nib_model *model, const tensor *t) {
    for (int64_t i = 0; i < model->file_count; i++)
        if (model->files[i].path == t->file)
            return &model->files[i];
    return NULL;
}

/* A file that has left its path is asked for its last page, in the one way that raises no SIGBUS.
 */
static bool has_changed_size(const mapped_file *file) {
    struct stat now;
    if (stat(file->path, &now) == 0 && now.st_dev == file->device && now.st_ino == file->inode)
        return (size_t)now.st_size != file->bytes;
    const uint8_t *last = file->data + file->bytes - 1;
    last -= (uintptr_t)last % (uintptr_t)getpagesize();
    return madvise((void *)last, 1, MADV_POPULATE_READ) != 0 && errno == EFAULT;
}

nib_status model_check_mapped(const nib_model *model, const tensor *t) {
    const mapped_file *file = model_file_of(model, t);
    if (file && has_changed_size(file))
        return TENSOR_ERROR(t, "the file has changed size since the model was opened");
    return NIB_OK;
}

nib_status model_reserve_tensors(nib_model *model, int64_t count) {
    tensor *grown =
        reallocarray(model->tensors, (size_t)(model->tensor_count + count) + 1, sizeof *grown);
    CHECK_ALLOCATED(grown);
    model->tensors = grown;
    return NIB_OK;
}

static nib_status add_file(nib_model *model, const char *path) {
    NIB_TRY(model_map_file(model, path));
    return safetensors_read(model, &model->files[model->file_count - 1]);
}

static int compare_names(const void *left, const void *right) {
    return strverscmp(((const tensor *)left)->name, ((const tensor *)right)->name);
}

const tensor *model_tensor(const nib_model *model, const char *name) {
    tensor key = {.name = (char *)name};
    return bsearch(&key, model->tensors, (size_t)model->tensor_count, sizeof key, compare_names);
}

nib_status model_sort_tensors(nib_model *model) {
    qsort(model->tensors, (size_t)model->tensor_count, sizeof(tensor), compare_names);
    for (int64_t i = 1; i < model->tensor_count; i++)
        if (!compare_names(&model->tensors[i - 1], &model->tensors[i]))
            return TENSOR_ERROR(&model->tensors[i], "it is also in %s", model->tensors[i - 1].file);
    return NIB_OK;
}

static bool has_file(const nib_model *model, const char *path) {
    for (int64_t i = model->file_count - 1; i >= 0; i--)
        if (!strcmp(model->files[i].path, path))
            return true;
    return false;
}

static nib_status read_mapped_shards(nib_model *model, const char *index_path, json_t *map) {
    if (json_object_size(map) == 0)
        return FILE_ERROR(index_path, "its weight_map is missing or empty");
    char path[PATH_MAX];
    const char *name;
    json_t *value;
    json_object_foreach(map, name, value) {
        const char *shard = json_string_value(value);
        if (!shard || shard[0] == '/' || !strncmp(shard, "../", 3) || strstr(shard, "/../"))
            return FILE_ERROR(index_path, "tensor %s: its shard is not a file inside the folder",
                              name);
        NIB_TRY(path_join(path, model->path, shard));
        if (has_file(model, path))
            continue;
        if (!path_exists(path))
            return FILE_ERROR(index_path, "tensor %s: its shard %s is missing", name, shard);
        NIB_TRY(add_file(model, path));
    }
    NIB_TRY(model_sort_tensors(model));
    json_object_foreach(map, name, value) {
        NIB_TRY(path_join(path, model->path, json_string_value(value)));
        const tensor *t = model_tensor(model, name);
        if (!t || strcmp(t->file, path) != 0)
            return FILE_ERROR(path, "tensor %s: the index puts it here, but it is missing", name);
    }
    return NIB_OK;
}

static nib_status read_index(nib_model *model, const char *path) {
    json_t *index;
    NIB_TRY(file_read_json(path, &TABLE_LIMITS, &index, NULL));
    nib_status status = read_mapped_shards(model, path, json_object_get(index, "weight_map"));
    json_decref(index);
    return status;
}

/* Hidden files are left out: macOS puts a "._NAME" beside each file that it copies. */
static int is_shard(const struct dirent *entry) {
    return !fnmatch("*.safetensors", entry->d_name, FNM_PERIOD);
}

/* A name such as model-00001-of-00003.safetensors promises the shards on either side of it. */
static nib_status check_next_shards(const nib_model *model, const char *name) {
    const char *of = strstr(name, "-of-"), *digits = of;
    while (digits && digits > name && isdigit((unsigned char)digits[-1]))
        digits--;
    if (digits == of || of - digits > 9)
        return NIB_OK;
    long own = strtol(digits, NULL, 10), last = strtol(of + 4, NULL, 10);
    for (long next = own - 1; next <= own + 1; next += 2) {
        char other[NAME_MAX + 32], path[PATH_MAX];
        snprintf(other, sizeof other, "%.*s%0*ld%s", (int)(digits - name), name, (int)(of - digits),
                 next, of);
        NIB_TRY(path_join(path, model->path, other));
        if (next >= 1 && next <= last && !path_exists(path))
            return FILE_ERROR(model->path, "shards are missing: there is no %s", other);
    }
    return NIB_OK;
}

static nib_status read_listed_shards(nib_model *model, struct dirent **entries, int count) {
    if (count == 0)
        return FILE_ERROR(model->path,
                          "the folder holds no .safetensors file; for GGUF, give the file itself");
    for (int i = 0; i < count; i++) {
        NIB_TRY(check_next_shards(model, entries[i]->d_name));
        char path[PATH_MAX];
        NIB_TRY(path_join(path, model->path, entries[i]->d_name));
        NIB_TRY(add_file(model, path));
    }
    return model_sort_tensors(model);
}

static nib_status read_every_shard(nib_model *model) {
    struct dirent **entries;
    int count = scandir(model->path, &entries, is_shard, versionsort);
    if (count < 0)
        return FILE_ERROR(model->path, "%s", strerror(errno));
    nib_status status = read_listed_shards(model, entries, count);
    for (int i = 0; i < count; i++)
        free(entries[i]);
    free((void *)entries);
    return status;
}

/* The order of preference is that of transformers. */
static nib_status read_folder(nib_model *model) {
    char path[PATH_MAX];
    NIB_TRY(config_read(model->path, &model->config));
    NIB_TRY(path_join(path, model->path, "model.safetensors"));
    if (path_exists(path)) {
        NIB_TRY(add_file(model, path));
        return model_sort_tensors(model);
    }
    NIB_TRY(path_join(path, model->path, "model.safetensors.index.json"));
    return path_exists(path) ? read_index(model, path) : read_every_shard(model);
}

nib_status model_read_files(nib_model *model) {
    struct stat info;
    if (stat(model->path, &info) == 0 && S_ISDIR(info.st_mode))
        return read_folder(model);
    NIB_TRY(model_map_file(model, model->path));
    model->is_gguf = file_is_gguf(model->files) || !fnmatch("*.gguf", model->path, 0);
    NIB_TRY(model->is_gguf ? gguf_read(model) : safetensors_read(model, model->files));
    NIB_TRY(model_sort_tensors(model));

    /* A file taken from a model folder is still described by that folder's config. */
    const char *slash = strrchr(model->path, '/');
    if (model->is_gguf || fnmatch("*model*.safetensors", slash ? slash + 1 : model->path, 0) != 0)
        return NIB_OK;
    char folder[PATH_MAX];
    snprintf(folder, sizeof folder, "%s", model->path);
    return config_read(dirname(folder), &model->config);
}
