#include "tests/unit/module/fixture.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

#define PAGE (4 * KIB)

struct fenced fenced_copy(const void *bytes, size_t size) {
    size_t room = round_up(size, PAGE);
    char *pages = mmap(NULL, room + PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    cr_assert(pages != MAP_FAILED && mprotect(pages, room, PROT_READ | PROT_WRITE) == 0);
    return (struct fenced){memcpy(pages + room - size, bytes, size), size};
}

void fenced_free(struct fenced *fenced) {
    size_t room = round_up(fenced->size, PAGE);
    munmap(fenced->bytes + fenced->size - room, room + PAGE);
}

struct fenced fenced_file(const char *path) {
    AUTO_CLOSE int fd = open(path, O_RDONLY);
    cr_assert(fd >= 0, "cannot open %s", path);
    struct image_source source = {.fd = fd, .size = (uint64_t)lseek(fd, 0, SEEK_END)};
    AUTO_FREE char *bytes = NULL;
    cr_assert_eq(bounded_copy(&source, 0, source.size, &bytes), 0);
    return fenced_copy(bytes, source.size + (strstr(path, ".ptx") != NULL));
}

struct image_symbols symbols_in(const void *bytes, size_t size, unsigned capability) {
    struct image_source source = source_in_memory(bytes, size);
    struct image_symbols symbols;
    cr_assert_eq(image_symbols_read(&source, capability, &symbols), 0, "%s", failure_text());
    return symbols;
}

struct image_symbols symbols_in_file(const char *path, unsigned capability) {
    AUTO_FENCED file = fenced_file(path);
    return symbols_in(file.bytes, file.size, capability);
}

void assert_refused(const void *bytes, size_t size, const char *words) {
    struct image_source source = source_in_memory(bytes, size);
    struct image_symbols symbols;
    cr_assert_eq(image_symbols_read(&source, 90, &symbols), -OUTCOME_REFUSED, "%s", words);
    cr_assert(strstr(failure_text(), words), "%s", failure_text());
}

void assert_globals(const struct image_symbols *symbols, const char *expected) {
    char text[1024] = "";
    for (size_t i = 0; i < symbols->global_count; i++) {
        const struct image_global *global = &symbols->globals[i];
        snprintf(text + strlen(text), sizeof text - strlen(text), " %s:%lu%s", global->name,
                 global->size, global->holds_address ? "&" : "");
    }
    cr_assert_str_eq(text, expected);
}
