#include "scratch.h"

#include <dirent.h>
#include <limits.h>
#include <string.h>
#include <unistd.h>

#include "io/model.h"

enum { MAX_DATA_BYTES = 1 << 16 };

static char folder[] = "/dev/shm/nibble-XXXXXX";

static void remove_folder(void) {
    scratch_clear();
    rmdir(folder);
}

const char *scratch_path(const char *name) {
    static bool made;
    static char path[PATH_MAX];
    EXPECT(made || (mkdtemp(folder) && atexit(remove_folder) == 0));
    made = true;
    snprintf(path, sizeof path, "%s/%s", folder, name);
    return path;
}

int scratch_clear(void) {
    DIR *listing = opendir(scratch_path(""));
    EXPECT(listing);
    int files = 0;
    for (const struct dirent *entry; (entry = readdir(listing));)
        files += unlinkat(dirfd(listing), entry->d_name, 0) == 0;
    closedir(listing);
    return files;
}

static FILE *create(const char *name) {
    FILE *file = fopen(scratch_path(name), "wb");
    EXPECT(file);
    return file;
}

void put_file(const char *name, const uint8_t *data, size_t size) {
    FILE *file = create(name);
    fwrite(data, 1, size, file);
    fclose(file);
}

/* Returns the tensor's bytes, or 0 for a line that is left out. */
static int64_t add_entry(json_t *header, char *line, int64_t offset) {
    const char *name = strsep(&line, " "), *type = strsep(&line, " ");
    if (!type || !dtype_find(type) || json_object_get(header, name))
        return 0;
    int64_t bits = dtype_find(type)->bits;
    json_t *shape = json_array();
    for (const char *word; bits <= INT32_MAX && (word = strsep(&line, " "));) {
        int64_t extent = strtol(word, NULL, 10) & INT32_MAX;
        json_array_append_new(shape, json_integer(extent));
        bits *= extent;
    }
    json_t *entry = json_pack("{s:s, s:o, s:[I, I]}", "dtype", type, "shape", shape, "data_offsets",
                              (json_int_t)offset, (json_int_t)offset + bits / 8);
    bool added = offset + bits / 8 <= MAX_DATA_BYTES && json_object_set(header, name, entry) == 0;
    json_decref(entry);
    return added ? bits / 8 : 0;
}

void put_listed_tensors(const char *name, const uint8_t *data, size_t size) {
    const uint8_t *blank = memmem(data, size, "\n\n", 2), *filler = blank ? blank + 2 : data + size;
    char *listing = strndup((const char *)data, filler - data), *rest = listing;
    json_t *header = json_object();
    int64_t bytes = 0, period = data + size - filler;
    for (char *line; (line = strsep(&rest, "\n"));)
        bytes += add_entry(header, line, bytes);

    char *text = json_dumps(header, JSON_COMPACT);
    uint64_t length = strlen(text);
    FILE *file = create(name);
    fwrite(&length, sizeof length, 1, file);
    fputs(text, file);
    for (int64_t done = 0; period && done < bytes; done += period)
        fwrite(filler, 1, min_i64(period, bytes - done), file);
    fclose(file);
    free(text);
    free(listing);
    json_decref(header);
}
