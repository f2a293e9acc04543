#include "tools/snapctl/serve/prometheus.h"

#include "tools/snapctl/base/output.h"

static const uint64_t bounds_ms[WAKE_BUCKETS - 1] = WAKE_BOUNDS_MS;

static json_t *family_samples(json_t *metrics, const char *name, const char *type,
                              const char *help) {
    AUTO_FREE char *key = text_format("gpusnap_%s", name);
    if (!json_object_get(metrics, key))
        json_put(metrics, key, json_pack("{sssss[]}", "type", type, "help", help, "samples"));
    return json_object_get(json_object_get(metrics, key), "samples");
}

static void add_sample(json_t *samples, const char *name, const char *suffix, json_t *labels,
                       json_t *value) {
    json_add(samples, json_pack("{ss++soso}", "name", "gpusnap_", name, suffix, "labels",
                                labels ? json_copy(labels) : json_object(), "value", value));
}

static json_t *labels_with(json_t *labels, const char *key, const char *text) {
    json_t *more = labels ? json_copy(labels) : json_object();
    AUTO_FREE char *valid = text_valid(text);
    json_put(more, key, json_string(valid));
    return more;
}

void prometheus_add(json_t *metrics, const char *name, const char *help, json_t *labels,
                    json_t *value) {
    const char *last_word = strrchr(name, '_');
    const char *type = last_word && strcmp(last_word, "_total") == 0 ? "counter" : "gauge";
    add_sample(family_samples(metrics, name, type, help), name, "", labels, value);
}

void prometheus_add_with(json_t *metrics, const char *name, const char *help, json_t *labels,
                         const char *key, const char *text, json_t *value) {
    AUTO_JSON json_t *more = labels_with(labels, key, text);
    prometheus_add(metrics, name, help, more, value);
}

void prometheus_add_wakes(json_t *metrics, const char *name, const char *help, json_t *labels,
                          const uint64_t buckets[WAKE_BUCKETS], uint64_t total_ns) {
    json_t *samples = family_samples(metrics, name, "histogram", help);
    uint64_t count = 0;
    for (size_t i = 0; i < WAKE_BUCKETS; i++) {
        char bound[16] = "+Inf";
        if (i < COUNT_OF(bounds_ms))
            (void)snprintf(bound, sizeof bound, "%g", (double)bounds_ms[i] / 1000);
        AUTO_JSON json_t *bounded = labels_with(labels, "le", bound);
        count += buckets[i];
        add_sample(samples, name, "_bucket", bounded, json_count(count));
    }
    add_sample(samples, name, "_sum", labels, json_seconds(total_ns));
    add_sample(samples, name, "_count", labels, json_count(count));
}

size_t prometheus_wake_bucket(uint64_t duration_ns) {
    size_t bucket = 0;
    while (bucket < COUNT_OF(bounds_ms) && duration_ns > bounds_ms[bucket] * NS_PER_MS)
        bucket++;
    return bucket;
}

static const char *string_at(const json_t *object, const char *key) {
    return json_string_value(json_object_get(object, key));
}

/* The format has only three escapes, so other control characters are spelt as in tables. */
static void write_escaped(FILE *file, const char *text) {
    for (const char *at = text; *at; at++) {
        if (*at == '\n')
            (void)fputs("\\n", file);
        else if ((unsigned char)*at < ' ' || *at == '\x7f')
            (void)fprintf(file, "\\\\x%02x", *at);
        else
            (void)fprintf(file, "%s%c", *at == '"' || *at == '\\' ? "\\" : "", *at);
    }
}

static void write_sample(FILE *file, const json_t *sample) {
    json_t *labels = json_object_get(sample, "labels"), *text;
    const char *key, *separator = "{";
    (void)fputs(string_at(sample, "name"), file);
    json_object_foreach(labels, key, text) {
        (void)fprintf(file, "%s%s=\"", separator, key);
        write_escaped(file, json_is_string(text) ? json_string_value(text) : "");
        separator = "\",";
    }
    (void)fprintf(file, "%s %.15g\n", json_object_size(labels) ? "\"}" : "",
                  json_number_value(json_object_get(sample, "value")));
}

char *prometheus_text(json_t *metrics) {
    char *text = NULL;
    size_t size;
    FILE *file = must(open_memstream(&text, &size));
    const char *name;
    json_t *family;
    json_object_foreach(metrics, name, family) {
        const json_t *samples = json_object_get(family, "samples");
        (void)fprintf(file, "# HELP %s %s\n# TYPE %s %s\n", name, string_at(family, "help"), name,
                      string_at(family, "type"));
        for (size_t i = 0; i < json_array_size(samples); i++)
            write_sample(file, json_array_get(samples, i));
    }
    return must(fclose(file) == 0 ? text : NULL);
}
