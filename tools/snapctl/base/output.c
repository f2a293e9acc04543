#include "tools/snapctl/base/output.h"

#include <errno.h>
#include <locale.h>
#include <unistd.h>

#include "tools/snapctl/base/progress.h"

static bool as_json, is_verbose;

void *must(void *allocated) {
    if (allocated)
        return allocated;
    (void)fputs(as_json ? "{\"error\": \"out of host memory\"}\n" : "snapctl: out of host memory\n",
                stderr);
    _exit(OUTCOME_RETRY);
}

void *allocate(size_t count, size_t item_size) {
    return must(calloc(MAX(count, 1), item_size));
}

static void *allocate_for_json(size_t size) {
    return allocate(size, 1);
}

void output_start(bool json) {
    as_json = json;
    json_set_alloc_funcs(allocate_for_json, free);
    (void)setlocale(LC_CTYPE, "C.UTF-8"); /* for the widths of characters */
}

bool output_is_json(void) {
    return as_json;
}

void output_set_verbose(bool verbose) {
    is_verbose = verbose;
}

bool output_is_verbose(void) {
    return is_verbose;
}

int output_flush(void) {
    if (fflush(stdout) != 0 || ferror(stdout))
        return fail_errno(errno, "cannot write to standard output");
    return 0;
}

static void write_line(FILE *file, const char *prefix, const char *text) {
    AUTO_FREE char *printable = text_printable(text);
    progress_wipe();
    (void)fprintf(file, "%s%s\n", prefix, printable);
}

static void write_json(FILE *file, json_t *document, size_t flags) {
    progress_wipe();
    (void)json_dumpf(document, file, flags | JSON_ENSURE_ASCII | JSON_REAL_PRECISION(9));
    (void)fputc('\n', file);
    json_decref(document);
}

static void complain(const char *key, const char *prefix, const char *text) {
    (void)fflush(stdout);
    if (as_json)
        write_json(stderr, json_pack("{so}", key, json_text(text)), 0);
    else
        write_line(stderr, prefix, text);
}

void print_line(const char *format, ...) {
    AUTO_FREE char *text = TEXT_OF_ARGUMENTS(format);
    write_line(stdout, "", text);
}

void print_line_to(FILE *file, const char *format, ...) {
    AUTO_FREE char *text = TEXT_OF_ARGUMENTS(format);
    write_line(file, "", text);
}

void print_warning(const char *format, ...) {
    AUTO_FREE char *text = TEXT_OF_ARGUMENTS(format);
    complain("warning", "snapctl: warning: ", text);
}

void print_error(const char *text) {
    complain("error", "snapctl: ", text);
}

void print_phases(FILE *file, json_t *phases) {
    if (!is_verbose || !json_object_size(phases))
        return;
    const char *name, *separator = "  ";
    json_t *seconds;
    json_object_foreach(phases, name, seconds) {
        AUTO_FREE char *printable = text_printable(name);
        (void)fprintf(file, "%s%s %s", separator, printable,
                      duration_text((uint64_t)(json_number_value(seconds) * NS_PER_S)).text);
        separator = ", ";
    }
    (void)fputc('\n', file);
}

void print_json(json_t *document) {
    write_json(stdout, document, JSON_INDENT(2));
}

json_t *json_text(const char *text) {
    if (!text || !*text)
        return json_null();
    AUTO_FREE char *valid = text_valid(text);
    return json_string(valid);
}

json_t *json_lines(const char *lines) {
    json_t *array = json_array();
    AUTO_FREE char *copy = must(strdup(lines));
    for (char *rest = copy, *line; (line = strsep(&rest, "\n"));)
        if (*line)
            json_add(array, json_text(line));
    return array;
}

json_t *json_count(uint64_t count) {
    return json_integer((json_int_t)count);
}

json_t *json_seconds(uint64_t duration_ns) {
    return json_real((double)duration_ns / NS_PER_S);
}

json_t *json_address(uint64_t address) {
    return json_string(address_text(address).text);
}

uint64_t json_number(const json_t *object, const char *key) {
    return (uint64_t)json_integer_value(json_object_get(object, key));
}

void json_put(json_t *object, const char *key, json_t *value) {
    (void)json_object_set_new(object, key, value);
}

void json_add(json_t *array, json_t *value) {
    (void)json_array_append_new(array, value);
}
