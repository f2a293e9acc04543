#include <criterion/criterion.h>

#include "common/base/failure.h"
#include "common/base/util.h"
#include "tools/snapctl/serve/address.h"

Test(address, is_read_as_people_type_it) {
    static const char *const cases[][2] = {
        {"8080", "127.0.0.1:8080"},
        {" :8080 ", "127.0.0.1:8080"},
        {"localhost:8080", "127.0.0.1:8080"},
        {"[::1]:8080", "[::1]:8080"},
        {"[::]:0", "[::]:0"},
        {"0.0.0.0:65535", "0.0.0.0:65535"},
        {"http://127.0.0.2:81/", "127.0.0.2:81"},
        {"HTTP://127.0.0.2", "127.0.0.2:80"},
        {"http://[::1]/", "[::1]:80"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct addresses addresses;
        cr_assert_eq(addresses_parse("--to", cases[i][0], &addresses), 0, "%s", failure_text());
        struct endpoint_text first = endpoint_text(addresses.items);
        cr_expect_str_eq(first.text, cases[i][1]);
    }
}

Test(address, a_bad_one_is_quoted) {
    static const char *const cases[] = {"",
                                        "localhost",
                                        "65536",
                                        "-1",
                                        ":",
                                        "80 80",
                                        "::1",
                                        "[::1]",
                                        "[::1",
                                        "[::1]8",
                                        "http://",
                                        "a b:80",
                                        "21082:21080",
                                        "0:80",
                                        "127.1:80",
                                        "0x7f000001:80",
                                        "127.0.0.010:80",
                                        "1.2.3.256:80",
                                        "99999999999:80",
                                        "[8080]:80",
                                        "http://8080/",
                                        "127.0.0.1:8080:80",
                                        "http://localhost:80/path",
                                        "https://localhost:443"};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct addresses addresses;
        cr_expect_eq(addresses_parse("--to", cases[i], &addresses), -OUTCOME_USAGE, "%s", cases[i]);
        cr_expect(strstr(failure_text(), "--to") && strstr(failure_text(), cases[i]) &&
                  strstr(failure_text(), "is not an address"));
    }
}
