/* Errors, notes, progress and labels. */
#include <errno.h>
#include <stdarg.h>
#include <unistd.h>
#include <wchar.h>
#include <wctype.h>

#include "cli.h"

static bool progress_shown;

/* These reorder the text around them, though the C library calls them printable. */
static bool changes_direction(wchar_t c) {
    return (c >= 0x202A && c <= 0x202E) || (c >= 0x2066 && c <= 0x2069);
}

shown_text printable(const char *raw) {
    shown_text shown;
    char *to = shown.text;
    while (*raw && to + 5 <= shown.text + sizeof shown.text) {
        wchar_t c;
        size_t length = mbrtowc(&c, raw, strnlen(raw, 4), &(mbstate_t){0});
        if (length <= 4 && iswprint((wint_t)c) && !changes_direction(c)) {
            to = mempcpy(to, raw, length);
            raw += length;
        } else {
            to += sprintf(to, "\\x%02x", (unsigned char)*raw++);
        }
    }
    *to = '\0';
    return shown;
}

void progress(int64_t done, int64_t total, const char *what) {
    if (!isatty(STDERR_FILENO))
        return;
    fprintf(stderr, "\r%3.0f%% %.70s\033[K", total ? 100.0 * (double)done / (double)total : 0,
            printable(what).text);
    progress_shown = true;
}

void progress_clear(void) {
    if (progress_shown)
        fputs("\r\033[K", stderr);
    progress_shown = false;
}

static void write_line(FILE *to, const char *start, const char *format, va_list values) {
    char line[LONGEST_LINE];
    vsnprintf(line, sizeof line, format, values);
    progress_clear();
    if (to == stderr)
        fflush(stdout);
    fprintf(to, "%s%s\n", start, printable(line).text);
}

void print_line(const char *format, ...) {
    va_list values;
    va_start(values, format);
    write_line(stdout, "", format, values);
    va_end(values);
}

void flush_output(void) {
    if (fflush(stdout) != 0 || ferror(stdout))
        die(EXIT_BAD_INPUT, "standard output: %s", strerror(errno));
}

void die(int status, const char *format, ...) {
    va_list values;
    va_start(values, format);
    write_line(stderr, "nibble: ", format, values);
    va_end(values);
    exit(status);
}

void note(const char *format, ...) {
    va_list values;
    va_start(values, format);
    write_line(stderr, "nibble: ", format, values);
    va_end(values);
}

void check(nib_status status) {
    if (status == NIB_ERROR_COMPILE) { /* NVRTC's log has several lines, and quotes no input */
        progress_clear();
        fprintf(stderr, "nibble: %s\n", nib_last_error());
        exit(EXIT_BAD_INPUT);
    }
    if (status != NIB_OK)
        die(EXIT_BAD_INPUT, "%s", nib_last_error());
}

void *allocate(size_t count, size_t size) {
    void *memory = calloc(count ? count : 1, size ? size : 1);
    if (!memory)
        die(EXIT_BAD_INPUT, "out of memory for %zu x %zu bytes", count, size);
    return memory;
}

char *text(const char *format, ...) {
    char *result;
    va_list values;
    va_start(values, format);
    int length = vasprintf(&result, format, values);
    va_end(values);
    if (length < 0)
        die(EXIT_BAD_INPUT, "out of memory");
    return result;
}

void print_json(json_t *value) {
    if (!value ||
        json_dumpf(value, stdout, JSON_INDENT(2) | JSON_ENSURE_ASCII | JSON_REAL_PRECISION(6)) != 0)
        die(EXIT_BAD_INPUT, "cannot write the JSON result");
    putchar('\n');
    json_decref(value);
}

label bytes_label(int64_t bytes) {
    static const char *const units[] = {"B", "kB", "MB", "GB", "TB"};
    double amount = (double)bytes;
    int unit = 0;
    for (; amount >= 1000 && unit < COUNT(units) - 1; unit++)
        amount /= 1000;
    label result;
    snprintf(result.text, sizeof result.text, "%.*f %s", unit > 0, amount, units[unit]);
    return result;
}

label encoding_label(const nib_encoding *encoding) {
    char group[28] = "";
    if (encoding->group_rows > 1)
        snprintf(group, sizeof group, "/%dx%d", encoding->group_rows, encoding->group);
    else if (encoding->group)
        snprintf(group, sizeof group, "/%d", encoding->group);
    label result;
    snprintf(result.text, sizeof result.text, "%s%s%s%s",
             encoding->format ? nib_format_name(encoding->format) : "-", group,
             encoding->flags & NIB_HAS_ZERO_POINTS ? "+zeros" : "",
             encoding->flags & NIB_HAS_COLUMN_ORDER ? "+order" : "");
    return result;
}

label machine_label(const nib_device *gpu) {
    int32_t version = 0;
    label result;
    int length = snprintf(result.text, sizeof result.text, "%s (%s), nibble %s", gpu->name,
                          nib_target_name(gpu->target), nib_version());
    if (nib_compiler_version(&version) == NIB_OK)
        snprintf(result.text + length, sizeof result.text - (size_t)length, ", NVRTC %d.%d",
                 version / 1000, version % 1000 / 10);
    return result;
}
