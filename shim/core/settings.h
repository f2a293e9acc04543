/* The process's settings, read once from its environment, and its messages. */
#pragma once

#include "common/settings/parse_values.h"
#include "common/store/store.h"

struct settings {
    enum log_level level;
    int signal; /* 0 for none */
    enum signal_action on_signal;
    uint64_t arena_start, arena_size;
    enum codec compress;
    enum reading reading;
    uint64_t ram_bytes, spare_bytes;
    uint64_t idle_ms; /* 0 for never */
    uint64_t keep;    /* 0 for all */
    bool is_single_host;
    bool driver_exports;       /* exported descriptors are the driver's, which anyone can import */
    char pool[POOL_NAME_SIZE]; /* empty for none */
    char tag[SNAPSHOT_TAG_SIZE];
    char store[PATH_MAX]; /* empty if there is none to be had */
};

/* A bad setting takes its default. */
const struct settings *settings(void);

/* Names the bad settings. It waits for the first use of CUDA, since every child process of the
 * program reads the same environment. */
void settings_report_mistakes(void);

/* Writes one line to stderr, if the level is wanted. */
__attribute__((format(printf, 2, 3))) void say(enum log_level level, const char *format, ...);
