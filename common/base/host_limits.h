/* What the host and the process's cgroups allow. A file that cannot be read sets no limit. Nothing
 * is remembered, because limits change and a process may be restored elsewhere. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#define NO_LIMIT UINT64_MAX

/* The bytes that this process can still take without being killed or swapping, or NO_LIMIT. */
uint64_t memory_available(void);

/* These look for /proc and /sys in the folder `root`, which is "" for the real ones. */
uint64_t memory_available_under(const char *root);
uint64_t cpu_quota_under(const char *root); /* in CPUs, rounded up; or NO_LIMIT */

/* Reads the start of a file of /proc or /sys as a string, which is empty if it cannot. */
void host_read(const char *folder, const char *name, char *ret_text, size_t size);

/* Passes the decimal number at *text. Returns NO_LIMIT if there is none, or it is too large. */
uint64_t host_take_number(const char **text);
