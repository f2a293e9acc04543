/* Wraps a libc call, and finds the original twice. */
#include <dlfcn.h>
#include <stdlib.h>

__attribute__((visibility("default"))) long a64l(const char *text) {
    long (*first)(const char *) = dlsym(RTLD_NEXT, "a64l");
    long (*second)(const char *) = dlsym(RTLD_NEXT, "a64l");
    if (!first || first != second || first == a64l)
        return 0;
    return 1000 + first(text);
}
