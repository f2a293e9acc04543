#include <criterion/criterion.h>
#include <sys/mman.h>

#include "tools/snapctl/base/output.h"
#include "tools/snapctl/serve/model_file.h"

static int read_bytes(const char *bytes, size_t size, struct model_list *list) {
    AUTO_CLOSE int fd = memfd_create("models", 0);
    AUTO_JSON json_t *flags = json_pack("{ss ss}", "idle", "7", "queue", "9");
    cr_assert_eq(pwrite_all(fd, bytes, size, 0), 0);
    return model_file_read(short_text("/proc/self/fd/%d", fd).text, flags, list);
}

Test(model_file, a_model_overrides_the_file_and_that_the_flags) {
    const char *text = "models:\n"
                       "  chat: &chat\n"
                       "    listen: 8001\n"
                       "    idle: off\n"
                       "    set: A=1\n"
                       "  70b:\n"
                       "    listen: unix:/run/it\n"
                       "    <<: *chat\n"
                       "    dump: other\n"
                       "    when-ready: localhost:8000/health\n"
                       "    command: >\n"
                       "      run it\n"
                       "      --now\n"
                       "  third: {listen: 8003, replicas: 4}\n"
                       "idle: 2m\n";
    CLEANUP(model_list_free) struct model_list list = {0};
    cr_assert_eq(read_bytes(text, strlen(text), &list), 0, "%s", failure_text());
    cr_assert_eq(list.count, 3);
    const struct model_options *chat = list.items, *big = chat + 1, *third = chat + 2;
    cr_expect(!chat->idle_ns && !chat->suspend_ns && !big->idle_ns && chat->queue_max == 9);
    cr_expect(third->idle_ns == 120 * NS_PER_S && third->suspend_ns == 60 * NS_PER_S);
    cr_expect(third->replicas == 4 && chat->replicas == 1 && json_array_size(big->values) == 1);
    cr_expect_str_eq(chat->dump, "chat");
    cr_expect_str_eq(big->dump, "other");
    cr_expect_str_eq(endpoint_text(big->listen.items).text, "/run/it");
    cr_expect_str_eq(json_string_value(json_array_get(big->command, 2)), "run it --now\n");
}

#define BYTES(text)                                                                                \
    { text, sizeof(text) - 1 }

Test(model_file, it_is_read_however_it_was_saved) {
    static const struct {
        const char *bytes;
        size_t size;
    } cases[] = {
        BYTES("\xef\xbb\xbfmodels:\r\n  a:\r\n    listen: 1 \r\n\r\n"),
        BYTES("---\n# mine\nmodels:\r    a:\r        listen: \"1\" # port\r---\n"),
        BYTES("{\n\t\"models\": {\"a\": {\"listen\": 1}}\n}"),
        BYTES("\xff\xfem\0o\0d\0e\0l\0s\0:\0 \0{\0a\0:\0 \0{\0l\0i\0s\0t\0e\0n\0:\0 \0001\0}\0}\0"),
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        CLEANUP(model_list_free) struct model_list list = {0};
        cr_assert_eq(read_bytes(cases[i].bytes, cases[i].size, &list), 0, "%s", failure_text());
        cr_expect(list.count == 1 && address_port(list.items->listen.items) == 1, "%zu", i);
    }
}

#define A "models:\n  a:\n    listen: 1\n"

Test(model_file, a_mistake_is_named_with_its_line) {
    static const char *const cases[][2] = {
        {"", "line 1: there is no model"},
        {"- a\n", "line 1: lines such as 'models:'"},
        {"health: 9000\n" A, "line 1: 'health' is not a key"},
        {"model:\n  a: {listen: 1}\n", "line 1: 'model' is not a key"},
        {"models:\n  - a\n", "line 2: there is no model"},
        {"models:\n\ta: {listen: 1}\n", "indent with spaces"},
        {"models:\n  a:\n    idle: 1\n", "line 2: 'a' needs listen"},
        {A "    idel: 1\n", "line 4: 'idel' is not a key; did you mean idle?"},
        {A "    idle: soon\n", "line 4: idle: 'soon' is not a duration"},
        {A "    idle:\n", "line 4: idle has no value"},
        {A "    idle: [1]\n", "line 4: idle: it takes one value"},
        {A "    listen: 2\n", "line 4: listen is given twice"},
        {A "    replicas: 0\n", "line 4: replicas: '0' is not a number from 1"},
        {A "    to: 80:80\n", "line 4: to: '80:80' is not an address"},
        {A "    set: [A]\n", "line 4: set: 'A' is not of the form"},
        {A "    command: []\n", "line 4: command: it is empty"},
        {A "    command: run\n", "line 2: a command needs when-ready"},
        {A "    dump: \"a\\0\"\n", "line 4: a value has a NUL"},
        {A "    dump: caf\xe9\n\n\n", "line 4: invalid trailing UTF-8"},
        {A "    idle:\xc2\xa0"
           "1\n",
         "no-break spaces"},
        {A "   idle: 1\n", "line 4: did not find expected key"},
        {A "  a: {listen: 2}\n", "line 4: there are two models called 'a'"},
        {A "  b: {listen: '127.0.0.1:1'}\n", "line 4: 'a' and 'b' both listen"},
        {A "  b: &b {<<: *b}\n", "line 4: lines such as"},
        {A "---\n" A, "line 5: a second document"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        CLEANUP(model_list_free) struct model_list list = {0};
        cr_expect_eq(read_bytes(cases[i][0], strlen(cases[i][0]), &list), -OUTCOME_USAGE, "%zu", i);
        cr_expect(strstr(failure_text(), cases[i][1]), "%zu: %s", i, failure_text());
    }
}
