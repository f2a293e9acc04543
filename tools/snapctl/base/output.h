/* All that snapctl writes: results to stdout, and warnings and errors to stderr. With --json, each
 * of them is a JSON document. */
#pragma once

#include <jansson.h>

#include "common/base/failure.h"
#include "tools/snapctl/base/text.h"

#define AUTO_JSON CLEANUP(json_decrefp)

void output_start(bool json);
bool output_is_json(void);

void output_set_verbose(bool verbose);
bool output_is_verbose(void);

/* Flushes stdout, and fails if any write to it did. */
int output_flush(void);

/* Write one line each, made printable. */
__attribute__((format(printf, 1, 2))) void print_line(const char *format, ...);
__attribute__((format(printf, 2, 3))) void print_line_to(FILE *file, const char *format, ...);
__attribute__((format(printf, 1, 2))) void print_warning(const char *format, ...);
void print_error(const char *text);

/* With --verbose, prints an object of names and seconds on one line. */
void print_phases(FILE *file, json_t *phases);

/* Takes over the document. */
void print_json(json_t *document);

/* Values for the "o" of json_pack(). */
json_t *json_text(const char *text); /* null if it is NULL or empty */
json_t *json_lines(const char *lines);
json_t *json_count(uint64_t count);
json_t *json_seconds(uint64_t duration_ns);
json_t *json_address(uint64_t address); /* a string, as readers round large numbers */

/* An object's count; 0 if it has none. */
uint64_t json_number(const json_t *object, const char *key);

/* Takes over the value. */
void json_put(json_t *object, const char *key, json_t *value);
void json_add(json_t *array, json_t *value);

/* Ends snapctl with OUTCOME_RETRY if an allocation gave NULL. That harms nothing: a process whose
 * client hangs up carries on. */
__attribute__((returns_nonnull)) void *must(void *allocated);

/* Zeroed, and never NULL. */
__attribute__((malloc, returns_nonnull)) void *allocate(size_t count, size_t item_size);
