#include <criterion/criterion.h>

#include "common/base/util.h"
#include "shim/objects/handle_map.h"

#define KEYS 3000

static struct handle_map map;
static char keys[KEYS], steady;
static atomic_bool done;

static void churn(void) {
    static void *model[KEYS];
    unsigned seed = 1;
    for (int step = 0; step < 200000; step++) {
        int i = rand_r(&seed) % KEYS;
        cr_assert_eq(handle_map_get(&map, &keys[i]), model[i]);
        handle_map_remove(&map, &keys[i], &steady); /* not its value */
        if (rand_r(&seed) % 2) {
            model[i] = &keys[rand_r(&seed) % KEYS];
            cr_assert(handle_map_reserve(&map));
            handle_map_put(&map, &keys[i], model[i]);
        } else if (model[i]) {
            handle_map_remove(&map, &keys[i], TAKE(model[i]));
        }
    }
}

static void *count_misses(void *misses) {
    while (!done)
        *(int *)misses += handle_map_get(&map, &steady) != &steady;
    return NULL;
}

Test(handle_map, agrees_with_an_array_and_never_hides_a_key_from_a_reader) {
    cr_assert_null(handle_map_get(&map, &steady));
    cr_assert(handle_map_reserve(&map));
    handle_map_put(&map, &steady, &steady);
    int misses = 0;
    pthread_t reader;
    cr_assert_eq(thread_start(&reader, count_misses, &misses), 0);
    churn();
    done = true;
    pthread_join(reader, NULL);
    cr_assert_eq(misses, 0);
}
