/* The files beside a quantised model's tensors. */
#include <dirent.h>
#include <errno.h>
#include <fnmatch.h>
#include <sys/stat.h>

#include "quantize.h"

static int open_in(const char *folder, const char *name) {
    char *path = text("%s/%s", folder, name);
    int file = output_open(path);
    free(path);
    return file;
}

/* Takes over `content`. */
static void write_text(const char *folder, const char *name, char *content) {
    int file = open_in(folder, name);
    output_write(file, 0, content, strlen(content));
    output_close(file);
    free(content);
}

static char *spell_json(json_t *value) {
    char *spelled = json_dumps(value, JSON_INDENT(2));
    if (!spelled)
        die(EXIT_BAD_INPUT, "out of memory");
    json_decref(value);
    return spelled;
}

void write_json(const char *folder, const char *name, json_t *value) {
    write_text(folder, name, spell_json(value));
}

/* The new key is spliced into the text, which keeps every other setting exactly as it is written,
 * Python's Infinity included. */
void write_config(const char *folder, const char *source, const scheme *how, json_t *ignored) {
    json_t *weights = json_pack("{s:i, s:s, s:b, s:s, s:o?, s:b, s:s*}", "num_bits", how->bits,
                                "type", how->type, "symmetric", true, "strategy", how->strategy,
                                "group_size", how->block ? json_integer(how->block) : NULL,
                                "dynamic", false, "scale_dtype", how->config_scale_dtype);
    json_t *group = json_pack("{s:[s], s:s, s:o, s:n}", "targets", "Linear", "format", how->name,
                              "weights", weights, "input_activations");
    char *addition = spell_json(
        json_pack("{s:{s:s, s:s, s:s, s:{s:o}, s:O}}", "quantization_config", "quant_method",
                  "compressed-tensors", "format", how->name, "quantization_status", "compressed",
                  "config_groups", "group_0", group, "ignore", ignored));

    source = source ? source : "{}";
    const char *end = strrchr(source, '}');
    while (strchr(" \t\r\n", end[-1]))
        end--;
    write_text(
        folder, "config.json",
        text("%.*s%s%s\n", (int)(end - source), source, end[-1] == '{' ? "" : ",", addition + 1));
    free(addition);
}

static bool is_sidecar(const char *name) {
    static const char wanted[] =
        "@(*.json|*.txt|*.model|*.tiktoken|*.jinja|*.py|LICEN[CS]E*|NOTICE*)";
    static const char replaced[] = "@(config.json|*.index.json|*quant*_config.json)";
    return !fnmatch(wanted, name, FNM_EXTMATCH | FNM_PERIOD) &&
           fnmatch(replaced, name, FNM_EXTMATCH);
}

static void copy_file(const char *path, const char *folder, const char *name) {
    struct stat info;
    if (stat(path, &info) == 0 && !S_ISREG(info.st_mode))
        return;
    FILE *from = fopen(path, "rb");
    if (!from)
        die(EXIT_BAD_INPUT, "%s: %s", path, strerror(errno));
    int file = open_in(folder, name);
    char buffer[1 << 16];
    for (int64_t offset = 0; !feof(from);) {
        size_t bytes = fread(buffer, 1, sizeof buffer, from);
        if (ferror(from))
            die(EXIT_BAD_INPUT, "%s: %s", path, strerror(errno));
        output_write(file, offset, buffer, bytes);
        offset += (int64_t)bytes;
    }
    fclose(from);
    output_close(file);
}

void copy_sidecars(const char *from, const char *to) {
    DIR *folder = opendir(from);
    if (!folder && errno == ENOTDIR)
        return;
    if (!folder)
        die(EXIT_BAD_INPUT, "%s: %s", from, strerror(errno));
    for (const struct dirent *entry; (entry = readdir(folder));) {
        if (!is_sidecar(entry->d_name))
            continue;
        char *path = text("%s/%s", from, entry->d_name);
        copy_file(path, to, entry->d_name);
        free(path);
    }
    closedir(folder);
}
