/* Reads the values of settings and flags as people type them, spaces around them included. A bad
 * one is OUTCOME_USAGE, with a sentence that quotes it and says what would do. */
#pragma once

#include <limits.h>
#include <stdint.h>

#include "common/store/reader.h"

enum log_level {
    LEVEL_ERROR,
    LEVEL_WARN,
    LEVEL_INFO,
    LEVEL_DEBUG,
};

enum signal_action {
    ON_SIGNAL_SNAPSHOT,
    ON_SIGNAL_SUSPEND,
    ON_SIGNAL_DUMP,
    ON_SIGNAL_DUMP_EXIT,
};

#define ARENA_DEFAULT_ADDRESS 0x200000000000ULL
#define ARENA_DEFAULT_SIZE (1ULL << 40)

/* `snapctl restore ID -- COMMAND` sets this to "ID:STORE", with the full id and an absolute path.
 */
#define RESTORE_VARIABLE "GPUSNAP_RESTORE"

/* The variable's value, or NULL if it is unset or blank. */
const char *setting_get(const char *variable);

/* usr2, SIGUSR2, 12, RTMIN+1; "none" gives 0. Refuses signals that cannot serve as a trigger. */
int parse_signal(const char *text, int *ret_signal);

/* Writes such as "SIGUSR2". */
void signal_name(int signal, char ret_name[16]);

int parse_signal_action(const char *text, enum signal_action *ret_action);
int parse_log_level(const char *text, enum log_level *ret_level);
int parse_codec(const char *text, enum codec *ret_codec);
int parse_reading(const char *text, enum reading *ret_reading);

/* 1, on, yes or true; 0, off, no or false. */
int parse_switch(const char *text, bool *ret_is_on);

/* 90, 1.5s, 2m, 250ms. */
int parse_duration(const char *text, uint64_t *ret_ms);

/* The same, and "none" or "off" for 0. */
int parse_idle(const char *text, uint64_t *ret_ms);

/* Any name that fits; "none" or "off" gives an empty one. */
#define POOL_NAME_SIZE 64
int parse_pool(const char *text, char ret_name[POOL_NAME_SIZE]);

/* A number of snapshots, from 1; "all" or "off" gives 0. */
int parse_keep(const char *text, uint64_t *ret_count);

/* 4096, 0x1000, 8G, 8GiB, 1.5M. */
int parse_size(const char *text, uint64_t *ret_bytes);

/* The same, and "none" or "off" for 0. */
int parse_limit(const char *text, uint64_t *ret_bytes);

/* GPUSNAP_ARENA: "ADDRESS" or "ADDRESS,SIZE", both multiples of 2 MiB. Device memory takes SIZE
 * bytes from ADDRESS, and pinned memory as many again after it. */
int parse_arena(const char *text, uint64_t *ret_address, uint64_t *ret_size);

/* Gives a tag's normal form. Refuses one that is empty, is too long for a snapshot, or could not be
 * told from "latest". */
int parse_tag(const char *text, char ret_tag[SNAPSHOT_TAG_SIZE]);
int check_tag(const char *text);

/* Makes a path absolute, and expands a leading "~". It need not exist. */
int parse_path(const char *text, char ret_path[PATH_MAX]);

/* GPUSNAP_STORE, or else its default. */
int default_store(char ret_path[PATH_MAX]);
