#include "tools/snapctl/base/table.h"

#include "tools/snapctl/base/output.h"

#define GAP 2

void table_add(struct table *table, const char *const cells[TABLE_COLUMNS_MAX]) {
    if (table->limit && table->row_count == table->limit) {
        table->left_out++;
        return;
    }
    if (array_reserve(&table->rows, &table->capacity, table->row_count + 1, sizeof *table->rows))
        must(NULL);
    char **row = table->rows[table->row_count++];
    for (size_t column = 0; table->layout[column]; column++) {
        row[column] = text_printable(cells[column] ? cells[column] : "");
        size_t width = text_width(row[column]);
        table->widths[column] = MAX(table->widths[column], width);
    }
}

void table_add_lines(struct table *table, const char *label, const char *lines) {
    AUTO_FREE char *copy = must(strdup(lines));
    for (char *rest = copy, *line; (line = strsep(&rest, "\n")); label = "")
        if (*line)
            table_row(table, label, line);
}

/* Spaces are owed until text follows them, so that no line ends in any. */
static void print_row(const struct table *table, char **row, FILE *file) {
    size_t owed = table->indent;
    for (size_t column = 0; table->layout[column]; column++) {
        size_t padding = table->widths[column] - text_width(row[column]);
        size_t before = table->layout[column] == '>' ? padding : 0;
        owed += before;
        if (*row[column]) {
            (void)fprintf(file, "%*s%s", (int)owed, "", row[column]);
            owed = 0;
        }
        owed += padding - before + GAP;
        free(row[column]);
    }
    (void)fputc('\n', file);
}

void table_print(struct table *table, FILE *file) {
    for (size_t i = 0; i < table->row_count; i++)
        print_row(table, table->rows[i], file);
    if (table->left_out)
        (void)fprintf(file, "%*s... and %zu more; --json lists them all\n", (int)table->indent, "",
                      table->left_out);
    free(table->rows);
    *table = (struct table){0};
}
