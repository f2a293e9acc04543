/* Uses dlsym as programs and their libraries do. It is not linked to the driver. */
#include <dlfcn.h>
#include <string.h>

#include "harness/dialogue.h"

static void find(void) {
    const char *library = next_word();
    void *handle = RTLD_DEFAULT;
    if (strcmp(library, "default") != 0)
        EXPECT(handle = dlopen(library, RTLD_LAZY));
    (void)dlerror();
    report(dlsym(handle, next_word()) != NULL, "found");
    report(dlerror() != NULL, "error");
}

static void call_wrapped(void) {
    report(a64l(next_word()), "value");
}

static void call_namesake(void) {
    void *back = dlopen(beside_program(".", "libnamesake_back.so"), RTLD_NOW);
    void *front = dlopen(beside_program(".", "libnamesake_front.so"), RTLD_NOW);
    EXPECT(back && front);
    int (*create)(void *) = dlsym(front, "cudnnCreate");
    EXPECT(create);
    report(create(back), "value");
}

int main(void) {
    return serve(
        COMMANDS({"find", find}, {"call_wrapped", call_wrapped}, {"call_namesake", call_namesake}),
        NULL);
}
