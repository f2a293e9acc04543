/* Which folders serve as a store, and how snapshots are named. */
#include <ctype.h>
#include <fcntl.h>

#include "common/store/import.h"
#include "tests/unit/store/fixture.h"

STORE_SUITE(folder);

static int try_open(const char *path, enum store_access access) {
    CLEANUP(store_close_pointed) struct store *other = NULL;
    return store_open(path, access, &other);
}

static mode_t mode_of(const char *path) {
    struct stat status;
    OK(stat(path, &status));
    return status.st_mode & 0777;
}

static void make_folder(const char *path, mode_t mode) {
    OK(mkdir(path, 0700));
    OK(chmod(path, mode));
}

Test(folder, is_made_private_with_its_parents) {
    umask(0);
    OK(try_open("a//b c/d/", STORE_WRITE));
    cr_assert(mode_of("a") == 0700 && mode_of("a/b c") == 0700 && mode_of("a/b c/d") == 0700);
    cr_assert_eq(mode_of("a/b c/d/gpusnap-store"), 0600);
}

Test(folder, an_ordinary_one_serves) {
    make_folder("empty", 0775);
    OK(try_open("empty", STORE_READ));
    OK(try_open("empty", STORE_WRITE));
    cr_assert_eq(mode_of("empty"), 0700);

    make_folder("busy", 0755);
    write_file("busy/notes", "", 0);
    OK(try_open("busy", STORE_WRITE));
    cr_assert(mode_of("busy") == 0755 && mode_of("busy/packs") == 0700);
    FAILS(try_open("busy/notes", STORE_WRITE), OUTCOME_FAILED, "Not a directory");
    FAILS(try_open("", STORE_READ), OUTCOME_USAGE, "empty");
}

Test(folder, one_that_does_not_exist_reads_as_empty) {
    store_close(store);
    OK(store_open("nowhere", STORE_READ, &store));
    cr_assert_eq(listed_count(), 0);
    FAILS(store_find(store, "latest", &(struct snapshot_info){0}), OUTCOME_MISSING, "nowhere");
    OK(store_gc(store));
    cr_assert_neq(access("nowhere", F_OK), 0);
}

Test(folder, one_that_others_can_write_is_refused) {
    make_folder("open", 0777);
    FAILS(try_open("open", STORE_WRITE), OUTCOME_REFUSED, "other users");
    OK(chmod(STORE, 0775));
    FAILS(try_open(STORE, STORE_READ), OUTCOME_REFUSED, "other users");
    OK(chmod(STORE, 0755));
    OK(chmod(STORE "/packs", 0757));
    FAILS(try_open(STORE, STORE_WRITE), OUTCOME_REFUSED, STORE "/packs (mode 0757)");
}

Test(folder, one_that_is_shared_on_purpose_is_not_to_be_made_private) {
    make_folder("shm", 01777);
    FAILS(try_open("shm", STORE_WRITE), OUTCOME_REFUSED, "a new folder inside it");
    cr_assert_null(strstr(failure_text(), "chmod"));
    OK(try_open("shm/store", STORE_WRITE));
}

Test(folder, that_of_another_user_is_only_read) {
    if (chown(STORE, geteuid() + 1, (gid_t)-1) < 0)
        cr_skip_test("only root can give a folder away");
    FAILS(try_open(STORE, STORE_WRITE), OUTCOME_REFUSED, "another user");
    OK(try_open(STORE, STORE_READ));
}

Test(folder, its_marker_is_checked) {
    const char newer[] = "gpusnap store, format 2\n";
    write_file(STORE "/gpusnap-store", newer, strlen(newer));
    FAILS(try_open(STORE, STORE_READ), OUTCOME_REFUSED, "format 2");
    write_file(STORE "/gpusnap-store", "?", 1);
    FAILS(try_open(STORE, STORE_WRITE), OUTCOME_DAMAGED, "gpusnap-store");
    write_file(STORE "/gpusnap-store", "", 0);
    OK(try_open(STORE, STORE_WRITE));
}

Test(folder, a_read_only_one_restores_and_says_why_it_cannot_save) {
    drop_privilege();
    struct memory memory = memory_of(1, 4);
    struct memory other = memory_of(10, 4);
    struct snapshot_info info = save(&memory);
    OK(chmod(snapshot_path(&info).text, 0400));
    OK(chmod(STORE "/gpusnap-store", 0400));
    OK(chmod(STORE "/packs", 0500));
    FAILS(try_save(&other, (struct store_writer_options){0}, &(struct snapshot_info){0}),
          OUTCOME_FAILED, "cannot write to the store " STORE ": Permission denied");
    FAILS(try_open(STORE, STORE_WRITE), OUTCOME_FAILED, "cannot write to the store " STORE);

    store_close(store);
    OK(store_open(STORE, STORE_READ, &store));
    expect_saved(&info, &memory);
    FAILS(store_forget(store, info.id), OUTCOME_FAILED, "Permission denied");
    OK(chmod(STORE "/packs", 0700));
}

Test(folder, its_descriptors_avoid_the_standard_ones) {
    OK(close(STDIN_FILENO));
    store_close(store);
    OK(store_open(STORE, STORE_WRITE, &store));
    cr_assert_lt(fcntl(STDIN_FILENO, F_GETFD), 0);
}

static struct snapshot_info save_tagged(const char *tag) {
    struct snapshot_info info = {0};
    (void)snprintf(info.tag, sizeof info.tag, "%s", tag);
    OK(try_save(&(struct memory){0}, (struct store_writer_options){0}, &info));
    return info;
}

static void expect_found(const char *name, const struct snapshot_info *expected) {
    struct snapshot_info found;
    OK(store_find(store, name, &found));
    cr_assert_str_eq(found.id, expected->id, "looking for %s", name);
}

Test(folder, finds_by_id_then_tag_then_prefix) {
    struct snapshot_info older = save_tagged("my model");
    struct snapshot_info newer = save_tagged("my model");
    struct snapshot_info last = save_tagged(older.id);
    expect_found(older.id, &older);
    expect_found("my model", &newer);
    expect_found("latest", &last);

    char prefix[13] = "";
    for (size_t i = 0; i < sizeof prefix - 1; i++)
        prefix[i] = (char)toupper(newer.id[i]);
    expect_found(prefix, &newer);
    last = save_tagged(prefix);
    expect_found(prefix, &last);
    FAILS(store_find(store, "My model", &last), OUTCOME_MISSING, "My model");
    FAILS(store_find(store, "", &last), OUTCOME_USAGE, "empty");
}

Test(folder, lists_oldest_first) {
    struct snapshot_info saved[17];
    for (size_t i = 0; i < COUNT_OF(saved); i++)
        saved[i] = save_tagged("");
    AUTO_FREE struct snapshot_info *infos = NULL;
    size_t count;
    OK(store_list(store, NULL, NULL, &infos, &count));
    cr_assert_eq(count, COUNT_OF(saved));
    for (size_t i = 0; i < count; i++)
        cr_assert_str_eq(infos[i].id, saved[i].id);
}

static struct snapshot_info save_with_id(const char *id) {
    struct snapshot_info info = {.created_ns = 1, .kind = SNAPSHOT_GPU};
    struct store_writer *writer;
    COPY_TEXT(info.id, id);
    OK(store_writer_new(store, &(struct store_writer_options){0}, &writer));
    OK(store_writer_import(writer, &info));
    store_writer_free(writer);
    return info;
}

Test(folder, takes_no_likely_tag_for_a_prefix) {
    static const char *const cases[][3] = {
        /* an id, what does not find it, and what does */
        {"70b1000000000000", "70b", "70b1"},
        {"405b100000000000", "405B", "405b1"},
        {"beefface00000000", "beeffac", "beefface"},
        {"2024123400000000", "2024123", "20241234"},
    };
    struct snapshot_info info;
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        info = save_with_id(cases[i][0]);
        expect_found(cases[i][2], &info);
        FAILS(store_find(store, cases[i][1], &info), OUTCOME_MISSING, "8 digits");
    }
    save_with_id("70b1100000000000");
    FAILS(store_find(store, "70b1", &info), OUTCOME_USAGE, "ambiguous");
    FAILS(store_find(store, "7", &info), OUTCOME_MISSING, "tag '7'");
}

Test(folder, finds_a_tag_that_was_stored_in_another_form) {
    struct snapshot_info composed = save_tagged(" cafe\u0301\n"), raw = save_tagged("\xff x\xff ");
    expect_found("caf\u00e9", &composed);
    expect_found("\xff x\xff", &raw);
}
