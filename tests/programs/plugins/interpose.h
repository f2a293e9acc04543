/* For libraries that stand in front of libc. */
#pragma once

#include <dlfcn.h>
#include <stdarg.h>

#define EXPORT __attribute__((visibility("default")))

#define NEXT(name)                                                                                 \
    __extension__({                                                                                \
        static __typeof__(name) *_Atomic next;                                                     \
        if (!next)                                                                                 \
            next = (__typeof__(name) *)dlsym(RTLD_NEXT, #name);                                    \
        (__typeof__(name) *)next;                                                                  \
    })

/* Where no mode was passed, the kernel ignores the one that is read. */
#define MODE_AFTER(flags)                                                                          \
    __extension__({                                                                                \
        va_list rest;                                                                              \
        va_start(rest, flags);                                                                     \
        mode_t mode = va_arg(rest, mode_t);                                                        \
        va_end(rest);                                                                              \
        mode;                                                                                      \
    })
