/* Each thread's latest failure. */
#include "base/base.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

enum { MESSAGE_BYTES = 4096 };

static _Thread_local char message[MESSAGE_BYTES], set_aside[MESSAGE_BYTES];

const char *nib_last_error(void) { return message; }

void error_set_aside(void) { memcpy(set_aside, message, strlen(message) + 1); }

nib_status error_restore_unless(nib_status failure) {
    return failure ? failure : nib_set_error(NIB_OK, "%s", set_aside);
}

nib_status nib_set_error(nib_status status, const char *format, ...) {
    /* An argument may be the previous message. */
    char text[MESSAGE_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    memcpy(message, text, strlen(text) + 1);
    return status;
}
