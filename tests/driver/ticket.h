/* What a legacy IPC handle names: a small file in memory, which other processes open through /proc
 * for as long as the exporter keeps its descriptor. */
#pragma once

#include "tests/driver/core.h"

enum ticket_kind {
    TICKET_MEMORY = 0x4d656d53,
    TICKET_EVENT = 0x45767453
};

/* The first bytes of a handle. */
struct ticket {
    uint32_t kind;
    int32_t pid;
    int64_t fd;
    uint64_t serial; /* which is in the file's name, as descriptors' numbers come back */
};

/* The file is a page of zeros. */
CUresult ticket_issue(enum ticket_kind kind, struct ticket *ret_ticket);
void ticket_revoke(const struct ticket *ticket);

void ticket_to_handle(const struct ticket *ticket, char handle[CU_IPC_HANDLE_SIZE]);

/* Opens the file of another process's ticket. */
CUresult ticket_open(const char handle[CU_IPC_HANDLE_SIZE], enum ticket_kind kind,
                     struct ticket *ret_ticket, int *ret_fd);

/* Opens another descriptor of the process that issued it. Returns -1 on failure. */
int ticket_open_beside(const struct ticket *ticket, int64_t fd);

/* How many things this process has exported or opened that still live. */
extern size_t ipc_object_count;
