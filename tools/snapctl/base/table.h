/* Aligned columns. */
#pragma once

#include "common/base/util.h"

#define TABLE_COLUMNS_MAX 10

/* Tables that could run to any length stop here, and point to --json. */
#define TABLE_ROWS_SHOWN 50

/* Start from {.layout = ...}. */
struct table {
    const char *layout; /* for each column, '<' to align it left or '>' to align it right */
    size_t indent;
    size_t limit; /* rows past this many are only counted; 0 for no limit */
    size_t row_count, capacity, left_out;
    char *(*rows)[TABLE_COLUMNS_MAX];
    size_t widths[TABLE_COLUMNS_MAX];
};

/* Copies the cells, made printable. Those not given are blank. */
#define table_row(table, ...) table_add(table, (const char *[TABLE_COLUMNS_MAX]){__VA_ARGS__})
void table_add(struct table *table, const char *const cells[TABLE_COLUMNS_MAX]);

/* Adds a row of two cells for each line, with the label on the first. */
void table_add_lines(struct table *table, const char *label, const char *lines);

/* Also frees the rows. */
void table_print(struct table *table, FILE *file);

/* What stands in a cell for text that may be empty. */
static inline const char *or_dash(const char *text) {
    return text && *text ? text : "-";
}
