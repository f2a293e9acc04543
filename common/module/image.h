/* Reads module images: cubins, PTX and fatbins. Needs no driver. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Finds the bytes of an image that the driver has just accepted, looking through the runtime's
 * fatbin wrapper, and reading nothing past their end. PTX includes its NUL. Refuses what cannot be
 * loaded again from those bytes alone. */
int image_locate(const void *loaded, const void **ret_bytes, size_t *ret_size);

/* Whether the driver must link this image as it loads, from parts that image_locate leaves out: a
 * program built with -rdc for older GPUs only. The located bytes then have no code to load. */
bool image_is_linked_at_load(const void *loaded, unsigned capability);

/* An image in memory, or else in a file, of which only the parts that matter are read. */
struct image_source {
    const void *bytes;
    int fd;
    uint64_t offset, size; /* the offset is in the file, and is not added to `bytes` */
};

struct image_global {
    char *name;
    uint64_t size;      /* 0 if only the driver can tell */
    bool holds_address; /* its initialiser has the address of a global */
};

struct image_symbols {
    struct image_global *globals; /* in global and constant memory, local symbols included */
    size_t global_count;
    char **kernels;
    size_t kernel_count;
    bool has_managed;            /* a __managed__ variable */
    bool uses_heap;              /* device-side malloc or free, or launches from the device */
    bool takes_function_address; /* as an absolute address, which changes with each load */
    bool is_nccl;
};

/* The symbols of the code that the driver may pick for this compute capability (90 for 9.0): the
 * union, if it may pick several. Safe on any bytes. Refuses an image whose symbols it cannot be
 * sure of; one with no code for this device has none. Globals and kernels are sorted by name. */
int image_symbols_read(const struct image_source *source, unsigned capability,
                       struct image_symbols *ret_symbols);
void image_symbols_free(struct image_symbols *symbols);
