/* Metrics for Prometheus. They are kept in a JSON object from each family's name to its type, help
 * and samples, so that samples may be added in any order. */
#pragma once

#include <jansson.h>

#include "common/protocol/protocol.h"

/* The name is without "gpusnap_". One that ends in _total is a counter, and any other a gauge. The
 * labels, which may be NULL, are borrowed, and the value is taken over. */
void prometheus_add(json_t *metrics, const char *name, const char *help, json_t *labels,
                    json_t *value);

/* The same with one more label. */
void prometheus_add_with(json_t *metrics, const char *name, const char *help, json_t *labels,
                         const char *key, const char *text, json_t *value);

/* A histogram, from buckets by WAKE_BOUNDS_MS that are not cumulative. */
void prometheus_add_wakes(json_t *metrics, const char *name, const char *help, json_t *labels,
                          const uint64_t buckets[WAKE_BUCKETS], uint64_t total_ns);

size_t prometheus_wake_bucket(uint64_t duration_ns);

/* In the text format, which the caller frees. */
char *prometheus_text(json_t *metrics);
