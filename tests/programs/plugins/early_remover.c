/* Removes $REMOVED before the constructors of the libraries that are preloaded ahead of it. */
#include <stdlib.h>
#include <unistd.h>

__attribute__((constructor)) static void remove_file(void) {
    const char *path = getenv("REMOVED");
    if (path)
        (void)unlink(path);
}
