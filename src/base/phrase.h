/* Names and parts of messages, passed by value. */
#ifndef NIB_PHRASE_H
#define NIB_PHRASE_H

#include <stdarg.h>
#include <stdio.h>

typedef struct phrase {
    char text[1088];
} phrase;

__attribute__((format(printf, 1, 2))) static inline phrase phrase_of(const char *format, ...) {
    phrase result;
    va_list values;
    va_start(values, format);
    vsnprintf(result.text, sizeof result.text, format, values);
    va_end(values);
    return result;
}

#endif
