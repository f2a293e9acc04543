/* The object log as it is stored: one record for each live object, parents first.
 *
 * A record is twelve unsigned LEB128 numbers: its type, handle, owner, source, six words, content
 * size and name length. Unused words are 0, and a signed one is in two's complement. Then come the
 * 16 bytes of the content's root, unless its size is 0, and the name. The content of a region, a
 * managed block or an array is padded to whole chunks. */
#pragma once

#include "common/store/reader.h"

#define RECORD_WORDS 6
#define RECORD_NAME_MAX (1U << 20)
#define LOG_SIZE_MAX ((uint64_t)1 << 30)

/* The numbers are part of the format. Each line says what `handle`, `owner`, `source`, `name` and
 * `content` mean, where they are used. */
enum record_type {
    RECORD_ARENA = 1,        /* handle: its address */
    RECORD_CONTEXT,          /* handle */
    RECORD_LIMIT,            /* owner: context */
    RECORD_MODULE,           /* handle; owner: context; content: image; name: JIT options */
    RECORD_LIBRARY,          /* handle; content: image; name: JIT options, as "7=3 0=32" */
    RECORD_LIBRARY_MODULE,   /* handle; owner: context; source: library */
    RECORD_KERNEL,           /* handle; owner: library; name */
    RECORD_FUNCTION,         /* handle; owner: module or library module; name */
    RECORD_KERNEL_FUNCTION,  /* handle; owner: context; source: kernel */
    RECORD_ATTRIBUTE,        /* owner: function, kernel function or kernel */
    RECORD_GLOBAL,           /* handle: address; owner: module or library module; name; content */
    RECORD_STREAM,           /* handle; owner: context */
    RECORD_STREAM_ATTRIBUTE, /* owner: stream */
    RECORD_EVENT,            /* handle; owner: context */
    RECORD_REGION,           /* handle: address; content: the allocations in it, zeros between */
    RECORD_ALLOCATION,       /* handle: address; owner: context or pool; source: its region */
    RECORD_PINNED,           /* handle: address; owner: context; content */
    RECORD_REGISTERED,       /* handle: address; owner: context */
    RECORD_RESERVATION,      /* handle: address */
    RECORD_PHYSICAL,         /* handle: its region's address; source: that region */
    RECORD_MAPPING,          /* handle: address; source: physical */
    RECORD_POOL,             /* handle */
    RECORD_GRAPH,            /* handle. Its nodes are not stored */
    RECORD_GRAPH_EXEC,       /* handle; owner: context. Nor are its */
    RECORD_PEER,             /* owner: context; source: the context whose memory it may reach */
    RECORD_MANAGED,          /* handle: address; content */
    RECORD_ARRAY,            /* handle, to which a mipmap adds the level; content: row after row */
    RECORD_TYPE_END,
};

/* For sets of types. */
#define RECORD_BIT(type) (1U << RECORD_##type)

/* Values of `setting.key` in an attribute, beside those of CUfunction_attribute. */
enum {
    ATTRIBUTE_CACHE_CONFIG = 0x10000,
    ATTRIBUTE_SHARED_CONFIG,
};

/* Flags of a physical. */
enum {
    PHYSICAL_EXPORTABLE = 1,
    PHYSICAL_RDMA = 2,
    PHYSICAL_DECOMPRESS = 4,
    PHYSICAL_FABRIC = 8,
};

/* Flags of a region. */
enum {
    REGION_IMPORTED = 1,
    REGION_FABRIC = 2, /* it must be able to be exported to one */
};

/* Flags of a reservation. */
enum {
    RESERVATION_PLACED = 1, /* the program chose its address */
};

/* Flags of a pool. Its cap, which is a multiple of POOL_CAP_UNIT or 0, is added to them. */
enum {
    POOL_DEFAULT = 1,
    POOL_DESTROYED = 2, /* and kept for the sake of its blocks */
    POOL_EXPORTABLE = 4,
    POOL_IMPORTED = 8, /* it stands for another process's */
    POOL_CAP_UNIT = 32 << 20,
};

struct record {
    enum record_type type;
    uint64_t handle;        /* the value that the program holds */
    uint64_t owner, source; /* numbers of earlier records, from 1; 0 for none */
    union {
        uint64_t words[RECORD_WORDS];
        struct {
            uint64_t device, flags;
            uint64_t primary;
            uint64_t retains; /* of a primary one */
            uint64_t cache_config, shared_config;
        } context;
        struct {
            uint64_t key, value;
            uint64_t device; /* for an attribute of a kernel */
        } setting;           /* a limit or an attribute */
        struct {
            uint64_t size;
            uint64_t address;       /* where it really was; `handle` is where it was first */
            uint64_t holds_address; /* its initialiser is the address of a global */
            uint64_t looked_up;     /* the program has been given `handle` */
        } global;
        struct {
            uint64_t flags;
            int64_t priority;
        } stream;
        struct {
            uint64_t key;
            uint64_t value[4]; /* the start of a CUstreamAttrValue */
        } stream_attribute;
        struct {
            uint64_t flags;
            uint64_t completed_ns; /* wall-clock time of its last record, if it is timed */
        } event;
        struct {
            uint64_t size;
            uint64_t flags;  /* of pinned and registered memory; of an allocation, SYNC_MEMOPS */
            uint64_t device; /* of a region or a physical */
            uint64_t id; /* of an allocation: its CU_POINTER_ATTRIBUTE_BUFFER_ID. Of a physical: the
                            driver's handle */
            union {
                uint64_t retains; /* of a physical: the program's */
                uint64_t shared;  /* of a region: it may hold several allocations */
            };
            uint64_t mappings; /* of a physical */
        } memory;              /* any range of memory but a mapping */
        struct {
            uint64_t size, offset;
            uint64_t readers, writers; /* sets of devices */
        } mapping;
        struct {
            uint64_t size;
            uint64_t row_bytes, rows; /* of each layer of an array */
        } driver_block;               /* managed memory, or an array */
        struct {
            uint64_t device, flags, threshold;
            uint64_t reuse;      /* a bit for each of the three REUSE attributes */
            uint64_t is_current; /* cuMemAllocAsync takes from it */
            uint64_t peers;      /* a set of devices */
        } pool;
        struct {
            uint64_t flags, nodes;
        } graph; /* an instantiated one */
    };
    char *name; /* NULL for none */
    struct blob content;
};

/* For tsearch: records of memory are equal if they overlap. */
int records_compare_ranges(const void *a, const void *b);

/* A log being written. Start from {0}, and free `bytes`. */
struct log_writer {
    unsigned char *bytes;
    size_t size, capacity;
};

int log_append(struct log_writer *writer, const struct record *record);

struct log {
    struct record *records; /* record number n is records[n - 1] */
    size_t count;
};

/* Checks that each record has the owner, source and name that its type calls for, and that each
 * allocation lies in its region's content. */
int log_parse(const void *bytes, size_t size, struct log *ret_log);

int log_read(struct snapshot *snapshot, struct log *ret_log);
int log_read_blob(struct snapshot *snapshot, const struct blob *blob, struct log *ret_log);
void log_free(struct log *log);

/* Such as "library module". */
const char *record_type_name(enum record_type type);
