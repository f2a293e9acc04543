#include <criterion/criterion.h>

#include "tools/snapctl/base/output.h"
#include "tools/snapctl/process/descriptors.h"
#include "tools/snapctl/process/files.h"
#include "tools/snapctl/process/host.h"
#include "tools/snapctl/process/listener_addresses.h"
#include "tools/snapctl/process/listeners.h"
#include "tools/snapctl/process/mounts.h"
#include "tools/snapctl/process/wait_until_ready.h"

Test(cpu, one_that_lacks_a_feature_is_refused_by_name) {
    AUTO_JSON json_t *cpu = host_describe_cpu();
    cr_assert_eq(host_check_cpu(cpu), 0);
    (void)json_array_remove(json_object_get(cpu, "features"), 0);
    cr_assert_eq(host_check_cpu(cpu), 0);
    json_add(json_object_get(cpu, "features"), json_string("avx2048"));
    cr_assert_eq(host_check_cpu(cpu), -OUTCOME_REFUSED);
    cr_expect(strstr(failure_text(), "lacks avx2048"));
}

Test(cpu, another_layout_of_registers_is_refused) {
    AUTO_JSON json_t *cpu = host_describe_cpu();
    json_put(cpu, "xsave", json_string("0x7 in 1 bytes"));
    cr_expect_eq(host_check_cpu(cpu), -OUTCOME_REFUSED);
}

static json_t *load(const char *text) {
    AUTO_FREE char *quoted = strdup(text);
    for (char *at = quoted; (at = strchr(at, '\''));)
        *at = '"';
    json_t *metadata = json_loads(quoted, 0, NULL);
    cr_assert(metadata, "%s", text);
    return metadata;
}

static int check_records(const char *text) {
    AUTO_JSON json_t *metadata = load(text);
    CLEANUP(files_free) struct files files = {0};
    struct causes causes = {0};
    causes_add(&causes, files_check(metadata, false, &files, &causes));
    causes_add(&causes, descriptors_check(metadata, &causes));
    causes_add(&causes, mounts_check(metadata));
    listeners_check(metadata, NULL, 0, &causes);
    return causes_result(&causes);
}

Test(records, a_damaged_one_is_refused_with_its_fault) {
    static const char *const cases[][2] = {
        {"{'files': [{'path': '/a', 'mode': 0, 'modified_ns': 0}]}", "not found: size"},
        {"{'files': [{'path': 1, 'size': 0, 'mode': 0, 'modified_ns': 0}]}", "misnames a file"},
        {"{'files': [{'path': '/a', 'size': 0, 'mode': 32768, 'modified_ns': 0, 'travels': true}]}",
         "malformed blob"},
        {"{'streams': [{'kind': 'novel'}]}", "of kind 'novel'"},
        {"{'streams': [{'kind': 'device', 'flags': 0}]}", "not found: path"},
        {"{'streams': [{'kind': 'lifeline', 'member': 'one'}]}", "Expected integer"},
        {"{'streams': [{'kind': 'link', 'peer': 1}]}", "a connection"},
        {"{'addresses': [{'host': '::1', 'only_v6': false}]}", "not found: port"},
        {"{'address_moves': [{'type': 1, 'from': ['x', 0, ''], 'to': []}]}", "malformed address"},
    };
    cr_expect_eq(check_records("{'streams': [{'kind': 'nothing'}]}"), 0);
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        cr_expect_eq(check_records(cases[i][0]), -OUTCOME_DAMAGED, "%s", cases[i][0]);
        cr_expect(strstr(failure_text(), cases[i][1]), "%s", failure_text());
    }
}

#define PORT(host, port, use)                                                                      \
    "{'host': '" host "', 'port': '" #port "', 'only_v6': true, 'use': '" use "'}"
#define PATH(path, use) "{'path': '" path "', 'use': '" use "'}"

Test(listeners, the_one_that_serves_is_found_or_the_candidates_are_listed) {
    static const char *const cases[][2] = {
        {PORT("::1", 90, "public") "," PORT("::1", 80, "ready"), "[::1]:80"},
        {PORT("::", 40000, "unknown") "," PORT("0.0.0.0", 80, "public") "," PORT("::", 80,
                                                                                 "public"),
         "0.0.0.0:80"},
        {PATH("/tmp/a", "unknown") "," PORT("::", 40000, "unknown"), "[::]:40000"},
        {PORT("::", 40000, "private") "," PATH("/tmp/a", "unknown"), "/tmp/a"},
        {PORT("::", 80, "public") "," PATH("/run/a", "public"), "on [::]:80, /run/a; say"},
        {PORT("::", 40000, "private"), "on nothing"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        AUTO_FREE char *text = text_format("{'addresses': [%s]}", cases[i][0]);
        AUTO_JSON json_t *metadata = load(text);
        AUTO_LISTENER_ADDRESSES struct listener_addresses addresses = {0};
        const struct listener_address *served;
        cr_assert_eq(listener_addresses_read(metadata, &addresses), 0);
        if (listener_addresses_find_served(&addresses, &served) == 0)
            cr_expect_str_eq(served->text, cases[i][1]);
        else
            cr_expect(strstr(failure_text(), cases[i][1]) && strstr(failure_text(), "--to"), "%s",
                      failure_text());
    }
}

Test(ready, urls_are_read_as_people_type_them) {
    static const char *const good[] = {"http://localhost:8000/health", "HTTP://host", "host:80?a=b",
                                       "127.0.0.1:8000", "http://[::1]:8000/"};
    static const char *const bad[] = {"", "https://host/", "host:0", "host:65536", "host:x", "a b"};
    for (size_t i = 0; i < COUNT_OF(good); i++)
        cr_expect_eq(ready_check_url(good[i]), 0, "%s", good[i]);
    for (size_t i = 0; i < COUNT_OF(bad); i++)
        cr_expect_eq(ready_check_url(bad[i]), -OUTCOME_USAGE, "%s", bad[i]);
}
