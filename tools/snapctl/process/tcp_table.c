#include "tools/snapctl/process/tcp_table.h"

#include "tools/snapctl/base/procfs.h"
#include "tools/snapctl/base/text.h"

/* "ADDRESS:PORT" in hex, with the address as one or four words in the host's byte order. */
static struct endpoint endpoint_parse(const char *text) {
    struct endpoint endpoint = {0};
    size_t words = MIN(strcspn(text, ":") / 8, 4);
    for (size_t i = 0; i < words; i++)
        endpoint.host.s6_addr32[i] = strtoul(short_text("%.8s", text + 8 * i).text, NULL, 16);
    if (words == 1)
        endpoint.host = ipv4_mapped(endpoint.host.s6_addr32[0]);
    endpoint.port = strtoul(strchrnul(text, ':') + (strchr(text, ':') != NULL), NULL, 16);
    return endpoint;
}

static void read_file(pid_t pid, const char *name, struct tcp_table *table) {
    AUTO_FCLOSE FILE *file = process_open(pid, name);
    AUTO_FREE char *line = NULL;
    for (size_t capacity = 0; file && getline(&line, &capacity, file) > 0;) {
        char here[48], there[48], state[4], unread[12], inode[24];
        if (sscanf(line, "%*s %47s %47s %3s %*[0-9A-F]:%11s %*s %*s %*s %*s %23s", here, there,
                   state, unread, inode) == 5 &&
            array_reserve(&table->items, &table->capacity, table->count + 1,
                          sizeof *table->items) == 0)
            table->items[table->count++] = (struct tcp_socket){
                endpoint_parse(here), endpoint_parse(there), (int)strtol(state, NULL, 16),
                strtoull(unread, NULL, 16), strtoull(inode, NULL, 10)};
    }
}

struct tcp_table tcp_table_read(pid_t pid) {
    struct tcp_table table = {0};
    read_file(pid, "net/tcp", &table);
    read_file(pid, "net/tcp6", &table);
    return table;
}

void tcp_table_free(struct tcp_table *table) {
    free(table->items);
    *table = (struct tcp_table){0};
}
