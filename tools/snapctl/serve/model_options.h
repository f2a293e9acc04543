/* What serve is told about one model. The flags and the file both give **settings**: a JSON object
 * from an option's name to its text, or for `command` and `set` to an array of texts. */
#pragma once

#include <jansson.h>

#include "common/store/reader.h"
#include "tools/snapctl/serve/address.h"

#define REPLICAS_MAX 64

struct model_options {
    json_t *settings; /* which has the texts below */
    char name[SNAPSHOT_TAG_SIZE];
    char dump[SNAPSHOT_TAG_SIZE]; /* a tag, "latest" or an id */
    struct addresses listen, to;  /* with a count of 0 if not given */
    unsigned queue_max, replicas, concurrency;
    uint64_t idle_ns, suspend_ns; /* 0 for never */
    uint64_t timeout_ns;
    enum reading reading;
    const char *device, *ready_url; /* or NULL */
    const json_t *command, *values; /* or NULL */
};

/* Refuses a key that is none, with a suggestion. */
int model_check_key(const char *key);

/* Refuses a bad value, in a sentence that starts with `prefix` and the key. */
int model_check_setting(const char *prefix, const char *key, const json_t *value);

/* Start from {0}. */
struct model_list {
    struct model_options *items;
    size_t count, capacity;
};

/* Checks the settings together, and keeps a reference to them. */
int model_list_add(struct model_list *list, const char *prefix, const char *name, json_t *settings);
void model_list_free(struct model_list *list);

/* An array's texts and then NULL, after `gap` empty places. The caller frees the result. */
const char **texts_of(const json_t *array, size_t gap);
